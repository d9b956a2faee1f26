"""Entropic transport between mixing measures, and its debiased form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import frozen
from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_count, as_order, as_positive
from mixot.transport._costs import Cost
from mixot.transport._entropic import Entropic, entropic_optimum
from mixot.transport._exact import Solved
from mixot.transport._ground import Scalar, lengths, longest, positive_or_one, powers, unscaled
from mixot.transport._mass import live_cells
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, compare
from mixot.transport._status import Code, Result, TransportStatus, first_trouble, unless

RELATIVE_EPSILON = 0.05
# A Newton step takes the cube of this many operations.
MAX_ATOMS = 8192


class EntropicSolution(Solved):
    """An entropic solution, whose plan is P_ij = a_i b_j exp((u_i + v_j − cost_ij) / ε)."""

    plan: Float[Array, "*batch n m"]
    epsilon: Float[Array, "*batch"]


def entropic_transport(
    G: MixingMeasure,
    H: MixingMeasure,
    r: float = 2,
    epsilon: Any = None,
    *,
    cost: CostLike = None,
    max_steps: int = 1000,
) -> EntropicSolution:
    """OT(G, H) = min <P, ρ^r> + ε KL(P | a ⊗ b). The arguments are `sinkhorn_divergence`'s."""
    cost = as_cost(cost, G, H)
    return _compare(_transport, G, H, r, epsilon, cost, max_steps, size=min(G.k, H.k))


def sinkhorn_divergence(
    G: MixingMeasure,
    H: MixingMeasure,
    r: float = 2,
    epsilon: Any = None,
    *,
    cost: CostLike = None,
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
        cost: The ground metric ρ, as for `wasserstein`. It must be finite.
        max_steps: The cap on the Newton steps that follow Sinkhorn's iterations.

    Returns:
        The divergence. It is NaN for a failed fit, and under a transform for invalid input or a
        solve that did not converge.
    """
    cost = as_cost(cost, G, H)
    return _compare(_divergence, G, H, r, epsilon, cost, max_steps, size=max(G.k, H.k))


def _compare(
    of: Callable[..., tuple[Result, Code]],
    G: MixingMeasure,
    H: MixingMeasure,
    r: Any,
    epsilon: Any,
    cost: Cost,
    max_steps: Any,
    size: int,
) -> Result:
    if size > MAX_ATOMS:
        raise ValueError(
            f"Entropic transport solves a linear system in at most {MAX_ATOMS} atoms, but these "
            f"measures have {G.k} and {H.k}. Merge atoms, or use transport.sliced_wasserstein."
        )
    epsilon = None if epsilon is None else as_positive(epsilon, "epsilon")
    r, max_steps = as_order(r, finite=True), as_count(max_steps, "max_steps", least=0)
    return compare(of, G, H, cost, epsilon, r=r, max_steps=max_steps)


class _Units(NamedTuple):
    """The longest distance between the two measures, and ε in units of its r-th power."""

    scale: Scalar
    epsilon: Scalar
    status: Code


def _units(pair: Pair, cost: Cost, epsilon: Array | None, r: float) -> _Units:
    (a, b), across = pair.weights, cost.displacements(pair.domain, *pair.atoms)
    top = frozen(longest(live_cells(pair.weights), lengths(across)))
    scale = positive_or_one(top)
    if epsilon is None:
        mean = jnp.sum(a[:, None] * b[None] * powers(across, scale, r))
        epsilon = positive_or_one(RELATIVE_EPSILON * mean)
    else:
        epsilon = unscaled(epsilon.astype(a.dtype), 1 / scale, r)
    status = first_trouble(
        pair.status,
        unless(jnp.isfinite(top), TransportStatus.INVALID_COST),
        unless((epsilon > 0) & (epsilon < jnp.inf), TransportStatus.MAX_STEPS),
    )
    return _Units(scale, epsilon, status)


def _optimum(
    pair: Pair, sides: tuple[int, int], cost: Cost, units: _Units, r: float, max_steps: int
) -> Entropic:
    """Transport, in units of ε, from one side of the pair to the same or the other."""
    # From differences, since ott's expanded square loses float32's digits at an offset.
    displacement = cost.displacements(pair.domain, *(pair.atoms[side] for side in sides))
    scaled = powers(displacement, units.scale, r) / units.epsilon
    scaled = jnp.where(units.status == TransportStatus.SOLVED, scaled, 0)
    return entropic_optimum(pair.weights[sides[0]], pair.weights[sides[1]], scaled, max_steps)


def _not_negative(value: Scalar) -> Scalar:
    """Without the rounding that took it below zero. Derivatives are unchanged."""
    return value - frozen(jnp.minimum(value, 0))


def _transport(
    pair: Pair, cost: Cost, epsilon: Array | None, r: float, max_steps: int
) -> tuple[EntropicSolution, Code]:
    units = _units(pair, cost, epsilon, r)
    optimum = _optimum(pair, (0, 1), cost, units, r, max_steps)
    status = first_trouble(units.status, unless(optimum.converged, TransportStatus.MAX_STEPS))
    value, duals, epsilon = jax.tree.map(
        lambda x: unscaled(x * units.epsilon, units.scale, r),
        (_not_negative(optimum.value), optimum.duals, 1),
    )
    return EntropicSolution(value, duals, status, optimum.plan, jnp.asarray(epsilon)), status


def _divergence(
    pair: Pair, cost: Cost, epsilon: Array | None, r: float, max_steps: int
) -> tuple[Scalar, Code]:
    units = _units(pair, cost, epsilon, r)
    across, within_G, within_H = (
        _optimum(pair, sides, cost, units, r, max_steps) for sides in [(0, 1), (0, 0), (1, 1)]
    )
    value = across.value - (within_G.value + within_H.value) / 2
    if r <= 2 and cost.is_flat(pair.domain):  # exp(−ρ^r) is then positive definite.
        value = _not_negative(value)
    converged = across.converged & within_G.converged & within_H.converged
    status = first_trouble(units.status, unless(converged, TransportStatus.MAX_STEPS))
    return unscaled(value * units.epsilon, units.scale, r), status
