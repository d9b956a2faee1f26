"""The survey's D_N, for mixtures of products, whose atoms are learnt √N times better."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_positive
from mixot.transport._costs import Cost
from mixot.transport._ground import Scalar, lengths
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, compare
from mixot.transport._status import Code, TransportStatus, first_trouble, unless
from mixot.transport._wasserstein import least_distance


def product_distance(
    G: MixingMeasure, H: MixingMeasure, N: Any, *, cost: CostLike = None
) -> Float[Array, "*batch"]:
    """D_N = min over permutations τ of Σ √N ρ(θ_τ(i), θ'_i) + |p_τ(i) − p'_i|.

    Args:
        G: A measure, or a batch of them.
        H: Another, with as many atoms. Empty ones do not count.
        N: The length of a sequence, or the mean length.
        cost: The ground metric ρ, as for `wasserstein`.
    """
    return compare(_product, G, H, as_cost(cost, G, H), as_positive(N, "N"))


def _product(pair: Pair, cost: Cost, N: Scalar) -> tuple[Scalar, Code]:
    """k times W_1 between equal weights on the points (θ, p): the survey's Lemma 4.4."""
    a, b = pair.weights
    moved = jnp.sqrt(N).astype(a.dtype) * lengths(cost.displacements(pair.domain, *pair.atoms))
    ground = moved + lengths((a[:, None] - b[None])[..., None])
    k, other_k = (jnp.sum(weights > 0, dtype=a.dtype) for weights in (a, b))
    equal = (a > 0) / k, (b > 0) / other_k
    mean, status = least_distance(equal, ground[..., None], pair.precision, r=1, root=True)
    return k * mean, first_trouble(unless(k == other_k, TransportStatus.UNEQUAL_ORDERS), status)
