"""Two measures made comparable: one domain, one dtype and one batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot.domains import Domain
from mixot.measure import MixingMeasure, name_of, plain_domain
from mixot.transport._mass import Marginals, marginals, precision_of
from mixot.transport._status import Code, Result, TransportStatus, first_trouble, run, unless

Shape = tuple[int, ...]


class Pair(NamedTuple):
    """Two single measures with normalised weights, their rounding, and what is wrong with them."""

    weights: Marginals
    atoms: tuple[PyTree, PyTree]
    domain: Domain
    precision: float
    status: Code

    def coordinates(self) -> tuple[Float[Array, "n d"], Float[Array, "m d"]]:
        embed = jax.vmap(self.domain.embed)
        return embed(self.atoms[0]), embed(self.atoms[1])


def pair_of(G: MixingMeasure, H: MixingMeasure) -> Pair:
    weights, status = marginals(G.weights, H.weights, common_dtype(G, H))
    domain, x, y = aligned_atoms(G, H)
    status = first_trouble(status, atom_status(G), atom_status(H))
    return Pair(weights, (x, y), domain, precision_of(G.weights, H.weights), status)


def atom_status(G: MixingMeasure) -> Code:
    """NaN marks a failed fit. An infinite atom is invalid unless it is empty."""
    sizes = jnp.hstack([abs(leaf).reshape(G.k, -1) for leaf in jax.tree.leaves(G.atoms)])
    return first_trouble(
        unless(~jnp.isnan(sizes).any(), TransportStatus.MISSING),
        unless(~(jnp.isinf(sizes) & (G.weights[:, None] > 0)).any(), TransportStatus.INVALID_COST),
    )


def compare(
    of: Callable[..., tuple[Result, Code]],
    G: MixingMeasure,
    H: MixingMeasure,
    *arguments: Any,
    **static: Hashable,
) -> Result:
    """`of(pair, *arguments, **static)` over two batches, compiled, with its status acted on."""
    return run(over_pairs, G, H, *arguments, of=of, **static)


def over_pairs(
    G: MixingMeasure,
    H: MixingMeasure,
    *arguments: Any,
    of: Callable[..., tuple[Result, Code]],
    **static: Hashable,
) -> tuple[Result, Code]:
    def of_measures(G: MixingMeasure, H: MixingMeasure) -> tuple[Result, Code]:
        pair = pair_of(G, H)
        result, status = of(pair, *arguments, **static)
        return result, first_trouble(pair.status, status)

    return over_batch(of_measures, (G.batch_shape, H.batch_shape))(G, H)


def common_batch(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"The batch shapes {listed} do not broadcast.") from None


def over_batch(function: Callable, shapes: Sequence[Shape]) -> Callable:
    """`function` over pytrees whose leading axes are `shapes`, broadcast together."""
    batch = common_batch(*shapes)
    for _ in batch:
        function = jax.vmap(function)

    def broadcast(tree: PyTree, shape: Shape) -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(shape) :]), tree)

    return lambda *trees: function(*map(broadcast, trees, shapes))


def domain_of(G: MixingMeasure) -> Domain:
    """The measure's domain, which for a plain one is real numbers."""
    return G.domain or plain_domain(G.atoms)


def aligned_atoms(G: MixingMeasure, H: MixingMeasure) -> tuple[Domain, PyTree, PyTree]:
    """The domain of one pair, and its atoms. A plain measure adopts the other's domain."""
    if G.domain is None and H.domain is not None:
        domain, y, x = aligned_atoms(H, G)
        return domain, x, y
    domain = domain_of(G)
    x, y = jax.tree.map(lambda leaf: leaf.astype(common_dtype(G, H)), (G.atoms, H.atoms))
    mismatch = ValueError(
        f"The measures' atoms do not match: one has {describe(x)}, the other {describe(y)}. "
        "They need the same fields and dimensions."
    )
    if jax.tree.structure(x) != jax.tree.structure(y):
        raise mismatch
    y = jax.tree.map(_reshaped_like, y, x)

    # Shapes may still differ in how they are stored, which the domain's embedding undoes.
    ours, tree = jax.tree.flatten(x)
    size = _embedded_size(domain, x)
    for index, theirs in enumerate(jax.tree.leaves(y)):
        if theirs.shape[1:] != ours[index].shape[1:]:
            swapped = [leaf[:1] for leaf in ours]
            swapped[index] = theirs[:1]
            same_rank = theirs.ndim == ours[index].ndim
            if (
                G.domain is None
                or same_rank
                or _embedded_size(domain, tree.unflatten(swapped)) != size
            ):
                raise mismatch
    return domain, x, y


def common_dtype(G: MixingMeasure, H: MixingMeasure) -> np.dtype:
    return jnp.result_type(*jax.tree.leaves((G, H)))


def _reshaped_like(leaf: Array, model: Array) -> Array:
    """`leaf` in the shape of `model`'s atoms, if only axes of length one tell them apart."""
    long_axes = [[size for size in array.shape[1:] if size != 1] for array in (leaf, model)]
    return leaf.reshape(len(leaf), *model.shape[1:]) if long_axes[0] == long_axes[1] else leaf


def _embedded_size(domain: Domain, atoms: PyTree) -> int | None:
    try:
        return jax.eval_shape(jax.vmap(domain.embed), atoms).shape[1]
    except (TypeError, ValueError):  # Shapes that the domain cannot broadcast.
        return None


def describe(atoms: PyTree, depth: int = 1) -> str:
    if isinstance(atoms, Mapping):
        domain = plain_domain(atoms)
        leaves = zip(domain.paths, domain.split(atoms), strict=True)
        fields = (f"{name_of(path)!r} of shape {leaf.shape[depth:]}" for path, leaf in leaves)
        return "fields " + ", ".join(fields)
    return f"shape {atoms.shape[depth:]}"
