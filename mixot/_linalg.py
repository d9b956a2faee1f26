"""Factorisations of small symmetric matrices that report, or repair, a bad pivot.

They are plain loops, which XLA compiles into one kernel where LAPACK would cost a call each.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def solve_definite(
    matrix: Float[Array, "p p"], vector: Float[Array, " p"]
) -> tuple[Float[Array, " p"], Bool[Array, ""]]:
    """The solution by Gauss-Jordan elimination, and whether the matrix is positive definite."""
    index = jnp.arange(len(vector))[:, None]

    def eliminate(j: Array, table: Array) -> Array:
        row = table[j] / jnp.where(table[j, j] > 0, table[j, j], jnp.nan)
        return jnp.where(index == j, row, table - table[:, j, None] * row)

    table = jnp.concatenate([matrix, vector[:, None]], axis=1)
    solution = jax.lax.fori_loop(0, len(vector), eliminate, table)[:, -1]
    return solution, jnp.isfinite(solution).all()


def ldl(matrix: Float[Array, "d d"], relative_floor: float) -> Float[Array, "d d"]:
    """The factors of L D Lᵀ in one matrix: D on the diagonal, and the unit-triangular L below.

    A pivot under `relative_floor` times its diagonal entry is rounding noise. It is returned as
    zero, and explains nothing of the later columns.
    """
    index = jnp.arange(len(matrix))
    noise = relative_floor * jnp.diag(matrix)

    def eliminate(j: Array, table: Array) -> Array:
        pivot = jnp.where(table[j, j] > noise[j], table[j, j], 0)
        below = jnp.where(index > j, table[:, j], 0)
        column = below / jnp.where(pivot > 0, pivot, jnp.inf)
        rest = table - column[:, None] * below
        return jnp.where(index == j, jnp.where(index == j, pivot, column)[:, None], rest)

    return jax.lax.fori_loop(0, len(matrix), eliminate, matrix)
