"""The examples in the README and the manual run as printed."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_readme_example():
    errors = run(ROOT / "README.md")["errors"]
    assert errors.shape == (10_000,) and errors.max() < 0.3
    # Replicates differ, and the error is near 3 / √n.
    assert errors.std() > 0.01 and 0.05 < errors.mean() < 0.09


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda page: page.name)
def test_a_page_of_the_manual(page):
    arrays = [value for value in run(page).values() if isinstance(value, jax.Array)]
    assert not any(np.isnan(array).any() for array in arrays if array.dtype == np.float32)


@pytest.mark.slow
def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    slopes = re.findall(r"slope (\S+)", capsys.readouterr().out)
    np.testing.assert_allclose(np.float64(slopes), [-0.5] * 3, atol=0.1)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
