"""From a problem to its optimum: search on a summary, finish on the full data, tidy up."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import frozen
from mixot.solver.descent import Descent, Limits, Point, Stepper, descend, judge
from mixot.solver.em import AcceleratedEM
from mixot.solver.newton import Newton
from mixot.solver.optimizers import Optimizer
from mixot.solver.problem import Problem
from mixot.solver.search import search
from mixot.solver.space import Parameters
from mixot.solver.summary import summarise
from mixot.solver.tidy import tidy
from mixot.status import Status

# EM opens a descent for this many steps, or until one lowers the loss by less than this.
_WARM_UP_STEPS = 8
_WARM_UP_GAIN = 1e-4


class Plan(eqx.Module):
    """How to search.

    Attributes:
        starts: Their number, or None for as many as the optima call for.
        em_is_exact: Whether the M-step honours every constraint.
    """

    key: PRNGKeyArray | None
    init: Parameters | None
    limits: Limits
    optimizer: optax.GradientTransformation | None
    starts: int | None = eqx.field(static=True)
    em_is_exact: bool = eqx.field(static=True)


class Solution(NamedTuple):
    parameters: Parameters
    value: Float[Array, ""]
    stationarity: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    starts: Int[Array, ""]


def solve(problem: Problem, plan: Plan) -> Solution:
    """The optimum, without derivatives.

    Under `vmap` a CPU takes the members one by one: each stays in the cache and stops when it
    is done. An accelerator takes them all at once.
    """
    arrays, static = eqx.partition(frozen((problem, plan)), eqx.is_array)

    @jax.jit
    def run(arrays: tuple) -> Solution:
        return _solve(*eqx.combine(arrays, static))

    if jax.default_backend() == "cpu":
        return jax.custom_batching.sequential_vmap(run)(arrays)
    return run(arrays)


def _solve(problem: Problem, plan: Plan) -> Solution:
    rows, limits = problem.rows, plan.limits
    # A row without weight may lie anywhere. Move it where it can do no harm.
    index = jnp.where(rows.weights > 0, jnp.arange(rows.size), jnp.argmax(rows.weights))
    problem = problem.on(rows.take(index, rows.weights))

    # A summary could lead the user's only start to another optimum.
    summary = None if plan.key is None else summarise(problem)
    searched, rough = problem, limits
    if summary is not None:
        # Enough to rank the optima: the likelihood still to gain is far under 0.01.
        tolerance = jnp.maximum(limits.tolerance, 1e-3 * jax.lax.rsqrt(summary.evidence + 100))
        searched, rough = summary, limits._replace(tolerance=tolerance)

    def from_start(start: Parameters, bar: Array) -> Descent:
        return _from_start(searched, plan, start, rough._replace(bar=bar))

    descent, flaws, tried, *_ = search(searched, from_start, plan.key, plan.init, plan.starts)
    steps = descent.steps
    if summary is not None:
        rest = limits._replace(max_steps=limits.max_steps - steps)
        descent = descend(_stepper(problem, plan, descent.best), descent.best.parameters, rest)
        steps += descent.steps

    status = judge(descent.best, steps, limits)
    converged: Bool[Array, ""] = status == Status.CONVERGED
    parameters = jnp.where(converged, tidy(problem, descent), descent.best.parameters)
    layout = problem.space.layout
    used = layout.add_up(jnp.tile(parameters[: layout.k], len(layout.position))) > 0
    at_floor = (problem.space.at_floor(parameters) & used).any()
    needle = ((flaws == 2) & (parameters[: layout.k] > 0)).any()
    note = jnp.where(at_floor, Status.AT_FLOOR, jnp.where(needle, Status.SPURIOUS, status))
    status = jnp.where(converged, note, status).astype(jnp.int32)
    return Solution(parameters, descent.best.value, descent.best.stationarity, status, steps, tried)


def _stepper(problem: Problem, plan: Plan, guide: Point | None = None) -> Stepper:
    if plan.optimizer is not None:
        return Optimizer(problem, plan.optimizer)
    if problem.has_em and plan.em_is_exact and problem.rows.x.ndim == 2:
        return AcceleratedEM(problem)
    return Newton(problem, guide)


@eqx.filter_jit
def _from_start(problem: Problem, plan: Plan, start: Parameters, limits: Limits) -> Descent:
    """A descent that opens with EM, which finds the scales faster than Newton's method does."""
    stepper = _stepper(problem, plan)
    if not (isinstance(stepper, Newton) and problem.has_em):
        return descend(stepper, start, limits)

    def warm_up(state: tuple) -> tuple:
        spent, current, value, _ = state
        reached, following, _ = problem.em_step(current)
        return spent + 1, following, reached, value - reached

    def gaining(state: tuple) -> Bool[Array, ""]:
        return (state[0] < jnp.minimum(_WARM_UP_STEPS, limits.max_steps)) & (
            state[3] > _WARM_UP_GAIN
        )

    unknown = jnp.full((), jnp.inf, start.dtype)
    spent, start, *_ = jax.lax.while_loop(gaining, warm_up, (jnp.int32(0), start, unknown, unknown))
    descent = descend(stepper, start, limits._replace(max_steps=limits.max_steps - spent))
    return descent._replace(steps=descent.steps + spent)
