"""Generalised transport, in which each parameter has its own power: the singularity index."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot._arrays import frozen, is_concrete
from mixot.domains import Atom, Domain
from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_fields, require_fields
from mixot.transport._costs import Cost, Euclidean, by_coordinate
from mixot.transport._ground import positive_or_one, safe_power
from mixot.transport._wasserstein import wasserstein


class _Indexed(Cost):
    """(Σ |θ_i − θ'_i|^κ_i)^(1/r), where r is the largest κ_i."""

    index: PyTree

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Float[Array, " 1"]:
        gaps = Euclidean().differences(domain, x, y)
        index = by_coordinate(self.index, domain, gaps, "index")
        r = index.max()
        # The r-norm of these roots cannot overflow where the powers themselves would.
        roots = safe_power(abs(jnp.concatenate(gaps)), index / r)
        unit = positive_or_one(frozen(roots.max()))
        return unit * safe_power(safe_power(roots / unit, r).sum(keepdims=True), 1 / r)


def generalized_wasserstein(
    G: MixingMeasure, H: MixingMeasure, index: Any, *, root: bool = True
) -> Float[Array, "*batch"]:
    """Transport with the cost Σ |θ_i − θ'_i|^κ_i, to the power 1 / max κ. It is a semi-metric.

    Args:
        index: κ, in concrete numbers of at least 1: one for all, one for each coordinate, or a
            dict of these by field, such as `{"mean": 4, "variance": 2}`.
        root: With False, return the cost of the transport itself.
    """
    if not is_concrete(index):
        raise TypeError("index must hold Python numbers, not traced ones. Make it static.")
    if isinstance(index, Mapping) and not index:
        raise ValueError("index must have an entry for every field of the atoms.")
    index = as_fields(index, "index")
    require_fields(index, lambda k: (k >= 1) & (k < np.inf), "index must be finite and at least 1.")
    r = max(leaf.max() for leaf in jax.tree.leaves(index))
    return wasserstein(G, H, r, cost=_Indexed(index), root=root)
