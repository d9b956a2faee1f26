"""Each row's influence, and the sandwich covariance that sums its squares.

The influence is the estimate's derivative in a row's weight. So it holds for any smooth method,
and allows for constraints and for whatever a method took from the data, such as a bandwidth.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot._arrays import cast, diagonal, frozen, replaced
from mixot._platform import on_cpu
from mixot._setup import Request, Setup, measure_at, parameters_of, prepare
from mixot.data import Rows
from mixot.solver.descent import Limits
from mixot.solver.implicit import Rule, optimum
from mixot.solver.solve import Solution, soften, softness_ladder
from mixot.uncertainty.entries import Entries, Estimates, Vector

if TYPE_CHECKING:
    from mixot.result import Fit


class Sandwich(NamedTuple):
    """A covariance in two parts, since its own entries could overflow."""

    errors: Vector
    correlation: Float[Array, "m m"]


def set_up(fit: "Fit", rows: Rows) -> Setup:
    """The problem that the fit solved, on these rows."""
    source, mixture = fit.source, fit.mixture
    assert source is not None
    parts = rows, mixture.kernel, mixture.background, source.method, source.constraints
    setup = prepare(Request(*parts, None, None, Limits(fit.n, fit.steps), None, 1, ()))
    if not len(softness_ladder(setup.problem)):
        return setup
    # The curvature at a kink is a density, which needs many rows to estimate.
    return setup._replace(problem=soften(setup.problem, setup.problem.count ** (-1 / 3)))


def _in_weights(fit: "Fit", entries: Entries) -> Callable[[Array], Vector]:
    """The linear map from a change in the rows' weights to the change in the estimate."""
    assert fit.source is not None
    rows = cast(fit.source.rows, fit.n.dtype)

    def estimate(weights: Array) -> Vector:
        setup = set_up(fit, replaced(rows, weights=weights))
        parameters = frozen(parameters_of(setup, fit.measure, fit.background_weight))
        solution = Solution(
            parameters, fit.objective, fit.stationarity, fit.status, fit.steps, fit.starts, None
        )
        measure, background = measure_at(setup, optimum(setup.problem, solution, Rule()))
        return entries.vector(Estimates(measure.weights, measure.atoms, background))

    return jax.linearize(estimate, rows.weights)[1]


def over_entries(function: Callable, arguments: Array, rows: Rows) -> Array:
    """`function` of each argument: all at once if that takes little memory, or one by one."""
    budget = 2**16 if on_cpu() else 2**24
    if len(arguments) * rows.x.size <= budget:
        return jax.vmap(function)(arguments)
    return jax.lax.map(function, arguments)


def _from_influences(fit: "Fit", entries: Entries, use: Callable) -> Array:
    """`use(forward, the rows' influences)` for each entry."""
    assert fit.source is not None
    forward, rows = _in_weights(fit, entries), fit.source.rows
    backward = jax.linear_transpose(forward, cast(rows.weights, fit.n.dtype))
    basis = jnp.eye(entries.size, dtype=fit.n.dtype)
    return over_entries(lambda unit: use(forward, backward(unit)[0]), basis, rows)


def influence(fit: "Fit", entries: Entries) -> Float[Array, "m n"]:
    return _from_influences(fit, entries, lambda _, own: own)


def sandwich(fit: "Fit", entries: Entries) -> Sandwich:
    """A frequency stands for that many rows, and a sampling weight multiplies one."""
    assert fit.source is not None
    weights = cast(fit.source.rows.weights, fit.n.dtype)
    squares = weights**2 if fit.source.weighting == "sampling" else weights

    def column(forward: Callable, own: Array) -> Vector:
        own = jnp.where(weights > 0, own, 0)
        size = frozen(abs(own).max())
        own /= jnp.where(size == 0, 1, size)
        variance = jnp.sum(squares * own**2)
        return forward(squares * own) * jax.lax.rsqrt(jnp.where(variance == 0, 1, variance))

    # Row j is the covariance with entry j, over that entry's standard error.
    scaled = _from_influences(fit, entries, column)
    errors = abs(diagonal(scaled))
    correlation = scaled / jnp.where(errors == 0, 1, errors)
    # An entry that rests on a bound, or is an empty atom's, does not move but is not certain.
    unknown = (errors == 0) & ~entries.fixed(errors.dtype) | ~entries.used(fit.measure.weights)
    unknown |= _at_floor(fit, entries)
    return Sandwich(jnp.where(unknown, jnp.nan, errors), (correlation + correlation.T) / 2)


def _at_floor(fit: "Fit", entries: Entries) -> Bool[Array, " m"]:
    """The scales of any atom with one at its floor, which moves only with the data's spread."""
    assert fit.source is not None
    setup = frozen(set_up(fit, fit.source.rows))
    space, k = setup.problem.space, fit.measure.k
    parameters = parameters_of(setup, fit.measure, fit.background_weight)
    collapsed = space.layout.table(space.at_floor(parameters)).any(0)[:k]
    return entries.used(collapsed) & entries.are_scales
