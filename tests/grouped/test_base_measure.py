import itertools

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import mixot as mx
from mixot import grouped, kernels
from mixot.groups import Groups
from mixot.status import Status

KEY = jax.random.key(0)
LOCATION = kernels.NormalLocation()
RNG = np.random.default_rng(0)
TINY = Groups(RNG.normal(size=14) * 2, RNG.permutation([0] * 6 + [1] * 5 + [3] * 2 + [4]), 5)
WEIGHTS, ATOMS = np.array([0.2, 0.5, 0.3]), np.array([-2.0, 0.5, 2.0])


def assignments(y, weights, atoms, alpha):
    """Every assignment of rows to atoms, as counts, and its joint density with the rows."""
    k = len(weights)
    z = np.array(list(itertools.product(range(k), repeat=len(y))), int).reshape(k ** len(y), -1)
    counts = (z[..., None] == np.arange(k)).sum(1)
    prior = special.poch(alpha * weights, counts).prod(1) / special.poch(alpha, len(y))
    return counts, prior * stats.norm.pdf(y, atoms[z]).prod(1)


def enumerated(groups, *model):
    rows = (groups.x[groups.labels == j] for j in range(groups.count))
    return np.log([assignments(y, *model)[1].sum() for y in rows])


def hierarchy(sizes, seed=0, weights=(0.4, 0.6), atoms=(-1.5, 1.5), alpha=1.0, noise=None):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    shares = rng.dirichlet(alpha * np.array(weights), len(sizes))[labels]
    z = (rng.random((len(labels), 1)) > shares.cumsum(1)[:, :-1]).sum(1)
    return Groups((noise or type(rng).normal)(rng, np.asarray(atoms)[z]), labels)


def slopes(function, at, h=1e-5):
    steps = h * np.eye(len(at))
    return np.array([(function(at + step) - function(at - step)) / (2 * h) for step in steps])


def vector_of(found):
    G = getattr(found, "measure", found)
    return np.r_[G.weights[0], G.atoms, found.alpha].astype(float)


@pytest.mark.parametrize("alpha", [1e-3, 1.0, 30.0])
@pytest.mark.parametrize("weights", [WEIGHTS, np.array([0.0, 0.4, 0.6])])
def test_the_density_matches_brute_force(alpha, weights, dtype):
    found = grouped.log_density(TINY, LOCATION, mx.MixingMeasure(weights, ATOMS), alpha)
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    np.testing.assert_allclose(found, enumerated(TINY, weights, ATOMS, alpha), atol=tolerance)


@pytest.mark.parametrize("size", [1, 2])
def test_an_array_of_short_groups_matches_brute_force(size):
    groups = Groups.from_array(TINY.x[:12].reshape(-1, size))
    found = grouped.log_density(groups, LOCATION, mx.MixingMeasure(WEIGHTS, ATOMS), 0.7)
    np.testing.assert_allclose(found, enumerated(groups, WEIGHTS, ATOMS, 0.7), atol=1e-5)


def test_the_ends_of_alpha_are_products_and_independent_rows():
    G, logs = mx.MixingMeasure(WEIGHTS, ATOMS), stats.norm.logpdf(TINY.x, ATOMS[:, None])
    sums = np.array([np.bincount(TINY.labels, row) for row in logs])
    product = special.logsumexp(sums, 0, WEIGHTS[:, None])
    independent = np.bincount(TINY.labels, special.logsumexp(logs, 0, WEIGHTS[:, None]))
    found = [grouped.log_density(TINY, LOCATION, G, alpha) for alpha in (0, np.inf)]
    np.testing.assert_allclose(found, [product, independent], atol=1e-5)


def test_each_groups_measure_is_its_posterior_mean():
    found = grouped.group_measures(TINY, LOCATION, mx.MixingMeasure(WEIGHTS, ATOMS), 2.0)
    for j, size in enumerate(TINY.sizes):
        counts, joint = assignments(TINY.x[TINY.labels == j], WEIGHTS, ATOMS, 2.0)
        expected = (2 * WEIGHTS + joint @ counts / joint.sum()) / (2 + size)
        np.testing.assert_allclose(found[j].weights, expected, atol=1e-6)


