"""Two measures made comparable: one domain, one dtype and one batch."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from mixot._arrays import is_concrete
from mixot.domains import Domain
from mixot.measure import MixingMeasure
from mixot.transport._mass import Marginals, marginals
from mixot.transport._status import TransportStatus, unless

Shape = tuple[int, ...]


def check_measures(G: Any, H: Any) -> None:
    for name, measure in [("G", G), ("H", H)]:
        if not isinstance(measure, MixingMeasure):
            raise TypeError(
                f"{name} must be a MixingMeasure, not {type(measure).__name__}. "
                "Pass fit.measure, or MixingMeasure(weights, atoms)."
            )


def as_order(r: Any) -> float:
    if not is_concrete(r):
        raise TypeError("r must be a Python number, not a traced one. Make it a static argument.")
    real = isinstance(r, numbers.Real) or (np.ndim(r) == 0 and np.asarray(r).dtype.kind in "iuf")
    if not (real and 1 <= float(r) < math.inf):
        raise ValueError(f"r must be a finite number, at least 1, not {r!r}.")
    return float(r)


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


def checked_marginals(G: MixingMeasure, H: MixingMeasure) -> tuple[Marginals, Int[Array, ""]]:
    """The normalised weights of one pair, and its status so far."""
    weights, status = marginals(G.weights, H.weights, _dtype(G, H))
    missing = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves((G.atoms, H.atoms))])
    return weights, unless(status, ~missing.any(), TransportStatus.MISSING)


def aligned_atoms(G: MixingMeasure, H: MixingMeasure) -> tuple[Domain, PyTree, PyTree]:
    """The domain of one pair, and its atoms. A plain measure adopts the other's domain."""
    if G.domain is None and H.domain is not None:
        domain, y, x = aligned_atoms(H, G)
        return domain, x, y
    domain = G.domain or Domain()
    x, y = jax.tree.map(lambda leaf: leaf.astype(_dtype(G, H)), (G.atoms, H.atoms))
    mismatch = ValueError(
        f"The measures' atoms do not match: one has {_describe(x)}, the other {_describe(y)}. "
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


def _dtype(G: MixingMeasure, H: MixingMeasure) -> np.dtype:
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


def _describe(atoms: PyTree) -> str:
    if isinstance(atoms, Mapping):
        return "fields " + ", ".join(
            f"{name!r} of shape {x.shape[1:]}" for name, x in atoms.items()
        )
    return f"shape {atoms.shape[1:]}"
