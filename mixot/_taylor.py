"""Derivatives of a function of one atom's coordinates that has a value for each row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import matmul

RowFunction = Callable[[Float[Array, " q"]], Float[Array, " n"]]

# Up to this many coordinates, forward mode fuses into fewer passes over the rows than reverse.
_FEW = 3


def row_slopes(function: RowFunction, point: Array) -> tuple[Array, Float[Array, "q n"]]:
    """The values and their gradients."""
    basis = jnp.eye(len(point), dtype=point.dtype)
    return jax.vmap(lambda t: jax.jvp(function, (point,), (t,)), out_axes=(None, 0))(basis)


def row_bends(function: RowFunction, point: Array) -> Float[Array, "q q n"]:
    """The Hessian of each value."""
    return row_slopes(lambda point: row_slopes(function, point)[1], point)[1]


def second_order(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array, Array]:
    """A scalar function's value, gradient and Hessian in one pass."""

    def gradient(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(function)(point)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(point)
    return value, slope, hessian


def summed_second_order(
    function: RowFunction, point: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """`second_order` of the weighted sum of the values."""
    if len(point) > _FEW:
        return second_order(lambda point: matmul(function(point), weights), point)
    terms = *row_slopes(function, point), row_bends(function, point)
    value, slope, bend = (matmul(term, weights) for term in terms)
    return value, slope, bend
