"""The mean derivative of draws, against the derivative of an expectation from SciPy's laws."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from samples import KEY, model, quickly

import mixot as mx
from mixot import kernels
from mixot.measure import assemble

pytestmark = pytest.mark.usefixtures("x64")
N = 100_000
# Close atoms, or few draws would fall between them, where the weights have their effect.
MODELS = {
    "normal": (kernels.Normal(), {"mean": [-1.0, 1.0], "variance": [0.5, 1.5]}),
    "gamma": (kernels.Gamma(), {"shape": [2.0, 6.0], "rate": [2.0, 3.0]}),
    "student": (kernels.StudentT(5.0), {"location": [-1.0, 1.0], "scale": [0.7, 1.2]}),
    "von mises": (kernels.VonMises(), {"location": [0.6, 2.5], "concentration": [1.0, 2.0]}),
    "full": (kernels.MultivariateNormal(), model("full")[1].atoms | {"mean": [[-1, 0], [1, 0.5]]}),
    "independent": (
        kernels.Independent([kernels.NormalLocation(), kernels.Gamma(4.0)]),
        {0: [-1, 1], 1: [2, 4]},
    ),
}


@pytest.mark.parametrize("moving", ["atoms", "both"])
@pytest.mark.parametrize("name", quickly(MODELS, "normal", "full"))
def test_mean_derivatives_are_those_of_the_expectation(name, moving):
    kernel, atoms = MODELS[name]
    truth = mx.MixingMeasure([0.4, 0.6], atoms)
    w = jnp.array([1.0, 0.5]) if name in ("full", "independent") else jnp.array(1.0)

    def measure(t):
        weights = truth.weights + jnp.array([t, -t]) if moving == "both" else truth.weights
        return assemble(weights, jax.tree.map(lambda a: a * (1 + t / 3), truth.atoms), None)

    def expectation(t):
        """From characteristic functions, which the conformance suite holds to SciPy."""
        G = measure(t)
        return G.weights @ jax.vmap(lambda a: kernel.characteristic(w, a, {}).imag)(G.atoms)

    def values(t):
        return jnp.sin(jnp.dot(mx.Mixture(kernel, measure(t)).sample(KEY, N), w))

    slopes = jax.jit(jax.jacfwd(values))(0.0)
    expected = (expectation(1e-4) - expectation(-1e-4)) / 2e-4
    assert abs(slopes.mean() - expected) < 4 * slopes.std() / np.sqrt(N) < 0.03


def test_second_derivatives_in_the_weights_and_atoms_together():
    def second_moment(v):
        G = mx.MixingMeasure(jnp.array([v[0], 1 - v[0]]), jnp.array([0, v[1]]))
        return jnp.mean(mx.Mixture(kernels.NormalLocation(), G).sample(KEY, N) ** 2)

    # It is 1 + (1 - p) θ².
    found = jax.jit(jax.hessian(second_moment))(jnp.array([0.4, 1.2]))
    np.testing.assert_allclose(found, [[0, -2.4], [-2.4, 1.2]], atol=0.05)

    def in_the_atom(p):
        return jax.grad(lambda atom: second_moment((p, atom)))(1.2)

    with pytest.raises(NotImplementedError, match="atoms alone"):
        jax.grad(in_the_atom)(0.4)


@pytest.mark.parametrize(
    ("name", "cause"), [("poisson", "whole numbers"), ("simulator", "in the weights")]
)
def test_draws_without_a_derivative_raise(name, cause):
    kernel, truth = model(name)

    def mean(p):
        G = mx.MixingMeasure(jnp.array([p, 1 - p]), truth.atoms)
        return mx.Mixture(kernel, G).sample(KEY, 5).mean()

    with pytest.raises(NotImplementedError, match=cause):
        jax.grad(mean)(0.4)


def test_no_derivative_in_the_weights_comes_back_across_a_gap():
    @jax.jit
    @jax.grad
    def mean(p, half):
        G = mx.MixingMeasure(jnp.array([p, 1 - p]), jnp.array([-half, half]))
        return mx.Mixture(kernels.NormalLocation(), G).sample(KEY, N).mean()

    assert float(mean(0.4, 2.0)) == pytest.approx(-4, rel=0.05)
    assert np.isnan(mean(0.4, 6.0))


@pytest.mark.slow
def test_a_whole_experiment_is_differentiated():
    """The expected squared error of a weight is about p (1 - p) / n, over what overlap costs."""
    kernel, atoms, n = kernels.NormalLocation(), np.array([-1.2, 1.2]), 400

    def risk(p):
        truth = mx.MixingMeasure(jnp.array([p, 1 - p]), atoms)

        def error(key):
            x = mx.Mixture(kernel, truth).sample(key, n)
            start = mx.MixingMeasure([0.5, 0.5], atoms)
            return (mx.fit(x, kernel, 2, init=start, fixed=atoms).measure.weights[0] - p) ** 2

        return n * mx.replicate(error, KEY, 4000).mean()

    def variance(p):
        grid, cell = np.linspace(-9, 9, 2001, retstep=True)
        first, second = (law.pdf(grid) for law in oracles.components(kernel, atoms))
        return 1 / (cell * (first - second) ** 2 / (p * first + (1 - p) * second)).sum()

    expected = (variance(0.201) - variance(0.199)) / 0.002
    assert float(jax.jit(jax.grad(risk))(0.2)) == pytest.approx(expected, rel=0.2)
