"""Derivatives of fits, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from samples import KEY, assert_close, draw, model, normals

import mixot as mx
from mixot import kernels

METHODS = {"MLE": mx.MLE(), "MMD": mx.MMD(), "Moments": mx.Moments()}
pytestmark = pytest.mark.usefixtures("x64")


def outputs(fit):
    return ravel_pytree((fit.measure, fit.objective, fit.log_likelihood / fit.n))[0]


def assert_matches_differences(function, point):
    """Along a random direction in each argument. One compilation gives values and slopes."""
    rng, step = np.random.default_rng(0), 1e-6
    point = tuple(np.asarray(a, float) for a in point)
    push = jax.jit(lambda point, direction: jax.jvp(function, point, direction))
    for moving in range(len(point)):
        move = tuple(
            np.asarray(rng.normal(size=a.shape) * (i == moving)) for i, a in enumerate(point)
        )
        behind, here, ahead = (
            push(jax.tree.map(lambda a, b, t=t: np.asarray(a + t * b), point, move), move)
            for t in (-step, 0, step)
        )
        expected = (ahead[0] - behind[0]) / (2 * step)
        np.testing.assert_allclose(here[1], expected, 1e-5, 1e-6, equal_nan=False)


def location_fit(method):
    def fit(x, weights, scale):
        kernel = kernels.NormalLocation(scale)
        return mx.fit(
            x,
            kernel,
            2,
            key=KEY,
            weights=weights,
            method=METHODS[method],
            starts=1,
            tolerance=1e-12,
        )

    return fit, (draw(*model("location"), 60), np.linspace(0.5, 2, 60), 0.8)


@pytest.mark.parametrize("method", METHODS)
def test_first_derivatives_in_the_data_the_weights_and_the_kernel(method):
    fit, point = location_fit(method)
    assert_matches_differences(lambda *a: outputs(fit(*a)), point)


@pytest.mark.parametrize(
    "method", ["MLE", *(pytest.param(m, marks=pytest.mark.slow) for m in ("MMD", "Moments"))]
)
def test_reverse_mode_and_second_derivatives(method):
    fit, point = location_fit(method)

    def value(*arguments):
        found = fit(*arguments)
        return found.objective + found.measure.weights[0] * found.measure.atoms[1]

    def with_gradient(*arguments):
        return ravel_pytree(jax.value_and_grad(value, (0, 1, 2))(*arguments))[0]

    assert_matches_differences(with_gradient, point)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("full", "MLE"),
        ("shared", "MMD"),
        *(
            pytest.param(name, method, marks=pytest.mark.slow)
            for name in ("normal", "tied", "diag", "spherical", "exponential")
            for method in ("MLE", "MMD")
        ),
    ],
)
def test_other_kernels(name, method):
    kernel, truth = model(name)

    def fit(x, weights):
        return outputs(
            mx.fit(
                x, kernel, 2, init=truth, weights=weights, method=METHODS[method], tolerance=1e-12
            )
        )

    assert_matches_differences(fit, (draw(kernel, truth, 100) + 0.01, np.ones(100)))


def test_counts_in_their_weights_with_a_rate_at_zero():
    counts = np.array([80.0, 2, 9, 14, 12, 8, 4, 2])

    def fit(weights):
        return mx.fit(np.arange(8), kernels.Poisson(), 2, key=KEY, weights=weights, tolerance=1e-12)

    assert fit(counts).measure.atoms[0] == 0
    assert_matches_differences(lambda weights: outputs(fit(weights)), (counts,))


def test_known_errors_a_bandwidth_and_active_bounds():
    kernel, truth = model("location")

    def fit(x, errors, bandwidth, lowest, least):
        options = {"known": {"scale": errors}, "bounds": (lowest, None), "min_weight": least}
        return outputs(
            mx.fit(x, kernel, 2, init=truth, method=mx.MMD(bandwidth), tolerance=1e-12, **options)
        )

    assert_matches_differences(
        fit, (draw(kernel, truth, 100), np.linspace(0.6, 1, 100), 1.5, -1.0, 0.49)
    )


def test_a_row_without_weight_has_its_influence():
    x = np.array([0.0, 1.0, 5.0, 99.0])

    def mean(weights):
        return mx.fit(x, kernels.NormalLocation(30.0), 1, key=KEY, weights=weights).measure.atoms[0]

    assert_close(jax.grad(mean)(np.array([3.0, 1, 2, 0])), (x - 11 / 6) / 6, 1e-9)


@pytest.mark.slow
def test_float32_gradients_agree_with_float64():
    kernel, truth = model("normal")
    x = draw(kernel, truth)
    slope = jax.jit(jax.grad(lambda x: mx.fit(x, kernel, 2, init=truth).measure.weights[0]))
    assert_close(slope(x.astype(np.float32)), slope(x), 1e-3)


def test_no_derivative_is_invented():
    # One Bernoulli trial cannot identify two atoms, and one step does not reach an optimum.
    init = mx.MixingMeasure([0.5, 0.5], [0.2, 0.7])

    def atom(weights):
        return mx.fit([0, 1], kernels.Binomial(), 2, init=init, weights=weights).measure.atoms[0]

    def unfinished(x):
        return mx.fit(x, kernels.NormalLocation(), 2, init=init, max_steps=1).measure.atoms[0]

    assert np.isnan(jax.jit(jax.grad(atom))(jnp.array([3.0, 2.0]))).all()
    assert np.isnan(jax.jit(jax.grad(unfinished))(normals((20, 0, 1), (20, 2, 1)))).all()
