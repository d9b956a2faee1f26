"""Weights and flows, with rounding told apart from real mass."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike, Float

from mixot._arrays import MASS_TOLERANCE
from mixot.transport._status import Code, TransportStatus, first_trouble, unless

Marginals = tuple[Float[Array, " n"], Float[Array, " m"]]


def normalised(weights: Float[Array, " n"], dtype: DTypeLike) -> tuple[Float[Array, " n"], Code]:
    """Weights that sum to one, and a status. Invalid ones become uniform, so that solvers end."""
    weights = weights.astype(dtype)
    mass = weights.sum()
    valid = (weights.min() >= 0) & (abs(mass - 1) <= MASS_TOLERANCE)
    status = first_trouble(
        unless(~jnp.isnan(mass), TransportStatus.MISSING),
        unless(valid, TransportStatus.INVALID_WEIGHTS),
    )
    return jnp.where(valid, weights / jnp.where(valid, mass, 1), 1 / len(weights)), status


def marginals(
    a: Float[Array, " n"], b: Float[Array, " m"], dtype: DTypeLike
) -> tuple[Marginals, Code]:
    (a, first), (b, second) = normalised(a, dtype), normalised(b, dtype)
    return (a, b), first_trouble(first, second)


def live_cells(weights: Marginals) -> Bool[Array, "n m"]:
    """The pairs of atoms of which neither is empty."""
    return (weights[0][:, None] > 0) & (weights[1][None] > 0)


def precision_of(a: Array, b: Array) -> float:
    """The relative rounding in the coarser of two sets of weights."""
    return float(max(jnp.finfo(a.dtype).eps, jnp.finfo(b.dtype).eps))


def discard_rounding(flow: Any, summed: Any, lighter_atom: Any, precision: float) -> Any:
    """Zero the flows that are only the rounding error of sums as large as `summed`.

    The r-th root would magnify them: 0.1 + 0.2 − 0.3 is 5e-17, whose 20th root is 0.15. A flow
    that is a real share of one of its atoms stays, however light. Takes NumPy or JAX arrays.
    """
    xp = flow.__array_namespace__()
    noise = xp.minimum(2 * precision * summed, precision**0.5 * lighter_atom)
    return xp.where(flow > noise, xp.minimum(flow, lighter_atom), 0)
