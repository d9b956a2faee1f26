"""The debiased Sinkhorn divergence between mixing measures."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mixot._arrays import as_numbers, is_concrete
from mixot.measure import MixingMeasure
from mixot.transport._entropic import entropic_cost
from mixot.transport._ground import lengths, positive_or_one, powers
from mixot.transport._pairs import (
    aligned_atoms,
    as_order,
    check_measures,
    checked_marginals,
    over_batch,
)
from mixot.transport._status import TransportStatus, raise_if_concrete, spoil, unless

RELATIVE_EPSILON = 0.05


def sinkhorn_divergence(
    G: MixingMeasure,
    H: MixingMeasure,
    r: float = 2,
    epsilon: Any = None,
    *,
    max_steps: int = 1000,
) -> Float[Array, "*batch"]:
    """OT(G, H) − OT(G, G) / 2 − OT(H, H) / 2, where OT = min <P, ρ^r> + ε KL(P | a ⊗ b).

    It tends to W_r^r as ε falls to zero.

    Args:
        G: A measure, or a batch of them.
        H: Another. Batch axes broadcast, and a plain measure adopts the other's domain.
        r: The order, a Python number of at least 1.
        epsilon: ε, in the units of ρ^r. By default 0.05 times the mean of ρ^r under G ⊗ H, which
            is differentiated like the rest.
        max_steps: The cap on the Newton steps that follow Sinkhorn's iterations.

    Returns:
        The divergence. It is NaN for a failed fit, and under a transform for invalid input or a
        solve that did not converge.
    """
    check_measures(G, H)
    if not (isinstance(max_steps, int) and max_steps >= 0):
        raise ValueError(f"max_steps must be an integer, zero or more, not {max_steps!r}.")
    if epsilon is not None:
        epsilon = as_numbers(epsilon, "epsilon")
        if epsilon.ndim or (is_concrete(epsilon) and not 0 < epsilon < np.inf):
            raise ValueError(
                f"epsilon must be one positive, finite number, not {epsilon}. "
                "For epsilon = 0, use wasserstein with root=False."
            )
    divergence, status = _divergences(G, H, epsilon, as_order(r), max_steps)
    raise_if_concrete(status)
    return divergence


@functools.partial(jax.jit, static_argnums=(3, 4))
def _divergences(
    G: MixingMeasure, H: MixingMeasure, epsilon: Array | None, r: float, max_steps: int
) -> tuple[Float[Array, "*batch"], Int[Array, "*batch"]]:
    divergence = functools.partial(_divergence, epsilon=epsilon, r=r, max_steps=max_steps)
    return over_batch(divergence, (G.batch_shape, H.batch_shape))(G, H)


def _divergence(
    G: MixingMeasure, H: MixingMeasure, epsilon: Array | None, r: float, max_steps: int
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    (a, b), status = checked_marginals(G, H)
    domain, x, y = aligned_atoms(G, H)
    x, y = jax.vmap(domain.embed)(x), jax.vmap(domain.embed)(y)
    live = (a[:, None] > 0) & (b[None] > 0)
    scale = jnp.where(live, lengths(x[:, None] - y[None]), 0).max()
    status = unless(status, jnp.isfinite(scale), TransportStatus.INVALID_COST)
    scale = positive_or_one(scale)
    half = scale ** (r / 2)  # scale^r alone may overflow where the result does not.

    def cost(x: Array, y: Array) -> Array:
        # Differences, since ott's expanded square loses float32's digits at an offset.
        return powers(x[:, None] - y[None], scale, r)

    if epsilon is None:
        epsilon = positive_or_one(RELATIVE_EPSILON * jnp.sum(a[:, None] * b[None] * cost(x, y)))
    else:
        epsilon = epsilon.astype(a.dtype) / half / half
    status = unless(status, (epsilon > 0) & (epsilon < jnp.inf), TransportStatus.MAX_STEPS)

    def transport(a: Array, x: Array, b: Array, y: Array) -> tuple[Array, Array]:
        scaled = jnp.where(status == TransportStatus.SOLVED, cost(x, y) / epsilon, 0)
        return entropic_cost(a, b, scaled, max_steps)

    terms = transport(a, x, b, y), transport(a, x, a, x), transport(b, y, b, y)
    (across, within_G, within_H), converged = zip(*terms, strict=True)
    status = unless(status, jnp.stack(converged).all(), TransportStatus.MAX_STEPS)
    value = across - (within_G + within_H) / 2
    if r <= 2:  # exp(−ρ^r) is then positive definite, so only rounding can be negative.
        value -= jax.lax.stop_gradient(jnp.minimum(value, 0))
    return spoil(value * epsilon * half * half, status), status
