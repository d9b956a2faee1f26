"""Data on which mixture software is known to go wrong."""

import jax
import numpy as np
import oracles
import pytest
from samples import KEY, assert_close, normals, quickly
from scipy import stats

import mixot as mx
from mixot import Status, kernels

NORMAL, LOCATION = kernels.Normal(), kernels.NormalLocation()
TWO_MODES = normals((100, 0, 1), (100, 5, 1))
PLANE = normals((100, [0, 0], 1), (100, [5, 3], [1, 2]))


def test_far_clusters_keep_their_variances(dtype):
    x = normals((100, 0, 1), (100, 9999, 1)).astype(dtype)
    fit = mx.fit(x, NORMAL, 2, key=KEY)
    assert fit.status == Status.CONVERGED
    assert_close(fit.measure.atoms["variance"], x.astype(float).reshape(2, -1).var(1), 1e-4)


def test_overlapping_clusters_are_followed_to_the_end(dtype):
    x = normals((180, 0, 1), (60, 1.5, 1.3))
    G = mx.fit(x, NORMAL, 2, key=KEY).measure
    start = oracles.as_float64((G.weights, G.atoms["mean"], G.atoms["variance"]))
    assert_close(G, oracles.plain_em(x, *start, steps=3000), 1e-3 if dtype is np.float32 else 1e-6)


@pytest.mark.parametrize("method", [mx.MLE(), mx.MMD()], ids=["MLE", "MMD"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e4), (-3, 0)])
def test_units_do_not_matter(method, scale, shift, dtype):
    plain = mx.fit(TWO_MODES, NORMAL, 2, key=KEY, method=method)
    moved = mx.fit(TWO_MODES * scale + shift, NORMAL, 2, key=KEY, method=method)
    G = jax.tree.map(lambda a: a[:: int(np.sign(scale))], oracles.as_float64(moved.measure))
    atoms = {"mean": (G.atoms["mean"] - shift) / scale, "variance": G.atoms["variance"] / scale**2}
    assert_close((G.weights, atoms), plain.measure, 1e-3 if dtype is np.float32 else 1e-6)
    expected = float(plain.log_likelihood) - 200 * np.log(abs(scale))
    assert moved.log_likelihood == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("structure", quickly(["full", "tied", "diag"], "full"))
def test_a_column_may_be_rescaled_or_moved(structure):
    def fitted(x):
        G = mx.fit(x, kernels.MultivariateNormal(structure), 2, key=KEY).measure
        return np.asarray(G.weights), np.asarray(G.atoms["mean"])

    expected = fitted(PLANE)
    for scale in ([1, 1e-8], [1e8, 1]):
        weights, means = fitted(PLANE * scale)
        assert_close((weights, means / scale), expected, 1e-4)
    weights, means = fitted(PLANE[:, ::-1])
    assert_close((weights, means[:, ::-1]), expected, 1e-4)


def test_timestamps_need_float64():
    x = 1.7e9 + 10 * TWO_MODES
    with pytest.raises(ValueError, match="jax_enable_x64"):
        mx.fit(x, NORMAL, 2, key=KEY)
    with jax.enable_x64(True):
        fits = [mx.fit(data, NORMAL, 2, key=KEY).measure.weights for data in (x, TWO_MODES)]
    assert_close(*fits, 1e-6)


def test_a_far_block_of_ties_is_kept_at_the_floor(dtype):
    fit = mx.fit(np.append(normals((200, 0, 1)), [10] * 20), NORMAL, 2, key=KEY)
    assert fit.converged and fit.status == Status.AT_FLOOR and "floor" in fit.message
    assert fit.measure.weights[1] == pytest.approx(1 / 11, rel=1e-5)
    assert fit.measure.atoms["mean"][1] == pytest.approx(10)
    assert np.isfinite(fit.log_likelihood)


def test_a_floor_is_wider_than_the_rounding_of_its_mean():
    x = np.append(normals((200, 0, 1)), [1000.1] * 20)
    fit = mx.fit(x, NORMAL, 2, key=KEY)
    assert fit.log_likelihood == pytest.approx(
        oracles.log_likelihood(NORMAL, fit.measure, x), abs=3
    )


def test_a_value_tied_by_rounding_is_not_an_atom():
    fit = mx.fit(TWO_MODES.round(), NORMAL, 2, key=KEY)
    assert fit.status == Status.CONVERGED and fit.measure.atoms["variance"].min() > 0.5


def test_a_narrow_cluster_of_distinct_rows_is_an_atom():
    fit = mx.fit(normals((180, 0, 1), (60, 0.5, 0.003)), NORMAL, 2, key=KEY)
    assert fit.status == Status.CONVERGED
    assert fit.measure.atoms["variance"].min() ** 0.5 == pytest.approx(0.003, rel=0.3)


