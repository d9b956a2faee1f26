"""`bootstrap`: refit on data like the fit's own, and read the uncertainty from the refits."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mixot._arrays import cast, frozen, is_concrete, replaced
from mixot._fit import fit_request, read_limits
from mixot._intake import compact, one_by_one, padded
from mixot._programs import bounded_jit
from mixot._replicate import replicate
from mixot._report import report
from mixot._resamples import Refits
from mixot._setup import Request, prepare, solved
from mixot.data import LOWER, OBSERVED, Rows
from mixot.groups import read_labels
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.status import ConvergenceWarning, require
from mixot.transport import align
from mixot.uncertainty.calls import source_of

Kind = Literal["weighted", "parametric"]
Resampler = Callable[[PRNGKeyArray], Rows]


def bootstrap(
    fit: Fit,
    key: PRNGKeyArray,
    count: int = 1000,
    *,
    kind: Kind = "weighted",
    groups: Any = None,
    search: bool = False,
) -> Refits:
    """Refit `count` times, with the fit's method and constraints, and align the results with it.

    Args:
        fit: One fit. It may be traced.
        key: Replicate i depends on it and on i alone.
        count: The number of refits.
        kind: `"weighted"` gives each row a random exponential weight, and `"parametric"` draws
            new rows from the fitted mixture.
        groups: A label for each row. Rows of one group, which may be dependent, share a weight.
            Traced labels must be integers.
        search: Whether each refit searches for its best optimum, or only descends from the fit.
    """
    if not isinstance(fit, Fit) or fit.status.ndim:
        raise TypeError("bootstrap takes one Fit. For a batch, use jax.vmap or pick fit[i].")
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, not {kind!r}.")
    if kind == "parametric" and groups is not None:
        raise ValueError("A parametric bootstrap draws independent rows, so it takes no groups.")
    source, mixture = source_of(fit), fit.mixture
    require(jnp.isfinite(fit.measure.weights), "A fit of invalid input has no bootstrap.")
    resample = _redrawn(fit) if kind == "parametric" else _reweighted(fit, groups)
    limits, _ = read_limits(None, None, fit.n.dtype, source.method, None)
    if not search:
        # Within a thousandth of a standard error, which no number of refits could resolve.
        close = 1e-3 * jax.lax.rsqrt(frozen(fit.n) + 100)
        limits = limits._replace(tolerance=jnp.maximum(limits.tolerance, close))
    model = mixture.kernel, mixture.background, source.method, source.constraints

    def refit(key: PRNGKeyArray) -> tuple[MixingMeasure, Array | None, Array]:
        data, start = jax.random.split(key)
        plan = start, fit.measure, limits, None, None if search else 1, (None, None)
        found = (fit_request if search else _descend)(Request(resample(data), *model, *plan))
        measure = found.measure
        if not source.constraints.labelled:
            measure = align(measure, fit.measure)
        return measure, found.background_weight, found.converged

    result = Refits(fit, *replicate(refit, key, count))
    if is_concrete(result.converged) and (failed := int(np.sum(~np.asarray(result.converged)))):
        message = f"{failed} of {count} refits did not converge, and its summaries leave them out."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


@bounded_jit
def _descend(request: Request) -> Fit:
    setup = prepare(request)
    return report(setup, solved(setup.problem, replaced(setup.plan, nearby=True)))


def _reweighted(fit: Fit, groups: Any) -> Resampler:
    source, dtype = source_of(fit), fit.n.dtype
    rows = source.rows
    if groups is None and source.weighting != "sampling":
        rows = compact(rows, fit.mixture.kernel)
        ones = source.weighting is None and not is_concrete(rows)
        if not (ones or (is_concrete(rows) and np.isin(rows.weights, (0, 1)).all())):
            return lambda key: _with_frequencies(key, cast(rows, dtype))
    labels = None if groups is None else _read_groups(groups, rows.size)
    rows = cast(padded(rows), dtype)

    def resample(key: PRNGKeyArray) -> Rows:
        if labels is None:
            factors = jax.random.exponential(key, (rows.size,), dtype)
        else:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, labels)
            factors = jax.vmap(lambda key: jax.random.exponential(key, (), dtype))(keys)
            factors = jnp.pad(factors, (0, rows.size - len(labels)))
        return _scaled(rows, rows.weights * factors)

    return resample


def _with_frequencies(key: PRNGKeyArray, rows: Rows) -> Rows:
    """A gamma weight is the sum of one exponential for each of the rows that it stands for."""
    counted = rows.weights > 0
    weights = jax.random.gamma(key, jnp.where(counted, rows.weights, 1), dtype=rows.weights.dtype)
    return _scaled(rows, jnp.where(counted, weights, 0))


def _scaled(rows: Rows, weights: Array) -> Rows:
    return replaced(rows, weights=weights * (rows.weights.sum() / weights.sum()))


def _read_groups(groups: Any, n: int) -> Any:
    labels, names = read_labels(groups, n, "groups")
    if names is not None and len(names) < 2:
        raise ValueError("groups must have at least two different labels.")
    return labels


def _redrawn(fit: Fit) -> Resampler:
    """New rows with the same known values, missing cells and truncation."""
    source, mixture = source_of(fit), fit.mixture
    rows, window = source.rows, source.method.truncation
    if LOWER in rows.known:
        raise NotImplementedError(
            'The law of the censoring is unknown, so Intervals need kind="weighted".'
        )
    if rows.grouping is not None and is_concrete(rows):
        rows = one_by_one(rows)
    elif source.weighting == "frequency":
        if not is_concrete(rows) or (rows.weights != np.round(rows.weights)).any():
            raise NotImplementedError(
                "A parametric bootstrap needs frequencies that are whole numbers, and not traced."
            )
        index = np.repeat(np.arange(rows.size), np.asarray(rows.weights, int))
        rows = rows.take(index, np.ones(len(index)))  # pyright: ignore[reportArgumentType]
    rows = cast(padded(rows), fit.n.dtype)
    known = {name: value for name, value in rows.known.items() if name != OBSERVED} or None

    def resample(key: PRNGKeyArray) -> Rows:
        if window is None:
            return replaced(rows, x=mixture.sample(key, rows.size, known))
        return replaced(rows, x=draws_within(key, mixture, window, rows, known))

    return resample


def draws_within(key: PRNGKeyArray, mixture: Mixture, window: Any, rows: Rows, known: Any) -> Array:
    """Draws from a truncated mixture, by its quantiles."""
    lower, upper = (jnp.full(rows.size, end, rows.x.dtype) for end in window)
    before = mixture.joint().kernel.before(lower)
    first, last = (mixture.cdf(end, known) for end in (lower if before is None else before, upper))
    levels = first + (last - first) * jax.random.uniform(key, (rows.size,), rows.x.dtype)
    x = mixture.quantile(jnp.clip(levels, 1e-7, 1 - 1e-7), known)
    return jnp.clip(x, lower, upper).reshape(rows.x.shape)
