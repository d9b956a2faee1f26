"""The exact Wasserstein distance between mixing measures, and the coupling that attains it."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot._arrays import frozen
from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_order
from mixot.transport._bottleneck import bottleneck_cell
from mixot.transport._costs import Cost
from mixot.transport._exact import (
    Basis,
    Solution,
    least_cost,
    optimal_basis,
    solution_of,
    status_of,
)
from mixot.transport._ground import (
    Scalar,
    lengths,
    longest,
    positive_or_one,
    powers,
    take,
    unscaled,
)
from mixot.transport._line import Staircase, line_distance, quantile_plan
from mixot.transport._mass import Marginals, live_cells
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, compare
from mixot.transport._simplex import ceiling
from mixot.transport._status import Code, TransportStatus, first_trouble, unless

Displacements = Float[Array, "n m d"]


def wasserstein(
    G: MixingMeasure, H: MixingMeasure, r: float = 1, *, cost: CostLike = None, root: bool = True
) -> Float[Array, "*batch"]:
    """W_r(G, H) = (min Σ P_ij ρ(θ_i, θ'_j)^r)^(1/r), over the couplings P of the weights.

    Args:
        G: A measure, or a batch of them.
        H: Another. Batch axes broadcast, and a plain measure adopts the other's domain.
        r: The order, a Python number of at least 1. With `math.inf`, the longest move counts.
        cost: The ground metric ρ. By default the domain's. Otherwise `"bures"`, `"circular"`, a
            `Weighted`, `Circular` or `Composite` cost, or a function of two atoms.
        root: With False, return W_r^r, which is smooth at zero.

    Returns:
        The distance. It is NaN for a failed fit, and for invalid input under a transform.
    """
    cost = as_cost(cost, G, H)
    return compare(pair_distance, G, H, cost, r=as_order(r, finite=not root), root=bool(root))


def coupling(
    G: MixingMeasure, H: MixingMeasure, r: float = 1, *, cost: CostLike = None
) -> Solution:
    """The optimal plan and duals of `wasserstein`, for a finite r. Its `value` is W_r^r."""
    return compare(pair_solution, G, H, as_cost(cost, G, H), r=as_order(r, finite=True))


def pair_distance(pair: Pair, cost: Cost, r: float, root: bool) -> tuple[Scalar, Code]:
    if on_the_line(pair, cost):
        (x, y), atom = pair.coordinates(), take(pair.atoms[0], 0)
        ends = (jax.tree.map(fill, atom) for fill in (jnp.ones_like, jnp.zeros_like))
        unit = lengths(cost.displacement(pair.domain, *ends))
        distance = line_distance(pair.weights, x[:, 0], y[:, 0], pair.precision, r, root)
        valid = unless(jnp.isfinite(unit), TransportStatus.INVALID_COST)
        return distance * (unit if root else unit**r), valid
    displacement = cost.displacements(pair.domain, *pair.atoms)
    return least_distance(pair.weights, displacement, pair.precision, r, root)


def least_distance(
    weights: Marginals, displacement: Displacements, precision: float, r: float, root: bool
) -> tuple[Scalar, Code]:
    """W_r for any ground distance. It is infinite if every plan makes an infinite move."""
    ground, infinite, status = finite_ground(weights, displacement)
    if r == math.inf:
        cell, solved = bottleneck_cell(weights, ground, precision)
        return lengths(jax.lax.collapse(displacement, 0, 2)[cell]), first_trouble(status, solved)
    basis, scale = _scaled_basis(weights, ground, precision, r)
    value = unscaled(least_cost(weights, powers(displacement, scale, r), basis), scale, r, root)
    return or_infinite(value, basis, infinite), first_trouble(status, status_of(basis))


def pair_solution(pair: Pair, cost: Cost, r: float) -> tuple[Solution, Code]:
    if on_the_line(pair, cost):
        plan, displacement = line_moves(pair, cost)
        top = frozen(longest(plan.mass, lengths(displacement)))
        scale = positive_or_one(top)
        paid = powers(displacement, scale, r)
        duals = jax.vjp(plan.carry, *pair.weights)[1](paid)
        status = first_trouble(pair.status, unless(jnp.isfinite(top), TransportStatus.INVALID_COST))
        solution = Solution(jnp.sum(plan.mass * paid), duals, status, *plan)
        value = solution.value
    else:
        displacement = cost.displacements(pair.domain, *pair.atoms)
        ground, infinite, status = finite_ground(pair.weights, displacement)
        basis, scale = _scaled_basis(pair.weights, ground, pair.precision, r)
        status = first_trouble(pair.status, status, status_of(basis))
        solution = solution_of(pair.weights, powers(displacement, scale, r), basis, status)
        value = or_infinite(solution.value, basis, infinite)
    numbers = jax.tree.map(lambda x: unscaled(x, scale, r), (value, solution.duals))
    return eqx.tree_at(lambda s: (s.value, s.duals), solution, numbers), status


def on_the_line(pair: Pair, cost: Cost) -> bool:
    return cost.is_flat(pair.domain) and pair.coordinates()[0].shape[1] == 1


def line_moves(pair: Pair, cost: Cost) -> tuple[Staircase, Float[Array, "moves 1"]]:
    """The plan on the line, and the displacement of each move."""
    x, y = pair.coordinates()
    plan = quantile_plan(pair.weights, x[:, 0], y[:, 0], pair.precision)
    ends = take(pair.atoms[0], plan.rows), take(pair.atoms[1], plan.columns)
    return plan, jax.vmap(functools.partial(cost.displacement, pair.domain))(*ends)


def finite_ground(
    weights: Marginals, displacement: Displacements
) -> tuple[Float[Array, "n m"], Bool[Array, "n m"], Code]:
    """Lengths for a solver, where they were infinite, and whether those that matter are valid.

    An infinite one becomes so long that an optimal plan avoids it if any plan can.
    """
    ground = lengths(frozen(displacement))
    finite = jnp.isfinite(ground)
    invalid = (jnp.isnan(ground) & live_cells(weights)).any()
    barred = ceiling(*ground.shape) * positive_or_one(jnp.where(finite, ground, 0).max())
    barred = jnp.minimum(barred, jnp.finfo(ground.dtype).max)
    return (
        jnp.where(finite, ground, barred),
        ~finite,
        unless(~invalid, TransportStatus.INVALID_COST),
    )


def _scaled_basis(
    weights: Marginals, ground: Float[Array, "n m"], precision: float, r: float
) -> tuple[Basis, Scalar]:
    """The optimal basis for `powers` at the scale that comes with it."""
    basis = optimal_basis(weights, ground, r, precision)
    scale = positive_or_one(basis.scale)
    return basis._replace(scale=basis.scale / scale), scale


def or_infinite(value: Scalar, basis: Basis, infinite: Bool[Array, "n m"]) -> Scalar:
    return jnp.where((infinite.ravel()[basis.cells] & (basis.flow > 0)).any(), jnp.inf, value)
