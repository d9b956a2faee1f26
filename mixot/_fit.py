"""`fit`: check the arguments, then run the solver in standard units."""

import warnings
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from mixot._arrays import as_numbers, is_concrete, replaced
from mixot._intake import compact, read_rows, read_truncation, weighted_as
from mixot._joint import WithBackground
from mixot._programs import bounded_jit
from mixot._report import report
from mixot._setup import Request, prepare, solved
from mixot._stream import Stream, fit_stream, survey
from mixot.background import Background
from mixot.data import Intervals
from mixot.groups import Groups
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, conform
from mixot.methods import MLE, Method
from mixot.result import Fit
from mixot.solver.descent import Limits
from mixot.solver.options import read_constraints
from mixot.status import ConvergenceWarning, Status, positive_integer, require, require_positive
from mixot.uncertainty.source import Source

# An atom of `init` this light is revived.
_EMPTY = 1e-7


def fit(
    x: ArrayLike | Intervals | Stream | Groups,
    kernel: Kernel,
    k: int,
    *,
    key: PRNGKeyArray | None = None,
    method: Method = MLE(),  # noqa: B008
    weights: ArrayLike | None = None,
    weighting: Literal["frequency", "sampling"] = "frequency",
    known: Any = None,
    truncation: tuple[Any, Any] | None = None,
    background: Background | None = None,
    fixed: Any = None,
    bounds: Any = None,
    shared: Any = None,
    min_weight: ArrayLike | None = None,
    live: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int | None = None,
    init: MixingMeasure | None = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
    damping: Any = None,
) -> Fit:
    """Estimate a mixing measure with at most k atoms.

    It works under `jit`, `vmap`, `grad` and `jvp`. Concrete bad input raises, and a concrete fit
    that did not converge warns. Under a transform both become the result's `status`.

    Args:
        x: The data: `(n,)` or `(n, d)`, `Intervals`, or a `Stream`. The fit has its dtype.
            For `kernels.Product` it is `Groups` or `(m, N, ...)`, and a group counts as a row.
        kernel: The family of the components.
        k: The number of atoms.
        key: Seeds the starts. Not needed if `init` is the only one.
        method: The loss to minimise, such as `MLE()`, `MMD()` or `KS()`.
        weights: The frequency of each row.
        weighting: `"sampling"` if the weights are inverse chances of being sampled, in any scale.
        known: Known values by row, such as `{"scale": errors}` or `{"covariates": z}`.
        truncation: `(lower, upper)`, if only rows between these ends, both included, were seen.
        background: A component of fixed density, whose weight is fitted outside the measure.
        fixed: Values to hold, in the atoms' structure and units, or under `"weights"`. NaN
            leaves an entry free.
        bounds: `(lower, upper)`, or a dict of such pairs, in the atoms' units. None is no bound.
        shared: The names of the fields that are the same in every atom, or a dict of masks.
        min_weight: The least weight of an atom.
        live: Which of the k atoms to use. It may be traced, so one compilation serves every order.
        optimizer: An optax optimizer that takes the place of the default steps.
        starts: The number of starts. By default the search goes on while optima disagree. It may
            be traced, and then zero asks for that default, without `init`.
        init: A measure to start from. Alone it is the only start, and its order is kept.
        max_steps: The most steps from one start.
        tolerance: The stationarity that counts as converged. The default follows the dtype and n.
        damping: Makes derivatives finite at any result, and shrinks them a little. Try 0.1.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as kernels.Normal(), not {kernel!r}.")
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance such as MLE(), not {method!r}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be one such as optax.adam(0.05), not {optimizer!r}.")
    if background is not None and not isinstance(background, Background):
        raise TypeError(f"background must be one such as background.Uniform(), not {background!r}.")
    if weighting == "sampling" and isinstance(x, Stream):
        raise NotImplementedError("A stream's weights are frequencies.")
    k = positive_integer(k, "k")
    if starts is not None:
        starts = positive_integer(starts, "starts") if is_concrete(starts) else starts
    elif init is not None:
        starts = 1
    if not eqx.is_array(key) and (key is not None or init is None or starts > 1):  # pyright: ignore
        raise TypeError("fit needs key=jax.random.key(0) to seed its starts, or init= alone.")

    sound = kernel.validate()
    window, ordered = read_truncation(truncation)
    method, stream = method.truncated(window), None
    if isinstance(x, Stream):
        stream, (x, weights, known) = survey(x, kernel, weights, known, window, background)
    rows, readable = read_rows(x, kernel, weights, known, window, background, method.is_likelihood)
    kernel = model = kernel.sized_for_rows(rows.x, rows.known)
    if is_concrete(rows.known, rows.weights):
        kernel.check_design(rows)
    rows = weighted_as(weighting, rows)
    given, rows, shape = rows, compact(rows, kernel), rows.x.shape[1:]
    if background is not None:
        background = background.beside(kernel, shape).calibrated(rows)
        model, sound = WithBackground(kernel, background), sound & background.validate()
    method.require_pair(model, rows)
    domain = kernel.domain(shape)
    constraints, feasible = read_constraints(
        domain, k, fixed, bounds, min_weight, live, shared, background is not None
    )
    limits, bounded = read_limits(tolerance, max_steps, rows.x.dtype, method, optimizer)
    if tolerance is None and optimizer is None and rows.x.dtype == np.float64:
        xp: Any = np if is_concrete(rows.weights) else jnp
        sharper = method.total_tolerance / rows.weights.sum()
        limits = limits._replace(tolerance=xp.asarray(xp.clip(sharper, 1e-12, limits.tolerance)))
    sound &= ordered & feasible & bounded & method.validate(model, rows, k)
    empty: Any = None
    if init is not None:
        init, inside = conform(init, domain, "init")
        if init.weights.shape != (k,):
            raise ValueError(f"init has weights of shape {init.weights.shape}, but k is {k}.")
        sound &= inside
        empty = (np.asarray(init.weights) if is_concrete(init) else init.weights) < _EMPTY
        empty = None if is_concrete(empty) and not empty.any() else empty
    if damping is not None:
        damping = as_numbers(damping, "damping").reshape(())
        sound &= require_positive(damping, "damping")

    valid = tuple(None if flag is True else flag for flag in (readable, sound))
    parts = rows, kernel, background, method, constraints
    request = Request(*parts, key, init, limits, optimizer, starts, valid, empty, damping)
    if stream is None:
        source = Source.of(given, method, constraints, None if weights is None else weighting)
        result = replaced(fit_request(request), source=source)
    else:
        result = fit_stream(request, stream)
    if is_concrete(result.status) and (status := Status(int(result.status))) > Status.SPURIOUS:
        warnings.warn(f"The fit {status.message}.", ConvergenceWarning, stacklevel=2)
    return result


def read_limits(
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
def fit_request(request: Request) -> Fit:
    setup = prepare(request)
    return report(setup, solved(setup.problem, setup.plan))
