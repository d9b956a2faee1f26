"""LAPACK's factorisations of one matrix, made safe to batch. Use these, and not JAX's own.

On a CPU, a large batched call hands its parts to XLA's threads and waits for them on one of those
same threads. As many such calls as cores then wait for ever. Small batches run in place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mixot._arrays import diagonal, frozen, matmul
from mixot._platform import on_cpu

Matrix = Float[Array, "d d"]

# The operations in one call, well under those at which jaxlib turns to its threads.
_IN_PLACE = 50_000
# How many times d³ an iterative decomposition costs.
ITERATIVE = 15


def in_pieces(function: Callable, matrix: Matrix, *sides: Array, cost: int = 1) -> Any:
    """`function(matrix, *sides)` without derivatives. It must treat a side's columns alike."""
    if not on_cpu():
        return function(*frozen((matrix, *sides)))

    @custom_vmap
    def on_stack(*stacks: Array) -> Any:
        count, d = stacks[0].shape[:2]
        pieces = -(-count // max(_IN_PLACE // (cost * d * d * max(d, stacks[-1].shape[2])), 1))
        if pieces <= 1:
            return jax.vmap(function)(*stacks)
        # Of equal lengths, or the remainder would be compiled apart.
        index = jnp.arange(count + -count % pieces).reshape(pieces, -1).clip(max=count - 1)
        found = jax.lax.map(lambda own: jax.vmap(function)(*(a[own] for a in stacks)), index)
        return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], found)

    @on_stack.def_vmap
    def batched(size: int, moving: list[bool], *stacks: Array) -> tuple[Any, Any]:
        if not moving[0]:
            # One matrix serves all the sides, as more columns.
            side = jnp.moveaxis(stacks[1], 0, -1)
            found = on_stack(stacks[0], side.reshape(*side.shape[:2], -1))
            return jnp.moveaxis(found.reshape(side.shape), -1, 0), True
        pairs = zip(stacks, moving, strict=True)
        whole = [a if own else jnp.broadcast_to(a, (size, *a.shape)) for a, own in pairs]
        found = on_stack(*(jax.lax.collapse(a, 0, 2) for a in whole))
        found = jax.tree.map(lambda a: a.reshape(*whole[0].shape[:2], *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return jax.tree.map(lambda a: a[0], on_stack(*(frozen(a)[None] for a in (matrix, *sides))))


def _linear_solve(solver: Callable, transposed: Callable, matrix: Matrix, side: Array) -> Array:
    def by(function: Callable) -> Callable:
        return lambda _, b: in_pieces(function, matrix, b.reshape(len(b), -1)).reshape(b.shape)

    side = side.astype(jnp.result_type(matrix, side))
    return jax.lax.custom_linear_solve(
        lambda x: matmul(matrix, x), side, by(solver), by(transposed)
    )


@jax.jit
def solve(matrix: Matrix, side: Float[Array, "d *m"]) -> Float[Array, "d *m"]:
    return _linear_solve(jnp.linalg.solve, lambda a, b: jnp.linalg.solve(a.T, b), matrix, side)


@jax.jit
def solve_lower(factor: Matrix, side: Float[Array, "d *m"]) -> Float[Array, "d *m"]:
    """For a lower triangular factor."""
    return _linear_solve(
        lambda a, b: solve_triangular(a, b, lower=True),
        lambda a, b: solve_triangular(a, b, lower=True, trans="T"),
        factor,
        side,
    )


@jax.custom_jvp
@jax.jit
def cholesky(matrix: Matrix) -> Matrix:
    """The lower factor, or NaN if the matrix is not positive definite."""
    return in_pieces(jnp.linalg.cholesky, matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    factor, inverse = whitening(*primals)
    return factor, matmul(factor, _lower_half(inverse, *tangents))


@jax.custom_jvp
@jax.jit
def whitening(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The Cholesky factor and its inverse. Their derivatives need only products."""

    def both(matrix: Matrix) -> tuple[Matrix, Matrix]:
        factor, identity = jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
        return factor, solve_triangular(factor, identity, lower=True)

    return in_pieces(both, matrix)


@whitening.defjvp
def _whitening_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    factor, inverse = whitening(*primals)
    half = _lower_half(inverse, *tangents)
    return (factor, inverse), (matmul(factor, half), -matmul(half, inverse))


def _lower_half(inverse: Matrix, change: Matrix) -> Matrix:
    whitened = matmul(matmul(inverse, (change + change.T) / 2), inverse.T)
    return jnp.tril(whitened) * (1 - jnp.eye(len(change), dtype=change.dtype) / 2)


@jax.custom_jvp
@jax.jit
def eigh(matrix: Matrix) -> tuple[Float[Array, " d"], Matrix]:
    """Rising eigenvalues of a symmetric matrix, and their vectors as columns."""
    return tuple(in_pieces(jnp.linalg.eigh, matrix, cost=ITERATIVE))


@eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (values, vectors), (change,) = eigh(*primals), tangents
    rotated = matmul(matmul(vectors.T, (change + change.T) / 2), vectors)
    identity = jnp.eye(len(values), dtype=values.dtype)
    turn = rotated * (1 / (values - values[:, None] + identity) - identity)
    return (values, vectors), (diagonal(rotated), matmul(vectors, turn))


def eigvalsh(matrix: Matrix) -> Float[Array, " d"]:
    return eigh(matrix)[0]
