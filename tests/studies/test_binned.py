import jax
import numpy as np
import pytest
from scipy import stats

import mixot as mx
from mixot._multinomial import multinomial

KEY = jax.random.key(0)
TRUTH = mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
KERNEL = mx.kernels.NormalLocation()


@pytest.mark.parametrize("n", [1, 7, 40, 1000, 10**8 + 1, 2**31 - 1])
def test_every_count_is_binomial(n, dtype):
    masses = np.array([0.3, 0, 1e-8, 2e-7, 0.5, 0.01, 0.19])
    masses /= masses.sum()
    counts = np.asarray(
        mx.replicate(lambda key: multinomial(key, n, masses.astype(dtype)), KEY, 20_000)
    )
    assert (counts.sum(1, dtype=np.int64) == n).all() and (counts[:, 1] == 0).all()
    # The randomised probability transform is uniform only for the right law.
    law, jitter = stats.binom(n, masses), np.random.default_rng(0).uniform(size=counts.shape)
    levels = law.cdf(counts - 1) + jitter * law.pmf(counts)
    assert stats.kstest(levels, "uniform").pvalue.min() > 1e-4
    assert abs(stats.norm.ppf(levels).std(0) - 1).max() < 0.02


@pytest.mark.parametrize(
    ("kernel", "atoms", "law", "edges"),
    [
        (KERNEL, [-1.5, 1.5], stats.norm, np.linspace(-5, 5, 30)),
        (mx.kernels.Poisson(), [2.0, 9.0], stats.poisson, [-3, 0, 1, 2, 5, 6, 20]),
        (mx.kernels.Exponential(), [1.0, 3.0], lambda a: stats.expon(0, 1 / a), [-1, 0, 0.1, 2]),
    ],
)
def test_the_counts_follow_the_mixture(kernel, atoms, law, edges):
    mixture = mx.Mixture(kernel, mx.MixingMeasure([0.4, 0.6], atoms))
    bins, counts = mx.sample_binned(mixture, KEY, 1e8, edges)
    expected = 1e8 * np.diff(law(np.array(atoms)).cdf(bins.upper[:, None]) @ [0.4, 0.6], prepend=0)
    counts, possible = np.asarray(counts), expected > 0
    assert (counts[~possible] == 0).all()
    assert stats.chisquare(counts[possible], expected[possible]).pvalue > 1e-3


@pytest.mark.slow
def test_a_binned_study_reaches_a_hundred_million_rows():
    def experiment(key, n):
        bins, counts = mx.sample_binned(mx.Mixture(KERNEL, TRUTH), key, n, np.linspace(-6, 6, 63))
        fit = mx.fit(bins, KERNEL, 2, key=jax.random.fold_in(key, 1), weights=counts)
        return {"error": mx.wasserstein(fit.measure, TRUTH), "converged": fit.converged}

    found = mx.study(experiment, sizes=[1e4, 1e6, 1e8], replicates=100, key=KEY)
    assert found.rate("error").slope == pytest.approx(-0.5, abs=0.025)


@pytest.mark.parametrize(
    ("n", "edges", "cause"),
    [
        (10, [1, 0], "increase"),
        (10, [0, np.inf], "finite"),
        (10, [0.5, 1], "whole numbers"),
        (10, 20, "list of numbers"),
        (2**31, [0], "at most"),
    ],
)
def test_bad_input_names_its_cause(n, edges, cause):
    with pytest.raises(ValueError, match=cause):
        mx.sample_binned(
            mx.Mixture(mx.kernels.Poisson(), mx.MixingMeasure([1], [3])), KEY, n, edges
        )


def test_traced_edges_out_of_order_give_counts_that_no_fit_accepts():
    draw = jax.jit(lambda edges: mx.sample_binned(mx.Mixture(KERNEL, TRUTH), KEY, 50, edges)[1])
    assert draw(np.array([0.0, 1])).sum() == 50 and (draw(np.array([1.0, 0])) < 0).all()
