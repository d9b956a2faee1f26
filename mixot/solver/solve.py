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
from mixot.solver.review import review
from mixot.solver.search import search
from mixot.solver.space import Parameters
from mixot.solver.summary import summarise
from mixot.solver.tidy import tidy
from mixot.status import Status

_WARM_UP_STEPS = 8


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
    problem = problem.on(rows.take(index, rows.weights), problem.count)

    if plan.init is not None and plan.starts == 1:
        tried, descent = jnp.ones((), jnp.int32), _from_start(problem, plan, plan.init, limits)
        steps, flaws = descent.steps, review(problem, descent.best.parameters).flaws
    else:
        assert plan.key is not None
        summary = summarise(problem)
        searched = problem if summary is None else summary
        # Enough to rank the optima: the likelihood still to gain is far under 0.01.
        rough = jnp.maximum(limits.tolerance, 1e-3 / jnp.sqrt(searched.count + 100))
        found = search(
            searched,
            lambda start, limits: _from_start(searched, plan, start, limits),
            limits._replace(tolerance=rough),
            plan.key,
            plan.init,
            plan.starts,
        )
        tried, flaws, lead = found.tried, found.seen.flaws, found.best
        limits = limits._replace(max_steps=jnp.maximum(limits.max_steps - lead.steps, 0))
        stepper = _stepper(problem, plan, None if summary is None else lead.best)
        descent = descend(stepper, lead.best.parameters, limits)
        steps = lead.steps + descent.steps

    status = judge(descent.best, descent.steps, limits)
    converged: Bool[Array, ""] = status == Status.CONVERGED
    parameters = jnp.where(converged, tidy(problem, descent), descent.best.parameters)
    layout = problem.space.layout
    used = layout.add_up(jnp.tile(parameters[: layout.k], len(layout.position))) > 0
    at_floor = (problem.space.at_floor(parameters) & used).any()
    note = jnp.where(at_floor, Status.AT_FLOOR, jnp.where(flaws.any(), Status.SPURIOUS, status))
    status = jnp.where(converged, note, status).astype(jnp.int32)
    return Solution(parameters, descent.best.value, descent.best.stationarity, status, steps, tried)


def _stepper(problem: Problem, plan: Plan, guide: Point | None = None) -> Stepper:
    if plan.optimizer is not None:
        return Optimizer(problem, plan.optimizer)
    if problem.has_em and plan.em_is_exact and problem.rows.x.ndim == 2:
        return AcceleratedEM(problem)
    return Newton(problem, guide)


def _from_start(problem: Problem, plan: Plan, start: Parameters, limits: Limits) -> Descent:
    """A descent that opens with EM, which finds the scales faster than Newton's method does."""
    stepper = _stepper(problem, plan)
    if not (isinstance(stepper, Newton) and problem.has_em):
        return descend(stepper, start, limits)
    spent = jnp.minimum(_WARM_UP_STEPS, limits.max_steps)
    start = jax.lax.fori_loop(0, spent, lambda _, current: problem.em_step(current)[1], start)
    descent = descend(stepper, start, limits._replace(max_steps=limits.max_steps - spent))
    return descent._replace(steps=descent.steps + spent)
