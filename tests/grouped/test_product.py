import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from real_data import FOLDER
from scipy import optimize, special, stats

import mixot as mx
from mixot import kernels
from mixot._grouping import lay_out
from mixot._intake import read_rows
from mixot.groups import Groups
from mixot.status import Status

KEY = jax.random.key(0)
NORMAL = kernels.Product(kernels.Normal())
LOCATION = kernels.Product(kernels.NormalLocation())


def ragged(sizes, seed=0, means=(-1.0, 1.0), deviations=(1.0, 1.5)):
    """Groups whose rows are shuffled together."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    atom = rng.integers(len(means), size=len(sizes))[labels]
    return Groups(rng.normal(np.take(means, atom), np.take(deviations, atom)), labels)


GROUPS = ragged([*np.random.default_rng(1).integers(1, 9, 59), 5000])


BOX = [(0.01, 0.99), (-9, 9), (-9, 9), (0.1, 9), (0.1, 9)]


def joint_logs(groups, weights, logs):
    """log p_j + Σ log f(x | θ_j) for each atom and group, from each atom's and row's log f."""
    sums = [np.bincount(groups.labels, row * groups.repeats, groups.count) for row in logs]
    return np.log(np.asarray(weights, float))[:, None] + sums


def normal_logs(groups, weights, mean, variance):
    mean, variance = (np.asarray(a, float)[:, None] for a in (mean, variance))
    return joint_logs(groups, weights, stats.norm.logpdf(groups.x, mean, variance**0.5))


def by_group(vector):
    weights = vector[0], 1 - vector[0]
    return special.logsumexp(normal_logs(GROUPS, weights, vector[1:3], vector[3:]), 0)


def vector_of(G):
    return np.r_[G.weights[0], G.atoms["mean"], G.atoms["variance"]].astype(float)


@pytest.fixture(scope="module")
def fitted():
    return mx.fit(GROUPS, NORMAL, 2, key=KEY)


@pytest.mark.parametrize("width", [None, 1, 3, 10_000])
@pytest.mark.parametrize("traced", [False, True])
def test_every_layout_sums_each_group(width, traced):
    rng = np.random.default_rng(0)
    labels, repeats, x = rng.choice([0, 1, 1, 1, 3], 40), rng.integers(0, 3, 40), rng.random(40)

    def sums(labels):
        grouping, cells = lay_out(labels, repeats * 1.0, 5, width)
        return grouping.total(x if cells is None else jnp.asarray(x)[cells])

    found = jax.jit(sums)(labels) if traced else jax.jit(lambda: sums(labels))()
    np.testing.assert_allclose(found, np.bincount(labels, x * repeats, 5), rtol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "columns", "covariates"),
    [
        (kernels.Exponential(), 1, 0),
        (kernels.Normal(), 1, 0),
        (kernels.MultivariateNormal("diag"), 2, 0),
        (kernels.MultivariateNormal(), 3, 0),
        (kernels.Regression(), 1, 2),
    ],
)
def test_condensed_groups_keep_their_likelihood_ratios(kernel, columns, covariates, x64):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), [1, 2, 5, 300])
    x = rng.exponential(size=(308, columns + covariates)).cumsum(1)
    known = {"covariates": x[:, columns:]} if covariates else None
    rows, _ = read_rows(Groups(x[:, :columns], labels), kernels.Product(kernel), known=known)
    kernel = kernels.Product(kernel).sized_for_rows(rows.x, rows.known)
    domain = kernel.domain(rows.x.shape[1:])

    @jax.jit
    def ratios(rows, free):
        atoms = jax.vmap(domain.atom_at)(free)
        both = rows, kernel.condensed(rows)
        return [jnp.diff(kernel.log_densities(atoms, r.x, r.known), axis=0) for r in both]

    np.testing.assert_allclose(*ratios(rows, rng.normal(size=(3, len(domain.marked("shared"))))))


def test_the_fit_maximises_the_likelihood_of_the_groups(fitted):
    start = [0.5, -1, 1, 1, 2.25]
    best = optimize.minimize(lambda v: -by_group(v).sum(), start, tol=1e-14, bounds=BOX)
    assert fitted.status == Status.CONVERGED
    assert fitted.n == 60
    np.testing.assert_allclose(vector_of(fitted.measure), best.x, atol=1e-3)
    np.testing.assert_allclose(fitted.log_likelihood, -best.fun, rtol=1e-6)


def test_one_long_group_does_not_pad_the_others(fitted):
    assert fitted.source.rows.x.size < 2 * len(GROUPS.x)


def test_standard_errors_are_the_sandwich_of_the_groups(fitted):
    at = vector_of(fitted.measure)

    def slopes(function, at):
        return np.array([(function(at + h) - function(at - h)) / 2e-4 for h in 1e-4 * np.eye(5)])

    scores = slopes(by_group, at)
    bread = np.linalg.inv(slopes(lambda v: slopes(by_group, v).sum(1), at))
    expected = np.diag(bread @ scores @ scores.T @ bread) ** 0.5
    np.testing.assert_allclose(vector_of(fitted.standard_errors), expected, rtol=0.02)


def test_a_mixture_answers_by_group(fitted):
    G = fitted.measure
    logs = normal_logs(GROUPS, G.weights, **G.atoms)
    np.testing.assert_allclose(fitted.mixture.log_prob(GROUPS), special.logsumexp(logs, 0), 1e-5)
    shares = special.softmax(logs, 0).T
    np.testing.assert_allclose(fitted.mixture.responsibilities(GROUPS), shares, atol=1e-5)


def test_a_row_of_nan_is_no_row_and_repeats_are_rows():
    mixture = mx.Mixture(kernels.Product(kernels.Poisson()), mx.MixingMeasure([0.4, 0.6], [0, 3]))
    table = mixture.log_prob([[2, 2, 5], [0, np.nan, np.nan], [np.nan] * 3])
    listed = mixture.log_prob(Groups([2, 5, 0, 99], [0, 0, 1, 2], repeats=[2, 1, 1, 0]))
    expected = np.log([0.6 * stats.poisson.pmf([2, 2, 5], 3).prod(), 0.4 + 0.6 * np.exp(-3), 1])
    np.testing.assert_allclose([table, listed], [expected] * 2, atol=1e-5)


def test_a_drawn_group_keeps_to_one_atom():
    mixture = mx.Mixture(LOCATION, mx.MixingMeasure([0.3, 0.7], [-50.0, 50.0]))
    table = np.asarray(mixture.sample(KEY, 2000, sizes=3))
    groups = mixture.sample(KEY, 2000, sizes=[1, 5] * 1000)
    assert table.shape == (2000, 3)
    assert np.isin((table > 0).mean(1), (0, 1)).all()
    assert np.isin(np.bincount(groups.labels, groups.x > 0) / groups.sizes, (0, 1)).all()
    assert (table > 0).mean() == pytest.approx(0.7, abs=0.04)
    assert table.var(1, ddof=1).mean() == pytest.approx(1, abs=0.1)


def largest_gradient(groups, fit, logs_at, grid):
    """n log max D over a grid, which is what any measure on it could gain."""
    G = jax.tree.map(lambda a: np.asarray(a, float), fit.measure)
    density = special.logsumexp(joint_logs(groups, G.weights, logs_at(G.atoms)), 0)
    np.testing.assert_allclose(fit.log_likelihood, density.sum(), rtol=1e-6)
    logs = logs_at(grid)
    heights = np.exp(joint_logs(groups, np.ones(len(logs)), logs) - density).mean(1)
    return groups.count * np.log(heights.max())


def test_the_npmle_of_normal_groups_leaves_nothing_to_gain():
    def logs_at(atoms):
        return stats.norm.logpdf(GROUPS.x, atoms[:, None])

    fit = mx.npmle(GROUPS, LOCATION)
    assert largest_gradient(GROUPS, fit, logs_at, np.linspace(-4, 4, 801)) < 2e-3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.fit(GROUPS, kernels.Normal(), 2, key=KEY), TypeError, "Product"),
        (lambda: mx.fit(GROUPS.x, NORMAL, 2, key=KEY), ValueError, r"\(m, N\)"),
        (lambda: mx.fit(GROUPS, NORMAL, 2, key=KEY, weights=GROUPS.x), ValueError, "60 groups"),
        (lambda: mx.fit(GROUPS, NORMAL, 2, key=KEY, method=mx.MMD()), NotImplementedError, "MLE"),
        (lambda: mx.fit([[1, 2], [3, np.inf]], NORMAL, 1, key=KEY), ValueError, "Row 3 is inf"),
        (
            lambda: mx.fit(GROUPS, NORMAL, 2, key=KEY, truncation=(0, 9)),
            NotImplementedError,
            "trun",
        ),
        (lambda: mx.npmle(GROUPS, NORMAL), ValueError, "two different values"),
        (lambda: kernels.Product(NORMAL), TypeError, "rows' kernel"),
        (lambda: kernels.Regression(NORMAL), TypeError, r"Product\(Regression"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_the_published_orthodontic_fit():
    if not FOLDER.exists():
        pytest.skip("The published data are absent.")
    cases = json.loads((FOLDER / "references.json").read_text())
    (case,) = (case for case in cases if case["family"] == "product_normal")
    frame = pd.read_csv(FOLDER / case["file"])
    groups = Groups(frame["distance"], frame[case["group_column"]])
    for seed in range(50):
        fit = mx.fit(groups, NORMAL, case["k"], key=jax.random.key(seed))
        assert fit.log_likelihood == pytest.approx(case["loglik"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_traced_groups_give_the_same_fit_and_a_bad_one_spoils_itself(fitted):
    def fit(labels):
        return mx.fit(Groups(GROUPS.x, labels, 60), NORMAL, 2, key=KEY)

    fits = jax.jit(jax.vmap(fit))(np.stack([GROUPS.labels, GROUPS.labels + 1]))
    assert fits.status.tolist() == [Status.CONVERGED, Status.INVALID_DATA]
    np.testing.assert_allclose(vector_of(fits[0].measure), vector_of(fitted.measure), atol=1e-4)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_derivatives_match_finite_differences(x64):
    groups = ragged([1, 2, 3, 4, 300] * 6)

    @jax.jit
    def estimate(x, weights):
        fit = mx.fit(Groups(x, groups.labels), NORMAL, 2, key=KEY, weights=weights)
        return fit.measure.atoms["variance"][0] + fit.measure.weights[0]

    rng = np.random.default_rng(0)
    at = groups.x, rng.uniform(1, 2, 30)
    move = [rng.normal(size=a.shape) for a in at]
    ends = [estimate(*(a + h * m for a, m in zip(at, move, strict=True))) for h in (1e-4, -1e-4)]
    slope = sum(g @ m for g, m in zip(jax.grad(estimate, (0, 1))(*at), move, strict=True))
    assert slope == pytest.approx(float(ends[0] - ends[1]) / 2e-4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_frequencies_are_repeated_groups_and_arrays_are_groups():
    table = np.random.default_rng(0).normal(np.repeat([[-1.0], [1.0]], 20, 0), size=(40, 5))
    weights = np.arange(40) % 3
    weighted = mx.fit(table, NORMAL, 2, key=KEY, weights=weights)
    rows = table.repeat(weights, 0)
    listed = mx.fit(Groups(rows.T.ravel(), np.tile(range(len(rows)), 5)), NORMAL, 2, key=KEY)
    np.testing.assert_allclose(vector_of(weighted.measure), vector_of(listed.measure), atol=1e-4)
    assert weighted.bic == pytest.approx(float(listed.bic), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["weighted", "parametric"])
def test_the_bootstrap_resamples_groups(kind):
    fit = mx.fit(ragged([2, 3, 40] * 100), NORMAL, 2, key=KEY)
    refits = mx.bootstrap(fit, KEY, 400, kind=kind)
    assert refits.converged.all()
    errors = [vector_of(found.standard_errors) for found in (refits, fit)]
    np.testing.assert_allclose(*errors, rtol=0.25)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("name", ["BIC", "ICL", "CrossValidation", "Bootstrap", "Dendrogram"])
def test_groups_reveal_atoms_that_single_rows_hide(name):
    groups = ragged([10, 20, 90] * 40, means=(-0.9, 0.0, 0.9), deviations=(1.0,) * 3)
    criterion = getattr(mx.order, name)()
    assert mx.select_order(groups, LOCATION, 4, key=KEY, criterion=criterion).k == 3


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("covariance", ["tied", "full"])
def test_em_weighs_each_group_by_its_rows(covariance, x64):
    """With atoms far apart the answer is the moments of each atom's rows."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(40), [50, 2] * 20)
    far = labels % 2 == 1
    x = rng.normal(size=(len(labels), 2)) * np.where(far, 3, 1)[:, None] + 60 * far[:, None]
    kernel = kernels.Product(kernels.MultivariateNormal(covariance))
    G = mx.fit(Groups(x, labels), kernel, 2, key=KEY).measure
    expected = [np.cov(x[own].T, ddof=0) for own in (~far, far)]
    if covariance == "tied":
        expected = [np.average(expected, 0, [50, 2])] * 2
    np.testing.assert_allclose(G.weights, 0.5, atol=1e-6)
    np.testing.assert_allclose(G.atoms["covariance"], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize(
    ("kernel", "atoms", "known"),
    [
        (kernels.Poisson(), [2.0, 4.0], None),
        (kernels.Binomial(), [0.3, 0.6], None),
        (kernels.Binomial(), [0.3, 0.4], "trials"),
        (kernels.Categorical(3), [[0.2, 0.2, 0.6], [0.5, 0.4, 0.1]], None),
        (kernels.Gamma(), {"shape": [2.0, 6.0], "rate": [1.0, 3.0]}, None),
        (kernels.LaplaceLocation(), [0.0, 1.0], None),
        (kernels.NormalLocation(), [[0.0, 0.0], [1.0, -1.0]], "scale"),
        (
            kernels.Regression(),
            {"intercept": [0.0, 0.0], "slopes": [[-0.7], [0.7]], "variance": [1.0, 1.0]},
            "covariates",
        ),
    ],
)
def test_other_kernels_reach_the_optimum_near_the_truth(kernel, atoms, known):
    rng, kernel = np.random.default_rng(0), kernels.Product(kernel)
    sizes = rng.choice([3, 10, 60], 300)
    values = (
        rng.normal(size=sizes.sum()) if known == "covariates" else rng.integers(1, 4, sizes.sum())
    )
    known = known and {known: values}
    truth = mx.Mixture(kernel, mx.MixingMeasure([0.4, 0.6], atoms))
    groups = truth.sample(KEY, 300, known, sizes=sizes)
    fit = mx.fit(groups, kernel, 2, key=KEY, known=known)
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.log_likelihood, fit.mixture.log_prob(groups, known).sum(), 1e-5)
    gain = fit.log_likelihood - truth.log_prob(groups, known).sum()
    assert 0 < 2 * gain < stats.chi2.ppf(0.9999, fit.parameter_count)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_the_npmle_of_other_kernels_leaves_nothing_to_gain():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(700), [*rng.integers(1, 6, 699), 3000])
    counts = Groups(rng.poisson(rng.gamma(3, size=700)[labels]), labels)
    fit = mx.npmle(counts, kernels.Product(kernels.Poisson()))

    def of_rates(rates):
        return stats.poisson.logpmf(counts.x, rates[:, None])

    assert largest_gradient(counts, fit, of_rates, np.linspace(0, 20, 2001)) < 2e-3

    groups = ragged([4, 7, 30] * 20)
    mean, variance = np.meshgrid(np.linspace(-4, 4, 81), np.geomspace(0.005, 20, 60))

    def of_normals(atoms):
        return stats.norm.logpdf(
            groups.x, atoms["mean"][:, None], atoms["variance"][:, None] ** 0.5
        )

    grid = {"mean": mean.ravel(), "variance": variance.ravel()}
    assert largest_gradient(groups, mx.npmle(groups, NORMAL), of_normals, grid) < 2e-3


