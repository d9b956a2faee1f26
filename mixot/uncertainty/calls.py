"""The compiled programs behind a `Fit`'s uncertainty, for one fit or a batch."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, replaced
from mixot._intake import compact, padded
from mixot._programs import bounded_jit
from mixot.status import require
from mixot.uncertainty.entries import Entries, Estimates
from mixot.uncertainty.intervals import Wald, wald
from mixot.uncertainty.sandwich import influence, sandwich
from mixot.uncertainty.source import Source

if TYPE_CHECKING:
    from mixot.result import Fit

# The covariance is a dense matrix, and so are the influences.
MAX_ENTRIES, MAX_INFLUENCES = 4096, 2**28


def source_of(fit: "Fit") -> Source:
    if fit.source is None:
        raise NotImplementedError(
            "This fit did not keep its rows, as those of a Stream and of npmle do not."
        )
    return fit.source


def read_level(level: ArrayLike) -> Array:
    number = as_numbers(level, "level").reshape(())
    require((number > 0) & (number < 1), "level must be between 0 and 1, such as 0.95.")
    return number


def hindrance(fit: "Fit") -> str | None:
    """Why the fit has no sandwich covariance, if it has none."""
    source = source_of(fit)
    if source.method.is_supremum:
        return "The minimum of a supremum is not normal in large samples"
    if (size := Entries(source.constraints).size) > MAX_ENTRIES:
        return f"The fit has {size} parameters, and the limit of a covariance is {MAX_ENTRIES}"
    return None


def _call(function: Callable, fit: "Fit", *arguments: Any, merges: bool = True) -> Any:
    if reason := hindrance(fit):
        raise NotImplementedError(f"{reason}. Use mixot.bootstrap(fit, key).")
    source = source_of(fit)
    if not fit.status.ndim:
        merges &= source.weighting != "sampling"
        rows = compact(source.rows, fit.mixture.kernel) if merges else padded(source.rows)
        fit = replaced(fit, source=replaced(source, rows=rows))
    return _over_batch(function, fit, arguments)


@bounded_jit
def _over_batch(function: Callable, fit: "Fit", arguments: tuple) -> Any:
    def on_member(fit: "Fit") -> Any:
        return function(fit, Entries(source_of(fit).constraints), *arguments)

    for _ in fit.status.shape:
        on_member = functools.partial(jax.lax.map, on_member)  # pyright: ignore
    return on_member(fit)


def _errors_and_covariance(fit: "Fit", entries: Entries) -> tuple[Estimates, Array]:
    errors, correlation = sandwich(fit, entries)
    return entries.estimates(errors), correlation * errors * errors[:, None]


def errors_and_covariance(fit: "Fit") -> tuple[Estimates, Float[Array, "*batch m m"]]:
    return _call(_errors_and_covariance, fit)


def _intervals(fit: "Fit", entries: Entries, level: Array) -> tuple[Wald, Estimates, Estimates]:
    found = wald(fit, entries, level)
    return found, entries.estimates(found.lower), entries.estimates(found.upper)


def intervals(fit: "Fit", level: ArrayLike) -> tuple[Wald, Estimates, Estimates]:
    return _call(_intervals, fit, read_level(level))


def _influences(fit: "Fit", entries: Entries) -> Estimates:
    return jax.vmap(entries.estimates, 1)(influence(fit, entries))


def influences(fit: "Fit") -> Estimates:
    source, depth = source_of(fit), fit.status.ndim
    n = source.rows.weights.shape[depth]
    if (size := n * Entries(source.constraints).size) > MAX_INFLUENCES:
        raise ValueError(
            f"There are {size} influences, and the limit is {MAX_INFLUENCES}. Take jax.grad of "
            "the quantity that you need, in weights=."
        )
    found = _call(_influences, fit, merges=False)
    return jax.tree.map(lambda a: jax.lax.slice_in_dim(a, 0, n, axis=depth), found)
