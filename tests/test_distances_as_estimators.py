"""KS, Hellinger, Sinkhorn, moments, Φ-distances and MMD, against computations of their own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import ot
import pytest
from samples import KEY, assert_close, draw, model, normals, quickly
from scipy import linalg, optimize, special, stats

import mixot as mx
from mixot import kernels, rkhs


def mixture_cdf(kernel, G, x):
    laws = oracles.components(kernel, G.atoms)
    return np.asarray(G.weights, float) @ [law.cdf(x) for law in laws]


def ks_distance(kernel, G, x, lower=-np.inf):
    values, counts = np.unique(x, return_counts=True)
    steps = np.cumsum(counts) / len(x)
    unseen = mixture_cdf(kernel, G, lower - kernel.discrete)
    at, before = (
        (mixture_cdf(kernel, G, v) - unseen) / (1 - unseen)
        for v in (values, values - kernel.discrete)
    )
    return max(abs(at - steps).max(), abs(before - steps + counts / len(x)).max())


def evolve(loss, truth, ranges):
    """The least loss that differential evolution finds, over two atoms within these ranges."""
    leaves, structure = jax.tree.flatten(truth.atoms)

    def of_vector(vector):
        atoms = structure.unflatten(vector[1:].reshape(len(leaves), 2))
        return float(loss(mx.measure.assemble(np.array([vector[0], 1 - vector[0]]), atoms, None)))

    bounds = [(0, 1), *(ends for ends in ranges for _ in range(2))]
    return optimize.differential_evolution(of_vector, bounds, seed=0, tol=1e-7, maxiter=300).fun


KS_CASES = itertools.product(["plain", "ties", "counts", "truncated"], ["float32", "float64"])


@pytest.mark.parametrize(
    "setting", quickly(KS_CASES, ("ties", "float32"), ("counts", "float64")), ids="-".join
)
def test_ks_minimises_the_real_supremum(setting, request):
    case, single = setting[0], setting[1] == "float32"
    if not single:
        request.getfixturevalue("x64")
    kernel, truth = model("poisson" if case == "counts" else "location")
    x, lower = draw(kernel, truth), -2.0 if case == "truncated" else -np.inf
    x = (x.round(1) if case == "ties" else x)[x > lower]
    window = (lower, None) if case == "truncated" else None
    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.KS(), truncation=window)
    G, slack = oracles.as_float64(fit.measure), 2e-6 if single else 1e-11

    def loss(vector):
        return ks_distance(
            kernel, mx.measure.assemble([vector[0], 1 - vector[0]], vector[1:], None), x, lower
        )

    found = np.append(G.weights[0], G.atoms)
    assert float(fit.objective) == pytest.approx(loss(found), abs=slack)
    steps = np.random.default_rng(0).normal(size=(60, 3)) * np.logspace(-6, -1, 60)[:, None]
    assert min(map(loss, found + steps)) > loss(found) - slack


@pytest.mark.slow
def test_a_supremum_that_cannot_be_evaluated_has_not_converged():
    broken = mx.PhiDistance(
        lambda x: jnp.stack([x, x**2, x**3]), lambda a: jnp.sqrt(a - jnp.ones(3))
    )
    kernel, truth = model("location")
    with pytest.warns(mx.ConvergenceWarning):
        fit = mx.fit(draw(kernel, truth), kernel, 2, init=truth, method=broken)
    assert not fit.converged and float(fit.measure.weights.sum()) == pytest.approx(1)


RANGES = {
    "location": [(-4, 4)],
    "laplace": [(-4, 4)],
    "normal": [(-4, 4), (0.1, 5)],
    "poisson": [(0.1, 16)],
}
CONTESTS = [
    *itertools.product(["location", "poisson"], ["KS", "Hellinger", "Moments", "sup", "Phi"]),
    *itertools.product(["normal"], ["MLE", "MMD", "KS", "Hellinger"]),
    ("laplace", "MLE"),
    ("location", "Sinkhorn"),
]


def waves(x):
    frequencies = jnp.array([0.15, 0.3, 0.6])
    return jnp.append(jnp.cos(frequencies * x), jnp.sin(frequencies * x))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "label"), CONTESTS)
def test_no_objective_is_worse_than_differential_evolutions(name, label, x64):
    kernel, truth = model(name)
    special_cases = {"sup": mx.Moments("sup"), "Phi": mx.PhiDistance(waves)}
    method = special_cases.get(label) or getattr(mx, label)()
    loss = jax.jit(lambda G, x: method.loss(kernel, G, x))
    # The last sample has three clusters, so that two atoms have several optima.
    samples = [draw(kernel, truth, 60, seed) for seed in range(3)]
    samples[2][:15] = abs(samples[2][:15]) // 3
    for x in samples:
        fit = mx.fit(x, kernel, 2, key=KEY, method=method)
        assert float(fit.objective) == pytest.approx(float(loss(fit.measure, x)), abs=1e-7)
        assert fit.objective <= evolve(lambda G, x=x: loss(G, x), truth, RANGES[name]) + 1e-7


ROBUST = [
    *itertools.product(["location", "normal", "gamma"], ["MMD", "KS", "Hellinger"]),
    *itertools.product(["full"], ["MMD", "Hellinger"]),
]


@pytest.mark.parametrize("pair", quickly(ROBUST, ("normal", "Hellinger")), ids="-".join)
def test_gross_outliers_move_the_likelihood_but_no_robust_method(pair):
    (kernel, truth), method = model(pair[0]), getattr(mx, pair[1])()
    clean, rng = draw(kernel, truth), np.random.default_rng(1)
    shape = (12, *clean.shape[1:])

    def density_error(x, method):
        G = mx.fit(x, kernel, 2, key=KEY, method=method).measure
        ratios = oracles.log_prob(kernel, G, clean) - oracles.log_prob(kernel, truth, clean)
        return np.maximum(1 - np.exp(ratios), 0).mean()

    for outliers in (
        rng.normal(40, 1, shape),
        rng.normal(1e6, 1e5, shape),
        10 ** rng.uniform(1.5, 5, shape),
    ):
        dirty = np.concatenate([clean, outliers])
        # The total variation from the truth, which sampling alone puts near 0.07.
        assert density_error(dirty, method) < 0.16
        assert density_error(dirty, mx.MLE()) > 0.2


@pytest.mark.slow
def test_hellinger_on_counts_compares_probabilities_with_frequencies(x64):
    kernel, truth = model("poisson")
    x = draw(kernel, truth)
    values, counts = np.unique(x, return_counts=True)

    def loss(G):
        return 1 - np.sqrt(np.exp(oracles.log_prob(kernel, G, values)) * counts / len(x)).sum()

    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.Hellinger())
    assert float(fit.objective) == pytest.approx(loss(fit.measure), rel=1e-10)
    oracles.assert_local_minimum(loss, fit.measure)


@pytest.mark.slow
def test_hellinger_on_counts_that_seldom_recur_has_no_bias():
    kernel = kernels.NegativeBinomial()
    truth = mx.MixingMeasure([0.3, 0.7], {"mean": [1e3, 1e4], "size": [10, 10]})
    for seed in range(4):
        x = draw(kernel, truth, 300, seed)
        G = mx.fit(x, kernel, 2, key=KEY, method=mx.Hellinger()).measure
        assert float(G.weights[0]) == pytest.approx(np.mean(x < 2800), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["MMD", "KS", "Hellinger"])
def test_one_more_atom_takes_a_cluster_of_outliers_beside_overlapping_normals(method):
    x = normals((760, -1.5, 1), (1140, 1.5, 1), (100, 50, 1))
    fit = mx.fit(x, kernels.Normal(), 3, key=KEY, method=getattr(mx, method)())
    np.testing.assert_allclose(fit.measure.atoms["mean"], [-1.5, 1.5, 50], atol=0.5)


def test_hellinger_on_the_line_tends_to_the_distance_between_densities(x64):
    kernel, G = model("normal")
    x = stats.norm(0, 2).ppf((np.arange(20_000) + 0.5) / 20_000)
    grid, cell = np.linspace(-12, 12, 2001, retstep=True)
    affinity = (
        cell * np.sqrt(np.exp(oracles.log_prob(kernel, G, grid)) * stats.norm(0, 2).pdf(grid)).sum()
    )
    assert float(mx.Hellinger().loss(kernel, G, x)) == pytest.approx(1 - affinity, rel=0.03)


@pytest.mark.slow
def test_sinkhorns_loss_is_near_pots_divergence(x64):
    kernel, G = model("normal")
    x, grid = normals((2000, 0.5, 1.5)), np.linspace(-7, 8, 151)
    ours = np.exp(oracles.log_prob(kernel, G, grid))
    ours, theirs = (
        ours / ours.sum(),
        np.bincount(np.round((x + 7) * 10).astype(int), minlength=151) / 2000,
    )
    cost = (grid[:, None] - grid) ** 2

    def entropic(a, b):
        plan = ot.sinkhorn(a + 1e-14, b + 1e-14, cost, 2.0, numItermax=10_000)
        return (plan * cost).sum() + 2.0 * special.rel_entr(
            plan, np.outer(a + 1e-14, b + 1e-14)
        ).sum()

    expected = entropic(ours, theirs) - (entropic(ours, ours) + entropic(theirs, theirs)) / 2
    assert float(mx.Sinkhorn(2.0).loss(kernel, G, x)) == pytest.approx(expected, rel=0.1)


def unbiased_powers(name, x, orders):
    return {
        "exponential": lambda: x**orders / special.factorial(orders),
        "gamma of known shape": lambda: (4 * x) ** orders / special.poch(4, orders),
        "negative binomial of known size": lambda: (
            8.0**orders * special.perm(x, orders) / special.poch(8, orders)
        ),
        # E x² = θ² (1 + 1/r) + r and E x³ = θ³ (1 + 1/r)(1 + 2/r) + (3r + 2) θ, at r = 6.
        "ghs": lambda: np.array([x, (x**2 - 6) * 6 / 7, (x**3 - 20 * x) * 36 / 56]),
    }[name]()


@pytest.mark.parametrize(
    "name",
    quickly(
        ["exponential", "gamma of known shape", "negative binomial of known size", "ghs"], "ghs"
    ),
)
def test_moments_serve_every_quadratic_variance(name, x64):
    kernel, truth = model(name)
    x, orders = draw(kernel, truth, 4000, seed=2), np.arange(1, 4)[:, None]
    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.Moments(), starts=1)
    means = np.array([law.mean() for law in oracles.components(kernel, fit.measure.atoms)])
    assert_close(
        means**orders @ fit.measure.weights, unbiased_powers(name, x, orders).mean(1), 1e-8
    )
    # The denoised Gauss rule is the answer, before any step.
    assert fit.steps <= 1


def test_moments_with_an_unknown_common_variance_are_lindsays(x64):
    kernel, truth = model("shared")
    x, orders = draw(kernel, truth), np.arange(5)[:, None]

    def determinant(variance):
        moments = (
            variance ** (orders / 2) * special.eval_hermitenorm(orders, x / variance**0.5)
        ).mean(1)
        return linalg.eigvalsh(linalg.hankel(moments[:3], moments[2:]))[0]

    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.Moments(), starts=1)
    assert_close(
        fit.measure.atoms["variance"][0], optimize.brentq(determinant, 1e-6, x.var()), 1e-7
    )


def test_the_sup_norm_of_moments_is_the_surveys(x64):
    """In the plane, with the monomials about a given centre and no change of units."""
    kernel, G = model("location in the plane")
    x, centre, scale = draw(kernel, G), np.array([0.5, -1.0]), np.array([1.0, 0.7])
    powers = [np.array(a) for a in itertools.product(range(4), repeat=2) if 0 < sum(a) <= 3]
    gaps = [
        ((np.asarray(G.atoms) - centre) ** a).prod(1) @ G.weights
        - (scale**a * special.eval_hermitenorm(a, (x - centre) / scale)).prod(1).mean()
        for a in powers
    ]
    method = mx.Moments("sup", centre=centre, scale=1.0, project=False)
    assert float(method.loss(kernel, G, x)) == pytest.approx(np.abs(gaps).max(), rel=1e-9)


def test_the_moments_of_multinomials_are_falling_factorials(x64):
    kernel, G = model("multinomial")
    x = draw(kernel, G)
    powers = [np.array(a) for a in itertools.product(range(4), repeat=3) if 0 < sum(a) <= 3]
    gaps = [
        (np.asarray(G.atoms) ** a).prod(1) @ G.weights
        - special.perm(x, a).prod(1).mean() / special.perm(10, a.sum())
        for a in powers
    ]
    method = mx.Moments("euclidean", centre=0.0, scale=1.0, project=False)
    assert float(method.loss(kernel, G, x)) == pytest.approx(np.square(gaps).sum() / 2, rel=1e-8)


@pytest.mark.slow
def test_moments_project_in_high_dimension():
    truth = mx.MixingMeasure([0.3, 0.3, 0.4], normals((3, np.zeros(40), 0.6), seed=3))
    kernel = kernels.NormalLocation()
    fit = mx.fit(draw(kernel, truth, 20_000), kernel, 3, key=KEY, method=mx.Moments())
    # With the labels known, each mean would be off by √(40 / 6000) = 0.08.
    assert mx.wasserstein(fit.measure, truth) < 0.2


def test_too_many_moments_are_refused():
    with pytest.raises(ValueError, match="limit is 1000"):
        mx.fit(
            normals((50, np.zeros(9), 1)), kernels.NormalLocation(), 8, key=KEY, method=mx.Moments()
        )


def test_a_phi_distance_integrates_the_users_tests(x64):
    kernel, truth = model("gamma")
    x = draw(kernel, truth)

    def loss(G):
        w = np.array([0.15, 0.3, 0.6])
        ours = (1 - 1j * w[:, None] / G.atoms["rate"]) ** -G.atoms["shape"] @ G.weights
        gaps = ours - np.exp(1j * w[:, None] * x).mean(1)
        return np.abs([gaps.real, gaps.imag]).max()

    assert float(mx.PhiDistance(waves).loss(kernel, truth, x)) == pytest.approx(
        loss(oracles.as_float64(truth)), abs=1e-7
    )


@pytest.mark.slow
def test_a_phi_distance_takes_closed_expectations_of_rough_tests(x64):
    kernel, truth = model("location")
    x, cuts = draw(kernel, truth), np.array([-1.5, 0.0, 1.5])
    method = mx.PhiDistance(
        lambda x: x <= cuts, lambda atom: jax.scipy.special.ndtr((cuts - atom) / 0.8)
    )
    G = mx.fit(x, kernel, 2, key=KEY, method=method).measure
    assert_close(mixture_cdf(kernel, G, cuts), (x[:, None] <= cuts).mean(0), 1e-9)


@pytest.mark.parametrize("smoothness", [0.5, 0.75, 1.0, 1.5, 2.5, 10.0, 50.0])
def test_materns_kernel_is_bessels(smoothness, x64):
    r = np.logspace(-4, 1.2, 60)
    z = np.sqrt(2 * smoothness) * r
    expected = 2 * (z / 2) ** smoothness * special.kv(smoothness, z) / special.gamma(smoothness)
    found = jax.vmap(lambda r: rkhs.Matern(smoothness)(r, 0.0))(r)
    np.testing.assert_allclose(found[expected < 2], expected[expected < 2], atol=2e-5)


@pytest.mark.parametrize("name", quickly(["normal", "poisson"], "normal"))
def test_mmd_takes_a_sum_of_reproducing_kernels(name, x64):
    kernel, G = model(name)
    x = draw(kernel, G, 20)
    grid, cell = (
        (np.arange(60.0), 1) if kernel.discrete else np.linspace(-9, 10, 3801, retstep=True)
    )
    mass = np.exp(oracles.log_prob(kernel, G, grid)) * cell

    def smoothed(points):
        r = abs(points[:, None] - grid) / 1.5
        return (np.exp(-r) + 0.5 * np.exp(-0.5 * (r / 3) ** 2)) @ mass

    method = mx.MMD(1.5, rkhs=rkhs.Laplace() + 0.5 * rkhs.Gaussian(3))
    assert float(method.loss(kernel, G, x)) == pytest.approx(
        mass @ smoothed(grid) - 2 * smoothed(x).mean(), abs=3e-5
    )


@pytest.mark.parametrize(
    "method",
    [mx.KS(), mx.Hellinger(), mx.Sinkhorn(), mx.Moments("sup")],
    ids=["KS", "Hellinger", "Sinkhorn", "sup"],
)
@pytest.mark.slow
def test_a_distances_estimate_has_the_derivatives_of_finite_differences(method, x64):
    _, truth = model("location")
    x = normals((120, -1.5, 0.8), (120, 1.5, 0.8))

    def estimate(inputs):
        kernel = kernels.NormalLocation(inputs[0])
        fit = mx.fit(
            x + inputs[1] * np.sin(x), kernel, 2, init=truth, method=method, bounds=(-1.45, None)
        )
        return jnp.append(fit.measure.atoms[1], fit.objective)

    at, steps = np.array([0.8, 0.0]), 1e-5 * np.eye(2)
    estimate = jax.jit(estimate)
    differences = [(estimate(at + step) - estimate(at - step)) / 2e-5 for step in steps]
    np.testing.assert_allclose(jax.jacrev(estimate)(at).T, differences, 2e-3, 1e-6)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_spare_atom_of_ks_stays_near_the_rows(x64):
    kernel, truth = kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])

    def reach(key):
        x = mx.Mixture(kernel, truth).sample(key, 500)
        G = mx.fit(x, kernel, 3, key=jax.random.fold_in(key, 1), method=mx.KS()).measure
        return abs(G.atoms - (x.max() + x.min()) / 2).max() / jnp.ptp(x)

    # Some do go as far as they may.
    assert float(mx.replicate(reach, KEY, 200).max()) == pytest.approx(1.5)
