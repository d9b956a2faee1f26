"""From a checked request to the solver's problem, and from its solution to a `Fit`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import cast, frozen, is_concrete
from mixot._joint import WithBackground, join
from mixot.background import Background
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, canonical_order
from mixot.methods import Method
from mixot.methods._frame import Frame
from mixot.mixture import Mixture, mean_log_prob
from mixot.result import Fit
from mixot.solver.constraints import Constraints
from mixot.solver.descent import Limits
from mixot.solver.implicit import optimal_value, optimum
from mixot.solver.problem import Problem
from mixot.solver.solve import Plan, Solution, soften, softness_ladder
from mixot.solver.units import Units, choose_units
from mixot.status import Status

# A background's weight beside a measure that the user starts from.
_FIRST_BACKGROUND = 0.05


class Request(NamedTuple):
    """The arguments of `fit`, read and checked.

    Attributes:
        valid: Whether the traced data and the traced settings passed. None if nothing is traced.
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


class Setup(NamedTuple):
    request: Request
    units: Units
    frame: Frame
    problem: Problem
    plan: Plan


def prepare(request: Request) -> Setup:
    request = cast(request, request.rows.x.dtype)
    rows, kernel, background, method, constraints, key, init, limits, optimizer, starts, _ = request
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

    first = None
    if init is not None:
        init = assemble(init.weights, frame.standardise(init.atoms), None)
        if background is not None:
            init = join(init, jnp.asarray(_FIRST_BACKGROUND, count.dtype))
        first = space.start_at(init.weights, init.atoms)
    limits = Limits(limits.tolerance, jnp.minimum(limits.max_steps, 2**30).astype(jnp.int32))
    key = None if init is not None and is_concrete(starts) and starts == 1 else key
    plan = Plan(key, first, limits, optimizer, starts, not constraints.constrained)
    return Setup(request, units, frame, problem, plan)


def data_terms(setup: Setup, parameters: Array, rows: Rows) -> Float[Array, " 2"]:
    """The weighted sum of log p_G over standardised rows, and the log Jacobian within it."""
    kernel, log_jacobian = setup.problem.kernel, setup.units.log_jacobian(rows)
    if not kernel.has_density:
        return jnp.stack([jnp.nan * log_jacobian, log_jacobian])
    measure = setup.problem.space.layout.measure(parameters)
    return jnp.stack([mean_log_prob(kernel, measure, rows), log_jacobian])


def report(setup: Setup, solution: Solution, terms: Float[Array, " 2"] | None = None) -> Fit:
    """The fit, in the user's units. `terms` are the `data_terms`, if the rows are only a sample."""
    request, _, frame, problem, plan = setup
    constraints, method, dtype = request.constraints, problem.method, frame.count.dtype
    status = solution.status
    codes = Status.INVALID_SETTINGS, Status.INVALID_DATA
    for flag, code in zip(request.valid[::-1], codes, strict=True):
        status = status if flag is None else jnp.where(flag, status, code).astype(jnp.int32)
    solution = solution._replace(status=status)
    poison = jnp.where(status < Status.INVALID_DATA, 1, jnp.nan).astype(dtype)

    parameters, value = optimum(problem, solution), optimal_value(problem, solution)
    measure = problem.space.layout.measure(parameters)
    log_density, log_jacobian = (
        data_terms(setup, parameters, problem.rows) if terms is None else terms
    )
    if method.is_likelihood:
        log_density, value = method.penalty_of(measure) - value, value + log_jacobian
    elif method.truncation is not None:
        seen = jax.vmap(problem.kernel.log_mass, (None, None, 0, None))(
            *method.truncation, measure.atoms, {}
        )
        log_density -= jax.nn.logsumexp(seen, b=measure.weights)

    measure, background_weight = frame.restore(measure)
    kernel, shape = request.kernel, request.rows.x.shape[1:]
    measure = assemble(measure.weights, constraints.restore(measure.atoms), kernel.domain(shape))
    if plan.key is not None and not constraints.keeps_order:
        order = canonical_order(measure)
        measure = jax.tree.map(lambda leaf: leaf[order], measure)
    measure, background_weight = jax.tree.map(lambda a: a * poison, (measure, background_weight))
    requires = tuple(name for name in kernel.known_names if name in request.rows.known)
    return Fit(
        mixture=Mixture(
            kernel,
            measure,
            requires,
            background=request.background,
            background_weight=background_weight,
        ),
        status=status,
        objective=value * method.unit * poison,
        log_likelihood=frame.count * (log_density - log_jacobian) * poison,
        n=frame.count,
        parameter_count=constraints.parameter_count(dtype),
        stationarity=solution.stationarity,
        steps=solution.steps,
        starts=solution.starts,
    )
