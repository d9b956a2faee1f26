"""Exact transport on a matrix of costs: value, plan and duals, and their derivatives.

With the optimal basis held fixed, the plan is linear in the weights and the duals in the costs.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import matmul, to_device
from mixot.transport._mass import Marginals, marginals, precision_of
from mixot.transport._pairs import over_batch
from mixot.transport._simplex import Basis, ceiling, check_size, members, optimal_basis
from mixot.transport._status import TransportStatus, raise_if_concrete, spoil, unless


class Solution(eqx.Module):
    """An optimal plan with its certificate. Unless `converged`, every number is NaN.

    Attributes:
        value: The least total cost.
        plan: The mass moved from each row to each column.
        duals: `(u, v)` with u_i + v_j ≤ cost_ij everywhere, and a·u + b·v equal to `value`.
        status: A `TransportStatus` code.
    """

    value: Float[Array, "*batch"]
    plan: Float[Array, "*batch n m"]
    duals: tuple[Float[Array, "*batch n"], Float[Array, "*batch m"]]
    status: Int[Array, "*batch"]

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        return self.status == TransportStatus.SOLVED


def solve(a: Any, b: Any, cost: Any, *, max_pivots: int | None = None) -> Solution:
    """Minimise Σ P_ij cost_ij over the plans P whose rows sum to `a` and columns to `b`.

    Args:
        a: Weights of shape `(*batch, n)`, summing to one. Batch axes broadcast.
        b: Weights of shape `(*batch, m)`, summing to one.
        cost: Finite numbers of either sign, of shape `(*batch, n, m)`.
        max_pivots: The cap on pivots, 100 (n + m) by default.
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
    if max_pivots is not None and not (isinstance(max_pivots, int) and 0 <= max_pivots < 2**31):
        raise ValueError(f"max_pivots must be an integer from 0 to 2³¹ − 1, not {max_pivots!r}.")
    check_size(*cost.shape[-2:])
    solution = _solve_batch(a, b, cost, max_pivots)
    raise_if_concrete(solution.status)
    return solution


@functools.partial(jax.jit, static_argnums=3)
def _solve_batch(a: Array, b: Array, cost: Array, max_pivots: int | None) -> Solution:
    shapes = a.shape[:-1], b.shape[:-1], cost.shape[:-2]
    return over_batch(functools.partial(_solve_one, max_pivots=max_pivots), shapes)(a, b, cost)


def _solve_one(a: Array, b: Array, cost: Array, max_pivots: int | None) -> Solution:
    cost = cost.astype(jnp.result_type(a, b, cost))
    weights, status = marginals(a, b, cost.dtype)
    offset = jax.lax.stop_gradient(jnp.minimum(cost.min(), 0))
    cost -= offset
    status = unless(status, jnp.isfinite(cost).all(), TransportStatus.INVALID_COST)
    cost = jnp.where(status == TransportStatus.SOLVED, cost, 0)
    basis = optimal_basis(*weights, cost, 1, precision_of(a, b), max_pivots)
    status = unless(status, basis.converged, TransportStatus.MAX_PIVOTS)

    plan = jnp.zeros(cost.size, cost.dtype).at[basis.cells].set(_flow(weights, basis))
    u, v = _duals(weights, cost, basis)
    # An empty row and an empty column must be feasible with each other too.
    v = jnp.where(weights[1] > 0, v, (cost - u[:, None]).min(0))
    value = least_cost(weights, cost, basis) + offset
    numbers = value, plan.reshape(cost.shape), (u + offset, v)
    return Solution(*jax.tree.map(lambda x: spoil(x, status), numbers), status=status)


def _basis_inverse(basis: Basis) -> Float[Array, "atoms edges"]:
    inside = members(basis.cuts, len(basis.cells) + 1)
    return jnp.where(inside, basis.sign[None], 0).astype(basis.flow.dtype)


@jax.custom_jvp
def _flow(weights: Marginals, basis: Basis) -> Float[Array, " edges"]:
    return basis.flow


@_flow.defjvp
def _flow_jvp(primals, tangents):
    (da, db), _ = tangents
    return _flow(*primals), matmul(jnp.concatenate([da, -db]), _basis_inverse(primals[1]))


def _duals(weights: Marginals, cost: Float[Array, "n m"], basis: Basis) -> Marginals:
    """Optimal duals. An empty atom's is the cost of its first mass, a one-sided derivative."""
    n, m = cost.shape
    edges, cap = cost.ravel()[basis.cells], ceiling(n, m) * basis.scale
    potential = matmul(_basis_inverse(basis), jnp.where(edges <= cap, edges, cap))
    u, v = potential[:n], -potential[n:]
    rows, columns = weights[0] > 0, weights[1] > 0
    return (
        jnp.where(rows, u, jnp.where(columns[None], cost - v[None], jnp.inf).min(1)),
        jnp.where(columns, v, jnp.where(rows[:, None], cost - u[:, None], jnp.inf).min(0)),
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
