"""Exact transport on a matrix of costs: value, plan and duals, and their derivatives.

With the optimal basis held fixed, the plan is linear in the weights and the duals in the costs.
The two maps are transposes of each other.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import frozen, to_device
from mixot.transport._arguments import as_count
from mixot.transport._ground import smallest
from mixot.transport._mass import Marginals, marginals, precision_of
from mixot.transport._network import NetworkBasis, network_basis
from mixot.transport._pairs import over_batch
from mixot.transport._simplex import SimplexBasis, simplex_basis
from mixot.transport._status import Code, TransportStatus, first_trouble, run, unless

Basis = SimplexBasis | NetworkBasis

# Up to these sizes the batched simplex is quicker than a call to the host.
SIMPLEX_CELLS = 256
SIMPLEX_ATOMS = 64
MAX_CELLS = 2**28


class Solved(eqx.Module):
    """A value with its certificate. Unless `converged`, every real number is NaN.

    Attributes:
        value: The least total cost.
        duals: `(u, v)`, with a·u + b·v equal to `value`.
        status: A `TransportStatus` code.
    """

    value: Float[Array, "*batch"]
    duals: tuple[Float[Array, "*batch n"], Float[Array, "*batch m"]]
    status: Int[Array, "*batch"]

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        return self.status == TransportStatus.SOLVED


class Solution(Solved):
    """An exact solution, whose duals have u_i + v_j ≤ cost_ij everywhere.

    The plan is stored as n + m − 1 moves of `mass` from `rows` to `columns`. Some may be empty.
    """

    rows: Int[Array, "*batch moves"]
    columns: Int[Array, "*batch moves"]
    mass: Float[Array, "*batch moves"]

    @property
    def plan(self) -> Float[Array, "*batch n m"]:
        """The plan as a matrix."""
        shape = tuple(side.shape[-1] for side in self.duals)

        def fill(rows: Array, columns: Array, mass: Array) -> Array:
            return jnp.full(shape, 0 * mass[0]).at[rows, columns].add(mass)

        return over_batch(fill, 3 * [self.value.shape])(self.rows, self.columns, self.mass)


def solve(a: Any, b: Any, cost: Any, *, max_pivots: int | None = None) -> Solution:
    """Minimise Σ P_ij cost_ij over the plans P whose rows sum to `a` and columns to `b`.

    Args:
        a: Weights of shape `(*batch, n)`, summing to one. Batch axes broadcast.
        b: Weights of shape `(*batch, m)`, summing to one.
        cost: Finite numbers of either sign, of shape `(*batch, n, m)`.
        max_pivots: The cap on pivots, n m + 100 (n + m) by default.
    """
    a, b, cost = (
        x
        if isinstance(x, jax.Array) and x.dtype in (np.float32, np.float64)
        else to_device(x, name)
        for x, name in [(a, "a"), (b, "b"), (cost, "cost")]
    )
    if cost.ndim < 2 or 0 in cost.shape[-2:] or cost.shape[-2:] != a.shape[-1:] + b.shape[-1:]:
        raise ValueError(
            "cost must have a row for each weight in a and a column for each in b, but the shapes "
            f"are {a.shape} for a, {b.shape} for b and {cost.shape} for cost."
        )
    if max_pivots is not None:
        max_pivots = as_count(max_pivots, "max_pivots", least=0)
    return run(_solve_batch, a, b, cost, max_pivots=max_pivots)


def _solve_batch(a: Array, b: Array, cost: Array, max_pivots: int | None) -> tuple[Solution, Code]:
    shapes = a.shape[:-1], b.shape[:-1], cost.shape[:-2]
    solution = over_batch(functools.partial(solve_one, max_pivots=max_pivots), shapes)(a, b, cost)
    return solution, solution.status


def solve_one(a: Array, b: Array, cost: Array, max_pivots: int | None = None) -> Solution:
    """`solve` for one problem, whose numbers mean nothing unless its status is good."""
    cost = cost.astype(jnp.result_type(a, b, cost))
    weights, status = marginals(a, b, cost.dtype)
    offset = frozen(jnp.minimum(cost.min(), 0))
    cost -= offset
    status = first_trouble(status, unless(jnp.isfinite(cost).all(), TransportStatus.INVALID_COST))
    cost = jnp.where(status == TransportStatus.SOLVED, cost, 0)
    basis = optimal_basis(weights, cost, 1, precision_of(a, b), max_pivots)
    solution = solution_of(weights, cost, basis, first_trouble(status, status_of(basis)))
    shifted = solution.value + offset, solution.duals[0] + offset
    return eqx.tree_at(lambda s: (s.value, s.duals[0]), solution, shifted)


def optimal_basis(
    weights: Marginals,
    ground: Float[Array, "n m"],
    r: float,
    precision: float,
    max_pivots: int | None = None,
) -> Basis:
    """Minimise the transport of `ground`^r, which must be finite and not negative."""
    n, m = ground.shape
    if n * m > MAX_CELLS:
        raise ValueError(
            f"Exact transport off the line holds a cost for every pair of atoms, and takes at most "
            f"{MAX_CELLS} pairs, not {n} × {m}. Merge atoms, or use transport.sliced_wasserstein."
        )
    if max_pivots is None:
        max_pivots = min(n * m + 100 * (n + m), 2**31 - 1)
    solver = simplex_basis if n * m <= SIMPLEX_CELLS and n + m <= SIMPLEX_ATOMS else network_basis
    return solver(*weights, ground, r, precision, max_pivots)


def status_of(basis: Basis) -> Code:
    return unless(basis.converged, TransportStatus.MAX_PIVOTS)


def solution_of(
    weights: Marginals, cost: Float[Array, "n m"], basis: Basis, status: Code
) -> Solution:
    """The solution for an optimal `basis`, whose `scale` must be in the units of `cost`."""
    u, v = _duals(weights, cost, basis)
    # An empty row and an empty column must be feasible with each other too.
    v = jnp.where(weights[1] > 0, v, smallest(cost - u[:, None], 0))
    rows, columns = jnp.divmod(basis.cells, cost.shape[1])
    value = least_cost(weights, cost, basis)
    return Solution(value, (u, v), status, rows, columns, _flow(weights, basis))


@jax.custom_jvp
def _flow(weights: Marginals, basis: Basis) -> Float[Array, " edges"]:
    return basis.flow


@_flow.defjvp
def _flow_jvp(primals, tangents):
    return _flow(*primals), primals[1].carry(*tangents[0])


@jax.custom_jvp
def _potentials(cost: Float[Array, "n m"], basis: Basis) -> Marginals:
    return basis.duals(cost)


@_potentials.defjvp
def _potentials_jvp(primals, tangents):
    potentials, basis = _potentials(*primals), primals[1]
    _, transposed = jax.vjp(basis.carry, *map(jnp.zeros_like, potentials))
    return potentials, transposed(tangents[0].ravel()[basis.cells])


def _duals(weights: Marginals, cost: Float[Array, "n m"], basis: Basis) -> Marginals:
    """Optimal duals. An empty atom's is the cost of its first mass, a one-sided derivative."""
    u, v = _potentials(cost, basis)
    rows, columns = weights[0] > 0, weights[1] > 0
    return (
        jnp.where(rows, u, smallest(jnp.where(columns[None], cost - v[None], jnp.inf), 1)),
        jnp.where(columns, v, smallest(jnp.where(rows[:, None], cost - u[:, None], jnp.inf), 0)),
    )


@jax.custom_jvp
def least_cost(weights: Marginals, cost: Float[Array, "n m"], basis: Basis) -> Float[Array, ""]:
    """The value of the optimal `basis`, whose `scale` must be in the units of `cost`."""
    return jnp.sum(basis.flow * cost.ravel()[basis.cells])


@least_cost.defjvp
def _least_cost_jvp(primals, tangents):
    weights, cost, basis = primals
    (da, db), dcost, _ = tangents
    u, v = _duals(weights, cost, basis)
    moved = jnp.sum(_flow(weights, basis) * dcost.ravel()[basis.cells])
    return least_cost(weights, cost, basis), moved + jnp.sum(u * da) + jnp.sum(v * db)