@pytest.mark.slow
def test_documents_are_clustered_over_a_vocabulary():
    """Topics on long documents are told apart surely, so each atom is its documents' shares."""
    rng = np.random.default_rng(0)
    topics, own = rng.dirichlet(np.full(500, 0.1), 3), rng.integers(3, size=90)
    counts = rng.multinomial(rng.integers(60, 200, 90), topics[own])
    kernel, documents = kernels.Product(kernels.Categorical(500)), Groups.from_counts(counts)
    fit = mx.fit(documents, kernel, 3, key=KEY)
    found = np.asarray(fit.mixture.responsibilities(documents)).argmax(1)
    assert len(set(zip(found, own, strict=True))) == 3
    totals = np.array([counts[found == j].sum(0) for j in range(3)])
    np.testing.assert_allclose(fit.measure.atoms, totals / totals.sum(1)[:, None], atol=1e-5)

    one = mx.Mixture(kernel, mx.MixingMeasure([1.0], topics[:1])).sample(KEY, 1, sizes=50_000)
    shares = np.bincount(np.asarray(one[0], int), minlength=500) / 50_000
    np.testing.assert_allclose(shares, topics[0], atol=0.005)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_repeated_rows_and_groups_are_redrawn_one_by_one():
    """With one atom the error of a rate is that of all the rows' mean."""
    groups = Groups([1, 3, 2, 0, 4], [0, 0, 1, 2, 2], repeats=[20, 10, 5, 1, 14])
    fit = mx.fit(groups, kernels.Product(kernels.Poisson()), 1, key=KEY, weights=[2, 1, 3])
    refits = mx.bootstrap(fit, KEY, 1000, kind="parametric")
    np.testing.assert_allclose(fit.measure.atoms, 278 / 110, rtol=1e-5)
    np.testing.assert_allclose(refits.standard_errors.atoms, 278**0.5 / 110, rtol=0.08)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_trial_centres_reach_the_likelihood_that_flexmix_does():
    """The value is the best of 20 starts of flexmix 2.3-18, with `| centre`."""
    if not FOLDER.exists():
        pytest.skip("The published data are absent.")
    frame = pd.read_csv(FOLDER / "betablocker.csv")
    known = {"covariates": frame["treated"], "trials": frame["patients"]}
    kernel = kernels.Product(kernels.Regression(kernels.Binomial()))
    fit = mx.fit(Groups(frame["deaths"], frame["centre"]), kernel, 3, key=KEY, known=known)
    assert fit.log_likelihood == pytest.approx(-158.3095, abs=2e-3)
