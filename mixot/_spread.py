"""Measures of the data's scale that outliers cannot move.

Each is differentiable in the values and the weights, and treats a repeated row as a weight.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import frozen, matmul

_CAUCHY_STEPS = 5
_WINDOWS = 16
# A standard normal's density at its quartiles, where its median gap between quantiles lies.
_NORMAL_DENSITY = 0.3178


def global_spread(x: Float[Array, "n d"], weights: Float[Array, "n #d"]) -> Float[Array, " d"]:
    """A few steps from the mean and variance towards a Cauchy fit; 1 for a constant column.

    `x` should be of order one at its largest, so that its squares cannot overflow.
    """

    def of_column(x: Float[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, ""]:
        def step(estimate: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            centre, precision = estimate
            residual = x - centre
            kept = weights / (1 + residual**2 * precision)
            pull = kept * residual
            variance = 2 * matmul(pull, residual)
            moved = centre + matmul(kept, residual) / kept.sum()
            return (moved, 1 / jnp.where(variance > 0, variance, 1)), None

        start = matmul(weights, x), jnp.zeros((), x.dtype)
        return jax.lax.rsqrt(jax.lax.scan(step, start, length=_CAUCHY_STEPS)[0][1])

    return jax.vmap(of_column, 1)(x, jnp.broadcast_to(weights, x.shape))


def weighted_moments(
    points: Float[Array, "d n"], weights: Float[Array, "m n"]
) -> tuple[Float[Array, "m d"], Float[Array, "m d d"]]:
    """The mean and covariance under each set of weights. These alone are not robust."""
    mean = matmul(weights, points.T)
    centred = points - mean[..., None]
    return mean, matmul(centred * weights[:, None], centred.mT)


def local_spread(x: Float[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, ""]:
    """The median gap between smoothed quantiles, scaled to a normal's standard deviation.

    The empty space between clusters falls in a few gaps, so this follows the width of the
    clusters and not their distance apart.
    """
    order = jnp.argsort(frozen(x))
    level = jnp.cumsum(weights[order])[:-1] * _WINDOWS
    u = jnp.clip(level - jnp.arange(_WINDOWS, dtype=x.dtype)[:, None], 0, 1)
    passed = u**3 * (10 - 15 * u + 6 * u**2)
    windows, steps = passed[:-1] - passed[1:], jnp.diff(x[order])
    gaps = matmul(windows, steps)
    mostly_tied = jnp.mean(((windows > 1e-6) & (steps > 0)).any(1)) < 0.5
    spread = jnp.where(mostly_tied, gaps.mean(), jnp.median(gaps)) * _WINDOWS * _NORMAL_DENSITY
    return jnp.where(spread > 0, spread, 1)
