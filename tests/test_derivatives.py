"""Derivatives of fits, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pairs
import pytest
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads
from samples import KEY, assert_close, draw, known_for, model, normals, quickly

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


@pytest.mark.slow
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


def wide_rows(d, n=120):
    return normals((n, np.zeros(d), 1), (n, np.full(d, 3 / np.sqrt(d)), 1.2))


def wide_start(d):
    means = np.stack([np.zeros(d), np.full(d, 3 / np.sqrt(d))])
    return mx.MixingMeasure([0.5, 0.5], {"mean": means, "covariance": np.stack([np.eye(d)] * 2)})


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_large_model_is_differentiated_without_its_hessian(order):
    def value(x, weights):
        options = {"init": wide_start(7), "weights": weights, "tolerance": 1e-12}
        G = mx.fit(x, kernels.MultivariateNormal(), 2, **options).measure
        return G.weights[0] + G.atoms["mean"][1, 2] * G.atoms["covariance"][0, 3, 1]

    point = wide_rows(7), np.ones(240)
    assert "72,72" not in str(jax.make_jaxpr(jax.grad(value))(*point))
    if order == 2:
        assert_matches_differences(lambda *a: ravel_pytree(jax.value_and_grad(value)(*a))[0], point)
        return
    with_gradient = jax.jit(jax.value_and_grad(value))
    move = np.random.default_rng(1).normal(size=point[0].shape)
    behind, here, ahead = (with_gradient(point[0] + t * move, point[1]) for t in (-1e-6, 0, 1e-6))
    assert_close(np.sum(here[1] * move), (ahead[0] - behind[0]) / 2e-6, 1e-4)


@pytest.mark.slow
def test_a_large_model_follows_a_bound_on_its_weights():
    means = np.outer([-1, 0, 1], np.ones(11))
    x = normals((20, means[0], 1), (100, means[1], 1), (120, means[2], 1))
    start = mx.MixingMeasure(np.ones(3) / 3, {"mean": means, "covariance": np.ones((3, 11))})

    def fit(weights, least):
        options = {"init": start, "weights": weights, "min_weight": least, "tolerance": 1e-12}
        return outputs(mx.fit(x, kernels.MultivariateNormal("diag"), 3, **options))

    assert_matches_differences(fit, (np.ones(240), 0.15))


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("name", ["penalties", "epsilon", "rkhs"])
def test_a_methods_own_parameters(name):
    kernel, truth = model("normal")
    x = draw(kernel, truth, 100)
    method = {
        "penalties": lambda a, b: mx.MLE([mx.penalties.Weights(a), mx.penalties.Variances(b, a)]),
        "epsilon": lambda a, b: mx.Sinkhorn(a * b),
        "rkhs": lambda a, b: mx.MMD(rkhs=mx.rkhs.Gaussian(a) + b * mx.rkhs.Gaussian()),
    }[name]

    def fit(*own):
        return outputs(mx.fit(x, kernel, 2, init=truth, method=method(*own), tolerance=1e-12))

    assert_matches_differences(fit, (2.0, 0.5))


@pytest.mark.slow
def test_a_large_singular_model_has_no_derivative():
    """Two columns of answers cannot identify three classes."""
    table = np.stack(np.meshgrid(np.arange(2), np.arange(20)), -1).reshape(-1, 2)

    def weight(counts):
        fit = mx.fit(table, kernels.Categorical((2, 20)), 3, key=KEY, weights=counts)
        return fit.measure.weights[0]

    counts = np.random.default_rng(0).uniform(10, 30, 40)
    assert np.isnan(jax.jit(jax.grad(weight))(counts)).all()
    assert np.isnan(jax.jit(lambda c: jax.jvp(weight, (c,), (c**2,))[1])(counts))


@pytest.mark.parametrize("method", quickly(["MLE", "KS"], "MLE"))
def test_a_damped_derivative_is_finite_anywhere_and_tends_to_the_true_one(method):
    @jax.jit
    @jax.value_and_grad
    def atom(x, damping, max_steps):
        options = {"method": getattr(mx, method)(), "damping": damping, "max_steps": max_steps}
        start = mx.MixingMeasure([0.5, 0.5], [-1, 1])
        return mx.fit(x, kernels.NormalLocation(), 2, init=start, **options).measure.atoms[0]

    x = draw(*model("location"), 60)
    # Moving every row moves the atom as far.
    assert atom(x, 1e-7, 500)[1].sum() == pytest.approx(1, abs=1e-4)
    assert 0.8 < atom(x, 0.02, 500)[1].sum() < 1.2
    for rows, steps in [(x, 0), (x, 1), (0 * x, 500), (x / 100, 500)]:
        assert np.isfinite(atom(rows, 0.01, steps)[1]).all()


def test_a_warm_start_revives_an_empty_atom_that_no_row_wants():
    x = normals((80, -6, 1), (80, 0, 1), (80, 6, 1))
    start = mx.MixingMeasure([0.5, 0, 0.5], [-4, 500, 4])
    G = mx.fit(x, kernels.NormalLocation(), 3, init=start).measure
    np.testing.assert_allclose(np.sort(G.atoms), [-6, 0, 6], atol=0.3)


PAIRS = [
    (name, method)
    for name in pairs.LABELS
    for method in pairs.METHODS
    if pairs.supports(name, method)
]


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize(("name", "method"), PAIRS)
def test_every_pair_passes_check_grads_to_second_order(name, method):
    kernel, truth = model(name)
    if (name, method) == ("skew normal", "KS"):  # Farther apart, it has none: see below.
        truth = mx.MixingMeasure(truth.weights, truth.atoms | {"location": np.array([-2.0, 2.5])})
    known, rng = known_for(kernel, 300), np.random.default_rng(0)
    x, weights = draw(kernel, truth, 300, 1, known), rng.uniform(0.5, 1.5, 300)
    moves = rng.normal(size=x.shape) * ~np.asarray(kernel.discrete_columns) * abs(x).clip(0, 1) / 4
    changes = rng.normal(size=300)

    def value(t):
        options = {"weights": weights + t * changes, "known": known, "tolerance": 1e-13}
        fit = mx.fit(x + t * moves, kernel, 2, init=truth, method=pairs.METHODS[method], **options)
        return fit.objective + jnp.sin(ravel_pytree(fit.measure)[0]).sum()

    # One program gives all three orders, which `check_grads` then holds to each other.
    taylor = jax.jit(lambda t: jax.jvp(jax.value_and_grad(value), (t,), (1.0,)))

    def derivative(order):
        @jax.custom_jvp
        def function(t):
            (value, slope), (_, bend) = taylor(t)
            return (value, slope, bend)[order]

        function.defjvp(lambda t, dt: (function(*t), derivative(order + 1)(*t) * dt[0]))
        return function

    assert np.isfinite(taylor(0.0)).all()
    step = 1e-10 if (name[:7], method) == ("laplace", "MLE") else 1e-6
    check_grads(derivative(0), (0.0,), 2, ["fwd"], atol=2e-3, rtol=2e-3, eps=step)
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_parameter_that_the_largest_gaps_do_not_feel_has_no_derivative():
    """They all lie in other parts of the line, so the first atom's shape is arbitrary."""
    kernel, truth = model("skew normal")
    x, weights = draw(kernel, truth, 300, 1), np.random.default_rng(0).uniform(0.5, 1.5, 300)

    def shape(weights):
        fit = mx.fit(x, kernel, 2, init=truth, method=mx.KS(), weights=weights, tolerance=1e-13)
        return fit.measure.atoms["shape"][0]

    value, slope = jax.jit(lambda w: jax.jvp(shape, (w,), (w**2,)))(weights)
    assert np.isfinite(value) and np.isnan(slope)
