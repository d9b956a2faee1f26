"""The optimal plan on the line, which pairs equal quantiles."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixot.transport._mass import Marginals, discard_rounding


def quantile_plan(
    weights: Marginals, x: Float[Array, " n"], y: Float[Array, " m"], precision: float
) -> tuple[Float[Array, " pieces"], Float[Array, " pieces"]]:
    """The mass and the displacement of each of the plan's n + m − 1 pieces."""
    (x, a), (y, b) = _sorted(x, weights[0]), _sorted(y, weights[1])
    upper, level = map(jnp.concatenate, zip(_steps(a), _steps(b), strict=True))
    order = jnp.lexsort((jax.lax.stop_gradient(level), upper))
    upper = jnp.concatenate([np.array([False]), upper[order], np.array([True])])
    level = jnp.pad(level[order], 1)
    flow = jnp.diff(level) + (upper[1:] & ~upper[:-1]).astype(level.dtype)

    rows = jnp.pad(jnp.cumsum(order < len(a) - 1), (1, 0))
    columns = jnp.arange(len(rows)) - rows
    summed = abs(level[1:]) + abs(level[:-1])
    flow = discard_rounding(flow, summed, jnp.minimum(a[rows], b[columns]), precision)
    return flow, x[rows] - y[columns]


def _sorted(atoms: Float[Array, " n"], weights: Float[Array, " n"]) -> tuple[Array, Array]:
    order = jnp.argsort(jax.lax.stop_gradient(atoms))
    return atoms[order], weights[order]


def _steps(weights: Float[Array, " n"]) -> tuple[Bool[Array, " n-1"], Float[Array, " n-1"]]:
    """Where the quantile function steps: at F, or in the upper half at F − 1.

    Each half is summed from its own end, so a light atom in either tail keeps its digits.
    """
    below, above = jnp.cumsum(weights)[:-1], jax.lax.cumsum(weights, reverse=True)[1:]
    return below > above, jnp.where(below > above, -above, below)
