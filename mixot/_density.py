"""The mixture density from its components' log densities."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import frozen


def log_mixture(weights: Float[Array, " k"], logs: Float[Array, "k n"]) -> Float[Array, " n"]:
    """log Σ_j p_j f_j, with the right derivative in a weight that is zero."""
    top = frozen(jnp.where(weights[:, None] > 0, logs, -jnp.inf).max(0))
    return top + jnp.log((weights[:, None] * density_ratio(logs, top)).sum(0))


def density_ratio(logs: Array, reference: Array) -> Array:
    """exp(logs - reference), capped for an empty atom that fits a row far better than the rest."""
    cap = math.log(float(jnp.finfo(logs.dtype).max)) / 3
    difference = logs - reference
    return jnp.exp(jnp.where(difference > cap, cap, difference))
