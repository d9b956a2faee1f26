"""W_∞ off the line: the least length t such that some plan makes no longer move."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mixot.transport._exact import optimal_basis, status_of
from mixot.transport._mass import Marginals, live_cells
from mixot.transport._status import Code, first_trouble

Cell = Int[Array, ""]


def bottleneck_cell(
    weights: Marginals, ground: Float[Array, "n m"], precision: float
) -> tuple[Cell, Code]:
    """The longest move of an optimal plan, by bisection among the lengths that occur."""
    live, flat = live_cells(weights), ground.ravel()
    reachable = jnp.where(live, ground, jnp.inf)
    # Every atom must go somewhere, however light it is.
    nearest = jnp.concatenate([reachable.min(1), reachable.min(0)])
    least = jnp.where(nearest < jnp.inf, nearest, 0).max()

    def halve(state: tuple[Array, Cell, Code]) -> tuple[Array, Cell, Code]:
        low, cell, status = state
        middle = low + (flat[cell] - low) / 2
        middle = jnp.where(middle < flat[cell], middle, low)
        basis = optimal_basis(weights, (ground > middle).astype(ground.dtype), 1, precision)
        used = basis.cells[jnp.where(basis.flow > 0, flat[basis.cells], -1).argmax()]
        above = jnp.where(reachable > middle, reachable, jnp.inf).min()
        return (
            jnp.where(flat[used] > middle, above, low),
            jnp.where(flat[used] < flat[cell], used, cell),
            first_trouble(status, status_of(basis)),
        )

    start = least, jnp.where(live, ground, -1).argmax().astype(jnp.int32), jnp.int32(0)
    _, cell, status = jax.lax.while_loop(lambda state: state[0] < flat[state[1]], halve, start)
    return jnp.where(flat[cell] < least, (reachable == least).argmax(), cell), status
