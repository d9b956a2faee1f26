"""The factorisations agree with JAX's own, and no large batch of them reaches LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular
from samples import KEY, model, quickly

import mixot as mx
from mixot import _lapack
from mixot._fingerprint import equations

ROUTINES = {"cholesky", "triangular_solve", "lu", "eigh", "svd"}


def inverse_factor(a, b):
    factor = jnp.linalg.cholesky(a)
    return factor, jnp.linalg.inv(factor)


def spectrum(eigh):
    return lambda a, b: (lambda values, vectors: (values, vectors**2))(*eigh(a))


PAIRS = {
    "solve": (
        lambda a, b: _lapack.solve(a + jnp.triu(a), b),
        lambda a, b: jnp.linalg.solve(a + jnp.triu(a), b),
    ),
    "lower": (
        lambda a, b: _lapack.solve_lower(_lapack.cholesky(a), b),
        lambda a, b: solve_triangular(jnp.linalg.cholesky(a), b, lower=True),
    ),
    "whitening": (lambda a, b: _lapack.whitening(a), inverse_factor),
    "eigh": (spectrum(_lapack.eigh), spectrum(jnp.linalg.eigh)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_two_derivatives_under_nested_batches(name, x64, monkeypatch):
    monkeypatch.setattr(_lapack, "_IN_PLACE", 4 * 27)
    rng = np.random.default_rng(0)
    roots, sides = rng.normal(size=(7, 3, 5)), rng.normal(size=(2, 3))

    def derivatives(function):
        def value(root, side):
            return jnp.sin(ravel_pytree(function(root @ root.T, side))[0]).sum()

        both = jax.value_and_grad(value, (0, 1))
        batched = jax.vmap(jax.vmap(lambda *a: jax.jvp(both, a, a), (None, 0)), (0, None))
        return ravel_pytree(jax.jit(batched)(roots, sides))[0]

    np.testing.assert_allclose(*map(derivatives, PAIRS[name]), 1e-8, 1e-9)


@pytest.mark.parametrize("method", quickly(["MLE", "MMD", "Sinkhorn"], "MLE"))
def test_a_batch_of_gradients_makes_no_call_that_would_use_xlas_threads(method):
    kernel, truth = model("full")

    def error(x):
        G = mx.fit(x, kernel, 2, key=KEY, method=getattr(mx, method)()).measure
        return mx.wasserstein(G, truth, cost="bures")

    x = jax.ShapeDtypeStruct((100_000, 50, *truth.atoms["mean"].shape[1:]), np.float32)
    program = jax.make_jaxpr(jax.vmap(jax.grad(error)))(x).jaxpr
    shapes = [e.invars[0].aval.shape for e in equations(program) if e.primitive.name in ROUTINES]
    batches = [np.prod(shape) * shape[-1] for shape in shapes if np.prod(shape[:-2]) > 1]
    assert batches and max(batches) <= 50_000
