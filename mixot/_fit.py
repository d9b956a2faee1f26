"""`fit`: check the arguments, then run the solver in standard units."""

import numbers
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from mixot._arrays import as_numbers, cast, frozen, is_concrete
from mixot._intake import compact, read_rows, read_truncation
from mixot._programs import bounded_jit
from mixot.data import OBSERVED, Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, conform
from mixot.methods import MLE, Method
from mixot.mixture import Mixture, mean_log_prob
from mixot.result import Fit
from mixot.solver.constraints import Constraints, read_constraints
from mixot.solver.descent import Limits
from mixot.solver.implicit import optimal_value, optimum
from mixot.solver.problem import Problem
from mixot.solver.solve import Plan, solve
from mixot.solver.units import choose_units
from mixot.status import ConvergenceWarning, Status, require


def fit(
    x: ArrayLike,
    kernel: Kernel,
    k: int,
    *,
    key: PRNGKeyArray | None = None,
    method: Method = MLE(),  # noqa: B008
    weights: ArrayLike | None = None,
    known: Any = None,
    truncation: tuple[Any, Any] | None = None,
    fixed: Any = None,
    bounds: Any = None,
    min_weight: ArrayLike | None = None,
    live: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int | None = None,
    init: MixingMeasure | None = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
) -> Fit:
    """Estimate a mixing measure with at most k atoms.

    It works under `jit`, `vmap`, `grad` and `jvp`. Concrete bad input raises, and a concrete fit
    that did not converge warns. Under a transform both become the result's `status`.

    Args:
        x: The data, `(n,)` or `(n, d)`. The fit has its dtype.
        kernel: The family of the components.
        k: The number of atoms.
        key: Seeds the starts. Not needed if `init` is the only one.
        method: The loss to minimise: `MLE()`, `MMD()` or `Moments()`.
        weights: The frequency of each row.
        known: Known values by row: `{"scale": errors}` or `{"trials": counts}`.
        truncation: `(lower, upper)`, if only rows between these ends, both included, were seen.
        fixed: Values to hold, in the atoms' structure and units. NaN leaves an entry free.
        bounds: `(lower, upper)`, or a dict of such pairs, in the atoms' units. None is no bound.
        min_weight: The least weight of an atom.
        live: Which of the k atoms to use. It may be traced, so one compilation serves every order.
        optimizer: An optax optimizer that takes the place of the default steps.
        starts: The number of starts. By default the search goes on while optima disagree.
        init: A measure to start from. Alone it is the only start, and its order is kept.
        max_steps: The most steps from one start.
        tolerance: The stationarity that counts as converged. The default follows the dtype.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as kernels.Normal(), not {kernel!r}.")
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance such as MLE(), not {method!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be one such as optax.adam(0.05), not {optimizer!r}.")
    k = _positive_integer(k, "k")
    if starts is not None:
        starts = _positive_integer(starts, "starts")
    elif init is not None:
        starts = 1
    if init is not None and starts == 1:
        key = None
    elif not eqx.is_array(key):
        raise TypeError("fit needs key=jax.random.key(0) to seed its starts, or init= alone.")

    sound = kernel.validate()
    if truncation is not None:
        truncation, ordered = read_truncation(truncation)
        method, sound = method.truncated(*truncation), sound & ordered
    rows, readable = read_rows(x, kernel, weights, known, truncation)
    rows = compact(rows, kernel)
    domain = kernel.domain(rows.x.shape[1:])
    constraints, feasible = read_constraints(domain, k, fixed, bounds, min_weight, live)
    limits, bounded = _read_limits(tolerance, max_steps, rows.x.dtype, method, optimizer)
    sound &= feasible & bounded & method.validate(kernel, rows, k)
    if init is not None:
        init, inside = conform(init, domain, "init")
        if init.weights.shape != (k,):
            raise ValueError(f"init has weights of shape {init.weights.shape}, but k is {k}.")
        sound &= inside

    valid = tuple(None if flag is True else flag for flag in (readable, sound))
    result = _fit(rows, kernel, method, constraints, key, init, limits, optimizer, starts, valid)
    if is_concrete(result.status) and (status := Status(int(result.status))) > Status.SPURIOUS:
        warnings.warn(f"The fit {status.message}.", ConvergenceWarning, stacklevel=2)
    return result


def _positive_integer(value: Any, name: str) -> int:
    whole = isinstance(value, numbers.Integral) or (
        is_concrete(value) and getattr(value, "shape", None) == () and value.dtype.kind in "iu"
    )
    if not whole or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer that is not traced, not {value!r}.")
    return int(value)


def _read_limits(
    tolerance: Any, max_steps: Any, dtype: Any, method: Method, optimizer: Any
) -> tuple[Limits, Any]:
    if tolerance is None:
        tolerance = (Method if optimizer else method).tolerances[0 if dtype == np.float32 else 1]
    if max_steps is None:
        max_steps = 2000 if optimizer is None else 20_000
    tolerance, max_steps = as_numbers(tolerance, "tolerance"), as_numbers(max_steps, "max_steps")
    valid = require(tolerance >= 0, "tolerance must not be negative.")
    valid &= require(max_steps >= 0, "max_steps must not be negative.")
    return Limits(tolerance, max_steps), valid


@bounded_jit
def _fit(
    rows: Rows,
    kernel: Kernel,
    method: Method,
    constraints: Constraints,
    key: PRNGKeyArray | None,
    init: MixingMeasure | None,
    limits: Limits,
    optimizer: optax.GradientTransformation | None,
    starts: int | None,
    valid: tuple[ArrayLike | None, ...],
) -> Fit:
    dtype, k = rows.x.dtype, constraints.layout.k
    rows, kernel, method, constraints, init, limits = cast(
        (rows, kernel, method, constraints, init, limits), dtype
    )
    # Under an outer `jit` these may be constants, which XLA would fold row by row, for seconds.
    rows = jax.lax.optimization_barrier(rows)
    count, rows = rows.weights.sum(), rows.normalised()
    units = choose_units(kernel, rows)
    standard, own_kernel = units.standardise(rows), kernel.rescaled(units.scale)
    method = method.rescaled(units.shift, units.scale).calibrated(own_kernel, standard, k)
    space = constraints.transformed(lambda atoms: units.standardise_atoms(kernel, atoms)).space(
        units, method.box(own_kernel, standard)
    )
    noise = own_kernel.noise_scale()
    ruler = units.spread if noise is None else jnp.broadcast_to(noise, units.spread.shape)
    # Weights that were scaled down, to sum to one say, still stand for a row each.
    observations = jnp.maximum(frozen(count), jnp.sum(rows.weights > 0))
    problem = Problem(method, own_kernel, standard, space, observations, frozen(ruler))

    first = None
    if init is not None:
        first = space.start_at(init.weights, units.standardise_atoms(kernel, init.atoms))
    limits = Limits(limits.tolerance, jnp.minimum(limits.max_steps, 2**30).astype(jnp.int32))
    plan = Plan(key, first, limits, optimizer, starts, constraints.limits is None)
    solution = solve(problem, plan)

    status = solution.status
    for flag, code in zip(valid[::-1], (Status.INVALID_SETTINGS, Status.INVALID_DATA), strict=True):
        status = status if flag is None else jnp.where(flag, status, code).astype(jnp.int32)
    solution = solution._replace(status=status)
    poison = jnp.where(status < Status.INVALID_DATA, 1, jnp.nan).astype(dtype)

    measure = space.layout.measure(optimum(problem, solution))
    value = optimal_value(problem, solution)
    cells = standard.known[OBSERVED] if OBSERVED in standard.known else jnp.ones_like(standard.x)
    log_jacobian = jnp.sum(
        rows.weights * (cells * jnp.log(units.scale)).reshape(rows.size, -1).sum(1)
    )
    if method.is_likelihood:
        value = mean_loss = value + log_jacobian
    else:
        mean_loss = log_jacobian - mean_log_prob(own_kernel, measure, standard)

    atoms = constraints.restore(units.restore_atoms(kernel, measure.atoms))
    measure = assemble(measure.weights, atoms, kernel.domain(rows.x.shape[1:]))
    if key is not None and not constraints.by_atom:
        measure = _in_canonical_order(measure)
    measure = jax.tree.map(lambda leaf: leaf * poison, measure)
    return Fit(
        mixture=Mixture(kernel, measure, tuple(sorted(set(rows.known) - {OBSERVED}))),
        status=status,
        objective=value * poison,
        log_likelihood=-count * mean_loss * poison,
        n=count,
        parameter_count=constraints.parameter_count(dtype),
        stationarity=solution.stationarity,
        steps=solution.steps,
        starts=solution.starts,
    )


def _in_canonical_order(measure: MixingMeasure) -> MixingMeasure:
    """Atoms by their first coordinate, then their second, with the empty ones last."""
    assert measure.domain is not None
    leading = frozen(jax.vmap(measure.domain.embed, out_axes=1)(measure.atoms)[:2])
    order = jnp.lexsort((*leading[::-1], measure.weights == 0))
    return jax.tree.map(lambda leaf: leaf[order], measure)
