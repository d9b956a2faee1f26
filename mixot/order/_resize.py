"""Starts with an atom more or fewer than a fit has."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from mixot._arrays import matmul, safe_divide
from mixot._density import mix
from mixot.data import Rows
from mixot.measure import MixingMeasure, assemble
from mixot.order._task import Task, pick
from mixot.result import Fit

_SPARE_WEIGHT = 1e-4


def resized(measure: MixingMeasure, k: ArrayLike, in_place: bool = False) -> MixingMeasure:
    """A start in the first k slots: the heaviest atoms, and light copies if there are too few.

    Args:
        in_place: Whether the slots have constraints of their own, so that atoms cannot move.
    """
    slots, weights = jnp.arange(measure.k), measure.weights
    order = slots if in_place else jnp.argsort(-weights)
    weights = jnp.where(slots < k, weights[order], 0)
    order = jnp.where(weights > 0, order, jnp.argmax(measure.weights))
    weights = jnp.where((slots < k) & (weights == 0), _SPARE_WEIGHT, weights)
    return assemble(weights / weights.sum(), pick(measure.atoms, order), measure.domain)


def thinned(task: Task, fitted: Fit, k: Array, merges: Bool[Array, ""]) -> MixingMeasure:
    """At most k atoms.

    If `merges`, the lighter of the two that share their rows most gives the other its weight.
    Otherwise the atom goes that the likelihood would miss least.
    """
    measure, rows, slots = fitted.measure, task.rows, jnp.arange(task.max_k)
    weights, others = measure.weights, slots[:, None] != slots
    without = jnp.where(others, weights, 0)
    without = safe_divide(without, without.sum(1, keepdims=True))

    def on_block(block: Rows) -> tuple[Float[Array, "max_k max_k"], Float[Array, " max_k"]]:
        logs = fitted.mixture.kernel.log_densities(measure.atoms, block.x, block.known)
        shares = weights[:, None] * mix(weights, logs)[1]
        left = jax.lax.map(lambda own: matmul(mix(own, logs)[0], block.weights), without)
        return matmul(shares * block.weights, shares.T), left

    overlap, left = rows.sum_over_blocks(on_block, rows.width(task.max_k))
    overlap = safe_divide(overlap, jnp.sqrt(jnp.outer(jnp.diag(overlap), jnp.diag(overlap))))
    lighter = others & (weights[:, None] > 0) & (weights[:, None] <= weights)
    giver, taker = jnp.divmod(jnp.argmax(jnp.where(lighter, overlap, -1)), task.max_k)
    merged = weights.at[taker].add(weights[giver]).at[giver].set(0)
    dropped = without[jnp.argmax(jnp.where((weights > 0) & (left == left), left, -jnp.inf))]
    fewer = jnp.where(merges, merged, dropped)
    return assemble(jnp.where(measure.order > k, fewer, weights), measure.atoms, measure.domain)
