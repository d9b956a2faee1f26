"""Checks on the arguments that several distances share."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from mixot._arrays import as_numbers
from mixot.measure import MixingMeasure
from mixot.status import require


def check_measures(**measures: Any) -> None:
    for name, measure in measures.items():
        if not isinstance(measure, MixingMeasure):
            raise TypeError(
                f"{name} must be a MixingMeasure, not {type(measure).__name__}. "
                "Pass fit.measure, or MixingMeasure(weights, atoms)."
            )


def as_order(r: Any, *, finite: bool = False) -> float:
    if isinstance(r, Tracer):
        raise TypeError("r must be a Python number, not a traced one. Make it a static argument.")
    real = isinstance(r, int | float) or (np.ndim(r) == 0 and np.asarray(r).dtype.kind in "iuf")
    if not (real and float(r) >= 1) or (finite and r == math.inf):
        raise ValueError(f"r must be a {'finite ' if finite else ''}number, at least 1, not {r!r}.")
    return float(r)


def as_count(value: Any, name: str, least: int = 1) -> int:
    if not (isinstance(value, int | np.integer) and least <= value < 2**31):
        raise ValueError(f"{name} must be a Python integer from {least} to 2³¹ − 1, not {value!r}.")
    return int(value)


def as_positive(value: Any, name: str) -> Any:
    """One positive, finite number, which may be traced."""
    number = as_numbers(value, name)
    message = f"{name} must be one positive, finite number, not {value}."
    require(number.ndim == 0 and (number > 0) & (number < np.inf), message)
    return number


def as_fields(values: Any, name: str) -> Any:
    """Numbers in the structure of an atom: an array, or a dict of arrays."""
    if isinstance(values, Mapping):
        return {field: as_numbers(value, f"{name}[{field!r}]") for field, value in values.items()}
    return as_numbers(values, name)


def require_fields(values: Any, holds: Any, message: str) -> None:
    for value in jax.tree.leaves(values):
        require(holds(value), message)