def test_every_key_gives_the_same_fit(dtype):
    first = mx.fit(TWO_MODES, NORMAL, 2, key=KEY).measure
    for seed in range(1, 50):
        assert_close(
            mx.fit(TWO_MODES, NORMAL, 2, key=jax.random.PRNGKey(seed)).measure, first, 1e-4
        )


def test_the_report_belongs_to_the_winning_start():
    x = np.random.default_rng(0).uniform(size=200)
    fit = mx.fit(x, NORMAL, 5, key=KEY, starts=10)
    total = oracles.log_likelihood(NORMAL, fit.measure, x)
    assert fit.converged and fit.starts == 10
    assert (fit.log_likelihood, -200 * fit.objective) == pytest.approx((total, total), abs=1e-3)
    assert fit.bic == pytest.approx(14 * np.log(200) - 2 * total, abs=1e-2)


@pytest.mark.parametrize("method", [mx.MLE(), mx.MMD()], ids=["MLE", "MMD"])
def test_a_weight_of_zero_is_checked_for_optimality(method):
    init = mx.MixingMeasure([0, 1], [-3, 3])
    fit = mx.fit([-3, 3], LOCATION, 2, init=init, method=method)
    np.testing.assert_allclose(fit.measure.weights, 0.5, atol=1e-5)


@pytest.mark.parametrize("x", [TWO_MODES, PLANE], ids=["line", "plane"])
def test_a_start_with_coincident_atoms_is_not_mistaken_for_an_optimum(x):
    init = mx.MixingMeasure([0.5, 0.5], [x.mean(0)] * 2)
    best = float(mx.fit(x, LOCATION, 2, key=KEY).log_likelihood)
    assert mx.fit(x, LOCATION, 2, init=init).log_likelihood == pytest.approx(best, abs=1e-2)


def test_spare_atoms_are_reported_as_empty(dtype):
    fit = mx.fit([0] * 50 + [6] * 50, kernels.Binomial(6), 4, key=KEY)
    assert fit.converged and fit.measure.order == 2
    np.testing.assert_allclose(fit.measure.weights, [0.5, 0.5, 0, 0], atol=1e-5)
    np.testing.assert_array_equal(fit.measure.atoms[:2], [0, 1])


def test_truncation_recovers_the_populations_weights(x64):
    x = normals((20_000, 0, 1), (20_000, 3, 1))
    x = x[x > 1]
    fit = mx.fit(x, LOCATION, 2, key=KEY, truncation=(1, None))
    weights, atoms = oracles.as_float64((fit.measure.weights, fit.measure.atoms))
    np.testing.assert_allclose(weights, 0.5, atol=0.1)

    def loss(p):
        shares = np.array([p[0], 1 - p[0]])
        density = stats.norm.pdf(x[:, None], p[1:]) @ shares
        return -np.log(density / (stats.norm.sf(1, p[1:]) @ shares)).mean()

    own = mx.MLE().loss(LOCATION, fit.measure, x, truncation=(1, None))
    assert own == pytest.approx(loss([weights[0], *atoms]), abs=1e-10)
    assert fit.objective == pytest.approx(oracles.polish(loss, [weights[0], *atoms]).fun, abs=1e-10)


@pytest.mark.parametrize(
    "method", [mx.MLE(), mx.MMD(), mx.Moments()], ids=["MLE", "MMD", "Moments"]
)
def test_weights_are_repeated_rows(method):
    counts = np.random.default_rng(0).multinomial(220, np.full(160, 1 / 160))
    x = np.where(counts > 0, TWO_MODES[20:180], 99)
    x, counts = np.append(x, TWO_MODES[:20]), np.append(counts, np.ones(20, int))
    weighted = mx.fit(x, LOCATION, 2, key=KEY, method=method, weights=counts)
    repeated = mx.fit(np.repeat(x, counts), LOCATION, 2, key=KEY, method=method)
    assert_close((weighted.measure, weighted.bic), (repeated.measure, repeated.bic), 1e-4)


@pytest.mark.parametrize("structure", quickly(["full", "diag"], "full"))
def test_missing_cells_are_marginalised(structure, x64):
    x, kernel = PLANE.copy(), kernels.MultivariateNormal(structure)
    x[::5, 0], x[1::7, 1] = np.nan, np.nan
    empty = np.isnan(x).all(1)
    fit = mx.fit(x, kernel, 2, key=KEY)
    assert empty.any() and fit.n == 200 - empty.sum()

    def total(G):
        G = oracles.as_float64(G)
        laws = list(zip(G.weights, G.atoms["mean"], oracles.full_covariances(G.atoms), strict=True))
        value = 0.0
        for seen in ([True, True], [True, False], [False, True]):
            rows = x[(np.isfinite(x) == seen).all(1)][:, seen]
            density = sum(
                w * stats.multivariate_normal(m[seen], c[seen][:, seen]).pdf(rows)
                for w, m, c in laws
            )
            value += np.log(density).sum()
        return value

    assert fit.log_likelihood == pytest.approx(total(fit.measure))
    oracles.assert_local_minimum(lambda G: -total(G), fit.measure)


