"""Each method minimises its own loss, which an independent computation confirms."""

import jax
import numpy as np
import oracles
import pytest
from samples import KEY, MODELS, assert_close, draw, model, normals, quickly
from scipy import linalg, special, stats

import mixot as mx
from mixot import kernels

SHARED = {"shared": ["variance"], "tied": ["covariance"]}


@pytest.mark.parametrize(
    "name", quickly(MODELS, "location", "shared", "full", "spherical", "binomial", "exponential")
)
def test_mle_maximises_scipys_likelihood(name, x64):
    kernel, truth = model(name)
    x = draw(kernel, truth)
    fit = mx.fit(x, kernel, 2, key=KEY)

    def loss(G):
        return -oracles.log_prob(kernel, G, x).mean()

    assert fit.objective == pytest.approx(loss(fit.measure), rel=1e-12)
    assert fit.objective < loss(truth)
    oracles.assert_local_minimum(loss, fit.measure, SHARED.get(name, ()))


@pytest.mark.parametrize(
    ("name", "known"),
    [("location", "scale"), ("normal", "scale"), ("binomial", "trials")],
)
@pytest.mark.slow
def test_mle_uses_known_values(name, known, x64):
    kernel, truth = model(name)
    known = {known: np.tile([1, 2, 5, 9], 60) / (10 if known == "scale" else 1)}
    x = draw(kernel, truth, known=known)
    fit = mx.fit(x, kernel, 2, key=KEY, known=known)
    oracles.assert_local_minimum(
        lambda G: -oracles.log_prob(kernel, G, x, known).mean(), fit.measure
    )


@pytest.mark.slow
def test_known_errors_add_to_each_covariance(x64):
    kernel, truth = model("full")
    errors = np.tile([[0.1, 0.8], [0.6, 0.3]], (120, 1))
    x = draw(kernel, truth) + errors * normals((240, [0, 0], 1), seed=1)

    def loss(G):
        def blurred(row):
            covariance = G.atoms["covariance"] + np.diag(errors[row] ** 2)
            return mx.MixingMeasure(G.weights, G.atoms | {"covariance": covariance})

        return -sum(oracles.log_likelihood(kernel, blurred(row), x[row::2]) for row in (0, 1))

    oracles.assert_local_minimum(
        loss, mx.fit(x, kernel, 2, key=KEY, known={"scale": errors}).measure
    )


@pytest.mark.parametrize(
    "name",
    quickly(
        ["location", "normal", "poisson", "binomial", "exponential"],
        "normal",
        "poisson",
        "exponential",
    ),
)
def test_mmd_minimises_the_loss_found_by_quadrature(name, x64):
    kernel, truth = model(name)
    x, method = draw(kernel, truth), mx.MMD(1.5)
    fit = mx.fit(x, kernel, 2, key=KEY, method=method)

    def loss(G):
        return oracles.mmd_loss(kernel, G, x, 1.5)

    assert method.loss(kernel, truth, x) == pytest.approx(loss(truth), rel=1e-7)
    assert fit.objective == pytest.approx(loss(fit.measure), rel=1e-7)
    assert fit.objective < loss(truth)
    assert fit.log_likelihood == pytest.approx(oracles.log_likelihood(kernel, fit.measure, x))
    oracles.assert_local_minimum(loss, fit.measure, step=1e-3 if name == "exponential" else 1e-4)


@pytest.mark.parametrize(
    "name", quickly(["location in the plane", "full", "spherical"], "location in the plane")
)
def test_mmd_in_the_plane_agrees_with_a_grid(name, x64):
    kernel, truth = model(name)
    x, bandwidth = draw(kernel, truth), np.array([1.5, 2.5])
    axis, cell = np.linspace(-10, 10, 51, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    among, across = (
        np.exp(-0.5 * (((a[:, None] - grid) / bandwidth) ** 2).sum(2)) for a in (grid, x)
    )

    def loss(G):
        mass = np.exp(oracles.log_prob(kernel, G, grid)) * cell**2
        return mass @ among @ mass - 2 * across.mean(0) @ mass

    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.MMD(bandwidth))
    assert fit.objective == pytest.approx(loss(fit.measure), rel=1e-8)
    oracles.assert_local_minimum(loss, fit.measure)


@pytest.mark.parametrize("name", quickly(["location", "normal"], "normal"))
@pytest.mark.parametrize("distance", [50, 1e6])
def test_mmd_ignores_gross_outliers(name, distance):
    kernel, truth = model(name)
    clean = draw(kernel, truth)
    dirty = np.append(clean, normals((12, distance, distance / 10)))
    fits = [mx.fit(x, kernel, 2, key=KEY, method=mx.MMD()).measure for x in (clean, dirty)]
    assert mx.wasserstein(*fits) < 0.35


