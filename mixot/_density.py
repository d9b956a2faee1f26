"""The mixture density from its components' log densities."""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import eps, frozen, total


def mix(
    weights: Float[Array, " k"], logs: Float[Array, "k n"]
) -> tuple[Float[Array, " n"], Float[Array, "k n"]]:
    """log p_G and each f_j / p_G, with the right derivatives in a weight that is zero."""
    present = frozen(logs) + jnp.where(weights > 0, 0, -jnp.inf).astype(logs.dtype)[:, None]
    top = functools.reduce(_larger, present) if len(logs) <= 8 else present.max(0)
    # An empty atom may fit a row far better than the rest, and must not overflow.
    cap = math.log(float(jnp.finfo(logs.dtype).max)) / 3
    relative = logs - top
    # XLA may round `logs` differently here and in `top`, by enough to empty a far row's density.
    relative -= frozen(jnp.where(abs(relative) < 2 * eps(logs) * abs(top), relative, 0))
    scaled = jnp.exp(jnp.where(relative > cap, cap, relative))
    density = total(weights[:, None] * scaled)
    return top + jnp.log(density), scaled * (1 / density)


def _larger(a: Array, b: Array) -> Array:
    """One instruction, where `jnp.maximum` takes several to look after NaN."""
    return jnp.where(a > b, a, b)
