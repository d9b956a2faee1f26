"""Lemmas 3.1 and 3.2 of the paper on the hierarchical Dirichlet process."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from mixot._arrays import replaced
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._le_cam import product_affinity
from mixot.theory._model import read_pair
from mixot.theory._sizes import optimal_plan
from mixot.transport import coupling
from mixot.transport._arguments import as_count, as_positive, check_measures


@dataclasses.dataclass(frozen=True)
class GroupBounds:
    """Upper bounds on the divergences between the laws of one group under two base measures.

    Attributes:
        chi: On ∫ p² / q, which is one more than χ². It is infinite where the tails decide it.
    """

    kullback_leibler: float
    squared_hellinger: float
    total_variation: float
    chi: float


def coupled_dirichlet(
    G: MixingMeasure, H: MixingMeasure, alpha: Any, key: PRNGKeyArray, count: int, r: float = 1
) -> tuple[MixingMeasure, MixingMeasure]:
    """Batches of Q ~ DP(α G) and Q' ~ DP(α H), coupled so that E W_r^r(Q, Q') = W_r^r(G, H).

    No coupling does better, which is Lemma 3.1: the two Dirichlet laws are as far apart as their
    bases. One process is drawn on the optimal plan, and Q and Q' are its margins.
    """
    check_measures(G=G, H=H)
    if G.batch_shape or H.batch_shape:
        raise ValueError("G and H must each be one measure. Use vmap for a batch.")
    count, plan = as_count(count, "count"), coupling(G, H, r).plan
    shapes = jnp.asarray(as_positive(alpha, "alpha"), plan.dtype) * plan
    logs = jax.random.loggamma(
        key, jnp.where(plan > 0, shapes, 1), (count, *plan.shape), plan.dtype
    )
    joint = jax.nn.softmax(logs, (1, 2), where=plan > 0)

    def margin(base: MixingMeasure, axis: int) -> MixingMeasure:
        atoms = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), base.atoms)
        return replaced(base, weights=joint.sum(axis), atoms=atoms)

    return margin(G, 2), margin(H, 1)


def group_bounds(
    kernel: Kernel, G: MixingMeasure, H: MixingMeasure, n: int, *, known: Any = None
) -> GroupBounds:
    """Lemma 3.2, corrected, for groups of n rows from Q ~ DP(α G) and from Q' ~ DP(α H), at any α.

    Where the lemma bounds the divergence of two components by a power of their distance, this
    transports the divergence itself, so it needs no constants and is never looser.
    """
    n, (first, second) = as_count(n, "n"), read_pair(kernel, G, H, known)
    ours, theirs = (np.maximum(side.expand(side.atoms, 0)[0], -1e300) for side in (first, second))

    def least_cost(cost: np.ndarray) -> float:
        return max(float(np.sum(optimal_plan(first.weights, second.weights, cost)[0] * cost)), 0.0)

    information = np.array([(logs - theirs) @ np.exp(logs) for logs in ours])
    squares = np.array(
        [np.sum((np.exp(logs / 2) - np.exp(theirs / 2)) ** 2, 1) / 2 for logs in ours]
    )
    squared_hellinger, variation = product_affinity(least_cost(squares), n)
    with np.errstate(over="ignore"):
        chi = float(np.exp(n * max(_log_chi(p, q) for p in ours for q in theirs)))
    return GroupBounds(n * least_cost(information), squared_hellinger, variation, chi)


def _log_chi(p: np.ndarray, q: np.ndarray) -> float:
    """From log masses. An integrand that lives out where the sites end may go on past them."""
    total = np.logaddexp.reduce(2 * p - q)
    outer = np.logaddexp.reduce((2 * p - q)[p < -60], initial=-np.inf)
    return np.inf if outer > total - 14 else total