@pytest.mark.parametrize("name", quickly(["location", "poisson", "binomial"], "binomial"))
def test_moments_match_the_classical_unbiased_estimates(name, dtype):
    kernel, truth = model(name)
    x, orders = draw(kernel, truth), np.arange(1, 4)[:, None]
    unbiased = {
        "location": lambda: 0.8**orders * special.eval_hermitenorm(orders, x / 0.8),
        "poisson": lambda: special.perm(x, orders),
        "binomial": lambda: special.perm(x, orders) / special.perm(12, orders),
    }[name]().mean(1)
    G = oracles.as_float64(mx.fit(x, kernel, 2, key=KEY, method=mx.Moments()).measure)
    np.testing.assert_allclose(
        G.atoms**orders @ G.weights, unbiased, rtol=1e-4 if dtype is np.float32 else 1e-7
    )


def test_a_row_that_the_estimate_rules_out_has_no_likelihood():
    fit = mx.fit([0, 0, 3], kernels.Poisson(), 1, key=KEY, method=mx.Moments(), fixed=0)
    assert fit.log_likelihood == -np.inf


def test_moments_are_matched_along_a_flat_valley(x64):
    x, orders = normals((70, 0, 1), (70, 4, 1), (70, 100, 1)), np.arange(6)[:, None]
    moments = special.eval_hermitenorm(orders, x).mean(1)
    orthogonal = np.linalg.solve(linalg.hankel(moments[:3], moments[2:5]), -moments[3:])
    fit = mx.fit(x, kernels.NormalLocation(), 3, key=KEY, method=mx.Moments())
    np.testing.assert_allclose(
        fit.measure.atoms, np.sort(np.roots([1, *orthogonal[::-1]])), atol=0.01
    )


def test_moments_discount_vague_rows():
    kernel, truth = model("location")
    known = {"scale": np.where(np.arange(240) < 3, 1e3, 0.5)}
    fit = mx.fit(
        draw(kernel, truth, known=known), kernel, 2, key=KEY, method=mx.Moments(), known=known
    )
    assert mx.wasserstein(fit.measure, truth) < 0.3


def test_moments_that_no_measure_has_still_give_a_measure():
    x = stats.norm(0, 0.7).ppf(np.linspace(0.002, 0.998, 200))
    fit = mx.fit(x, kernels.NormalLocation(), 2, key=KEY, method=mx.Moments())
    assert fit.converged and fit.objective > 0
    assert mx.wasserstein(fit.measure, mx.MixingMeasure([1], [0])) < 0.05


@pytest.mark.parametrize(
    "method", [mx.MLE(), mx.MMD(), mx.Moments()], ids=["MLE", "MMD", "Moments"]
)
def test_the_public_loss_is_the_one_minimised(method, x64):
    kernel, truth = model("location")
    x = draw(kernel, truth)
    fit = mx.fit(x, kernel, 2, key=KEY, method=method)
    value, slope = jax.value_and_grad(lambda G: method.loss(kernel, G, x))(fit.measure)
    assert value == pytest.approx(float(fit.objective), abs=1e-12)
    np.testing.assert_allclose([*slope.atoms, np.ptp(slope.weights)], 0, atol=1e-7)


@pytest.mark.parametrize("method", [mx.MLE(), mx.MMD(2.0)], ids=["MLE", "MMD"])
def test_a_fit_through_a_summary_belongs_to_the_full_data(method, x64):
    kernel, truth = model("normal")
    x = draw(kernel, truth, 30_000)

    def loss(G):
        if method.is_likelihood:
            return -oracles.log_prob(kernel, G, x).mean()
        return oracles.mmd_loss(kernel, G, x, 2.0)

    fit = mx.fit(x, kernel, 2, key=KEY, method=method)
    assert fit.objective == pytest.approx(loss(fit.measure), rel=1e-11)
    assert_close(fit.measure, truth, 0.05)
    slope = jax.grad(lambda G: method.loss(kernel, G, x))(fit.measure)
    np.testing.assert_allclose(jax.tree.leaves(slope.atoms), 0, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "k", "cause"),
    [
        ("normal", 2, "Use MLE"),
        ("binomial", 7, "13 trials"),
    ],
)
def test_moments_say_where_they_do_not_apply(name, k, cause):
    kernel, truth = model(name)
    with pytest.raises((NotImplementedError, ValueError), match=cause):
        mx.fit(draw(kernel, truth), kernel, k, key=KEY, method=mx.Moments())
