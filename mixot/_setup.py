"""From a checked request to the solver's problem, and between their measures."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mixot._arrays import cast, eps, frozen, is_concrete
from mixot._joint import WithBackground, join
from mixot.background import Background
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.methods import Method
from mixot.methods._frame import Frame
from mixot.solver.constraints import Constraints
from mixot.solver.descent import Limits
from mixot.solver.implicit import Rule
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem
from mixot.solver.solve import Plan, Solution, soften, softness_ladder, solve
from mixot.solver.units import Units, choose_units

# A background's weight beside a measure that the user starts from.
_FIRST_BACKGROUND = 0.05
# Up to here a Hessian costs less than the products that would stand in for it.
_DENSE_PARAMETERS = 64


class Request(NamedTuple):
    """The arguments of `fit`, read and checked.

    Attributes:
        valid: Whether the traced data and the traced settings passed. None if nothing is traced.
        empty: The atoms of `init` to revive, if any may be empty.
    """

    rows: Rows
    kernel: Kernel
    background: Background | None
    method: Method
    constraints: Constraints
    key: PRNGKeyArray | None
    init: MixingMeasure | None
    limits: Limits
    optimizer: optax.GradientTransformation | None
    starts: int | None
    valid: tuple[ArrayLike | None, ...]
    empty: Bool[Array, " k"] | None = None
    damping: Float[Array, ""] | None = None


class Setup(NamedTuple):
    request: Request
    units: Units
    frame: Frame
    problem: Problem
    plan: Plan
    rule: Rule


def prepare(request: Request) -> Setup:
    request = cast(request, request.rows.x.dtype)
    rows, kernel, background, method, constraints, key, init, limits = request[:8]
    # Under an outer `jit` these may be constants, which XLA would fold row by row, for seconds.
    rows = jax.lax.optimization_barrier(rows)
    count, rows = rows.weights.sum(), rows.normalised()
    units = choose_units(kernel, rows, method.standardises)
    rows, own = method.seeded(kernel, units.standardise(rows), key), kernel.rescaled(units.scale)
    own = own.centred(rows, constraints.constrained) if method.standardises else own
    frame = Frame(own, units.shift, units.scale, count, constraints.in_use)
    noise = own.noise_scale()
    ruler = units.spread if noise is None else jnp.broadcast_to(noise, units.spread.shape)
    if background is not None:
        own = WithBackground(own, background.in_units(units.shift, units.scale))

    method = method.framed(frame).calibrated(own, rows, constraints.layout.k)
    scaled = constraints.transformed(
        lambda atoms: kernel.transform(atoms, units.shift, units.scale)
    )
    space = scaled.space(units, method.box(own, rows))
    # Weights that were scaled down, to sum to one say, still stand for a row each.
    observations = jnp.maximum(frozen(count), jnp.sum(rows.weights > 0))
    problem = Problem(method, own, rows, space, observations, frozen(ruler))
    if len(ladder := softness_ladder(problem)):
        problem = soften(problem, ladder[-1])

    first, empty = None, request.empty
    if init is not None:
        share = None if background is None else jnp.asarray(_FIRST_BACKGROUND, count.dtype)
        init = _standardised(frame, init, share)
        first = space.start_at(init.weights, init.atoms)
    if empty is not None:
        empty = jnp.pad(empty, (0, space.k - len(empty))) & space.live
    limits = Limits(limits.tolerance, jnp.minimum(limits.max_steps, 2**30).astype(jnp.int32))
    single = is_concrete(request.starts) and request.starts == 1
    key = None if init is not None and single else key
    em_is_exact = not constraints.constrained
    plan = Plan(key, first, limits, request.optimizer, request.starts, em_is_exact, empty)
    by_em = plan.suits_em(problem) and space.layout.size > _DENSE_PARAMETERS
    return Setup(request, units, frame, problem, plan, Rule(frozen(request.damping), by_em))


def solved(problem: Problem, plan: Plan) -> Solution:
    """`solve`, on rows that have only the sufficient statistics if the kernel can make such."""
    held = frozen(problem)
    rows = held.kernel.condensed(held.rows) if problem.method.is_likelihood else None
    if rows is None:
        return solve(problem, plan)
    solution = solve(held.on(rows), plan)
    return solution._replace(value=held.loss(solution.parameters))


def parameters_of(setup: Setup, measure: MixingMeasure, background: Array | None) -> Parameters:
    """The solver's parameters for a feasible measure in the user's units."""
    space, measure = setup.problem.space, _standardised(setup.frame, measure, background)
    parameters = space.layout.gather(space.layout.tabulate(measure.weights, measure.atoms))
    # The round trip may have left a value an ulp off its bound.
    for bound in (space.lower, space.upper):
        on_it = abs(parameters - bound) < 4 * eps(parameters) * abs(parameters)
        parameters = jnp.where(on_it, bound, parameters)
    return jnp.clip(parameters, space.lower_at(parameters), space.upper)


def measure_at(setup: Setup, parameters: Parameters) -> tuple[MixingMeasure, Array | None]:
    """The inverse of `parameters_of`."""
    request = setup.request
    measure, background = setup.frame.restore(setup.problem.space.layout.measure(parameters))
    domain = request.kernel.domain(request.rows.x.shape[1:])
    return assemble(measure.weights, request.constraints.restore(measure.atoms), domain), background


def _standardised(frame: Frame, measure: MixingMeasure, background: Array | None) -> MixingMeasure:
    measure = assemble(measure.weights, frame.standardise(measure.atoms), None)
    return measure if background is None else join(measure, background)
