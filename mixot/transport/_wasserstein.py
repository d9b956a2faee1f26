"""The exact Wasserstein distance between mixing measures."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mixot.domains import Atom
from mixot.measure import MixingMeasure
from mixot.transport._bures import bures_displacements
from mixot.transport._exact import least_cost
from mixot.transport._ground import (
    lengths,
    pairwise,
    positive_or_one,
    powers,
    safe_power,
    user_displacement,
)
from mixot.transport._line import quantile_plan
from mixot.transport._mass import Marginals, precision_of
from mixot.transport._pairs import (
    aligned_atoms,
    as_order,
    check_measures,
    checked_marginals,
    over_batch,
)
from mixot.transport._simplex import check_size, optimal_basis
from mixot.transport._status import TransportStatus, raise_if_concrete, spoil, unless

Scalar = Float[Array, ""]
Code = Int[Array, ""]


def wasserstein(
    G: MixingMeasure,
    H: MixingMeasure,
    r: float = 1,
    *,
    cost: Literal["bures"] | Callable[[Atom, Atom], Array] | None = None,
    root: bool = True,
) -> Float[Array, "*batch"]:
    """W_r(G, H) = (min Σ P_ij ρ(θ_i, θ'_j)^r)^(1/r), over the couplings P of the weights.

    Args:
        G: A measure, or a batch of them.
        H: Another. Batch axes broadcast, and a plain measure adopts the other's domain.
        r: The order, a Python number of at least 1.
        cost: The ground metric ρ. By default the domain's; `"bures"` for W_2 between normal
            components; or a function of two atoms, whose result is raised to the power r.
        root: With False, return W_r^r, which is smooth at zero.

    Returns:
        The distance. It is NaN for a failed fit, and for invalid input under a transform.
    """
    check_measures(G, H)
    r = as_order(r)
    given = None
    if callable(cost):
        check_size(G.k, H.k)

        def displacements(G: MixingMeasure, H: MixingMeasure) -> Array:
            return pairwise(functools.partial(user_displacement, cost), *aligned_atoms(G, H)[1:])

        # Outside `jit`, which would compile for each new lambda and freeze what an old one reads.
        given = over_batch(displacements, (G.batch_shape, H.batch_shape))(G, H)
    elif not (cost is None or (isinstance(cost, str) and cost == "bures")):
        raise ValueError(
            f'cost must be None, "bures" or a function of two atoms, not {cost!r}. '
            "For a matrix of costs, use transport.solve."
        )
    distance, status = _distances(G, H, given, r, isinstance(cost, str), bool(root))
    raise_if_concrete(status)
    return distance


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _distances(
    G: MixingMeasure, H: MixingMeasure, given: Array | None, r: float, bures: bool, root: bool
) -> tuple[Float[Array, "*batch"], Int[Array, "*batch"]]:
    shapes = G.batch_shape, H.batch_shape, () if given is None else given.shape[:-3]
    return over_batch(functools.partial(_distance, r=r, bures=bures, root=root), shapes)(
        G, H, given
    )


def _distance(
    G: MixingMeasure, H: MixingMeasure, given: Array | None, r: float, bures: bool, root: bool
) -> tuple[Scalar, Code]:
    weights, status = checked_marginals(G, H)
    precision = precision_of(G.weights, H.weights)
    domain, x, y = aligned_atoms(G, H)
    if given is not None:
        value, scale, status = _by_simplex(weights, given, r, precision, status)
    elif bures:
        value, scale, status = _by_simplex(weights, bures_displacements(x, y), r, precision, status)
    else:
        x, y = jax.vmap(domain.embed)(x), jax.vmap(domain.embed)(y)
        if x.shape[1] == 1:
            value, scale, status = _by_quantiles(weights, x[:, 0], y[:, 0], r, precision, status)
        else:
            value, scale, status = _by_simplex(weights, x[:, None] - y[None], r, precision, status)

    if root and r != 1:
        return spoil(scale * safe_power(value, 1 / r), status), status
    half = scale ** (r / 2)  # scale^r alone may overflow where the result does not.
    return spoil(value * scale if r == 1 else value * half * half, status), status


def _by_quantiles(
    weights: Marginals, x: Array, y: Array, r: float, precision: float, status: Code
) -> tuple[Scalar, Scalar, Code]:
    """(W_r / scale)^r, the scale and the status, on the line."""
    flow, gap = quantile_plan(weights, x, y, precision)
    scale = jax.lax.stop_gradient(jnp.where(flow > 0, abs(gap), 0).max())
    status = unless(status, jnp.isfinite(scale), TransportStatus.INVALID_COST)
    scale = positive_or_one(scale)
    return jnp.sum(flow * powers(gap[:, None], scale, r)), scale, status


def _by_simplex(
    weights: Marginals,
    displacement: Float[Array, "n m d"],
    r: float,
    precision: float,
    status: Code,
) -> tuple[Scalar, Scalar, Code]:
    """(W_r / scale)^r, the scale and the status, for any ground metric."""
    a, b = weights
    check_size(len(a), len(b))
    ground = lengths(displacement)
    finite = jnp.isfinite(ground)
    empty = (a[:, None] == 0) | (b[None] == 0)
    status = unless(status, (finite | empty).all(), TransportStatus.INVALID_COST)
    ground = jnp.where(finite, ground, jnp.finfo(ground.dtype).max)
    basis = optimal_basis(a, b, ground, r, precision)
    scale = positive_or_one(basis.scale)
    basis = basis._replace(scale=basis.scale / scale)
    value = least_cost(weights, powers(displacement, scale, r), basis)
    return value, scale, unless(status, basis.converged, TransportStatus.MAX_PIVOTS)
