"""What a posterior offers, and the hard cases. Small data sets share two compiled samplers."""

import functools
import itertools

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from samples import EVERY_MODEL, draw, known_for, model, normals
from scipy import special, stats

import mixot as mx
from mixot import bayes, kernels

KEY, UNIT = jax.random.key(0), kernels.NormalLocation()
SHORT = {"key": KEY, "chains": 2, "draws": 300, "warmup": 100}
X = normals((40, -4, 1), (80, 4, 1))
# Group "a" is on the left, "b" on both sides and "c" on the right.
NAMES = np.repeat(["a", "b", "c"], [25, 30, 65])
slow = pytest.mark.slow


@functools.cache
def plain():
    return bayes.dp(X, kernels.Normal(), **SHORT)


@functools.cache
def grouped():
    return bayes.hdp(mx.Groups(X, NAMES), UNIT, **SHORT)


def left_mass(measure):
    atoms = jax.tree.leaves(measure.atoms)[0]
    return np.sum(np.asarray(measure.weights) * (np.asarray(atoms) < 0), -1)


def test_the_posterior_finds_two_clusters_and_their_beta_masses():
    found = plain()
    assert found.measure.weights.shape == (2, 300, 32) and found.measure.weights.dtype == np.float32
    masses = found.masses(mx.MixingMeasure([0.5, 0.5], {"mean": [-4, 4], "variance": [1, 1]}))
    np.testing.assert_allclose(masses[..., 0], left_mass(found.measure), atol=1e-5)
    law = stats.beta(40, 80)
    assert abs(masses[..., 0].mean() - law.mean()) < 0.012
    assert abs(masses[..., 0].std() / law.std() - 1) < 0.15
    assert found.leftover.max() < 1e-3 and "log_likelihood" in found.summary()


def test_the_likelihood_and_the_predictive_density_are_those_of_the_draws():
    found = plain()
    G = jax.tree.map(lambda a: np.float64(a)[..., None, :], found.measure)
    each = stats.norm.pdf(X[:, None], G.atoms["mean"], G.atoms["variance"] ** 0.5)
    densities = (G.weights * each).sum(-1)
    np.testing.assert_allclose(found.log_likelihood, np.log(densities).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(found.log_predictive(X), np.log(densities.mean((0, 1))), rtol=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1e3, 5e3), (1e-6, 0), (1e8, 0), (1, 1e4)])
def test_default_priors_follow_the_units_and_can_be_read_back(scale, shift):
    found = bayes.dp(X * scale + shift, kernels.Normal(), **SHORT)
    prior, before = found.prior.atoms, plain().prior.atoms
    np.testing.assert_allclose(prior.mean, (X.min() + X.max()) / 2 * scale + shift, rtol=1e-4)
    np.testing.assert_allclose(prior.variance, before.variance * scale**2, rtol=5e-3)
    assert (
        abs(found.quantities["spread"].mean() / scale - plain().quantities["spread"].mean()) < 0.05
    )
    assert abs(found.clusters.mean() - plain().clusters.mean()) < 0.7
    again = bayes.sample(X * scale + shift, kernels.Normal(), found.prior, **SHORT)
    np.testing.assert_array_equal(again.measure.weights, found.measure.weights)


def test_clusters_far_apart_keep_their_own_variances():
    G = bayes.dp(normals((60, 0, 1), (60, 9999, 1)), kernels.Normal(), **SHORT).measure
    heavy = np.asarray(G.weights) > 0.3
    assert abs(np.median(np.asarray(G.atoms["variance"])[heavy]) - 0.95) < 0.25


@pytest.mark.parametrize("x", [[3.0], [7.0] * 20, [*X[:40], 1e4]], ids=["one", "equal", "outlier"])
def test_odd_rows_are_all_explained(x):
    found = bayes.dp(x, kernels.Normal(), **SHORT)
    assert np.isfinite(found.log_likelihood).all() and found.log_likelihood.mean() > -3 * len(x)


def test_frequencies_and_frames_are_the_same_rows():
    counts = np.arange(60) % 3
    expected = bayes.dp(X[:60].repeat(counts), kernels.Normal(), **SHORT).measure.weights
    frame = pd.DataFrame({"x": X[:60]})
    found = bayes.dp(frame, kernels.Normal(), weights=list(counts), **SHORT).measure.weights
    np.testing.assert_array_equal(found, expected)


