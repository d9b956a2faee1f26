"""From data as users hold it to `Rows`.

Concrete input is checked in NumPy and raises. Traced input goes through the same conditions,
which become a flag.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mixot._arrays import as_numbers, is_concrete, replaced
from mixot._grouping import padded_count
from mixot._joint import WithBackground
from mixot._known import point_within, read_known
from mixot._precision import check_precision
from mixot.background import Background
from mixot.data import (
    COVARIATES,
    GROUPING,
    LOWER,
    OBSERVED,
    UPPER,
    Intervals,
    Rows,
    laid_out,
    ungrouped,
)
from mixot.groups import read_groups, repeated_rows
from mixot.kernels import Kernel
from mixot.kernels._product import GroupKernel
from mixot.status import require

Valid = Bool[Array, ""] | bool
# Beyond this a row of zero weight is padding, whose square could overflow float32.
_FAR = 1e15
_BAD_WEIGHT = "weights are frequencies, which must be finite and not negative"


def read_rows(
    x: Any,
    kernel: Kernel,
    weights: Any = None,
    known: Any = None,
    window: Any = None,
    background: Background | None = None,
    masks: bool = False,
    whole: bool = True,
) -> tuple[Rows, Valid]:
    """Checked rows whose weights are still frequencies, and whether traced ones passed.

    Args:
        window: Bounds (lower, upper) within which x must lie.
        background: It may cover rows that lie outside the kernel's support.
        masks: Whether traced rows should carry a mask of their missing cells, if that is cheap.
        whole: False for one block of the data, which is only checked row by row, and not rounded.
    """
    if isinstance(kernel, GroupKernel):
        if isinstance(x, Intervals) or window is not None or background is not None or not whole:
            raise NotImplementedError(
                f"{kernel.name} cannot take Intervals, a Stream, truncation= or background=."
            )
        return _read_groups(x, kernel, weights, known, masks)
    kernel.check_labels(list(getattr(x, "columns", ())))
    intervals = x if isinstance(x, Intervals) else None
    x = _shape_rows(as_numbers(x, "x") if intervals is None else intervals.lower, kernel)
    known = read_known(known, kernel, x.shape[:1], x.shape[1:])
    weights = np.ones(len(x)) if weights is None else _read_weights(weights, len(x))
    if (window is not None or intervals is not None) and x[0].size > 1:
        raise NotImplementedError("truncation= and Intervals need data with one column.")

    missing, conditions, ends = np.zeros((), bool), {}, {}
    if OBSERVED in known:
        missing = ~known.pop(OBSERVED)
    if intervals is not None:
        x, ends, vacuous, conditions = _read_intervals(intervals, x.shape, kernel, known, window)
        missing = missing | vacuous
    xp: Any = np if is_concrete(x, weights, known, missing) else jnp
    kernel = model = kernel.sized_for_rows(xp.where(missing, 0, x) if missing.ndim else x, known)
    if background is not None:
        model = WithBackground(kernel, background.beside(kernel, x.shape[1:]))

    if model.marginalises and x[0].size > 1 and (is_concrete(x) or (masks and model.masks_freely)):
        missing = missing | (x != x)
    if "scale" in known:
        # An infinite error says nothing about its cell.
        useless = known["scale"] == np.inf
        if x.ndim == 1 or is_concrete(useless):
            missing = missing | useless
            known["scale"] = xp.where(missing, 1, known["scale"])

    counted = weights > 0
    with np.errstate(invalid="ignore"):
        conditions |= {
            "x must not be missing (NaN) here; drop the row": x == x,
            "x must be finite, not inf; drop the row": abs(x) != np.inf,
            **kernel.known_conditions(known),
            **{f'known["{n}"] must be finite': _finite(n, v, x.shape) for n, v in known.items()},
            **model.support(x, known),
        }
        if window is not None:
            conditions["x must lie within truncation"] = (x >= window[0]) & (x <= window[1])
    valid = _require_rows((weights >= 0) & (weights < np.inf), weights, _BAD_WEIGHT)
    usable = _all_cells(missing | (abs(x) < _FAR)).copy()
    for description, holds in conditions.items():
        holds = _all_cells(holds | missing)
        valid &= _require_rows(holds | ~counted, x, description, known | ends)
        usable &= holds

    if missing.ndim:
        weights = xp.where(_all_cells(missing), 0, weights)
        usable &= ~_all_cells(missing)
    if whole:
        valid &= require(
            weights.sum() > 0, "No row of x carries information: all weights are zero."
        )
    if missing.ndim == 2 and x.shape[1] > 1 and (not is_concrete(missing) or missing.any()):
        seen = weights[:, None] * ~missing
        if whole:
            valid &= require(
                seen.sum(0) > 0, "A column of x is missing (NaN) in every row. Drop it."
            )
        x, known[OBSERVED] = _fill_missing(x, missing, seen), ~missing
    if whole and is_concrete(x, weights):
        check_precision(x, weights, kernel, known)

    dtype = jax.dtypes.canonicalize_dtype(x.dtype) if whole else x.dtype
    with np.errstate(over="ignore"):
        rows = jax.tree.map(
            lambda a: xp.asarray(a, bool if a.dtype == bool else dtype),
            Rows(x, weights, known | ends),
        )
    if is_concrete(counted, missing) and counted.all() and not missing.any():
        return rows, valid
    # A row without weight keeps its value where it can, for the derivative in that weight.
    return rows.keeping(usable | (weights > 0)), valid


def _read_groups(
    x: Any, kernel: GroupKernel, weights: Any, known: Any, masks: bool
) -> tuple[Rows, Valid]:
    """Rows with a grouping, from the user's groups or from rows that had one already."""
    grouping = known.get(GROUPING) if isinstance(known, dict) else None
    if grouping is None:
        groups, known = read_groups(x, known)
        kernel.check_labels(list(groups.columns))
        x, labels, count, repeats = groups.x, groups.labels, groups.count, groups.repeats
        valid = groups.valid
    else:
        known, count, repeats, valid = ungrouped(known), grouping.count, grouping.repeats, True
        labels, repeats = grouping.each(jnp.arange(count)), repeats.ravel()
    weights = np.ones(count) if weights is None else _read_weights(weights, count, "group")
    valid &= _require_rows((weights >= 0) & (weights < np.inf), weights, _BAD_WEIGHT)

    xp: Any = np if is_concrete(labels, weights, repeats) else jnp
    idle = ~(xp.asarray(weights) > 0)[labels]
    absent = (x != x).reshape(len(x), -1).all(1)
    xp = xp if is_concrete(absent) else jnp
    frequencies = xp.where(idle | absent, 0, repeats)
    rows, readable = read_rows(x, kernel.kernel, frequencies, known, masks=masks)
    xp = xp if is_concrete(rows.weights) else jnp
    # A group without weight keeps its rows, for the derivative in that weight.
    repeats = xp.where(idle & ~absent, repeats, rows.weights).astype(rows.weights.dtype)
    if grouping is None:
        rows, grouping, fits = kernel.arranged(replaced(rows, weights=repeats), labels, count)
        valid &= fits
    else:
        grouping = replaced(grouping, repeats=grouping.places(repeats))
    weights = xp.where(grouping.sizes > 0, weights, 0).astype(repeats.dtype)
    return Rows(rows.x, weights, rows.known | {GROUPING: grouping}), valid & readable


