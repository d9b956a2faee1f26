import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def run(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return runpy.run_path(str(path), run_name="__main__")


def test_three_species_have_three_sizes():
    found = run("species")
    assert found["posterior"].names == ("Adelie", "Chinstrap", "Gentoo")
    shared = found["shared"]
    assert shared[2, :2].max() < 0.02 and 3500 < found["middle"] < 3900
    assert np.median(found["posterior"].clusters) == 3


def test_topics_of_the_news_predict_held_out_words():
    pytest.importorskip("lda")
    found = run("news")
    assert found["fit"].converged and found["perplexity"] < 0.55 * found["plain"]
    assert any({"pope", "vatican"} <= set(words) for words in found["words"])
