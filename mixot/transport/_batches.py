"""Collections of measures: as one padded batch, as a law, and as a matrix of distances."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot._arrays import as_numbers, is_concrete, select
from mixot.measure import MixingMeasure, assemble
from mixot.status import require
from mixot.transport._arguments import as_order, check_measures
from mixot.transport._costs import Cost
from mixot.transport._ground import take
from mixot.transport._mass import normalised
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import describe, over_pairs
from mixot.transport._status import Code, run
from mixot.transport._wasserstein import pair_distance

Measures = MixingMeasure | Sequence[MixingMeasure]

# The numbers that the problems of one chunk may hold between them.
CHUNK_SIZE = 2**20


def stack(measures: Sequence[MixingMeasure]) -> MixingMeasure:
    """One batch from measures of any sizes, padded with empty atoms."""
    if not isinstance(measures, Sequence) or not measures:
        raise TypeError(f"Expected a batch of measures or a list of them, not {measures!r}.")
    check_measures(**{f"Member {i} of the list": G for i, G in enumerate(measures)})

    def layout(G: MixingMeasure) -> str:
        return f"batch shape {G.batch_shape} and atoms of {describe(G.atoms, G.weights.ndim)}"

    if len(layouts := dict.fromkeys(map(layout, measures))) > 1:
        raise ValueError(f"Measures must match to be stacked, but have {' or '.join(layouts)}.")
    domain = next((G.domain for G in measures if G.domain is not None), None)
    k = max(G.k for G in measures)
    # NumPy, where it can, since JAX would compile for each size.
    xp = np if is_concrete(measures) else jnp
    members = [padded(jax.tree.map(xp.asarray, G), k) for G in measures]
    parts = [(G.weights, G.atoms) for G in members]
    weights, atoms = jax.tree.map(lambda *leaves: jnp.asarray(xp.stack(leaves)), *parts)
    return assemble(weights, atoms, domain)


def padded(G: MixingMeasure, k: int) -> MixingMeasure:
    """`G` with k slots. The new ones are empty copies of the last, so they lie in the domain."""
    sources, axis = np.minimum(np.arange(k), G.k - 1), G.weights.ndim - 1
    weights, atoms = jax.tree.map(lambda leaf: leaf.take(sources, axis), (G.weights, G.atoms))
    return assemble(weights * (np.arange(k) < G.k), atoms, G.domain)


def as_batch(measures: Measures) -> MixingMeasure:
    return measures if isinstance(measures, MixingMeasure) else stack(measures)


def flattened(batch: MixingMeasure) -> MixingMeasure:
    """The members along one axis."""
    depth = len(batch.batch_shape)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:]), batch)


def as_shares(weights: Any, batch: MixingMeasure) -> Any:
    """The checked weights of a batch's members, or None."""
    if 0 in batch.batch_shape:
        raise ValueError("The batch has no members.")
    if weights is None:
        return None
    weights = as_numbers(weights, "weights")
    if weights.shape != batch.batch_shape:
        raise ValueError(
            f"weights must have one entry for each member, in shape {batch.batch_shape}, "
            f"not {weights.shape}."
        )
    valid = (weights >= 0) & (weights < np.inf) & (weights.sum() > 0)
    require(valid, "The members' weights must be finite, not negative, and not all zero.")
    return weights


def as_laws(G: Measures, H: Measures, weights: Any) -> tuple[MixingMeasure, MixingMeasure, tuple]:
    if not (isinstance(weights, tuple | list) and len(weights) == 2):
        raise ValueError("weights must be a pair, with an array or None for each law.")
    G, H = as_batch(G), as_batch(H)
    return G, H, tuple(map(as_shares, weights, (G, H)))


def law_of(
    batch: MixingMeasure, weights: Array | None
) -> tuple[MixingMeasure, Float[Array, " members"], Code]:
    """The members along one axis, and their shares. A failed fit with no share is replaced."""
    members = flattened(batch)
    count, dtype = len(members.weights), jnp.result_type(*jax.tree.leaves(batch))
    if weights is None:
        return members, jnp.full(count, 1 / count, dtype), jnp.int32(0)
    shares, status = normalised(weights.ravel() / abs(weights.sum()), dtype)
    heaviest = take(members, shares.argmax())

    def mended(G: MixingMeasure, share: Array) -> MixingMeasure:
        failed = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(G)]).any()
        return select(failed & (share == 0), heaviest, G)

    return jax.vmap(mended)(members, shares), shares, status


def pooled(
    members: MixingMeasure, shares: Float[Array, " members"]
) -> tuple[Float[Array, "members k"], MixingMeasure, Code]:
    """The members' normalised weights, and their mean measure, which has all their atoms."""
    weights, statuses = jax.vmap(lambda row: normalised(row, shares.dtype))(members.weights)
    parts = shares[:, None] * weights, members.atoms
    mass, atoms = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), parts)
    return weights, assemble(mass, atoms, members.domain), statuses.max()


def in_chunks(function: Callable[[Array], PyTree], count: int, size: int) -> PyTree:
    """`function` of each index below `count`, in bounded memory, if one call holds `size` numbers.

    The last chunk is padded, where `lax.map` would compile the function again for it.
    """
    chunks = min(math.ceil(count * size / CHUNK_SIZE), count)
    if chunks <= 1:
        return jax.vmap(function)(jnp.arange(count))
    width = math.ceil(count / chunks)
    indices = jnp.minimum(jnp.arange(math.ceil(count / width) * width), count - 1)
    chunk = jax.checkpoint(jax.vmap(function), prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    results = jax.lax.map(chunk, indices.reshape(-1, width))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:count], results)


def pairwise_wasserstein(
    G: Measures,
    H: Measures | None = None,
    r: float = 1,
    *,
    cost: CostLike = None,
    root: bool = True,
) -> Float[Array, "..."]:
    """`wasserstein` from every member of `G` to every member of `H`, in bounded memory.

    Args:
        G: A batch, or a list of measures of any sizes.
        H: Another, and by default `G`.

    Returns:
        An array with the batch axes of `G`, then those of `H`.
    """
    G = as_batch(G)
    H = G if H is None else as_batch(H)
    cost = as_cost(cost, G, H)
    return run(all_distances, G, H, cost, r=as_order(r, finite=not root), root=bool(root))


def all_distances(
    G: MixingMeasure, H: MixingMeasure, cost: Cost, r: float, root: bool
) -> tuple[Array, Code]:
    shape = G.batch_shape + H.batch_shape
    G, H = flattened(G), flattened(H)

    def distance(index: Array) -> tuple[Array, Code]:
        row, column = jnp.divmod(index, len(H.weights))
        return over_pairs(take(G, row), take(H, column), cost, of=pair_distance, r=r, root=root)

    coordinates = sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(G.atoms))
    results = in_chunks(distance, math.prod(shape), G.k * H.k * coordinates)
    return jax.tree.map(lambda leaf: leaf.reshape(shape), results)
