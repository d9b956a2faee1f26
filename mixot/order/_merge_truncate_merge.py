"""Merge-Truncate-Merge, which clears the spare atoms out of a posterior draw."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import as_numbers
from mixot.measure import MixingMeasure, assemble
from mixot.order._task import pick
from mixot.status import require
from mixot.transport._costs import Euclidean
from mixot.transport._ground import lengths
from mixot.transport._pairs import domain_of

# How many distances between atoms are held at once.
_PAIRS_AT_ONCE = 2**22


def merge_truncate_merge(
    measure: MixingMeasure,
    *,
    key: PRNGKeyArray,
    n: ArrayLike | None = None,
    radius: ArrayLike | None = None,
    c: ArrayLike = 0.5,
    r: ArrayLike = 2,
    scale: ArrayLike = 1.0,
) -> MixingMeasure:
    """The measure without its atoms that are close to others or too light. Atoms never move.

    The result has the same slots, heaviest first, and its `.order` estimates the true one.

    Args:
        measure: A posterior draw, or a batch of them.
        key: Seeds the order in which atoms absorb their neighbours.
        n: The number of observations, which sets ω = √(log log n / log n), as suits a Dirichlet
            process mixture of normals.
        radius: ω itself, in units of `scale`. It must exceed the draw's error in W_r.
        c: Atoms lighter than (c ω)^r are dropped. The result is sensitive to it.
        r: The order of the Wasserstein distance in which the posterior contracts.
        scale: The unit of distance between atoms, such as the kernel's standard deviation.
    """
    if not isinstance(measure, MixingMeasure):
        raise TypeError(f"measure must be a MixingMeasure, not {type(measure).__name__}.")
    if (n is None) == (radius is None):
        raise TypeError("Give either n, the number of observations, or radius.")
    valid = True
    if n is not None:
        count = as_numbers(n, "n")
        valid, log = require(count >= 3, "n must be at least 3."), count.__array_namespace__().log
        radius = (log(log(count)) / log(count)) ** 0.5
    given = {"radius": radius, "c": c, "r": r, "scale": scale}
    numbers = [as_numbers(value, name) for name, value in given.items()]
    for name, value in zip(given, numbers, strict=True):
        holds = (value > 0) & (value < np.inf) & (value.ndim == 0)
        valid &= require(holds, f"{name} must be one positive number.")
    return _over_draws(measure, key, valid, *numbers)


@jax.jit
def _over_draws(measure: MixingMeasure, key: PRNGKeyArray, valid: Array, *numbers: Array):
    batch, count = measure.batch_shape, math.prod(measure.batch_shape)
    draws = jax.tree.map(lambda a: a.reshape(count, *a.shape[len(batch) :]), measure)
    draws = jax.lax.map(
        lambda draw: _reduced(*draw, *numbers),
        (draws, jax.random.split(key, count)),
        batch_size=max(_PAIRS_AT_ONCE // measure.k**2, 1),
    )
    return jax.tree.map(lambda a: jnp.where(valid, a, jnp.nan).reshape(batch + a.shape[1:]), draws)


def _reduced(
    measure: MixingMeasure, key: PRNGKeyArray, radius: Array, c: Array, r: Array, scale: Array
) -> MixingMeasure:
    weights, slots = measure.weights, jnp.arange(measure.k)
    apart = Euclidean().displacements(domain_of(measure), measure.atoms, measure.atoms)
    distances: Float[Array, "k k"] = lengths(apart) / scale

    # Gumbel noise orders the atoms as sampling without replacement would.
    order = jnp.argsort(-(jnp.log(weights) + jax.random.gumbel(key, weights.shape, weights.dtype)))
    distances = distances[order][:, order]

    def merge(i: Array, weights: Array) -> Array:
        hosts = (slots < i) & (weights > 0) & (distances[i] <= radius)
        host = jnp.where(hosts.any(), jnp.argmax(hosts), i)
        return weights.at[i].set(0).at[host].add(weights[i])

    weights = jax.lax.fori_loop(0, measure.k, merge, weights[order])
    by_weight = jnp.argsort(-weights)
    order, weights, distances = (
        order[by_weight],
        weights[by_weight],
        distances[by_weight][:, by_weight],
    )
    least = (c * radius) ** r

    def truncate(i: Array, kept: Array) -> Array:
        cheap = (slots < i) & kept & (weights[i] * distances[i] ** r <= least)
        return kept.at[i].set((weights[i] > least) & ~cheap.any())

    # The heaviest atom always stays.
    kept = jax.lax.fori_loop(1, measure.k, truncate, slots == 0)
    nearest = jnp.argmin(jnp.where(kept, distances, jnp.inf), axis=1)
    weights = jax.ops.segment_sum(weights, nearest, measure.k)
    last = jnp.argsort(-weights)
    return assemble(weights[last], pick(measure.atoms, order[last]), measure.domain)
