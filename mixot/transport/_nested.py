"""The Wasserstein distance between laws of measures, whose ground metric is W_r itself."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_order
from mixot.transport._batches import Measures, all_distances, as_laws, law_of
from mixot.transport._costs import Cost
from mixot.transport._ground import Scalar
from mixot.transport._mass import marginals, precision_of
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._status import Code, first_trouble, run
from mixot.transport._wasserstein import least_distance


def nested_wasserstein(
    G: Measures,
    H: Measures,
    r: float = 1,
    *,
    weights: tuple[Any, Any] = (None, None),
    cost: CostLike = None,
    root: bool = True,
) -> Scalar:
    """(min Σ K_st W_r^r(G_s, H_t))^(1/r), over the couplings K of two laws of measures.

    Args:
        G: The members of one law: a batch, all of whose axes are pooled, or a list.
        H: The members of the other.
        weights: For each law, its members' relative weights, or None for equal ones.
        cost: The ground metric between atoms, as for `wasserstein`.
        root: With False, leave out the root.
    """
    G, H, weights = as_laws(G, H, weights)
    r = as_order(r, finite=not root)
    return run(_nested, G, H, weights, as_cost(cost, G, H), r=r, root=bool(root))


def _nested(
    G: MixingMeasure,
    H: MixingMeasure,
    weights: tuple[Array, Array],
    cost: Cost,
    r: float,
    root: bool,
) -> tuple[Scalar, Code]:
    (G, a, first), (H, b, second) = map(law_of, (G, H), weights)
    inner, statuses = all_distances(G, H, cost, r, root=True)
    shares, _ = marginals(a, b, inner.dtype)
    value, status = least_distance(shares, inner[..., None], precision_of(a, b), r, root)
    return value, first_trouble(first, second, jnp.max(statuses), status)
