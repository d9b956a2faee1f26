import jax
import numpy as np
import pytest
from scipy import special, stats

import mixot as mx
from mixot import bayes
from mixot.bayes._random import log_gamma
from mixot.bayes._threefry import fast_key

KEY, KEYS = jax.random.key(0), jax.random.split(jax.random.key(1), 4000)
STANDARD = bayes.Normal(0, 1)


def assert_law(draws, law):
    assert stats.kstest(np.asarray(draws, float), law.cdf).pvalue > 0.001


def test_the_unrolled_generator_gives_the_bits_of_the_default_one(dtype):
    def draws(key):
        return jax.random.uniform(jax.random.fold_in(jax.random.split(key, 3)[2], 7), (2, 9), dtype)

    ours = fast_key(KEY)
    default = jax.random.wrap_key_data(jax.random.key_data(ours), impl="threefry2x32")
    np.testing.assert_array_equal(jax.jit(draws)(ours), draws(default))


def test_gamma_draws_of_any_shape(dtype):
    shapes = np.array([1e-6, 0.02, 0.7, 3, 150, 1e6, 0], dtype)
    logs = log_gamma(fast_key(KEY), np.tile(shapes, (20_000, 1)))
    assert logs.dtype == dtype and np.all(logs[:, -1] == -np.inf)
    for shape, own in zip(shapes[:-1], logs.T, strict=False):
        assert_law(own, stats.loggamma(float(shape)))


def test_a_dirichlet_process_gives_a_set_a_beta_mass_and_reports_the_rest():
    prior = bayes.DirichletProcess(3, STANDARD)
    draws = jax.vmap(lambda key: prior.sample(key, 40))(KEYS)
    G, share = draws.measure, stats.norm.cdf(0.5)
    np.testing.assert_allclose(G.weights.sum(1), 1, atol=1e-5)
    assert_law(np.sum(G.weights * (G.atoms < 0.5), 1), stats.beta(3 * share, 3 * (1 - share)))
    assert_law(-np.log(draws.leftover), stats.gamma(39, scale=1 / 3))
    np.testing.assert_allclose(G.weights[:, -1], draws.leftover, rtol=1e-4)


@pytest.mark.parametrize("concentration", [1e-3, pytest.param(200, marks=pytest.mark.slow)])
def test_the_default_truncation_leaves_next_to_nothing(concentration):
    draw = bayes.DirichletProcess(concentration, STANDARD).sample(KEY)
    assert draw.leftover < 1e-4 and abs(draw.measure.weights.sum() - 1) < 1e-5


def test_a_mixture_of_finite_mixtures_has_its_order_and_reports_the_tail():
    prior = bayes.MixtureOfFiniteMixtures(3, 2.0, STANDARD)
    draws = jax.vmap(lambda key: prior.sample(key, 6))(KEYS)
    order, chances = np.asarray(draws.measure.order), stats.geom(1 / 3).pmf(np.arange(1, 7))
    assert stats.chisquare(np.bincount(order)[1:], 4000 * chances / chances.sum()).pvalue > 0.001
    np.testing.assert_allclose(draws.leftover, (2 / 3) ** 6, rtol=1e-4)
    assert_law(draws.measure.weights[order == 3, 0], stats.beta(2, 4))


def test_groups_share_the_atoms_of_their_base():
    draw = bayes.Hierarchy(bayes.FiniteDirichlet(3, 5.0, STANDARD), 4).sample(KEY, 4000)
    np.testing.assert_array_equal(draw.groups.atoms, np.tile(draw.base.atoms, (4000, 1)))
    weight = float(draw.base.weights[0])
    assert_law(draw.groups.weights[:, 0], stats.beta(4 * weight, 4 * (1 - weight)))


@pytest.mark.slow
def test_covariances_are_inverse_wishart():
    prior = bayes.MeanAndVariance([1, -1], 2, [0.5, 3], strength=4)
    atoms = jax.tree.map(np.float64, prior.sample(KEY, 4000))
    assert_law(atoms["mean"][:, 1], stats.norm(-1, 2))
    assert_law(atoms["covariance"][:, 1, 1], stats.invgamma(3, scale=6))
    exact = 2 * np.log(0.5) + np.log(2 * 12) - special.digamma([3.5, 3]).sum()
    assert abs(np.linalg.slogdet(atoms["covariance"])[1].mean() - exact) < 0.05


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bayes.DirichletProcess(0), "concentration must be positive"),
        (lambda: bayes.DirichletProcess([1, 2]), "one number"),
        (lambda: bayes.Gamma(1, -1), "rate of a Gamma prior"),
        (lambda: bayes.Normal(np.nan, 1), "must be finite"),
        (lambda: bayes.FiniteDirichlet(0), "k must be a positive integer"),
        (lambda: bayes.MixtureOfFiniteMixtures([0.5, 0.1]), "sum to one"),
        (lambda: bayes.Hierarchy(bayes.DirichletProcess(), -1), "alpha must be positive"),
        (lambda: bayes.DirichletProcess().sample(KEY), "give it atoms="),
        (lambda: bayes.DirichletProcess(1e9, STANDARD).sample(KEY), "Give truncation="),
        (lambda: bayes.Transformed(-1, 1, domain=mx.domains.Positive()), "must be positive"),
    ],
)
def test_a_bad_prior_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
