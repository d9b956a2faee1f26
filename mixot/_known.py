"""`known=` and `Intervals`: what is known of each row besides a value."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mixot._arrays import as_numbers, is_concrete
from mixot.data import COVARIATES, OBSERVED
from mixot.kernels import Kernel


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
        if name not in kernel.known_names and not (name == OBSERVED and kernel.marginalises):
            takes = " or ".join(map(repr, kernel.known_names)) or "no known values"
            raise ValueError(f"known has {name!r}, but {kernel.name} takes {takes}.")
        value = as_numbers(value, f"known[{name!r}]")
        wanted, allowed = leading + shape, ((), leading + shape)
        if name == COVARIATES:
            value = value[..., None] if value.shape == leading else value
            wanted = leading + value.shape[-1:]
            allowed = (wanted,) if value.size else ()
        elif value.shape in (leading, (*leading, 1)):
            value = value.reshape(leading + (1,) * len(shape))
            allowed = (value.shape,)
        if value.shape not in allowed:
            raise ValueError(
                f"known[{name!r}] has shape {value.shape}, but x has shape {leading + shape}. "
                "Give one value for each row."
            )
        value = value.__array_namespace__().broadcast_to(value, wanted)
        values[name] = value != 0 if name == OBSERVED else value
    return values


def point_within(lower: Any, upper: Any, kernel: Kernel, known: dict[str, Any]) -> tuple[Any, Any]:
    """A point of each interval for the starts to look at, and which intervals say nothing."""
    xp: Any = np if is_concrete(lower, upper, known, kernel) else jnp
    if kernel.period:
        whole = ~(upper - lower < kernel.period)
        return xp.where(whole, 0, lower) / 2 + xp.where(whole, 0, upper) / 2, whole
    lowest, highest = kernel.extent(known)
    if kernel.discrete:
        lower, upper = (
            xp.where(lower < upper, xp.ceil(lower), lower),
            xp.where(lower < upper, xp.floor(upper), upper),
        )
    low, high = xp.maximum(lower, lowest), xp.minimum(upper, highest)
    # An interval that misses the support keeps a point of its own, which the checks will name.
    low, high = xp.where(low > high, lower, low), xp.where(low > high, upper, high)
    low, high = xp.where(low == -np.inf, high, low), xp.where(high == np.inf, low, high)
    middle = xp.where(low == high, low, low / 2 + high / 2)
    middle = xp.where(low < high, xp.floor(middle), middle) if kernel.discrete else middle
    whole = (lower <= lowest) & (upper >= highest)
    return xp.where(whole, 0, middle).astype(lower.dtype), whole
