"""Refuse concrete data that the working precision cannot hold."""

import jax
import numpy as np

from mixot._arrays import is_concrete
from mixot.data import COVARIATES
from mixot.kernels import Kernel

# How many typical deviations from its column's median a value may lie.
MAX_DEVIATIONS = 1e9
_ENABLE_X64 = 'Call jax.config.update("jax_enable_x64", True) first'


def check_precision(
    x: np.ndarray, weights: np.ndarray, kernel: Kernel, known: dict | None = None
) -> None:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    largest = float(np.finfo(dtype).max)
    if not largest**-0.8 < weights.sum(dtype=float) < largest**0.8:
        raise ValueError(
            f"The total of weights is too large or too small for {dtype}. Rescale them."
        )
    domain, known = kernel.domain(x.shape[1:]), known or {}
    columns = domain.over_columns(np.arange(x[0].size))
    parts = zip(domain.parts, columns, strict=True)
    with_variances = {j for part, own in parts if np.any(part.is_variance) for j in np.ravel(own)}
    symmetries = np.broadcast_to(kernel.symmetry, x[0].size)
    index = np.flatnonzero(weights)
    if dtype != x.dtype and is_concrete(kernel, known):
        _check_rounded_support(x, weights, kernel, known)
    for number, cells in enumerate(x.reshape(len(x), -1).T):
        name, column = f"column {number} of x" if x.ndim == 2 else "x", cells[index].astype(float)
        sample = column[:: 1 + len(column) // 1000]
        median = np.median(sample)
        deviations = abs(sample - median)
        if not deviations.any():
            deviations = abs(column - median)
        typical = np.median(deviations[deviations > 0]) if deviations.any() else abs(median) or 1

        farthest = np.argmax(abs(column - median))
        locates = symmetries[number] in ("affine", "isotropic")
        if locates and abs(column[farthest] - median) > MAX_DEVIATIONS * typical:
            raise ValueError(
                f"Row {index[farthest]} of {name} is {column[farthest]:g}, over {MAX_DEVIATIONS:g} "
                "typical deviations from the rest. If it marks a missing value, drop it."
            )
        if dtype != x.dtype and _rounding_matters(column, typical):
            raise ValueError(
                f"Rounding {name} to float32 would move its values by over 1e-3 of their spread. "
                f"{_ENABLE_X64}, or subtract an offset."
            )
        if number in with_variances and not largest**-0.33 < typical < largest**0.4:
            raise ValueError(
                f"The variances of {name}, whose spread is {typical:g}, do not fit in {dtype}. "
                f"{_ENABLE_X64}, or rescale it."
            )


def _check_rounded_support(x: np.ndarray, weights: np.ndarray, kernel: Kernel, known: dict) -> None:
    """Rounding must not put a row on the support's edge, nor blur a covariate."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.where(abs(x) < np.finfo(np.float32).tiny, 0, x.astype(np.float32))
        pairs = zip(*(kernel.support(a, known).values() for a in (x, rounded)), strict=True)
    for before, after in pairs:
        if (before != after).any():
            lost = (before & ~after).reshape(len(x), -1).any(1) & (weights > 0)
            if lost.any():
                row = np.argmax(lost)
                raise ValueError(
                    f"Rounding to float32 puts row {row} of x, {x[row]}, on the edge of the "
                    f"kernel's support. {_ENABLE_X64}."
                )
    for number, column in enumerate(
        known[COVARIATES][weights > 0].T if COVARIATES in known else ()
    ):
        if _rounding_matters(column, column.std()):
            raise ValueError(
                f"Rounding covariate {number} to float32 would move its values by over 1e-3 of "
                f"their spread. {_ENABLE_X64}, or subtract an offset."
            )


def _rounding_matters(column: np.ndarray, typical: float) -> bool:
    with np.errstate(over="ignore"):
        error = abs(column.astype(np.float32) - column)
    if (column == column[0]).all():
        return bool(np.isinf(error[0]))
    # A stray value inflates the standard deviation, so the bulk of the rows is checked too.
    return bool(error.max() > 1e-3 * column.std() or np.mean(error > 0.1 * typical) > 0.5)
