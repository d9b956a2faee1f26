"""How a fit ended, as a code that can be traced, and the checks that feed it."""

import enum
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mixot._arrays import is_concrete


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached a stationary point."""


class Status(enum.IntEnum):
    """The values of `Fit.status`. The first three are stationary points."""

    CONVERGED = 0
    AT_FLOOR = 1
    SPURIOUS = 2
    MAX_STEPS = 3
    STALLED = 4
    INVALID_DATA = 5
    INVALID_SETTINGS = 6

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.AT_FLOOR: "converged, with a variance at its floor",
    Status.SPURIOUS: "converged, but an atom rests on a handful of rows; try a smaller k",
    Status.MAX_STEPS: "did not converge within max_steps; raise it, or change the optimizer",
    Status.STALLED: (
        "did not converge: the steps stopped making progress. Change the optimizer or its "
        "learning rate, or enable jax_enable_x64"
    ),
    Status.INVALID_DATA: "invalid data; call fit outside the transform to see which row",
    Status.INVALID_SETTINGS: "invalid settings; call fit outside the transform to see which",
}


def require(holds: Any, message: str) -> Bool[Array, ""] | bool:
    """Raise `message` if a concrete condition fails; return a traced one, for the status."""
    if not is_concrete(holds):
        return jnp.all(holds)
    if not np.all(holds):
        raise ValueError(message)
    return True


def positive_integer(value: Any, name: str) -> int:
    whole = isinstance(value, numbers.Integral) or (
        is_concrete(value) and getattr(value, "shape", None) == () and value.dtype.kind in "iu"
    )
    if not whole or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer that is not traced, not {value!r}.")
    return int(value)


def require_positive(value: Any, name: str) -> Bool[Array, ""] | bool:
    return require((value > 0) & (value < np.inf), f"{name} must be positive and finite.")