def test_diagnostics_agree_with_arviz():
    found = grouped()
    exported = found.to_arviz().rename({"total_log_likelihood": "log_likelihood"}, "posterior")
    assert exported.posterior["alpha"].shape == exported.sample_stats["leftover"].shape == (2, 300)
    for name in found.quantities:
        assert found.r_hat[name] == pytest.approx(float(arviz.rhat(exported)[name]), abs=1e-3)
        assert found.ess[name] == pytest.approx(float(arviz.ess(exported)[name]), rel=0.05)
    apart = np.random.default_rng(0).normal(size=(4, 200)) * [[1], [1], [1], [5]]
    assert bayes.r_hat(apart) > 1.1 and bayes.r_hat(np.ones((2, 10))) == 1


def test_the_point_estimate_is_central_and_the_ball_holds_its_share():
    found = grouped()
    ball = found.credible_ball(0.9)
    weights, atoms = (np.reshape(a, (600, -1)) for a in (found.base.weights, found.base.atoms))

    def distances(w, a):
        return np.array([stats.wasserstein_distance(a, b, w, v) for v, b in zip(weights, atoms)])  # noqa: B905

    own = distances(*(np.asarray(a) for a in (ball.center.weights, ball.center.atoms)))
    assert np.mean(own <= ball.radius) == pytest.approx(0.9, abs=0.005)
    assert own.mean() < np.median([distances(weights[i], atoms[i]).mean() for i in range(9)])
    assert ball.contains(ball.center) and not ball.contains(mx.MixingMeasure([1], [30]))


def test_each_group_has_its_own_weights_on_the_shared_atoms():
    found = grouped()
    assert found.names == ("a", "b", "c") and found.groups.weights.shape == (2, 300, 3, 32)
    np.testing.assert_array_equal(found.groups.atoms[:, :, 1], found.base.atoms)
    np.testing.assert_allclose(left_mass(found.groups).mean((0, 1)), [1, 0.5, 0], atol=0.05)
    np.testing.assert_array_equal(found.group("b").weights, found.groups.weights[:, :, 1])
    with pytest.raises(ValueError, match="No group is labelled 'd'"):
        found.group("d")


def test_a_new_group_against_every_labelling_of_its_rows():
    found, x = grouped(), np.array([-3.5, -4.2, 3.0])
    rates = np.float64(found.alpha[..., None] * found.base.weights).reshape(600, -1)
    atoms = np.float64(found.base.atoms).reshape(600, -1)
    first, second, third = (stats.norm.pdf(value, atoms) for value in x)
    total, on_left, counts = 0, 0, np.eye(32)
    for i, j in itertools.product(range(32), repeat=2):
        terms = rates[:, i] * first[:, i] * (rates[:, j] + (i == j)) * second[:, j]
        urn = rates + counts[i] + counts[j]
        terms = terms[:, None] * urn * third
        total += terms.sum(1)
        on_left += (terms * ((urn * (atoms < 0)).sum(1, keepdims=True) + (atoms < 0))).sum(1)
    alpha = rates.sum(1)
    exact = np.log(np.mean(total / special.poch(alpha, 3)))
    assert found.log_predictive_group(KEY, x) == pytest.approx(exact, abs=0.03)
    mean = np.mean(on_left / total / (alpha + 3))
    assert left_mass(found.new_group(KEY, x)).mean() == pytest.approx(mean, abs=0.035)
    assert abs(left_mass(found.new_group(KEY)).mean() - left_mass(found.base).mean()) < 0.06


def test_an_array_with_gaps_is_the_same_as_groups():
    table = np.full((3, 65), np.nan)
    table[np.arange(65) < [[25], [30], [65]]] = X
    np.testing.assert_array_equal(bayes.hdp(table, UNIT, **SHORT).alpha, grouped().alpha)


def test_groups_of_five_rows_still_sum_to_one_after_ten_thousand_sweeps():
    groups = mx.Groups(X[::8], np.arange(15) // 5)
    found = bayes.hdp(groups, UNIT, **SHORT | {"chains": 1, "thin": 33})
    np.testing.assert_allclose(found.groups.weights.sum(-1), 1, atol=2e-6)


def test_tiny_concentrations_give_no_nan():
    found = bayes.hdp(
        mx.Groups(X, NAMES),
        UNIT,
        alpha=bayes.Gamma(1e3, 1e6),
        concentration=bayes.Gamma(1e3, 1e6),
        **SHORT,
    )
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(found))
    np.testing.assert_allclose(left_mass(found.groups).mean((0, 1)), [1, 0.5, 0], atol=0.05)


