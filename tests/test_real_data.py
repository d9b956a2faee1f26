import jax
import oracles
import pytest
import real_data

import mixot as mx

pytestmark = pytest.mark.skipif(not real_data.cases(), reason="the reference data are absent")


def shortfall(case, seed):
    """How far a default fit is below the best known, once it has passed the peers' defaults."""
    x, kernel, options = real_data.load(case)
    fit = mx.fit(x, kernel, case["k"], key=jax.random.key(seed), **options)
    reached = oracles.log_likelihood(kernel, fit.measure, x, **options)
    assert fit.log_likelihood == pytest.approx(reached, rel=1e-5, abs=1e-3)
    for peer in ("sklearn", "mclust"):
        assert reached > case["peer_default_loglik"].get(peer, reached) - 0.01, (case["name"], peer)
    assert reached < case["loglik"] + 0.01 or real_data.is_proper(fit.measure, x), case["name"]
    return case["loglik"] - reached


@pytest.mark.parametrize("case", real_data.cases()[1::8], ids=lambda case: case["name"])
def test_a_default_fit_reaches_the_best_known(case):
    assert shortfall(case, 0) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("case", real_data.cases(), ids=lambda case: case["name"])
def test_nine_keys_in_ten_reach_the_best_known(case, dtype):
    assert sum(shortfall(case, seed) < 0.01 for seed in range(50)) >= 45
