import shutil
import subprocess

import jax
import numpy as np
import pandas as pd
import pytest
from npmle_oracles import assert_optimal, highest_gradient, log_density
from real_data import FOLDER
from samples import draw, known_for, model
from scipy import optimize, special, stats

import mixot as mx
from mixot import kernels

slow = pytest.mark.slow
NORMAL = kernels.NormalLocation()


def effects(rng, shape):
    return 2 * rng.normal(size=shape) * (rng.random(shape) < 0.5)


def noisy(n, seed=0, errors=1.0):
    rng = np.random.default_rng(seed)
    return effects(rng, n) + errors * rng.normal(size=n)


def normal_law(errors=1.0):
    return lambda x, atoms: stats.norm.logpdf(x, atoms, errors)


def around(x, errors=1.0):
    return x + np.linspace(-2, 2, 21)[:, None] * errors


# The kernel, SciPy's law of a row given its atom, and the atom for a real effect.
LINES = {
    "normal": (kernels.NormalLocation(0.7), lambda a: stats.norm(a, 0.7), lambda t: t),
    "laplace": (kernels.LaplaceLocation(0.7), lambda a: stats.laplace(a, 0.7), lambda t: t),
    "poisson": (kernels.Poisson(), stats.poisson, np.square),
    "cauchy": (kernels.Cauchy(0.5), lambda a: stats.cauchy(a, 0.5), lambda t: t),
    "binomial": (kernels.Binomial(20), lambda a: stats.binom(20, a), special.expit),
    "exponential": (kernels.Exponential(), lambda a: stats.expon(0, 1 / a), np.exp),
    "gamma": (kernels.Gamma(3.0), lambda a: stats.gamma(3, 0, 1 / a), np.exp),
    "negative": (kernels.NegativeBinomial(4.0), lambda a: stats.nbinom(4, 4 / (4 + a)), np.square),
    "student": (kernels.StudentT(4.0, 0.5), lambda a: stats.t(4, a, 0.5), lambda t: t),
    "log-normal": (
        kernels.LogNormal(0.25),
        lambda a: stats.lognorm(0.5, 0, np.exp(a)),
        lambda t: t,
    ),
    "weibull": (kernels.Weibull(2.5), lambda a: stats.weibull_min(2.5, 0, a), np.exp),
    "von mises": (kernels.VonMises(9.0), lambda a: stats.vonmises(9, a), lambda t: t + 3),
}


def line_case(name, n=300):
    kernel, family, atom_of = LINES[name]
    rng = np.random.default_rng(1)
    x = family(atom_of(effects(rng, n))).rvs(random_state=rng).astype(float)

    def law(x, atoms):
        return family(atoms).logpmf(x) if kernel.discrete else family(atoms).logpdf(x)

    grid = atom_of(np.linspace(-14, 14, 4001))
    return kernel, x, law, np.r_[grid, x] if name in ("laplace", "cauchy", "student") else grid


QUICK_LINES = [n if i < 4 else pytest.param(n, marks=slow) for i, n in enumerate(LINES)]


@pytest.mark.parametrize("name", QUICK_LINES)
def test_the_gap_bounds_what_brute_force_finds(name, x64):
    kernel, x, law, grid = line_case(name)
    assert_optimal(law, mx.npmle(x, kernel), x, grid)


@pytest.mark.parametrize("name", QUICK_LINES)
def test_the_gap_is_true_and_tight_far_from_the_optimum(name, x64):
    kernel, x, law, grid = line_case(name)
    rough, best = mx.npmle(x, kernel, tolerance=60), mx.npmle(x, kernel)
    found = len(x) * np.log(highest_gradient(law, x, log_density(law, rough, x), grid))
    assert best.log_likelihood - rough.log_likelihood <= rough.gap
    assert found <= rough.gap <= 1.05 * found + 60 / 4


