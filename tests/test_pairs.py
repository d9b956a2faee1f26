"""Every supported pair of kernel and method recovers a known G, and the rest say why not."""

from pathlib import Path

import jax
import numpy as np
import pairs
import pytest
from samples import KEY, draw, known_for, model

import mixot as mx

PAIRS = [(name, method) for name in pairs.LABELS for method in pairs.METHODS]
SIZES, REPLICATES = (500, 8000), (12, 48)


def test_the_manuals_table_is_the_codes():
    page = Path(__file__).parents[1] / "docs" / "methods.md"
    assert pairs.table() in page.read_text(), "Paste in the output of `python tests/pairs.py`."


def test_the_table_has_every_kernel():
    listed = {type(model(name)[0]).__name__ for name in pairs.LABELS}
    assert listed == set(mx.kernels.__all__) - {"Kernel", "Product"}


@pytest.mark.parametrize(("name", "method"), [pair for pair in PAIRS if not pairs.supports(*pair)])
def test_an_unsupported_pair_says_what_is_lacking_and_what_would_work(name, method):
    kernel, truth = model(name)
    known = known_for(kernel, 30)
    x = draw(kernel, truth, 30, known=known)
    with pytest.raises(
        NotImplementedError, match=f"{type(kernel).__name__}.* lacks|known values"
    ) as error:
        mx.fit(x, kernel, 2, key=KEY, method=pairs.METHODS[method], known=known)
    remedy = str(error.value).split("Use ")[1]
    assert all((f"{other}()" in remedy) == pairs.supports(name, other) for other in pairs.METHODS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [pair for pair in PAIRS if pairs.supports(*pair)])
def test_a_supported_pair_recovers_the_measure_at_the_root_n_rate(
    name, method, record_property, request
):
    """The default search, on SciPy's draws. Zero weights let both sizes share a compilation."""
    kernel, truth = model(name)
    if (name, method) == ("student", "Sinkhorn"):
        request.getfixturevalue("x64")

    @jax.jit
    def fit(x, weights, known, key):
        options = {"weights": weights, "known": known, "method": pairs.METHODS[method]}
        result = mx.fit(x, kernel, 2, key=key, **options)
        return result.measure, result.converged

    def error(n, seed):
        known = known_for(kernel, SIZES[1], seed)
        x = draw(kernel, truth, SIZES[1], seed, known)
        G, converged = fit(x, 1.0 * (np.arange(len(x)) < n), known, jax.random.key(seed))
        assert converged, f"n = {n}, seed {seed}: {G}"
        return float(mx.wasserstein(G, truth))

    # A few replicates settle most pairs, and more are drawn for the rest.
    for count in REPLICATES:
        errors = np.sort([[error(n, n + seed) for seed in range(count)] for n in SIZES])
        # Without the largest sixth: in a small sample a shape or a rate can run to its limit.
        small, large = np.log(errors[:, : -count // 6]).mean(1)
        if (slope := (large - small) / np.log(SIZES[1] / SIZES[0])) < -0.35:
            break
    jax.clear_caches()
    record_property("slope", float(slope))
    # The largest error shows that no search ended at a wrong optimum.
    assert slope < -0.35 and errors[1, -1] < 7 * np.exp(large), errors
