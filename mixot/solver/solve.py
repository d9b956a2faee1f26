"""From a problem to its optimum: search on a summary, finish on the full data, tidy up."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import frozen, replaced
from mixot._platform import on_cpu
from mixot.kernels._laplace_location import has_kinks, softened
from mixot.methods._matching import Matching
from mixot.solver.descent import Descent, Limits, Point, Stepper, descend, judge
from mixot.solver.em import AcceleratedEM
from mixot.solver.layout import Parameters
from mixot.solver.minimax import Support, descend_supremum
from mixot.solver.newton import Newton
from mixot.solver.optimizers import Optimizer
from mixot.solver.problem import Problem
from mixot.solver.search import search
from mixot.solver.spurious import NEEDLE
from mixot.solver.starts import revived
from mixot.solver.summary import summarise
from mixot.solver.tidy import tidy
from mixot.status import Status

# EM opens a descent for this many steps, or until one lowers the loss by less than this.
_WARM_UP_STEPS = 8
_WARM_UP_GAIN = 1e-4
_GUIDE_TOLERANCE = 1e-4
# On one column, Newton's steps pay for up to this many.
_NEWTON_PARAMETERS = 256


class Plan(eqx.Module):
    """How to search.

    Attributes:
        starts: Their number, or None for as many as the optima call for.
        em_is_exact: Whether the M-step honours every constraint.
        empty: The atoms of `init` to revive, if any may be empty.
        nearby: Whether `init` is the optimum of nearly this problem, and needs only the last steps.
    """

    key: PRNGKeyArray | None
    init: Parameters | None
    limits: Limits
    optimizer: optax.GradientTransformation | None
    starts: int | Int[Array, ""] | None
    em_is_exact: bool = eqx.field(static=True)
    empty: Bool[Array, " k"] | None = None
    nearby: bool = eqx.field(static=True, default=False)

    def suits_em(self, problem: Problem) -> bool:
        large = problem.rows.x.ndim == 2 or problem.space.layout.size > _NEWTON_PARAMETERS
        return problem.has_em and self.em_is_exact and large


class Solution(NamedTuple):
    parameters: Parameters
    value: Float[Array, ""]
    stationarity: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    starts: Int[Array, ""]
    support: Support | None


def solve(problem: Problem, plan: Plan) -> Solution:
    """The optimum, without derivatives.

    Under `vmap` a CPU takes the members one by one: each stays in the cache and stops when it
    is done. An accelerator takes them all at once, and regroups the stragglers.
    """
    arrays, static = eqx.partition(frozen((problem, plan)), eqx.is_array)

    @jax.jit
    def run(arrays: tuple) -> Solution:
        return _solve(*eqx.combine(arrays, static))

    if on_cpu():
        return jax.custom_batching.sequential_vmap(run)(arrays)
    return run(arrays)


def _solve(problem: Problem, plan: Plan) -> Solution:
    rows, limits = problem.rows, plan.limits
    # A row without weight may lie anywhere. Move it where it can do no harm.
    problem = problem.on(rows.keeping(rows.weights > 0))

    # A rough summary could lead the user's only start to another optimum, and an optimizer would
    # have far to go from its optimum. A fine one keeps their steps off the full data.
    method = problem.method
    fine = (
        method.reads_rows and method.is_robust and (plan.key is None or plan.optimizer is not None)
    )
    summary = summarise(problem, fine) if fine else None
    searched, rough = summary or problem, limits
    if summary is None and plan.key is not None and (summary := summarise(problem)) is not None:
        # Enough to rank the optima: the likelihood still to gain is far under 0.01.
        tolerance = jnp.maximum(limits.tolerance, 1e-3 * jax.lax.rsqrt(summary.evidence + 100))
        searched, rough = summary, limits._replace(tolerance=tolerance)
    ladder = softness_ladder(problem)
    searched = soften(searched, ladder[0]) if len(ladder) else searched

    def from_start(start: Parameters, bar: Array, best: Descent | None) -> Descent:
        if method.is_supremum:
            return _guided(searched, plan, start, rough._replace(bar=bar), best)
        return _from_start(searched, plan, start, rough._replace(bar=bar))

    first = plan.init
    if first is not None and (empty := plan.empty) is not None:
        first = jax.lax.cond(empty.any(), lambda p: revived(searched, p, empty), lambda p: p, first)
    if first is None and (direct := method.first_start(problem.kernel, problem.space.k)):
        first = problem.space.start_at(*direct)
    descent, flaws, tried, *_ = search(searched, from_start, plan.key, first, plan.starts)

    def finish(descent: Descent, problem: Problem, guide: Point | None) -> Descent:
        start, rest = (
            descent.best.parameters,
            limits._replace(max_steps=limits.max_steps - descent.steps),
        )
        if method.is_supremum:
            end = descend_supremum(problem, start, rest)
        else:
            end = descend(stepper_for(problem, plan, guide), start, rest)
        return end._replace(steps=end.steps + descent.steps)

    if len(ladder):
        descent, _ = jax.lax.scan(
            lambda d, s: (finish(d, soften(problem, s), None), None), descent, ladder[1:]
        )
    elif summary is not None:
        descent = finish(descent, problem, descent.best)
    needle = ((flaws == NEEDLE) & (descent.best.parameters[: problem.space.k] > 0)).any()
    return conclude(problem, descent, limits, jnp.array(False) if plan.nearby else needle, tried)


def conclude(
    problem: Problem,
    descent: Descent,
    limits: Limits,
    needle: Bool[Array, ""],
    tried: Int[Array, ""],
) -> Solution:
    """Judge a finished descent, and tidy it if it converged."""
    best, space = descent.best, problem.space
    # Rounding a singular matrix moves its last pivot by a percent, and the loss with it.
    singular = (space.at_floor(best.parameters) & space.layout.marked("entangled")).any()
    status = judge(best, descent.steps, limits, jnp.where(singular, 100.0, 1.0))
    converged: Bool[Array, ""] = status == Status.CONVERGED
    parameters = jnp.where(converged, tidy(problem, descent), best.parameters)
    at_floor = (space.at_floor(parameters) & space.layout.used(parameters[: space.k] > 0)).any()
    note = jnp.where(at_floor, Status.AT_FLOOR, jnp.where(needle, Status.SPURIOUS, status))
    status = jnp.where(converged, note, status).astype(jnp.int32)
    support = best.model if problem.method.is_supremum else None
    return Solution(
        parameters, best.value, best.stationarity, status, descent.steps, tried, support
    )


def softness_ladder(problem: Problem) -> Float[Array, " rungs"]:
    """The widths over which a likelihood's kinks are rounded off in turn, if it has any.

    Its optimum lies on a kink, which Newton's method finds only from within that width.
    """
    dtype = problem.rows.x.dtype
    kinked = problem.method.is_likelihood and has_kinks(problem.kernel)
    return 0.03 * 0.1 ** jnp.arange(kinked * (4 if dtype == jnp.float32 else 7), dtype=dtype)


def soften(problem: Problem, softness: Float[Array, ""]) -> Problem:
    return replaced(problem, kernel=softened(problem.kernel, softness))


def stepper_for(problem: Problem, plan: Plan, guide: Point | None = None) -> Stepper:
    if plan.optimizer is not None:
        return Optimizer(problem, plan.optimizer)
    if plan.suits_em(problem):
        return AcceleratedEM(problem)
    return Newton(problem, guide, plan.nearby)


def _guided(
    problem: Problem, plan: Plan, start: Parameters, limits: Limits, best: Descent | None
) -> Descent:
    """The descent of a supremum. Its smooth guide opens, and chooses among its many optima."""
    assert isinstance(problem.method, Matching)
    guide = stepper_for(replaced(problem, method=problem.method.smoothed()), plan)
    rough = Limits(jnp.maximum(limits.tolerance, _GUIDE_TOLERANCE), limits.max_steps // 2)
    opening = descend(guide, start, rough)
    rest = limits._replace(max_steps=limits.max_steps - opening.steps)

    def onwards() -> Descent:
        descent = descend_supremum(problem, opening.best.parameters, rest)
        steps = descent.steps + opening.steps
        return descent._replace(steps=steps, stepper_state=opening.best.value)

    if best is None:
        return onwards()
    # The same optimum of the guide would lead to the same end.
    change = abs(opening.best.value - best.stepper_state)
    again = (change < 1e-3 * best.stepper_state) & jnp.isfinite(limits.bar)
    return jax.lax.cond(again, lambda: best, onwards)


@eqx.filter_jit
def _from_start(problem: Problem, plan: Plan, start: Parameters, limits: Limits) -> Descent:
    """A descent that opens with EM, which finds the scales faster than Newton's method does."""
    stepper = stepper_for(problem, plan)
    if plan.nearby or not (isinstance(stepper, Newton) and problem.has_em):
        return descend(stepper, start, limits)

    def warm_up(state: tuple) -> tuple:
        spent, current, value, _ = state
        reached, *sums = problem.em_sums(current)
        return spent + 1, problem.em_update(current, *sums), reached, value - reached

    def gaining(state: tuple) -> Bool[Array, ""]:
        return (state[0] < jnp.minimum(_WARM_UP_STEPS, limits.max_steps)) & (
            state[3] > _WARM_UP_GAIN
        )

    unknown = jnp.full((), jnp.inf, start.dtype)
    spent, start, *_ = jax.lax.while_loop(gaining, warm_up, (jnp.int32(0), start, unknown, unknown))
    descent = descend(stepper, start, limits._replace(max_steps=limits.max_steps - spent))
    return descent._replace(steps=descent.steps + spent)