def test_two_rows_have_a_closed_form(x64):
    # Within two standard deviations they share one atom. Beyond, the atoms solve θ = a tanh(aθ).
    np.testing.assert_allclose(mx.npmle([-0.9, 0.9], NORMAL).measure.atoms, [0], atol=1e-3)
    root = optimize.brentq(lambda t: t - 1.5 * np.tanh(1.5 * t), 0.1, 2)
    measure = mx.npmle([-1.5, 1.5], NORMAL, tolerance=1e-8).measure
    np.testing.assert_allclose(measure.atoms, [-root, root], atol=1e-4)
    np.testing.assert_allclose(measure.weights, [0.5, 0.5], atol=1e-4)


def test_one_value_is_one_atom():
    for x, kernel in [([3.0], NORMAL), ([3.0] * 5, NORMAL), ([0, 0, 0], kernels.Poisson())]:
        fit = mx.npmle(x, kernel)
        np.testing.assert_array_equal(fit.measure.atoms, x[:1])
        assert fit.gap < 1e-3


def hard_errors(name):
    rng = np.random.default_rng(2)
    if name == "outlier":
        return np.r_[noisy(300), 1e5], np.ones(301)
    if name == "four orders":
        errors = 10 ** rng.uniform(-3, 1, 400)
        return noisy(400, errors=errors), errors
    errors = np.r_[np.full(40, 8e-5), np.ones(200)]
    return np.r_[0.015 + 8e-5 * rng.normal(size=40), noisy(200)], errors


@pytest.mark.parametrize("name", ["outlier", "four orders", "precise cluster"])
def test_hard_known_errors(name, x64):
    x, errors = hard_errors(name)
    fit = mx.npmle(x, NORMAL, known={"scale": errors})
    assert_optimal(normal_law(errors), fit, x, around(x, errors))
    with jax.enable_x64(False):
        rounded = mx.npmle(x, NORMAL, known={"scale": errors})
    lost = float(fit.log_likelihood) - log_density(normal_law(errors), rounded, x).sum()
    assert rounded.measure.atoms.dtype == np.float32 and lost <= float(rounded.gap) < 0.01


@pytest.mark.parametrize("unequal", [False, pytest.param(True, marks=slow)])
def test_the_gap_of_a_large_sample_is_that_of_all_its_rows(unequal, x64):
    errors = np.random.default_rng(3).uniform(0.5, 2, 20_000) if unequal else 1.0
    x = noisy(20_000, errors=errors)
    fit = mx.npmle(x, NORMAL, known={"scale": errors} if unequal else None)
    assert_optimal(normal_law(errors), fit, x, np.linspace(x.min(), x.max(), 500))


@pytest.mark.parametrize("scale, shift", [(1e-8, 0), (1e8, 0), (1, 1e4)])
def test_units_do_not_matter(scale, shift, dtype):
    x = noisy(300)
    plain, moved = mx.npmle(x, NORMAL), mx.npmle(scale * x + shift, kernels.NormalLocation(scale))
    back = mx.MixingMeasure(
        moved.measure.weights, (np.float64(moved.measure.atoms) - shift) / scale
    )
    assert moved.gap < 0.01 and mx.wasserstein(plain.measure, back) < 0.01


def test_weights_are_frequencies(x64):
    x, weights = np.array([0.0, 1, 5, 99]), np.array([3, 1, 2, 0])
    fit, repeated = mx.npmle(x, NORMAL, weights=weights), mx.npmle(x.repeat(weights), NORMAL)
    np.testing.assert_allclose(fit.log_likelihood, repeated.log_likelihood, atol=1e-3)
    assert fit.n == 6 and fit.measure.atoms.max() < 6


def test_rows_without_information_change_nothing(x64):
    x, errors = noisy(50), np.r_[np.ones(49), np.inf]
    fit = mx.npmle(x, NORMAL, known={"scale": errors})
    np.testing.assert_allclose(
        fit.log_likelihood, mx.npmle(x[:49], NORMAL).log_likelihood, atol=1e-3
    )


