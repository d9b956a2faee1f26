"""How a transport problem ended: a code under a transform, an exception outside one."""

import enum

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import is_concrete


class TransportStatus(enum.IntEnum):
    """The values of `Solution.status`. Of two troubles, the lower code is reported."""

    SOLVED = 0
    MISSING = 1
    INVALID_WEIGHTS = 2
    INVALID_COST = 3
    MAX_PIVOTS = 4
    MAX_STEPS = 5


_ERRORS = {
    TransportStatus.INVALID_WEIGHTS: (
        ValueError,
        "The weights{where} must not be negative, and each side's total mass must be one. "
        "Divide them by their sum.",
    ),
    TransportStatus.INVALID_COST: (
        ValueError,
        "A cost{where} is not valid. Costs must be finite, ground distances must not be negative, "
        "and covariances must be positive semidefinite.",
    ),
    TransportStatus.MAX_PIVOTS: (
        RuntimeError,
        "The simplex reached its cap on pivots{where} before the optimum. "
        "Call transport.solve with a larger max_pivots.",
    ),
    TransportStatus.MAX_STEPS: (
        RuntimeError,
        "Entropic transport did not converge{where}. Raise epsilon or max_steps, "
        "or use wasserstein, which is its limit at epsilon = 0.",
    ),
}


def unless(status: Int[Array, ""] | int, holds: Bool[Array, ""], trouble: int) -> Int[Array, ""]:
    """`status`, or `trouble` if it is the first to arise."""
    return jnp.where((status == TransportStatus.SOLVED) & ~holds, np.int32(trouble), status)


def spoil(value: Float[Array, "..."], status: Int[Array, ""]) -> Float[Array, "..."]:
    """NaN for an unsolved problem, as a product so that its derivatives are NaN too."""
    return value * jnp.where(status == TransportStatus.SOLVED, 1, jnp.nan).astype(value.dtype)


def raise_if_concrete(status: Int[Array, "*batch"]) -> None:
    """Raise for the first trouble. A failed fit is not one: it stays NaN in its batch."""
    if not is_concrete(status):
        return
    codes = np.asarray(status)
    failed = codes > TransportStatus.MISSING
    if failed.any():
        member = np.argwhere(failed)[0].tolist()
        error, message = _ERRORS[TransportStatus(codes[tuple(member)])]
        raise error(message.format(where=f" in member {member} of the batch" if member else ""))
