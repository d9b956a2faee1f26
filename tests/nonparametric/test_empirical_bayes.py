import jax
import numpy as np
import pytest
from scipy import stats

import mixot as mx
from mixot import kernels

WEIGHTS, ATOMS = np.array([0.2, 0.5, 0.0, 0.3]), np.array([3.0, 0.0, 9.0, -1.0])
X, ERRORS = np.array([-2.0, 0.3, 1.6, 5.0]), np.array([1.0, 0.5, 2.0, 1.0])


def test_summaries_follow_bayes_rule(dtype):
    prior = mx.Mixture(kernels.NormalLocation(), mx.MixingMeasure(WEIGHTS, ATOMS))
    posteriors = mx.empirical_bayes(prior, X, known={"scale": ERRORS})
    shares = WEIGHTS * stats.norm.pdf(X[:, None], ATOMS, ERRORS[:, None])
    order = np.argsort(ATOMS)
    laws = [stats.rv_discrete(values=(ATOMS[order], s[order] / s.sum())) for s in shares]
    np.testing.assert_allclose(posteriors.mean, [law.mean() for law in laws], atol=1e-5)
    np.testing.assert_allclose(posteriors.variance, [law.var() for law in laws], atol=1e-5)
    levels = [0.05, 0.5, 0.9]
    np.testing.assert_array_equal(posteriors.quantile(levels).T, [law.ppf(levels) for law in laws])
    # An atom at zero has neither sign, so it counts as an error on both sides.
    rates = [min(law.cdf(0), law.sf(-0.5)) for law in laws]
    np.testing.assert_allclose(posteriors.false_sign_rate(), rates, 1e-4)
    np.testing.assert_allclose(posteriors.cdf(0), [law.cdf(0) for law in laws], 1e-4)
    assert posteriors.quantile(1.0)[2] == 3


def test_every_field_of_an_atom_has_its_posterior():
    atoms = {"mean": np.array([0.0, 2.0]), "variance": np.array([1.0, 4.0])}
    prior = mx.Mixture(kernels.Normal(), mx.MixingMeasure([0.5, 0.5], atoms))
    densities = stats.norm.pdf(X[:, None], [0, 2], [1, 2])
    second = densities[:, 1] / densities.sum(1)
    variance = jax.jit(lambda x: mx.empirical_bayes(prior, x).variance)(X)
    np.testing.assert_allclose(variance["variance"], 9 * second * (1 - second), atol=1e-5)
    np.testing.assert_allclose(variance["mean"], 4 * second * (1 - second), atol=1e-5)


def test_angles_are_averaged_across_the_seam():
    prior = mx.Mixture(kernels.VonMises(1.0), mx.MixingMeasure([0.5, 0.5], [-3.0, 3.0]))
    posteriors = mx.empirical_bayes(prior, [np.pi])
    np.testing.assert_allclose(abs(posteriors.mean), np.pi, 1e-5)
    np.testing.assert_allclose(posteriors.variance, (np.pi - 3) ** 2, 1e-4)


def test_the_signal_under_a_mixture_of_normals_agrees_with_quadrature(dtype):
    atoms = {"mean": [0.0, 2.0], "variance": [0.1, 4.0]}
    prior = mx.Mixture(kernels.Normal(), mx.MixingMeasure([0.7, 0.3], atoms))
    posteriors = mx.empirical_bayes(prior, X, known={"scale": ERRORS}, of="signal")
    grid = np.linspace(-15, 15, 300_000)
    mass = 0.7 * stats.norm.pdf(grid, 0, 0.1**0.5) + 0.3 * stats.norm.pdf(grid, 2, 2)
    mass = mass * stats.norm.pdf(X[:, None], grid, ERRORS[:, None])
    mass /= mass.sum(1, keepdims=True)
    mean, negative = mass @ grid, mass @ (grid < 0)
    np.testing.assert_allclose(posteriors.mean, mean, atol=1e-4)
    np.testing.assert_allclose(posteriors.variance, mass @ grid**2 - mean**2, atol=1e-4)
    np.testing.assert_allclose(
        posteriors.false_sign_rate(), np.minimum(negative, 1 - negative), 1e-3
    )
    for level in (0.025, 0.9):
        expected = grid[(mass.cumsum(1) < level).sum(1)]
        np.testing.assert_allclose(posteriors.quantile(level), expected, atol=2e-4)


def test_a_missing_cell_of_the_signal_is_predicted_from_the_others():
    atoms = {"mean": [[0.0, 1.0]], "covariance": [[[1.0, 0.8], [0.8, 2.0]]]}
    prior = mx.Mixture(kernels.MultivariateNormal(), mx.MixingMeasure([1.0], atoms))
    posteriors = mx.empirical_bayes(prior, [[2.0, np.nan]], known={"scale": [1.0]}, of="signal")
    np.testing.assert_allclose(posteriors.mean, [[1.0, 1.8]], 1e-5)
    np.testing.assert_allclose(posteriors.variance, [[0.5, 2 - 0.32]], 1e-5)


def test_the_npmle_shrinks_almost_as_well_as_the_true_prior():
    rng = np.random.default_rng(0)
    effects = 4.0 * (rng.random(500) < 0.2)
    x, kernel = effects + rng.normal(size=500), kernels.NormalLocation()
    priors = mx.npmle(x, kernel), mx.Mixture(kernel, mx.MixingMeasure([0.8, 0.2], [0.0, 4.0]))
    ours, oracle = (np.mean((mx.empirical_bayes(p, x).mean - effects) ** 2) for p in priors)
    assert ours < oracle + 0.06 < 0.4


def test_bad_input_is_refused():
    prior = mx.Mixture(kernels.NormalLocation(), mx.MixingMeasure(WEIGHTS, ATOMS))
    with pytest.raises(TypeError, match="Fit or a Mixture"):
        mx.empirical_bayes(prior.measure, X)
    with pytest.raises(ValueError, match="the atom is the signal"):
        mx.empirical_bayes(prior, X, of="signal")
    with pytest.raises(ValueError, match="between 0 and 1"):
        mx.empirical_bayes(prior, X).quantile(1.5)


@pytest.mark.parametrize("bad", [-1, 1.5, np.nan])
def test_a_row_without_a_posterior_is_named(bad):
    prior = mx.Mixture(mx.kernels.Poisson(), mx.MixingMeasure([0.5, 0.5], [0, 3]))
    with pytest.raises(ValueError, match="Row 1"):
        mx.empirical_bayes(prior, [2, bad])
