"""Checks of the keys and counts that many verbs take."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from mixot._arrays import is_concrete

MAX_COUNT = 2**31 - 1


def is_typed_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_key(key: Any) -> None:
    """Refuse anything but one typed or legacy key."""
    typed = is_typed_key(key)
    if not typed and not (eqx.is_array(key) and key.dtype == np.uint32 and key.ndim > 0):
        raise TypeError(f"key must be a JAX random key, not {key!r}. Use jax.random.key(seed).")
    if shape := (key if typed else jax.random.wrap_key_data(key)).shape:
        raise ValueError(f"key must be one key, not an array of them with shape {shape}.")


def as_count(value: Any, name: str) -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not 1 <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be at least 1 and at most {MAX_COUNT}, not {value}.")
    return operator.index(value)


def as_size(value: Any, name: str) -> int:
    """A count that may be written as a float, such as 1e5."""
    if is_concrete(value) and np.ndim(value) == 0 and np.asarray(value).dtype.kind == "f":
        number = float(value)
        if not np.isfinite(number) or abs(number - round(number)) > 1e-12 * abs(number):
            raise ValueError(f"{name} must be a whole number, not {number}. Round it.")
        value = round(number)
    return as_count(value, name)