@pytest.mark.parametrize("weight", [1 / 200, 1e-9])
def test_weights_that_were_scaled_down_give_the_same_fit(weight):
    plain, scaled = (
        mx.fit(TWO_MODES, NORMAL, 2, key=KEY, weights=w) for w in (None, [weight] * 200)
    )
    assert scaled.status == Status.CONVERGED
    assert_close(scaled.measure, plain.measure, 1e-4)


def test_exact_rows_do_not_let_a_needle_win():
    for seed in range(10):
        x = normals((100, 0, 1), (60, 3, 1), seed=seed)
        fit = mx.fit(x, NORMAL, 3, key=KEY, known={"scale": np.zeros(160)})
        assert fit.log_likelihood == pytest.approx(
            oracles.log_likelihood(NORMAL, fit.measure, x), abs=0.01
        )
        assert not ((fit.measure.weights * 160 < 4) & (fit.measure.atoms["variance"] < 1e-3)).any()


def test_truncation_far_in_a_tail():
    excess = np.random.default_rng(0).exponential(size=200)
    for lower in (0, 50, 200):
        fit = mx.fit(lower + excess, kernels.Exponential(), 1, key=KEY, truncation=(lower, None))
        assert fit.measure.atoms[0] == pytest.approx(1 / excess.mean(), rel=2e-3)


def test_one_row_and_constant_data_have_their_answer():
    assert mx.fit([3.5], LOCATION, 1, key=KEY).measure.atoms[0] == 3.5
    fit = mx.fit(np.full(200, 7.0), NORMAL, 2, key=KEY)
    assert fit.status == Status.AT_FLOOR and fit.measure.order == 1
    assert fit.measure.atoms["mean"][0] == 7


@pytest.mark.parametrize(
    "second", [np.full(200, 3.0), 2 * TWO_MODES + 1], ids=["constant", "collinear"]
)
def test_a_redundant_column_leaves_the_clusters_alone(second, dtype):
    fit = mx.fit(np.c_[TWO_MODES, second], kernels.MultivariateNormal(), 2, key=KEY)
    alone = mx.fit(TWO_MODES, NORMAL, 2, key=KEY).measure
    assert fit.status == Status.AT_FLOOR
    assert_close(
        (fit.measure.weights, fit.measure.atoms["mean"][:, 0]),
        (alone.weights, alone.atoms["mean"]),
        0.02,
    )


def test_an_infinite_error_carries_no_information_and_a_zero_one_is_exact():
    errors = np.tile([0.0, 0.5, 1.0, np.inf], 50)
    x = np.where(errors == np.inf, 1e6, TWO_MODES)
    fit = mx.fit(x, NORMAL, 2, key=KEY, known={"scale": errors})
    kept = errors < np.inf
    expected = oracles.log_likelihood(NORMAL, fit.measure, x[kept], known={"scale": errors[kept]})
    assert fit.n == 150 and fit.log_likelihood == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="known"):
        fit.mixture.log_prob(x)


def test_precise_rows_beside_vague_ones_and_an_outlier(dtype):
    x = np.append(normals((40, 0.015, 8e-5), (100, 3, 1)), 1e3)
    known = {"scale": np.where(np.arange(141) < 40, 8e-5, 1)}
    fit = mx.fit(x, LOCATION, 3, key=KEY, known=known)
    assert fit.converged
    np.testing.assert_allclose(fit.measure.atoms[::2], [x[:40].mean(), 1e3], rtol=1e-4)
    expected = oracles.log_likelihood(LOCATION, fit.measure, x, known=known)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("columns", quickly([1, 3], 3))
def test_a_summary_does_not_lose_a_small_far_cluster(columns):
    x = normals(
        *[(n, np.full(columns, mean), 1) for n, mean in [(20_000, 0), (20_000, 3), (30, 40)]]
    )
    kernel = NORMAL if columns == 1 else kernels.MultivariateNormal()
    fit = mx.fit(x, kernel, 3, key=KEY)
    assert fit.status == Status.CONVERGED
    assert fit.measure.weights[2] * len(x) == pytest.approx(30, rel=1e-3)
    assert fit.log_likelihood == pytest.approx(
        oracles.log_likelihood(kernel, fit.measure, x.squeeze()), rel=3e-6
    )


@pytest.mark.slow
def test_a_singular_fit_of_a_billion_rows_does_not_stop_early(x64):
    """With exactly the expected counts, the truth is the optimum."""
    edges = np.r_[0, np.linspace(0.2, 4.5, 31) ** 2, np.inf]
    masses = np.diff(stats.gamma.cdf(edges, 2) + stats.gamma.cdf(edges, 3)) / 2
    bins = mx.Intervals(edges[:-1], edges[1:])
    fit = mx.fit(bins, kernels.Gamma(), 2, key=KEY, weights=1e9 * masses)
    assert fit.log_likelihood > 1e9 * masses @ np.log(masses) - 0.01
