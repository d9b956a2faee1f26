"""Weights and flows, with rounding told apart from real mass."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int

from mixot.measure import MASS_TOLERANCE
from mixot.transport._status import TransportStatus, unless

Marginals = tuple[Float[Array, " n"], Float[Array, " m"]]


def marginals(
    a: Float[Array, " n"], b: Float[Array, " m"], dtype: DTypeLike
) -> tuple[Marginals, Int[Array, ""]]:
    """Both sides normalised, and a status. Invalid weights become uniform, so solvers end."""
    status = unless(0, ~(jnp.isnan(a).any() | jnp.isnan(b).any()), TransportStatus.MISSING)
    normalised = []
    for weights in (a.astype(dtype), b.astype(dtype)):
        valid = (weights >= 0).all() & (abs(weights.sum() - 1) <= MASS_TOLERANCE)
        status = unless(status, valid, TransportStatus.INVALID_WEIGHTS)
        weights = jnp.where(valid, weights, 1)
        normalised.append(weights / weights.sum())
    return (normalised[0], normalised[1]), status


def precision_of(a: Array, b: Array) -> float:
    """The relative rounding in the coarser of two sets of weights."""
    return float(max(jnp.finfo(a.dtype).eps, jnp.finfo(b.dtype).eps))


def discard_rounding(flow: Array, summed: Array, lighter_atom: Array, precision: float) -> Array:
    """Zero the flows that are only the rounding error of sums as large as `summed`.

    The r-th root would magnify them: 0.1 + 0.2 − 0.3 is 5e-17, whose 20th root is 0.15. A flow
    that is a real share of one of its atoms stays, however light. Derivatives are unchanged.
    """
    noise = jnp.minimum(2 * precision * summed, precision**0.5 * lighter_atom)
    spurious = (flow <= noise) | (lighter_atom == 0)
    return flow - jax.lax.stop_gradient(jnp.where(spurious, flow, 0))
