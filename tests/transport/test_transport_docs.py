import pathlib
import re

import numpy as np
import pytest

DOCS = pathlib.Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["transport", "distances", "summaries", "replicate"])
def test_the_examples_run_and_give_the_numbers_beside_them(page):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert code
    checked = re.sub(r"(?m)^(\S.*)  # ([\d\[(][-\d\[\](),. ]*)$", r"close(\1, \2)", code)
    exec(checked, {"close": lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4)})
