import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return runpy.run_path(str(path), run_name="__main__")


def test_the_two_small_species_share_their_sizes():
    found = run("species")
    assert found["posterior"].names == ("Adelie", "Chinstrap", "Gentoo")
    shared = found["shared"]
    assert shared[0, 1] > 0.3 and shared[2, :2].max() < 0.1 and found["middle"] < 4000


def test_topics_of_the_news_predict_held_out_words():
    pytest.importorskip("lda")
    found = run("news")
    assert found["fit"].converged and found["perplexity"] < 0.55 * found["plain"]
    assert any({"pope", "vatican"} <= set(words) for words in found["words"])