def test_the_gradient_matches_brute_force_at_an_empty_atom_too(x64):
    def split(v):
        return v[:3] / v[:3].sum(), v[3:6], v[6]

    def ours(v):
        weights, atoms, alpha = split(v)
        return grouped.log_density(TINY, LOCATION, mx.MixingMeasure(weights, atoms), alpha).sum()

    gradient = jax.jit(jax.grad(ours))
    for weights in WEIGHTS, [0.0, 0.4, 0.6]:
        at = np.r_[weights, ATOMS, 0.7]
        expected = slopes(lambda v: enumerated(TINY, *split(v)).sum(), at, 1e-8)
        np.testing.assert_allclose(gradient(at), expected, rtol=1e-4, atol=1e-5)


def test_moments_solve_the_covariance_equation():
    x = hierarchy([4] * 300).x.reshape(300, 4)
    fit = grouped.fit(x, LOCATION, 2, key=KEY, method=mx.Moments(), starts=1)
    y, G = x - x.mean(), fit.measure
    covariance = np.mean([y[:, i] * y[:, j] for i, j in itertools.combinations(range(4), 2)])
    np.testing.assert_allclose(fit.alpha, (x.var() - 1) / covariance - 1, rtol=1e-4)
    hermite = [x.mean(), np.mean(x**2 - 1), np.mean(x**3 - 3 * x)]
    np.testing.assert_allclose([G.weights @ G.atoms**j for j in (1, 2, 3)], hermite, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones((9, 1)), {}, ValueError, "No group has two rows"),
        (np.arange(2000.0).reshape(2, -1), {}, ValueError, "Pass piece="),
        (TINY, {"method": mx.KS()}, TypeError, "MMD"),
        (TINY, {"alpha": -1}, ValueError, "alpha must be zero or more"),
        (TINY, {"piece": 1}, ValueError, "at least 2"),
        (TINY, {"truncation": (0, 1)}, TypeError, "takes no truncation="),
        (Groups([1, 2], [0, 0], repeats=[1.5, 1]), {}, ValueError, "whole numbers"),
    ],
)
def test_bad_input_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        grouped.fit(x, LOCATION, 2, key=KEY, **options)


SMALL = hierarchy([1, 2, 3, 6] * 30)


def by_group(v):
    return enumerated(SMALL, np.array([v[0], 1 - v[0]]), v[1:3], v[3])


def pair_loss(v, bandwidth=2.0):
    """The loss of MMD on pairs, summed pair by pair."""
    beta, atoms, alpha = np.array([v[0], 1 - v[0]]), v[1:3], v[3]
    w = (np.diag(beta) + alpha * np.outer(beta, beta)) / (1 + alpha)

    def blurred(gaps, variance):
        return (
            bandwidth
            * (2 * np.pi) ** 0.5
            * stats.norm.pdf(gaps, 0, (bandwidth**2 + variance) ** 0.5)
        )

    K, losses = blurred(atoms - atoms[:, None], 2), []
    for j in range(SMALL.count):
        J = blurred(SMALL.x[SMALL.labels == j, None] - atoms, 1)
        terms = np.trace(w @ K @ w @ K) - 2 * J @ w @ J.T
        np.fill_diagonal(terms, beta @ K @ beta - 2 * J @ beta)
        losses.append(terms.mean())
    return np.array(losses)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize(
    ("method", "loss"), [(mx.MLE(), lambda v: -by_group(v)), (mx.MMD(2.0), pair_loss)]
)
def test_fits_and_their_errors_match_a_direct_minimisation(method, loss):
    fit = grouped.fit(SMALL, LOCATION, 2, key=KEY, method=method)
    box = [(0.01, 0.99), (-9, 9), (-9, 9), (0.01, 99)]
    best = optimize.minimize(lambda v: loss(v).sum(), [0.4, -1.5, 1.5, 1], bounds=box, tol=1e-14)
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(vector_of(fit), best.x, atol=1e-3)
    np.testing.assert_allclose(fit.objective, best.fun / SMALL.count, rtol=1e-5)

    scores = slopes(loss, best.x)
    bread = np.linalg.inv(slopes(lambda v: slopes(loss, v, 1e-4).sum(1), best.x, 1e-4))
    expected = np.diag(bread @ scores @ scores.T @ bread) ** 0.5
    np.testing.assert_allclose(vector_of(fit.standard_errors), expected, rtol=0.01)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("method", [mx.MLE(), mx.MMD(), mx.Moments()])