@slow
def test_rows_of_no_trials_change_nothing(x64):
    fit = mx.npmle([0, 1, 9], kernels.Binomial(), known={"trials": [0, 10, 10]})
    plain = mx.npmle([1, 9], kernels.Binomial(10))
    np.testing.assert_allclose(fit.log_likelihood, plain.log_likelihood, atol=1e-3)


def test_bad_input_is_refused_with_its_cause():
    x = noisy(100)
    for kernel in (kernels.Normal(), kernels.MultivariateNormal(), kernels.Gamma()):
        with pytest.raises(ValueError, match="unbounded"):
            mx.npmle(abs(x), kernel)
    with pytest.raises(ValueError, match="Use NormalLocation"):
        mx.npmle(x, kernels.Normal(), known={"scale": 1.0})
    with pytest.raises(ValueError, match="no bound"):
        mx.npmle([0.0, 1.0], kernels.Exponential())
    with pytest.raises(ValueError, match="positive"):
        mx.npmle([0.0, 1.0], NORMAL, known={"scale": [0, 1]})
    with pytest.raises(ValueError, match="Row 1"):
        mx.npmle([0.0, np.nan], NORMAL)
    with pytest.raises(ValueError, match="at most 10 dimensions"):
        mx.npmle(np.eye(20), NORMAL)
    with pytest.raises(ValueError, match="max_atoms = 10 "):
        mx.npmle(100 * x, NORMAL, max_atoms=10)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        mx.npmle(1.7e9 + 10 * x, kernels.NormalLocation(10))
    with pytest.raises(NotImplementedError, match="no derivatives"):
        jax.grad(lambda x: mx.npmle(x, NORMAL).log_likelihood)(x)


def test_under_vmap_one_bad_member_spoils_only_itself(dtype):
    sets = np.stack([noisy(200, seed) for seed in range(3)]).astype(dtype)
    sets[1, 7] = np.nan
    fits = jax.jit(jax.vmap(lambda x: mx.npmle(x, NORMAL)))(sets)
    assert fits.status.tolist() == [0, mx.Status.INVALID_DATA, 0]
    assert np.isnan(fits.measure.weights[1]).all()
    alone = mx.npmle(sets[2], NORMAL)
    assert fits.measure.order[2] == alone.measure.k
    np.testing.assert_allclose(fits.measure.atoms[2, : alone.measure.k], alone.measure.atoms, 1e-5)


def assert_no_higher_peak(logs_at, fit, starts):
    """SciPy's climbs from many starts find no more than the gap. `logs_at` takes one atom."""
    atoms = jax.vmap(fit.measure.domain.flatten)(fit.measure.atoms)
    table = np.array([logs_at(atom) for atom in np.asarray(atoms)])
    logs = special.logsumexp(table, 0, b=np.asarray(fit.measure.weights)[:, None])
    np.testing.assert_allclose(fit.log_likelihood, logs.sum(), 1e-9)
    climbs = [optimize.minimize(lambda a: -special.logsumexp(logs_at(a) - logs), s) for s in starts]
    highest = -min(climb.fun for climb in climbs) - np.log(len(logs))
    assert fit.gap < 0.01 and len(logs) * highest < fit.gap + 1e-3


@pytest.mark.parametrize("d", [2, pytest.param(5, marks=slow)])
def test_several_columns(d, x64):
    x = noisy((250, d))
    fit = mx.npmle(x, NORMAL)
    assert_no_higher_peak(lambda atom: stats.norm.logpdf(x, atom).sum(1), fit, x[:40])


