import jax
import numpy as np
import oracles
import pytest
from samples import KEY, assert_close, draw, model, normals, quickly
from scipy import stats

import mixot as mx
from mixot import kernels

NORMAL = kernels.Normal()
X = normals((140, 1.6, 0.5), (100, 4.1, 0.8))
METHODS = {"MLE": mx.MLE(), "MMD": mx.MMD(), "Moments": mx.Moments()}


def normal_loss(p):
    G = mx.MixingMeasure([p[0], 1 - p[0]], {"mean": p[1:3], "variance": p[3:]})
    return -oracles.log_prob(NORMAL, G, X).mean()


def test_fixed_values_come_back_exactly_and_are_not_counted(dtype):
    fit = mx.fit(X, NORMAL, 2, key=KEY, fixed={"mean": [4, 1.5]})
    np.testing.assert_array_equal(fit.measure.atoms["mean"], [4, 1.5])
    assert fit.parameter_count == 3
    with jax.enable_x64(True):
        best = oracles.polish(lambda p: normal_loss([p[0], 4, 1.5, *p[1:]]), [0.4, 0.6, 0.3])
    assert_close(
        [fit.measure.weights[0], fit.measure.atoms["variance"]], [best.x[0], best.x[1:]], 1e-4
    )


@pytest.mark.parametrize("means", [[4, np.nan], [np.nan, 4], [np.nan, 1.5]])
def test_the_search_finds_which_cluster_a_fixed_atom_holds(means):
    for seed in range(10):
        fit = mx.fit(X, NORMAL, 2, key=jax.random.PRNGKey(seed), fixed={"mean": means})
        np.testing.assert_allclose(np.sort(fit.measure.atoms["mean"]), [1.6, 4.1], atol=0.5)
        assert fit.parameter_count == 4


def test_an_optimum_on_its_bounds_has_converged(x64):
    bounds = {"mean": (2.0, None), "variance": (None, 0.5)}
    fit = mx.fit(X, NORMAL, 2, key=KEY, bounds=bounds, min_weight=0.45)
    box = [(0.45, 0.55), (2, 9), (2, 9), (0.01, 0.5), (0.01, 0.5)]
    assert fit.status == mx.Status.CONVERGED
    assert fit.measure.atoms["mean"][0] == 2 and fit.measure.weights[1] == pytest.approx(0.45)
    best = oracles.polish(normal_loss, [0.5, 2.2, 4, 0.4, 0.4], box).fun
    assert best - 1e-6 < fit.objective < best + 1e-12


@pytest.mark.parametrize("name", quickly(METHODS, "Moments"))
def test_bounds_mean_the_same_for_every_method(name, x64):
    kernel, truth = model("location")
    x, method = draw(kernel, truth), METHODS[name]
    fit = mx.fit(x, kernel, 2, key=KEY, method=method, bounds=(-1, None))

    def loss(p):
        return float(method.loss(kernel, mx.MixingMeasure([p[0], 1 - p[0]], p[1:]), x))

    best = oracles.polish(loss, [0.5, -0.5, 1], [(0, 1), (-1, 9), (-1, 9)])
    assert fit.measure.atoms[0] == -1
    assert fit.objective == pytest.approx(best.fun, abs=1e-9)


@pytest.mark.slow
def test_a_fixed_covariance_leaves_a_location_mixture(x64):
    location, truth = model("location in the plane")
    x, covariance = draw(location, truth), np.diag([1.0, 0.49])
    fit = mx.fit(x, kernels.MultivariateNormal(), 2, key=KEY, fixed={"covariance": covariance})
    np.testing.assert_array_equal(fit.measure.atoms["covariance"], [covariance] * 2)
    assert fit.parameter_count == 5
    assert_close(fit.measure.atoms["mean"], mx.fit(x, location, 2, key=KEY).measure.atoms, 1e-6)


@pytest.mark.slow
def test_a_covariance_fixed_above_the_datas_variances_makes_them_grow():
    x = normals((200, [0, 0], 1))
    fixed = {"covariance": [[np.nan, 1.5], [1.5, np.nan]]}
    fit = mx.fit(x, kernels.MultivariateNormal(), 1, key=KEY, fixed=fixed)

    def loss(p):
        return -stats.multivariate_normal(x.mean(0), [[p[0], 1.5], [1.5, p[1]]]).logpdf(x).mean()

    assert fit.objective == pytest.approx(
        oracles.polish(loss, [3, 3], [(1.6, 20)] * 2).fun, abs=1e-5
    )


def test_a_start_alone_keeps_its_order_and_needs_no_key():
    init = mx.MixingMeasure([0.5, 0.5], {"mean": [5, 1], "variance": [1, 1]})
    warm, searched = mx.fit(X, NORMAL, 2, init=init), mx.fit(X, NORMAL, 2, key=KEY)
    assert warm.starts == 1
    assert_close(jax.tree.map(np.flip, warm.measure), searched.measure, 1e-4)
    assert mx.fit(X, NORMAL, 2, init=warm.measure).steps <= 3


def test_one_compilation_serves_every_order():
    fit = jax.vmap(lambda live: mx.fit(X, NORMAL, 3, key=KEY, live=live))(np.tri(3, dtype=bool))
    np.testing.assert_array_equal(fit.measure.order, [1, 2, 3])
    np.testing.assert_array_equal(fit.parameter_count, [2, 5, 8])
    assert fit.objective[0] == pytest.approx(0.5 * np.log(2 * np.pi * np.e * X.var()), rel=1e-5)
    assert fit.bic[1] == pytest.approx(float(mx.fit(X, NORMAL, 2, key=KEY).bic), rel=1e-5)
