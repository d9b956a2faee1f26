"""Derivatives of the optimum and its value, from the KKT conditions.

Each rule calls its own function for the primal, so it can be differentiated again. Where no
derivative exists, at a singular optimum or short of any, the rule returns NaN unless it is damped.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot import _lapack
from mixot._arrays import diagonal, eps, frozen, matmul, push
from mixot.methods._matching import Matching
from mixot.solver.fixed_point import em_tangent
from mixot.solver.layout import Parameters
from mixot.solver.minimax import linearise
from mixot.solver.problem import Problem
from mixot.solver.solve import Solution
from mixot.solver.space import Space
from mixot.status import Status


class Rule(eqx.Module):
    """How to differentiate.

    Attributes:
        damping: What is added to curvatures of order one, for a derivative that is always finite.
        by_em: Whether to go through EM's fixed point, which needs no matrix.
    """

    damping: Float[Array, ""] | None = None
    by_em: bool = eqx.field(static=True, default=False)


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


def _unless(regular: Any, solution: Solution, rule: Rule, tangent: Array) -> Array:
    """The tangent, or NaN where there is none."""
    if rule.damping is not None:
        return tangent
    exists = regular & (solution.status <= Status.SPURIOUS)
    return tangent * jnp.where(exists, 1, jnp.nan).astype(tangent.dtype)


def optimum(problem: Problem, solution: Solution, rule: Rule) -> Parameters:
    """The solution's parameters, as a function of the problem."""
    return _stationary_point(problem, solution, rule)[: len(solution.parameters)]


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
def _stationary_point(
    problem: Problem, solution: Solution, rule: Rule
) -> Float[Array, " unknowns"]:
    if solution.support is None:
        return solution.parameters
    return jnp.concatenate(
        [solution.parameters, solution.support.multipliers, solution.value[None]]
    )


@_stationary_point.def_jvp
def _stationary_point_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, solution, rule = primals
    unknowns = _stationary_point(problem, solution, rule)
    if rule.by_em:
        margin = 3 * solution.stationarity + 30 * eps(unknowns)
        regular, tangent = True, em_tangent(problem, tangents[0], unknowns, rule.damping, margin)
    else:
        regular, tangent = _kkt_tangent(problem, tangents[0], unknowns, solution, rule.damping)
    return unknowns, _unless(regular, solution, rule, tangent)


def _kkt_tangent(
    problem: Problem, tangent: Problem, unknowns: Array, solution: Solution, damping: Array | None
) -> tuple[Bool[Array, ""], Array]:
    """Whether the optimum is regular, and the move that keeps it stationary."""
    space, p = problem.space, len(solution.parameters)
    active = _ActiveSet.of(space, unknowns[:p])

    def gradient(problem: Problem, unknowns: Array) -> Array:
        return jax.grad(lambda unknowns: _lagrangian(problem, solution, unknowns))(unknowns)

    def reduce(slopes: Array) -> Array:
        return jnp.concatenate([space.reduce(active.pivot, slopes[..., :p]), slopes[..., p:]], -1)

    pushed, carried = push(
        lambda q: (gradient(q, unknowns), active.follow(q.space)), problem, tangent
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
    solve = _solve_definite if solution.support is None else _solve_saddle
    regular, move = solve(scaled, jnp.where(free, unit * force, 0), margin, damping)
    if solution.support is not None:
        regular &= (_is_pinned(problem, solution, active.pivot) | ~free[:p]).all()
    move = -unit * move
    return regular, jnp.append(carried + space.balance(active.pivot, move[:p]), move[p:])


def _is_pinned(problem: Problem, solution: Solution, pivot: Array) -> Bool[Array, " p"]:
    """Whether the largest gaps feel each parameter. If not, it rests where its descent left it."""
    assert solution.support is not None
    problem, (gaps, multipliers) = frozen(problem), solution.support
    slopes = problem.space.reduce(pivot, linearise(problem, solution.parameters).slopes)
    felt = matmul(multipliers, abs(slopes[gaps]))
    return (felt**2 >= eps(felt) * jnp.mean(slopes**2, 0)) | _is_exact(solution)


def _solve_definite(
    matrix: Array, force: Array, margin: Array | float, damping: Array | None
) -> tuple[Bool[Array, ""], Array]:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    if damping is not None:
        # Short of an optimum the curvature may be negative.
        values = _lapack.eigvalsh(frozen(matrix))
        rounding = 30 * eps(values) * abs(values).max()
        matrix, margin = matrix + (damping + rounding - 2 * jnp.minimum(values[0], 0)) * identity, 0
    regular = jnp.isfinite(_lapack.cholesky(frozen(matrix) - margin * identity)).all()
    _, whitener = _lapack.whitening(jnp.where(regular, matrix, identity))
    return regular, matmul(matmul(whitener, force), whitener)


def _solve_saddle(
    matrix: Array, force: Array, margin: Array | float, damping: Array | None
) -> tuple[Bool[Array, ""], Array]:
    if damping is not None:
        return _solve_definite(matmul(matrix, matrix), matmul(matrix, force), margin, damping**2)
    regular = abs(_lapack.eigvalsh(frozen(matrix))).min() > margin
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return regular, _lapack.solve(jnp.where(regular, matrix, identity), force)


@eqx.filter_custom_jvp
def optimal_value(problem: Problem, solution: Solution, rule: Rule) -> Float[Array, ""]:
    """The solution's loss. By the envelope theorem its derivative needs no Hessian."""
    return solution.value


@optimal_value.def_jvp
def _optimal_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, solution, rule = primals
    unknowns, p = _stationary_point(problem, solution, rule), len(solution.parameters)
    active = _ActiveSet.of(problem.space, unknowns[:p])
    origin = active.follow(problem.space)

    def value(problem: Problem) -> Array:
        moved = jnp.pad(active.follow(problem.space) - origin, (0, len(unknowns) - p))
        return _lagrangian(problem, solution, unknowns + moved)

    tangent = push(value, problem, tangents[0])
    return optimal_value(problem, solution, rule), _unless(True, solution, rule, tangent)