@pytest.mark.parametrize("unequal", [False, pytest.param(True, marks=slow)])
def test_the_gap_of_laplace_noise_in_the_plane_is_the_highest_corner(unequal, x64):
    rng = np.random.default_rng(6)
    errors = np.exp(unequal * rng.uniform(-1, 1, (200, 2)))
    x = effects(rng, (200, 2)) + errors * rng.laplace(size=(200, 2))
    fit = mx.npmle(x, kernels.LaplaceLocation(), known={"scale": errors} if unequal else None)
    atoms = np.asarray(fit.measure.atoms)[:, None]
    density = np.asarray(fit.measure.weights) @ stats.laplace.pdf(x, atoms, errors).prod(2)
    # D is convex between the rows' values in each column, so this grid holds its maximum.
    first, second = (stats.laplace.pdf(x[:, j], x[:, j, None], errors[:, j]) for j in (0, 1))
    found = 200 * np.log(np.max(first / density @ second.T) / 200)
    assert found - 1e-8 <= fit.gap < 0.01


@slow
@pytest.mark.parametrize(
    "name", ["ghs", "negative binomial", "bernoulli", "multinomial", "poisson regression"]
)
def test_no_finite_fit_beats_it_by_more_than_the_gap(name, x64):
    kernel, truth = model(name)
    known = known_for(kernel, 240)
    x = draw(kernel, truth, known=known)
    fit = mx.npmle(x, kernel, known=known)
    finite = mx.fit(x, kernel, 5, key=jax.random.key(0), known=known)
    assert fit.gap < 0.01 and finite.log_likelihood <= fit.log_likelihood + fit.gap + 1e-6
    np.testing.assert_allclose(fit.mixture.log_prob(x, known=known).sum(), fit.log_likelihood)


@slow
def test_censored_rows(x64):
    rng = np.random.default_rng(7)
    times = np.minimum(rng.exponential(rng.choice([0.3, 5], 300)), 5)
    fit = mx.npmle(mx.Intervals(times, np.where(times < 5, times, np.inf)), kernels.Exponential())

    def law(x, rates):
        return (x < 5) * np.log(rates) - rates * x

    assert_optimal(law, fit, times, np.geomspace(1e-6, 1e4, 2000))


@slow
def test_missing_cells_are_marginalised(x64):
    x = noisy((200, 2))
    x[:50, 0] = np.nan
    fit = mx.npmle(x, NORMAL)
    assert_no_higher_peak(lambda atom: np.nansum(stats.norm.logpdf(x, atom), 1), fit, x[-30:])


def test_a_covariance_for_each_row(x64):
    rng = np.random.default_rng(4)
    factors = 0.7 * np.eye(2) + 0.3 * rng.normal(size=(200, 2, 2))
    covariances, truth = factors @ factors.mT + 0.01 * np.eye(2), rng.choice([-2.0, 2], (200, 2))
    x = truth + np.einsum("nij,nj->ni", np.linalg.cholesky(covariances), rng.normal(size=(200, 2)))
    known = {"covariance": covariances}
    precisions, constants = (
        np.linalg.inv(covariances),
        np.linalg.slogdet(2 * np.pi * covariances)[1],
    )

    def logs_at(atom):
        return -(np.einsum("ni,nij,nj->n", x - atom, precisions, x - atom) + constants) / 2

    fit = mx.npmle(x, NORMAL, known=known)
    assert_no_higher_peak(logs_at, fit, x[:40])
    np.testing.assert_allclose(fit.mixture.log_prob(x, known=known).sum(), fit.log_likelihood)
    denoised = mx.empirical_bayes(fit, x, known=known).mean
    assert np.mean((denoised - truth) ** 2) < 0.5 * np.mean((x - truth) ** 2)
    with pytest.raises(ValueError, match="covariance"):
        fit.mixture.log_prob(x)
    covariances[3] = [[1, 2], [2, 1]]
    with pytest.raises(ValueError, match=r"positive definite\. Row 3"):
        mx.npmle(x, NORMAL, known=known)


@slow
def test_a_kernel_of_the_user_finds_what_the_built_in_one_does(x64):
    x = noisy(300)
    own = kernels.Custom(mx.domains.Real(), lambda x, atom: jax.scipy.stats.norm.logpdf(x, atom))
    fit = mx.npmle(x, own)
    np.testing.assert_allclose(fit.log_likelihood, mx.npmle(x, NORMAL).log_likelihood, atol=2e-3)


