"""Derivatives of the optimum and its value, from the KKT conditions.

Each rule calls its own function for the primal, so it can be differentiated again. Where no
derivative exists, at a singular optimum or short of any, the rule returns NaN.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from mixot._arrays import diagonal, eps, frozen, matmul
from mixot.methods._matching import Matching
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem
from mixot.solver.solve import Solution
from mixot.solver.space import Space
from mixot.status import Status


class _ActiveSet(NamedTuple):
    at_lower: Bool[Array, " p"]
    at_upper: Bool[Array, " p"]
    pivot: Bool[Array, " p"]

    @staticmethod
    def of(space: Space, parameters: Parameters) -> "_ActiveSet":
        space, parameters = frozen((space, parameters))
        pivot, lower = space.pivot(parameters), space.lower_at(parameters)
        at_lower = (parameters <= lower) | (space.at_floor(parameters) & (lower > 0))
        at_lower &= ~pivot
        return _ActiveSet(at_lower, (parameters >= space.upper) & ~at_lower, pivot)

    def follow(self, space: Space) -> Parameters:
        """A vector that changes as the parameters would if only their bounds moved them."""
        bound = jnp.where(self.at_lower, space.lower, jnp.where(self.at_upper, space.upper, 0))
        return space.balance(self.pivot, jnp.where(jnp.isfinite(bound), bound, 0))


def _push(function: Any, problem: Problem, tangent: Problem) -> Any:
    """The derivative of `function(problem)` along a tangent with None for its zeros."""
    moving = jax.tree.map(lambda t: t is not None, tangent, is_leaf=lambda t: t is None)
    moved, held = eqx.partition(problem, moving, is_leaf=lambda t: t is None)
    return jax.jvp(lambda part: function(eqx.combine(part, held)), (moved,), (tangent,))[1]


def _unless(valid: Bool[Array, ""], tangent: Array) -> Array:
    return tangent * jnp.where(valid, 1, jnp.nan).astype(tangent.dtype)


def optimum(problem: Problem, solution: Solution) -> Parameters:
    """The solution's parameters, as a function of the problem."""
    return _stationary_point(problem, solution)[: len(solution.parameters)]


def _is_exact(solution: Solution) -> Bool[Array, ""]:
    """A supremum of zero has no active set, but shares its optimum with its smooth guide."""
    return solution.value < 0.1 * eps(solution.value) ** 0.5


def _lagrangian(problem: Problem, solution: Solution, unknowns: Array) -> Float[Array, ""]:
    """The loss, or for a supremum t + Σ λ_i (gap_i - t) over the unknowns (parameters, λ, t)."""
    method, p = problem.method, len(solution.parameters)
    if solution.support is None:
        return problem.loss(unknowns)
    assert isinstance(method, Matching)
    expected = method.expected(problem.kernel, problem.space.layout.measure(unknowns[:p]))
    gaps, level = method.gaps(expected)[solution.support.gaps], unknowns[-1]
    inexact = level + matmul(unknowns[p:-1], gaps - level)
    return jnp.where(_is_exact(solution), method.discrepancy(expected), inexact)


@eqx.filter_custom_jvp
def _stationary_point(problem: Problem, solution: Solution) -> Float[Array, " unknowns"]:
    if solution.support is None:
        return solution.parameters
    return jnp.concatenate(
        [solution.parameters, solution.support.multipliers, solution.value[None]]
    )


@_stationary_point.def_jvp
def _stationary_point_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, solution = primals
    unknowns, space, p = (
        _stationary_point(problem, solution),
        problem.space,
        len(solution.parameters),
    )
    active = _ActiveSet.of(space, unknowns[:p])

    def gradient(problem: Problem, unknowns: Array) -> Array:
        return jax.grad(lambda unknowns: _lagrangian(problem, solution, unknowns))(unknowns)

    def reduce(slopes: Array) -> Array:
        return jnp.concatenate([space.reduce(active.pivot, slopes[..., :p]), slopes[..., p:]], -1)

    pushed, carried = _push(
        lambda q: (gradient(q, unknowns), active.follow(q.space)), problem, tangents[0]
    )
    free = ~(active.at_lower | active.at_upper | active.pivot)
    if solution.support is None:
        _, _, hessian, metric = problem.derivatives(unknowns)
        metric, margin = (
            jnp.where(metric > 0, space.traded(active.pivot, metric), 0),
            3 * solution.stationarity,
        )
    else:
        hessian, margin = jax.jacfwd(gradient, 1)(problem, unknowns), 0
        # The multipliers and the level are of order one beside gaps that move at unit rate.
        binding = jnp.append(solution.support.multipliers > 0, True) & ~_is_exact(solution)
        slopes = jnp.where(binding[:, None], reduce(hessian[p:])[:, :p], 0)
        own = abs(diagonal(reduce(reduce(hessian).T))[:p])
        metric = jnp.append(jnp.where(_is_exact(solution), own, (slopes**2).sum(0)), binding)
        free = jnp.append(free, binding)
    force = reduce(pushed + matmul(hessian[:, :p], carried))
    hessian = reduce(reduce(hessian).T)

    # The loss does not depend on an empty atom, so it stays where it is.
    used = space.layout.used(frozen(unknowns[: space.k]) > 0)
    idle = metric == 0 if solution.support is None else jnp.pad(~used, (0, len(unknowns) - p))
    free &= ~idle
    unit = frozen(jax.lax.rsqrt(jnp.where(free & (metric > 0), metric, 1)))
    identity = jnp.eye(len(unknowns), dtype=unit.dtype)
    scaled = jnp.where(free & free[:, None], hessian * unit * unit[:, None], identity)
    # An eigenvalue no larger than the error left in the gradient may well be zero.
    margin += 30 * eps(unit)
    force = jnp.where(free, unit * force, 0)
    if solution.support is None:
        regular = jnp.isfinite(jnp.linalg.cholesky(frozen(scaled) - margin * identity)).all()
        move = cho_solve((jnp.linalg.cholesky(jnp.where(regular, scaled, identity)), True), force)
    else:
        regular = abs(jnp.linalg.eigvalsh(frozen(scaled))).min() > margin
        move = jnp.linalg.solve(jnp.where(regular, scaled, identity), force)
    move = -unit * move
    tangent = jnp.append(carried + space.balance(active.pivot, move[:p]), move[p:])
    return unknowns, _unless(regular & (solution.status <= Status.SPURIOUS), tangent)


@eqx.filter_custom_jvp
def optimal_value(problem: Problem, solution: Solution) -> Float[Array, ""]:
    """The solution's loss. By the envelope theorem its derivative needs no Hessian."""
    return solution.value


@optimal_value.def_jvp
def _optimal_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, solution = primals
    unknowns, p = _stationary_point(problem, solution), len(solution.parameters)
    active = _ActiveSet.of(problem.space, unknowns[:p])
    origin = active.follow(problem.space)

    def value(problem: Problem) -> Array:
        moved = jnp.pad(active.follow(problem.space) - origin, (0, len(unknowns) - p))
        return _lagrangian(problem, solution, unknowns + moved)

    tangent = _push(value, problem, tangents[0])
    return optimal_value(problem, solution), _unless(solution.status <= Status.SPURIOUS, tangent)
