"""The descent of a loss that is the largest of many gaps, by sequential quadratic programming.

Each step minimises the largest of the linearised gaps, plus a curvature that is damped like a
Levenberg-Marquardt step's. Its multipliers pick out the gaps that hold the optimum in place.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps, matmul, safe_divide, select
from mixot._quadratic import least_point
from mixot.batching import regroup
from mixot.methods._base import Derivatives
from mixot.methods._matching import Matching
from mixot.solver.descent import Descent, Limits, Point
from mixot.solver.layout import Parameters
from mixot.solver.newton import newton_point
from mixot.solver.problem import Problem

_PATIENCE = 25


class Support(NamedTuple):
    """Some gaps, and their multipliers, which sum to one. Those that are positive are active."""

    gaps: Int[Array, " p+1"]
    multipliers: Float[Array, " p+1"]


class _Linear(NamedTuple):
    parameters: Parameters
    gaps: Float[Array, " r"]
    slopes: Float[Array, "r p"]


class _State(NamedTuple):
    """
    Attributes:
        base: The gaps at `point`.
        move: From there to the trial, which the model expects to lower the loss by `promise`.
        corrected: Whether the move already allows for how the gaps bend.
    """

    point: Point
    base: _Linear
    trial: Parameters
    promise: Float[Array, ""]
    damping: Float[Array, ""]
    corrected: Bool[Array, ""]
    steps: Int[Array, ""]
    idle: Int[Array, ""]


def linearise(problem: Problem, parameters: Parameters) -> _Linear:
    method, layout = problem.method, problem.space.layout
    assert isinstance(method, Matching)
    expected, jacobian = method.jacobian(problem.kernel, layout.domain, layout.table(parameters))
    gaps, push = jax.linearize(method.gaps, expected)
    return _Linear(parameters, gaps, jax.vmap(push, out_axes=1)(layout.add_up(jacobian)))


def _propose(
    problem: Problem, base: _Linear, gaps: Array, before: Point, damping: Array
) -> tuple[Point, Parameters, Array]:
    """The point with its stationarity, the next trial by a model of `gaps`, and its loss there."""
    space, parameters, value = problem.space, base.parameters, base.gaps.max()
    size, p = jnp.maximum(value, eps(value)), len(parameters)
    pivot = space.pivot(parameters, before.gradient)
    slopes = space.reduce(pivot, base.slopes)
    squares = jnp.mean(slopes**2, 0)
    free = (squares > jnp.finfo(size.dtype).tiny) & ~pivot & (space.lower < space.upper)
    # In these units every gap, and a move that changes it by as much as the loss, is about one.
    unit = jnp.where(free, size * jax.lax.rsqrt(squares), 0)
    scaled, identity = slopes * (unit / size), jnp.eye(p, dtype=size.dtype)
    gram = matmul(scaled.T, scaled) / len(gaps) + 1e-3 * identity
    curvature = jax.scipy.linalg.block_diag(damping * gram, jnp.ones((1, 1), size.dtype))

    moves = jax.vmap(lambda move: space.balance(pivot, move), out_axes=1)(unit * identity)
    lengths = jnp.linalg.norm(moves, axis=1)
    lowest = space.lowest_next(parameters, squares / size)
    room = jnp.append(parameters - lowest, space.upper - parameters)
    room = jnp.where(jnp.tile(lengths, 2) > 0, room / jnp.tile(lengths, 2), jnp.inf)
    edges = safe_divide(moves, lengths[:, None])
    normals = jnp.vstack(
        [
            jnp.pad(scaled, ((0, 0), (0, 1)), constant_values=-1),
            jnp.pad(jnp.vstack([-edges, edges]), ((0, 0), (0, 1))),
        ]
    )
    x, index, multipliers = least_point(
        curvature, normals, jnp.append(-gaps / size, room), 30 * eps(size)
    )

    move = jnp.nan_to_num(matmul(moves, x[:-1]))
    held = (
        jnp.zeros(2 * p, bool)
        .at[jnp.where((multipliers > 0) & (index >= len(gaps)), index - len(gaps), 2 * p)]
        .set(True, mode="drop")
    )
    trial = jnp.where(held[:p], lowest, jnp.where(held[p:], space.upper, parameters + move))

    multipliers = jnp.where(index < len(gaps), multipliers, 0)
    index = jnp.minimum(index, len(gaps) - 1)
    multipliers = safe_divide(multipliers, multipliers.sum())
    gradient = matmul(multipliers, base.slopes[index])
    point = newton_point(space, parameters, Derivatives(value, gradient, gradient, squares / size))
    # The loss can fall by what the active gaps lack of the largest, and never below zero.
    slack = value - matmul(multipliers, base.gaps[index])
    left = jnp.minimum(point.stationarity**2 / 2 + slack, value) - 2 * eps(value)
    point = point._replace(
        stationarity=jnp.sqrt(2 * jnp.maximum(left, 0)), model=Support(index, multipliers)
    )
    return point, space.project(trial), (gaps + matmul(base.slopes, move)).max()


@eqx.filter_jit
def descend_supremum(problem: Problem, start: Parameters, limits: Limits) -> Descent:
    def step(state: _State) -> _State:
        reached, before = linearise(problem, state.trial), state.point
        gain = before.value - reached.gaps.max()
        accepted = (gain > 0) & jnp.isfinite(reached.slopes.sum())
        good, poor = gain > 0.6 * state.promise, ~(gain > 0.2 * state.promise)
        base = select(accepted, reached, state.base)

        # A failed step shows how the gaps bend, so the next one can follow a curved ridge.
        bent = reached.gaps - matmul(base.slopes, state.trial - base.parameters)
        correcting = ~accepted & ~state.corrected & jnp.isfinite(bent.sum())
        factor = jnp.where(
            accepted, jnp.where(good, 0.2, jnp.where(poor, 2, 1)), jnp.where(correcting, 1, 5)
        )
        damping = jnp.clip(state.damping * factor, 10 * eps(gain) ** 0.75, 1e6).astype(gain.dtype)
        point, trial, hoped = _propose(
            problem, base, jnp.where(correcting, bent, base.gaps), before, damping
        )
        # Until a point is accepted the base is blank, and would look like a perfect fit.
        closer = (point.stationarity < before.stationarity) & (before.value < jnp.inf)
        point = select(accepted | closer, point, before)
        progress = (gain > 4 * eps(gain)) | (point.stationarity < 0.9 * before.stationarity)
        idle = jnp.where(progress, 0, state.idle + 1)
        return _State(
            point, base, trial, point.value - hoped, damping, correcting, state.steps + 1, idle
        )

    def unfinished(state: _State) -> Bool[Array, ""]:
        return limits.allow(state.point, state.steps) & (state.idle < _PATIENCE)

    zero, worst = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, start.dtype)
    support = Support(jnp.zeros(len(start) + 1, jnp.int32), jnp.zeros(len(start) + 1, start.dtype))
    blank = Point(start, worst, jnp.zeros_like(start), jnp.zeros_like(start), worst, support)
    base = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: linearise(problem, start)))
    state = _State(
        blank, base, start, worst, jnp.full_like(worst, 0.02), jnp.array(True), zero - 1, zero
    )
    state = regroup.while_loop(unfinished, step, state)
    return Descent(
        state.point, state.point.parameters, None, state.steps, (worst, worst), state.idle
    )