@slow
@pytest.mark.parametrize("name", ["normal", "laplace"])
def test_deconvolution_improves_with_the_sample(name):
    kernel, family, _ = LINES[name]
    rng, errors = np.random.default_rng(5), []
    for n in (100, 10_000):
        x = family(rng.uniform(-3, 3, (4, n))).rvs(random_state=rng)
        measures = [mx.npmle(row, kernel).measure for row in x]
        grid = np.linspace(-3, 3, 2000)
        errors.append([stats.wasserstein_distance(G.atoms, grid, G.weights) for G in measures])
    assert np.mean(errors[1]) < 0.7 * np.mean(errors[0])


def real_case(name):
    if not (FOLDER / f"{name}.csv").exists():
        pytest.skip("The published data sets are not beside this checkout.")
    x, second, *_ = pd.read_csv(FOLDER / f"{name}.csv").to_numpy(float).T[int(name == "bcg") :]
    rates, chances = (0, x.max()), (0, 1)
    return x, *{
        "thai_illness": (kernels.Poisson(), stats.poisson.logpmf, rates, second, None),
        "death_notices": (kernels.Poisson(), stats.poisson.logpmf, rates, second, None),
        "saxony": (
            kernels.Binomial(12),
            lambda x, p: stats.binom.logpmf(x, 12, p),
            chances,
            second,
            None,
        ),
        "betablocker": (
            kernels.Binomial(),
            lambda x, p: stats.binom.logpmf(x, second, p),
            (0, (x / np.maximum(second, 1)).max()),
            None,
            {"trials": second},
        ),
        "bcg": (NORMAL, normal_law(second), (x.min(), x.max()), None, {"scale": second}),
    }[name]


def mixsqp(logs, weights, folder):
    """The log-likelihood that mixsqp reaches, given each row's log density on a grid."""
    top = logs.max(0)
    np.savetxt(folder / "table", np.c_[weights, np.exp(logs - top).T])
    script = """
        table <- as.matrix(read.table("table")); L <- table[, -1]; L <- L[, colSums(L) > 0]
        fit <- mixsqp::mixsqp(L, table[, 1], control = list(verbose = FALSE))
        cat(format(sum(table[, 1] * log(L %*% fit$x)), digits = 15))
    """
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed.")
    return float(subprocess.check_output(["Rscript", "-e", script], cwd=folder)) + weights @ top


@slow
@pytest.mark.parametrize(
    "name",
    ["thai_illness", "death_notices", "saxony", "betablocker", "bcg", "outlier", "four orders"],
)
def test_the_likelihood_is_at_least_mixsqps(name, x64, tmp_path):
    if name in ("outlier", "four orders"):
        x, errors = hard_errors(name)
        kernel, law, ends = NORMAL, normal_law(errors), (x.min(), x.max())
        weights, known = None, {"scale": errors}
    else:
        x, kernel, law, ends, weights, known = real_case(name)
    fit = mx.npmle(x, kernel, weights=weights, known=known)
    assert_optimal(law, fit, x, np.linspace(*ends, 5000), weights)
    counts = np.ones(len(x)) if weights is None else weights
    assert fit.log_likelihood >= mixsqp(law(x, np.linspace(*ends, 300)[:, None]), counts, tmp_path)


@pytest.mark.slow
def test_a_users_kernel_that_collapses_is_refused():
    def log_density(x, atom):
        return jax.scipy.stats.norm.logpdf(x, atom[0], jax.numpy.exp(atom[1]))

    kernel = mx.kernels.Custom(mx.domains.Real((2,)), log_density)
    with pytest.raises(ValueError, match="unbounded"):
        mx.npmle(np.random.default_rng(0).normal(size=30), kernel)