def read_truncation(truncation: Any) -> tuple[tuple[Any, Any] | None, Valid]:
    if truncation is None:
        return None, True
    if not isinstance(truncation, tuple | list) or len(truncation) != 2:
        raise ValueError("truncation must be a pair (lower, upper), with None for an open end.")
    lower, upper = (
        as_numbers(default if end is None else end, "truncation").reshape(())
        for end, default in zip(truncation, (-np.inf, np.inf), strict=True)
    )
    return (lower, upper), require(lower < upper, "truncation must have lower < upper.")


def weighted_as(weighting: str, rows: Rows) -> Rows:
    """Sampling weights scaled to a mean of one, so that they count as many rows as there are."""
    if weighting not in ("frequency", "sampling"):
        raise ValueError(f'weighting must be "frequency" or "sampling", not {weighting!r}.')
    if weighting == "frequency":
        return rows
    scale = (rows.weights > 0).sum(dtype=rows.weights.dtype) / rows.weights.sum()
    return Rows(rows.x, rows.weights * scale, rows.known)


def compact(rows: Rows, kernel: Kernel) -> Rows:
    """Concrete rows at one of a few lengths, so that nearby sizes share a compilation.

    Discrete and censored rows become a frequency table.
    """
    if not is_concrete(rows):
        return rows
    index = np.flatnonzero(rows.weights)
    weights = rows.weights[index]
    if rows.grouping is not None:
        return padded(rows if len(index) == rows.size else rows.take(index, weights))  # pyright: ignore
    if (kernel.discrete or LOWER in rows.known) and COVARIATES not in rows.known:
        cells = np.column_stack([a[index] for a in (rows.x, *rows.known.values())])
        # NumPy sorts rows far faster as strings of bytes.
        kind = cells.dtype if cells.shape[1] == 1 else f"V{cells[0].nbytes}"
        table = np.ascontiguousarray(cells).view(kind).ravel()
        _, first, inverse = np.unique(table, return_index=True, return_inverse=True)
        index, weights = index[first], np.bincount(inverse, weights).astype(weights.dtype)
    return padded(rows.take(index, weights))  # pyright: ignore[reportArgumentType]


