"""One local descent: evaluate, judge, step.

A stepper speaks optax's protocol, `init(parameters)` and `update(gradient, state, parameters,
**extra)`, and says how to evaluate a point. `init` and `step` here let a host loop drive it.
"""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps, select
from mixot.batching import regroup
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem
from mixot.status import Status

# A gradient step gains about the stationarity squared. Few descents gain this many times that.
_RACE = 1000


class Point(NamedTuple):
    """Parameters, and what one pass over the data says of them.

    Attributes:
        gradient: Of the loss, or an estimate of it from the natural gradient.
        metric: A diagonal curvature, which gives the gradient its units.
        stationarity: The length of the projected gradient in that metric. Half its square is
            about the loss that the parameters could still gain, taken one at a time.
        model: What the stepper needs for its next step.
    """

    parameters: Parameters
    value: Float[Array, ""]
    gradient: Parameters
    metric: Parameters
    stationarity: Float[Array, ""]
    model: Any


class Stepper(eqx.Module):
    """A rule for the next trial point."""

    problem: Problem

    # How many steps without progress mean that there will be none.
    patience: ClassVar[int]

    @abc.abstractmethod
    def sums(self, parameters: Parameters, steps: Int[Array, ""]) -> Any:
        """One pass over the rows. Its results add up over parts of them."""

    @abc.abstractmethod
    def point(self, parameters: Parameters, sums: Any) -> Point: ...

    def evaluate(self, parameters: Parameters, steps: Int[Array, ""]) -> Point:
        return self.point(parameters, self.sums(parameters, steps))

    @abc.abstractmethod
    def init(self, parameters: Parameters) -> Any: ...

    @abc.abstractmethod
    def update(
        self,
        gradient: Parameters,
        state: Any,
        parameters: Parameters,
        *,
        point: Point,
        best: Point,
        accepted: Bool[Array, ""],
    ) -> tuple[Parameters, Any]:
        """The move from `parameters`, which `point` describes, to the next trial."""

    def trusts(self, state: Any) -> Bool[Array, ""] | bool:
        """Whether theory says that the pending trial descends, whatever rounding says."""
        return False


class Limits(NamedTuple):
    """When to stop. A descent that could not hope to get its loss under `bar` gives up."""

    tolerance: Float[Array, ""]
    max_steps: Int[Array, ""]
    bar: Float[Array, ""] | float = math.inf

    def allow(self, best: Point, steps: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether a descent that has got this far should go on."""
        hopeless = best.value - self.bar > _RACE * best.stationarity**2
        return (
            ~hopeless
            & (best.stationarity > self.tolerance)
            & (steps < self.max_steps)
            & ((steps < 0) | jnp.isfinite(best.value))
        )


class Descent(NamedTuple):
    """The state of a descent. `best` is its result so far."""

    best: Point
    trial: Parameters
    stepper_state: Any
    steps: Int[Array, ""]
    record: tuple[Array, Array]
    idle: Int[Array, ""]


def init(stepper: Stepper, start: Parameters) -> Descent:
    """The state before the start is evaluated."""
    zero, worst = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, start.dtype)
    shapes = jax.eval_shape(lambda p: stepper.evaluate(p, zero), start)
    blank = jax.tree.map(jnp.zeros_like, shapes)
    best = blank._replace(parameters=start, value=worst, stationarity=worst)
    return Descent(best, start, stepper.init(start), zero - 1, (worst, worst), zero)


def step(stepper: Stepper, state: Descent, sums: Any) -> Descent:
    """Given the trial's `sums`, keep it if it is better, and choose the next."""
    steps, before = state.steps + 1, state.best
    point = stepper.point(state.trial, sums)
    noise = 4 * stepper.problem.rounding(point.value)
    change = point.value - before.value
    # Where rounding hides the change, the mean of the two gradients still shows its sign.
    move = point.parameters - before.parameters
    downhill = (jnp.sum((point.gradient + before.gradient) * move) < 0) | (
        point.stationarity < before.stationarity / 2
    )
    accepted = jnp.where(abs(change) <= noise, downhill, change < 0)
    accepted |= stepper.trusts(state.stepper_state)
    accepted &= jnp.isfinite(point.value + point.stationarity)
    best = select(accepted, point, before)

    updates, stepper_state = stepper.update(
        point.gradient, state.stepper_state, state.trial, point=point, best=best, accepted=accepted
    )
    trial = stepper.problem.space.project(state.trial + updates)

    value, stationarity = state.record
    lower = accepted & (best.value < value - noise)
    progress = lower | (best.stationarity < 0.9 * stationarity)
    record = (
        jnp.where(lower, best.value, value),
        jnp.where(progress, best.stationarity, stationarity),
    )
    return Descent(
        best, trial, stepper_state, steps, record, jnp.where(progress, 0, state.idle + 1)
    )


def unfinished(stepper: Stepper, state: Descent, limits: Limits) -> Bool[Array, ""]:
    return limits.allow(state.best, state.steps) & (state.idle < stepper.patience)


@eqx.filter_jit
def descend(stepper: Stepper, start: Parameters, limits: Limits) -> Descent:
    return regroup.while_loop(
        lambda state: unfinished(stepper, state, limits),
        lambda state: step(stepper, state, stepper.sums(state.trial, state.steps + 1)),
        init(stepper, start),
    )


def judge(
    point: Point, steps: Int[Array, ""], limits: Limits, roughness: Array | float = 1
) -> Int[Array, ""]:
    """The status of a finished descent.

    One that ran out of progress has converged if the loss still to gain, half the square of
    its stationarity, is below the rounding of the loss itself.
    """
    exhausted = steps >= limits.max_steps
    at_rounding = ~exhausted & (point.stationarity <= 3 * (roughness * eps(point.value)) ** 0.5)
    failure = jnp.where(exhausted, Status.MAX_STEPS, Status.STALLED)
    stationary = (point.stationarity <= limits.tolerance) | at_rounding
    return jnp.where(stationary, Status.CONVERGED, failure).astype(jnp.int32)
