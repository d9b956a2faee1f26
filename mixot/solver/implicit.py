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

from mixot._arrays import eps, frozen, matmul
from mixot.solver.problem import Problem
from mixot.solver.solve import Solution
from mixot.solver.space import Parameters, Space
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


@eqx.filter_custom_jvp
def optimum(problem: Problem, solution: Solution) -> Parameters:
    """The solution's parameters, as a function of the problem."""
    return solution.parameters


@optimum.def_jvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple[Parameters, Parameters]:
    problem, solution = primals
    parameters, space = optimum(problem, solution), problem.space
    active = _ActiveSet.of(space, parameters)
    _, _, hessian, metric = problem.derivatives(parameters)

    pushed, carried = _push(
        lambda p: (jax.grad(p.loss)(parameters), active.follow(p.space)),
        problem,
        tangents[0],
    )
    force = space.reduce(active.pivot, pushed + matmul(hessian, carried))
    hessian = space.reduce(active.pivot, space.reduce(active.pivot, hessian).T)

    # The loss does not depend on an empty atom, so it stays where it is.
    free = ~(active.at_lower | active.at_upper | active.pivot) & (metric > 0)
    own = jnp.where(active.pivot, metric, 0).sum()
    unit = frozen(jax.lax.rsqrt(jnp.where(free, metric + own * space.layout.is_weight, 1)))
    identity = jnp.eye(len(parameters), dtype=unit.dtype)
    scaled = jnp.where(free & free[:, None], hessian * unit * unit[:, None], identity)
    # An eigenvalue no larger than the error left in the gradient may well be zero.
    margin = 3 * solution.stationarity + 30 * eps(unit)
    regular = jnp.isfinite(jnp.linalg.cholesky(frozen(scaled) - margin * identity)).all()
    factor = jnp.linalg.cholesky(jnp.where(regular, scaled, identity))
    move = -unit * cho_solve((factor, True), jnp.where(free, unit * force, 0))
    tangent = carried + space.balance(active.pivot, move)
    return parameters, _unless(regular & (solution.status <= Status.SPURIOUS), tangent)


@eqx.filter_custom_jvp
def optimal_value(problem: Problem, solution: Solution) -> Float[Array, ""]:
    """The solution's loss. By the envelope theorem its derivative needs no Hessian."""
    return solution.value


@optimal_value.def_jvp
def _optimal_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, solution = primals
    parameters = optimum(problem, solution)
    active = _ActiveSet.of(problem.space, parameters)
    origin = active.follow(problem.space)
    tangent = _push(
        lambda p: p.loss(parameters + (active.follow(p.space) - origin)),
        problem,
        tangents[0],
    )
    return optimal_value(problem, solution), _unless(solution.status <= Status.SPURIOUS, tangent)