def test_alpha_reaches_its_bounds(method):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(100, 4))
    # Exaggerated, so that the optimum lies past each bound.
    alike = np.where(rng.random((100, 1)) < 0.5, -3, 3) + noise[:, :1]
    unlike = np.array([-3, 3, -3, 3]) + noise
    fits = [
        grouped.fit(x, LOCATION, 2, key=KEY, method=method) for x in (alike + 0.1 * noise, unlike)
    ]
    assert [fit.status for fit in fits] == [Status.CONVERGED] * 2
    assert [fit.alpha for fit in fits] == [pytest.approx(0, abs=0.03), np.inf]


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("options", [{"piece": 3}, {"method": mx.MMD()}, {"method": mx.Moments()}])
def test_the_estimate_has_derivatives_with_traced_labels(options, x64):
    @jax.jit
    def estimate(x, labels):
        fit = grouped.fit(Groups(x, labels, SMALL.count), LOCATION, 2, key=KEY, starts=1, **options)
        return fit.alpha + fit.measure.atoms[0]

    move = np.random.default_rng(1).normal(size=SMALL.x.shape)
    both = jax.jit(jax.value_and_grad(estimate))
    ends = [both(SMALL.x + h * move, SMALL.labels)[0] for h in (1e-4, -1e-4)]
    slope = both(SMALL.x, SMALL.labels)[1] @ move
    np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-4, rtol=1e-3)
    assert np.isnan(both(SMALL.x, SMALL.labels + 1)[0])


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_known_alpha_and_fixed_atoms_are_kept():
    fixed = {"mean": [-1.5, np.nan]}
    fit = grouped.fit(
        SMALL, kernels.Normal(), 2, key=KEY, alpha=2.0, fixed=fixed, shared="variance"
    )
    assert (fit.alpha, fit.measure.atoms["mean"][0], fit.joint.parameter_count) == (2, -1.5, 3)
    density = grouped.log_density(SMALL, kernels.Normal(), fit.measure, 2.0)
    np.testing.assert_allclose(fit.log_likelihood, density.sum(), rtol=1e-5)


@pytest.mark.slow
def test_long_sorted_groups_match_the_integral_over_their_weights():
    """With two atoms a group's own weight is a beta variable."""
    groups = hierarchy([2000, 2, 30], atoms=(-0.7, 0.7), alpha=5.0)
    groups = Groups(groups.x[order := np.argsort(groups.x)], groups.labels[order])
    found = grouped.log_density(groups, LOCATION, mx.MixingMeasure([0.4, 0.6], [-0.7, 0.7]), 5.0)
    q = (np.arange(4000)[:, None] + 0.5) / 4000
    logs = np.log(q * stats.norm.pdf(groups.x, -0.7) + (1 - q) * stats.norm.pdf(groups.x, 0.7))
    sums = logs @ (groups.labels[:, None] == np.arange(3)) + stats.beta.logpdf(q, 2, 3)
    np.testing.assert_allclose(found, special.logsumexp(sums, 0) - np.log(4000), rtol=1e-5)


@pytest.mark.slow
def test_documents_have_the_density_of_lda():
    topics, counts = np.array([[0.7, 0.3, 0.0], [0.1, 0.2, 0.7]]), np.array([[2, 0, 1], [0, 4, 0]])
    G = mx.MixingMeasure([0.5, 0.5], topics)
    found = grouped.log_density(Groups.from_counts(counts), kernels.Categorical(), G, 2.0)
    # A document's share of the first topic is uniform, and its density a polynomial in that.
    nodes, weights = np.polynomial.legendre.leggauss(4)
    words = topics[1] + (nodes[:, None] + 1) / 2 * (topics[0] - topics[1])
    np.testing.assert_allclose(
        np.exp(found), (words ** counts[:, None]).prod(2) @ weights / 2, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", [mx.MLE(), mx.MMD(), mx.Moments()])
def test_standard_errors_by_group_cover(method):
    truth, scores = np.array([0.4, -1.5, 1.5, 1.0]), []
    for seed in range(150):
        fit = grouped.fit(hierarchy([2, 8] * 150, seed), LOCATION, 2, key=KEY, method=method)
        assert fit.converged
        scores.append((vector_of(fit) - truth) / vector_of(fit.standard_errors))
    assert (np.mean(np.abs(scores) < 1.96, 0) > 0.88).all()
    np.testing.assert_allclose(np.std(scores, 0), 1, atol=0.2)