def test_one_component_a_group_of_one_row_and_an_empty_group():
    found = bayes.hdp(mx.Groups(X[40:], [0] * 79 + [1], count=3), UNIT, **SHORT)
    assert np.mean(found.masses([0, 4, 8])[..., 1]) > 0.6
    means = np.mean(np.sum(found.groups.weights * found.groups.atoms, -1), (0, 1))
    np.testing.assert_allclose(means, X[40:].mean(), atol=0.4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": [1, np.nan]}, ValueError, "Row 1"),
        ({"weights": [1, 0.5]}, ValueError, "whole weights, but row 1"),
        ({"weights": [1, 1e9]}, ValueError, "at most 16777216 rows"),
        ({"key": 0}, TypeError, "key must be"),
        ({"kernel": kernels.Normal}, TypeError, "instance"),
        ({"atoms": bayes.Gamma(1, 1)}, ValueError, "does not suit"),
        ({"atoms": bayes.Normal([0, 1, 2], 1)}, ValueError, "has shape"),
        ({"draws": 0}, ValueError, "draws must be"),
        ({"warmup": -1}, ValueError, "warmup must"),
        ({"draws": 10**8}, ValueError, "Lower draws="),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        bayes.dp(**{"x": [1, 2], "kernel": UNIT, "key": KEY} | options)


@slow
def test_fixed_concentrations_of_a_thousandth(dtype):
    found = bayes.hdp(mx.Groups(X, NAMES), UNIT, alpha=1e-3, concentration=1e-3, **SHORT)
    assert found.alpha.dtype == dtype and np.all(found.alpha == dtype(1e-3))
    np.testing.assert_allclose(left_mass(found.groups).mean((0, 1)), [1, 0.5, 0], atol=0.05)


@slow
@pytest.mark.parametrize("sizes", [[120], [20_000, 20, 20]], ids=["one group", "one far larger"])
def test_lopsided_groups(sizes):
    rng, labels = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    left = rng.random(len(labels)) < np.array([0.3, 1, 0])[labels]
    found = bayes.hdp(mx.Groups(4 - 8 * left + rng.normal(size=len(left)), labels), UNIT, **SHORT)
    shares = np.bincount(labels, left) / sizes
    np.testing.assert_allclose(left_mass(found.groups).mean((0, 1)), shares, atol=0.06)


@slow
def test_replicates_under_vmap_and_one_bad_one():
    def run(x, concentration):
        found = bayes.dp(x, UNIT, concentration=concentration, **SHORT)
        return found, found.converged, found.ess["mean"]

    data = jnp.stack([X, -X, X, X]).at[2, 5].set(np.nan)
    found, converged, ess = jax.jit(jax.vmap(run))(data, jnp.array([1.0, 1, 1, -1]))
    assert list(found.status) == [0, 0, mx.Status.INVALID_DATA, mx.Status.INVALID_SETTINGS]
    np.testing.assert_allclose(
        left_mass(found.measure)[:2].mean((1, 2)), [1 / 3, 2 / 3], atol=0.015
    )
    assert np.isnan(found.measure.weights[2:]).all() and list(converged) == [1, 1, 0, 0]
    np.testing.assert_allclose(ess[:2], found.ess["mean"][:2], rtol=0.01)


@slow
def test_a_default_truncation_grows_and_a_short_one_warns():
    x = normals(*[(3, 20 * j, 1) for j in range(40)])
    found = bayes.dp(x, UNIT, **SHORT)
    assert found.measure.k == 128 and found.clusters.min() >= 40 and found.overflow.mean() < 0.01
    with pytest.warns(mx.ConvergenceWarning, match="truncation of 32"):
        assert not bayes.dp(x, UNIT, truncation=32, **SHORT).converged


@slow
def test_splits_find_more_clusters_than_a_chain_starts_with():
    centres = 6 * np.random.default_rng(0).normal(size=(20, 5))
    x = normals(*[(50, centre, 1) for centre in centres])
    found = bayes.dp(x, kernels.MultivariateNormal(), truncation=64, **SHORT | {"warmup": 300})
    assert np.all(np.median((found.measure.weights > 0.02).sum(-1), 1) == 20)


@slow
def test_a_finite_posterior_is_as_wide_as_the_standard_errors():
    x = normals((1200, -1.5, 1), (1800, 1.5, 1))
    found, fit = bayes.finite(x, UNIT, 2, key=KEY), mx.fit(x, UNIT, 2, key=KEY)
    atoms, errors = np.reshape(found.measure.atoms, (-1, 2)), fit.standard_errors.atoms
    assert np.all(abs(atoms.mean(0) - fit.measure.atoms) < 0.2 * errors)
    np.testing.assert_allclose(atoms.std(0), errors, rtol=0.12)
    assert mx.wasserstein(found.estimate(k=2), fit.measure) < 0.03


@slow
def test_censored_rows_against_quadrature():
    lower = np.floor(X[:12] / 2) * 2
    found = bayes.finite(mx.Intervals(lower, lower + 2), UNIT, 1, **SHORT)
    grid, prior = np.linspace(-8, 0, 2001), found.prior.atoms
    masses = stats.norm.cdf(lower[:, None] + 2, grid) - stats.norm.cdf(lower[:, None], grid)
    cdf = np.cumsum(masses.prod(0) * stats.norm.pdf(grid, prior.mean, prior.scale))
    draws = np.ravel(found.measure.atoms[:, ::3])
    assert stats.kstest(draws, lambda t: np.interp(t, grid, cdf / cdf[-1])).pvalue > 0.001


@slow
def test_correlated_rows_with_missing_cells():
    kernel, truth = model("full")
    x = draw(kernel, truth, 100)
    x[::7, 0] = x[3::7, 1] = np.nan
    found = bayes.dp(x, kernel, key=KEY, chains=1, draws=100, warmup=100)
    assert isinstance(found.prior.atoms, bayes.Transformed)
    assert abs(found.log_likelihood.mean() - mx.Mixture(kernel, truth).log_prob(x).sum()) < 12


@slow
def test_a_kernel_of_the_users_joins_the_conjugate_ones():
    class Waiting(kernels.Kernel):
        def domain(self, shape):
            return mx.domains.Positive()

        def log_density(self, x, atom, known):
            return jnp.log(2 * x * atom) - atom * x**2

    def statistics(kernel, prior, rows, cells):
        return cells.sum(jnp.ones_like(rows.x)), cells.sum(rows.x**2)

    bayes.register(Waiting, bayes.Conjugacy(bayes.Gamma, lambda *_: bayes.Gamma(2, 3), statistics))
    found = bayes.finite(abs(X), Waiting(), 1, **SHORT)
    law = stats.gamma(122, scale=1 / (3 + np.sum(X**2)))
    assert stats.kstest(np.ravel(found.measure.atoms), law.cdf).pvalue > 0.001


@slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("name", [name for name in EVERY_MODEL if name != "simulator"])
def test_every_kernel_with_its_default_prior(name):
    kernel, truth = model(name)
    known = known_for(kernel, 240)
    x = draw(kernel, truth, known=known)
    found = bayes.dp(x, kernel, known=known, key=KEY, chains=1, draws=150, warmup=200)
    # A posterior fits about as well as the truth, by Wilks, and not much better.
    gain = found.log_likelihood.mean() - mx.Mixture(kernel, truth).log_prob(x, known).sum()
    assert abs(gain) < 12


@slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("name", ["Poisson", "Binomial"])
def test_large_counts_and_small_chances_get_a_prior_at_their_scale(name):
    rng, means = np.random.default_rng(0), np.array([1e4, 1.04e4])
    kernel, atoms = (
        (kernels.Poisson(), means) if name == "Poisson" else (kernels.Binomial(10**7), means / 1e7)
    )
    x = rng.poisson(means.repeat(50))
    found = bayes.dp(x, kernel, **SHORT)
    np.testing.assert_allclose(found.masses(atoms).mean((0, 1)), 0.5, atol=0.1)
    assert found.clusters.min() >= 2
    assert (
        mx.wasserstein(found.measure, mx.MixingMeasure([0.5, 0.5], atoms)).mean()
        < np.ptp(atoms) / 3
    )


@slow
@pytest.mark.unoptimised
def test_one_missing_cell_does_not_make_the_posterior_depend_on_units():
    rng = np.random.default_rng(0)
    x = np.vstack(
        [rng.multivariate_normal([m, 0], [[1, r], [r, 1]], 100) for m, r in ((-4, 0.9), (4, -0.9))]
    )
    x[0, 0] = np.nan
    for scale in (1, 1000):
        found = bayes.dp(x * [1, scale], kernels.MultivariateNormal(), **SHORT | {"chains": 1})
        assert 2 <= found.clusters.mean() < 3.5


def test_a_row_of_nan_in_groups_is_no_row():
    x = np.append(X[:-1], np.nan)
    assert np.isfinite(bayes.hdp(mx.Groups(x, NAMES), UNIT, **SHORT).log_likelihood).all()


def test_a_batch_of_posteriors_is_not_pooled():
    batch = jax.tree.map(lambda a: np.stack([a, a]), grouped())
    calls = batch.estimate, batch.credible_ball, lambda: batch.log_predictive([0.0])
    for call in (*calls, lambda: batch.log_predictive_group(KEY, [0.0])):
        with pytest.raises(ValueError, match="batch of posteriors"):
            call()
