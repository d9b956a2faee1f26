"""Damped Newton steps with an active set."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps
from mixot._linalg import solve_definite
from mixot.methods._base import Derivatives
from mixot.solver.descent import Point, Stepper
from mixot.solver.layout import Parameters
from mixot.solver.space import Space

# Steps on the full data that reuse a summary's Hessian, before paying for their own.
_REUSED_STEPS = 3


def newton_point(space: Space, parameters: Parameters, derivatives: Derivatives) -> Point:
    """A point whose gradient and metric trade each weight against the pivot."""
    pivot = space.pivot(parameters, derivatives.gradient)
    gradient = space.reduce(pivot, derivatives.gradient)
    metric = space.traded(pivot, derivatives.metric)
    step = space.kkt_step(parameters, gradient, metric)
    stationarity = space.stationarity(parameters, step, metric)
    model = derivatives.hessian, derivatives.metric
    return Point(parameters, derivatives.value, gradient, metric, stationarity, model)


class _Damping(NamedTuple):
    factor: Float[Array, ""]
    growth: Float[Array, ""]


class Newton(Stepper):
    """Levenberg-Marquardt steps, damped in proportion to the gradient so that the end is quadratic.

    Attributes:
        guide: A point of a nearby problem, whose Hessian serves the first steps.
        nearby: Whether the start is known to be close to the optimum.
    """

    guide: Point | None = None
    nearby: bool = eqx.field(static=True, default=False)

    patience = 15

    def sums(self, parameters: Parameters, steps: Int[Array, ""]) -> Derivatives:
        problem, guide = self.problem, self.guide

        def guided(parameters: Parameters) -> Derivatives:
            assert guide is not None
            return Derivatives(*problem.derivatives(parameters)[:2], *guide.model)

        if guide is None:
            return problem.derivatives(parameters)
        own = steps >= _REUSED_STEPS
        return jax.lax.cond(own, lambda p: problem.derivatives(p), guided, parameters)

    def point(self, parameters: Parameters, sums: Derivatives) -> Point:
        return newton_point(self.problem.space, parameters, sums)

    def init(self, parameters: Parameters) -> _Damping:
        factor = 0.3 if self.guide is None and not self.nearby else 0.01
        return _Damping(jnp.full((), factor, parameters.dtype), jnp.full((), 4, parameters.dtype))

    def update(
        self,
        gradient: Parameters,
        state: _Damping,
        parameters: Parameters,
        *,
        point: Point,
        best: Point,
        accepted: Bool[Array, ""],
    ) -> tuple[Parameters, _Damping]:
        factor = jnp.where(accepted, state.factor / 2, state.factor * state.growth)
        growth = jnp.where(accepted, 4, 2 * state.growth)
        move, factor = _damped_move(self.problem.space, best, jnp.maximum(factor, 1e-3))
        return best.parameters - parameters + move, _Damping(factor, growth)


def _damped_move(space: Space, point: Point, factor: Array) -> tuple[Parameters, Array]:
    """The feasible move, and the damping factor that made the Hessian positive definite."""
    parameters, gradient, metric = point.parameters, point.gradient, point.metric
    pivot = space.pivot(parameters, gradient)
    unit = jnp.where(metric > jnp.finfo(metric.dtype).tiny, jax.lax.rsqrt(metric), 0)
    hessian = space.reduce(pivot, space.reduce(pivot, point.model[0]).T) * unit * unit[:, None]
    at_lower, at_upper = parameters <= space.lower_at(parameters), parameters >= space.upper
    # Rounding these moves would disturb the gradient more than the tolerance allows.
    coarse = jnp.where(abs(parameters) > 100 * unit, 0.5 * eps(unit) * abs(parameters), 0)
    size = point.stationarity + 10 * eps(unit)
    identity = jnp.eye(len(parameters), dtype=unit.dtype)

    def blocked(move: Parameters) -> Bool[Array, " p"]:
        return (at_lower & (move < 0)) | (at_upper & (move > 0))

    def attempt(state: tuple) -> tuple:
        _, free, factor, _ = state
        matrix = jnp.where(free & free[:, None], hessian, 0) + factor * size * identity
        solution, definite = solve_definite(matrix, jnp.where(free, -gradient * unit, 0))
        move = solution * unit
        held = free & (blocked(move) | (abs(move) < coarse))
        done = (definite & ~held.any()) | ~(factor * size < 1e12)
        return move, free & ~held, jnp.where(definite, factor, 3 * factor), done

    free = (unit > 0) & ~pivot & ~blocked(-gradient) & (space.lower < space.upper)
    start = jnp.zeros_like(parameters), free, factor, False
    move, _, factor, _ = jax.lax.while_loop(lambda state: ~state[3], attempt, start)
    move = space.balance(pivot, jnp.nan_to_num(move))
    move = space.share_out(parameters, move)
    return move * space.reach(parameters, move, metric), factor
