"""From data as users hold it to `Rows`.

Concrete input is checked in NumPy and raises. Traced input goes through the same conditions,
which become a flag.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mixot._arrays import as_numbers, is_concrete
from mixot._precision import check_precision
from mixot.data import OBSERVED, Rows
from mixot.kernels import Kernel
from mixot.status import require

Valid = Bool[Array, ""] | bool
# Beyond this a row of zero weight is padding, whose square could overflow float32.
_FAR = 1e15
_BAD_WEIGHT = "weights are frequencies, which must be finite and not negative"


def read_rows(
    x: Any, kernel: Kernel, weights: Any = None, known: Any = None, window: Any = None
) -> tuple[Rows, Valid]:
    """Checked rows whose weights are still frequencies, and whether traced ones passed.

    Args:
        window: Bounds (lower, upper) within which x must lie.
    """
    x = _shape_rows(as_numbers(x, "x"), kernel)
    known = read_known(known, kernel, x.shape[:1], x.shape[1:])
    weights = np.ones(len(x)) if weights is None else _read_weights(weights, len(x))
    xp: Any = np if is_concrete(x, weights, known) else jnp

    missing = np.zeros((), bool)
    if is_concrete(x) and kernel.marginalises and x.ndim == 2 and x.shape[1] > 1:
        missing = np.isnan(x)
    if "scale" in known:
        # An infinite error says nothing about its cell.
        useless = known["scale"] == np.inf
        if x.ndim == 1 or is_concrete(useless):
            missing = missing | useless
            known["scale"] = xp.where(missing, 1, known["scale"])

    counted = weights > 0
    with np.errstate(invalid="ignore"):
        conditions = {
            "x must not be missing (NaN) here; drop the row": x == x,
            "x must be finite, not inf; drop the row": abs(x) != np.inf,
            **kernel.known_conditions(known),
            **{f'known["{name}"] must be finite': v < np.inf for name, v in known.items()},
            **kernel.support(x, known),
        }
        if window is not None:
            if x[0].size > 1:
                raise NotImplementedError("truncation= needs data with one column.")
            conditions["x must lie within truncation"] = (x >= window[0]) & (x <= window[1])
    valid = _require_rows((weights >= 0) & (weights < np.inf), weights, _BAD_WEIGHT)
    usable = _all_cells(missing | (abs(x) < _FAR)).copy()
    for description, holds in conditions.items():
        holds = _all_cells(holds | missing)
        valid &= _require_rows(holds | ~counted, x, description, known)
        usable &= holds

    if missing.ndim:
        weights = xp.where(_all_cells(missing), 0, weights)
        usable &= ~_all_cells(missing)
    valid &= require(weights.sum() > 0, "No row of x carries information: all weights are zero.")
    if missing.ndim == 2 and missing.any():
        x, known[OBSERVED] = _fill_missing(x, missing, weights), ~missing
    if is_concrete(x, weights):
        check_precision(x, weights, kernel)

    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    with np.errstate(over="ignore"):
        rows = jax.tree.map(
            lambda a: xp.asarray(a, bool if a.dtype == bool else dtype), Rows(x, weights, known)
        )
    if is_concrete(counted, missing) and counted.all() and not missing.any():
        return rows, valid
    # A row without weight keeps its value where it can, for the derivative in that weight.
    index = xp.where(usable | (weights > 0), xp.arange(len(x)), xp.argmax(weights))
    return rows.take(index, rows.weights), valid


def read_known(
    known: Any, kernel: Kernel, leading: tuple[int, ...], shape: tuple[int, ...]
) -> dict[str, Any]:
    """Each known value with an entry for every cell of rows of this `shape`."""
    if known is None:
        return {}
    if not isinstance(known, Mapping):
        raise TypeError('known must be a dict of values for each row, such as {"scale": errors}.')
    values = {}
    for name, value in known.items():
        if name not in kernel.known_names:
            takes = " or ".join(map(repr, kernel.known_names)) or "no known values"
            raise ValueError(f"known has {name!r}, but {type(kernel).__name__} takes {takes}.")
        value = as_numbers(value, f"known[{name!r}]")
        if value.shape in (leading, (*leading, 1)):
            value = value.reshape(leading + (1,) * len(shape))
        elif value.shape not in ((), leading + shape):
            raise ValueError(
                f"known[{name!r}] has shape {value.shape}, but x has shape {leading + shape}. "
                "Give one value for each row."
            )
        values[name] = value.__array_namespace__().broadcast_to(value, leading + shape)
    return values


def read_truncation(truncation: Any) -> tuple[tuple[Any, Any], Valid]:
    if not isinstance(truncation, tuple | list) or len(truncation) != 2:
        raise ValueError("truncation must be a pair (lower, upper), with None for an open end.")
    lower, upper = (
        as_numbers(default if end is None else end, "truncation").reshape(())
        for end, default in zip(truncation, (-np.inf, np.inf), strict=True)
    )
    return (lower, upper), require(lower < upper, "truncation must have lower < upper.")


def compact(rows: Rows, kernel: Kernel) -> Rows:
    """Concrete rows at one of a few lengths, so that nearby sizes share a compilation."""
    if not is_concrete(rows):
        return rows
    index = np.flatnonzero(rows.weights)
    weights = rows.weights[index]
    if kernel.discrete and rows.x.ndim == 1 and not rows.known:
        _, first, inverse = np.unique(rows.x[index], return_index=True, return_inverse=True)
        index, weights = index[first], np.bincount(inverse, weights).astype(weights.dtype)
    octave = 1 << len(index).bit_length()
    stride = max(octave // (4 if octave <= 4096 else 32), 128)
    padding = (0, -len(index) % stride)
    return rows.take(np.pad(index, padding, "edge"), np.pad(weights, padding))  # pyright: ignore


def _shape_rows(x: Any, kernel: Kernel) -> Any:
    if x.ndim not in (1, 2):
        raise ValueError(
            f"x must have shape (n,) or (n, d), not {x.shape}. For a batch, use jax.vmap."
        )
    if x.size == 0:
        raise ValueError(f"x is empty: it has no rows or no columns (shape {x.shape}).")
    return x.reshape(len(x), *kernel.row_shape(x.size // len(x)))


def _read_weights(weights: Any, count: int) -> Any:
    weights = as_numbers(weights, "weights")
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"weights has shape {weights.shape}, but x has {count} rows. Give one weight to a row."
        )
    return weights.reshape(count)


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


def _fill_missing(x: Any, missing: np.ndarray, weights: Any) -> Any:
    """Missing cells at their column's mean, which only the starts look at."""
    xp: Any = np if is_concrete(x, weights) else jnp
    seen = weights[:, None] * ~missing
    require(seen.sum(0) > 0, "A column of x is missing (NaN) in every row. Drop it.")
    mean = (seen * xp.where(seen > 0, x, 0)).sum(0) / seen.sum(0)
    return xp.where(missing, mean.astype(x.dtype), x)
