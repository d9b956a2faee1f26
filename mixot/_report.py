"""From the solver's solution to a `Fit`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._setup import Setup, measure_at
from mixot.data import Rows
from mixot.measure import canonical_order
from mixot.mixture import Mixture, mean_log_prob
from mixot.result import Fit
from mixot.solver.implicit import optimal_value, optimum
from mixot.solver.solve import Solution
from mixot.status import Status


def data_terms(setup: Setup, parameters: Array, rows: Rows) -> Float[Array, " 2"]:
    """The weighted sum of log p_G over standardised rows, and the log Jacobian within it."""
    kernel, log_jacobian = setup.problem.kernel, setup.units.log_jacobian(rows)
    if not kernel.has_density:
        return jnp.stack([jnp.nan * log_jacobian, log_jacobian])
    measure = setup.problem.space.layout.measure(parameters)
    return jnp.stack([mean_log_prob(kernel, measure, rows), log_jacobian])


def report(setup: Setup, solution: Solution, terms: Float[Array, " 2"] | None = None) -> Fit:
    """The fit, in the user's units. `terms` are the `data_terms`, if the rows are only a sample."""
    request, _, frame, problem, plan, rule = setup
    constraints, method, dtype = request.constraints, problem.method, frame.count.dtype
    status = solution.status
    codes = Status.INVALID_SETTINGS, Status.INVALID_DATA
    for flag, code in zip(request.valid[::-1], codes, strict=True):
        status = status if flag is None else jnp.where(flag, status, code).astype(jnp.int32)
    solution = solution._replace(status=status)
    poison = jnp.where(status < Status.INVALID_DATA, 1, jnp.nan).astype(dtype)

    parameters, value = optimum(problem, solution, rule), optimal_value(problem, solution, rule)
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

    kernel, (measure, background_weight) = request.kernel, measure_at(setup, parameters)
    if plan.key is not None and not constraints.keeps_order:
        order = canonical_order(measure)
        measure = jax.tree.map(lambda leaf: leaf[order], measure)
    measure, background_weight = jax.tree.map(lambda a: a * poison, (measure, background_weight))
    requires = tuple(name for name in kernel.known_names if name in request.rows.known)
    unseen = 0 if constraints.constrained else kernel.unseen_outcomes * frame.live.sum()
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
        parameter_count=constraints.parameter_count(dtype) - unseen,
        stationarity=solution.stationarity,
        steps=solution.steps,
        starts=solution.starts,
    )