def padded(rows: Rows) -> Rows:
    """Concrete rows, followed by weightless ones up to one of a few lengths."""
    if not is_concrete(rows):
        return rows
    if rows.grouping is not None:
        return padded_groups(rows, padded_count(rows.size))
    padding = (0, padded_length(rows.size) - rows.size)
    index = np.pad(np.arange(rows.size), padding, "edge")
    return rows.take(index, np.pad(rows.weights, padding))  # pyright: ignore[reportArgumentType]


def padded_groups(rows: Rows, count: int, strips: Callable[[int], int] = padded_count) -> Rows:
    """Concrete groups, followed by empty ones up to `count`."""
    grouping, weights = rows.known[GROUPING], np.pad(rows.weights, (0, count - rows.size))
    length = count if grouping.owners is None else strips(len(grouping.owners))
    return rows.regrouped(*grouping.padded(count, length), weights)  # pyright: ignore


def one_by_one(rows: Rows) -> Rows:
    """Concrete groups in which no group and no row stands for several, as a simulation needs."""
    index = repeated_rows(rows.weights)
    rows = jax.tree.map(np.asarray, rows).take(index, np.ones(len(index), rows.weights.dtype))
    if np.isin((grouping := rows.known[GROUPING]).repeats, (0, 1)).all():
        return rows
    index = repeated_rows(grouping.repeats.ravel())
    ones: Any = np.ones(len(index), rows.weights.dtype)
    single = rows.flat().take(index, ones)
    single, grouping = laid_out(single, grouping.each(np.arange(rows.size))[index], rows.size)
    return Rows(single.x, rows.weights, single.known | {GROUPING: grouping})


def padded_length(count: int) -> int:
    octave = 1 << count.bit_length()
    return count + -count % max(octave // (4 if octave <= 4096 else 32), 128)


def _read_intervals(
    intervals: Intervals, shape: tuple[int, ...], kernel: Kernel, known: dict, window: Any
) -> tuple[Any, dict[str, Any], Any, dict[str, Any]]:
    """A point in each, their ends, those that say nothing, and the conditions on them."""
    lower, upper = intervals.lower.reshape(shape), intervals.upper.reshape(shape)
    xp: Any = np if is_concrete(lower, upper, window) else jnp
    conditions = {"Intervals need lower <= upper. An open end is inf, not NaN": lower <= upper}
    if window is not None:
        lower, upper = (
            f(a, b).astype(a.dtype)
            for f, a, b in zip((xp.maximum, xp.minimum), (lower, upper), window, strict=True)
        )
        conditions["An interval must overlap truncation"] = lower <= upper
    if kernel.discrete:
        holds = (xp.ceil(lower) <= upper) | (lower == upper)
        conditions["An interval of a discrete kernel must hold a whole number"] = holds
    with np.errstate(invalid="ignore"):
        x, vacuous = point_within(lower, upper, kernel.sized_for_rows(upper, known), known)
    return x, {LOWER: lower, UPPER: upper}, vacuous, conditions


def _shape_rows(x: Any, kernel: Kernel) -> Any:
    if x.ndim not in (1, 2):
        raise ValueError(
            f"x must have shape (n,) or (n, d), not {x.shape}. For a batch, use jax.vmap."
        )
    if x.size == 0:
        raise ValueError(f"x is empty: it has no rows or no columns (shape {x.shape}).")
    return x.reshape(len(x), *kernel.row_shape(x.size // len(x)))


def _read_weights(weights: Any, count: int, unit: str = "row") -> Any:
    weights = as_numbers(weights, "weights")
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"weights has shape {weights.shape}, but x has {count} {unit}s. Give one weight to a "
            f"{unit}."
        )
    return weights.reshape(count)


def _finite(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    holds = abs(value) < np.inf
    return _all_cells(holds).reshape(-1, *(1,) * len(shape[1:])) if name == COVARIATES else holds


def _all_cells(holds: Any) -> Any:
    if holds.ndim < 2:
        return holds
    # NumPy reduces a whole array far faster than each of its short rows.
    return holds[:, 0] if is_concrete(holds) and holds.all() else holds.all(1)


def _require_rows(holds: Any, values: Any, description: str, known: Any = None) -> Valid:
    if is_concrete(holds) and not holds.all():
        row = int(np.argmin(holds))
        cells = {"": values} | {f"{name} ": value for name, value in (known or {}).items()}
        shown = " with ".join(f"{n}{v[row]}" for n, v in cells.items() if is_concrete(v))
        raise ValueError(f"{description}. Row {row} is {shown}.")
    return require(holds, description)


def _fill_missing(x: Any, missing: Any, seen: Any) -> Any:
    """Missing cells at the value nearest their column's mean, which only the starts look at."""
    xp: Any = np if is_concrete(x, seen) else jnp
    present = xp.where(seen > 0, x, 0.5)
    gaps = abs(present * seen.sum(0) - (seen * present).sum(0))
    nearest = xp.argmin(xp.where(seen > 0, gaps, np.inf), 0)
    return xp.where(missing, present[nearest, xp.arange(x.shape[1])], x)
