"""How a transport problem ended: a code under a transform, an exception outside one."""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Int

Result = TypeVar("Result")
Code = Int[Array, "*batch"]


class TransportStatus(enum.IntEnum):
    """The values of a solution's `status`."""

    SOLVED = 0
    MISSING = 1
    INVALID_WEIGHTS = 2
    INVALID_COST = 3
    MAX_PIVOTS = 4
    MAX_STEPS = 5
    UNEQUAL_ORDERS = 6
    UNSETTLED = 7
    OVERFLOW = 8


_ERRORS = {
    TransportStatus.INVALID_WEIGHTS: (
        ValueError,
        "The weights{where} must not be negative, and each side's total mass must be one. "
        "Divide them by their sum.",
    ),
    TransportStatus.INVALID_COST: (
        ValueError,
        "A cost{where} is not valid. Atoms and matrices of costs must be finite, ground distances "
        "must not be negative or NaN, and atoms must lie in their domain: covariances must be "
        "positive semidefinite.",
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
    TransportStatus.UNEQUAL_ORDERS: (
        ValueError,
        "D_N pairs atoms one to one, but the measures{where} have different numbers of them. "
        "Use wasserstein, or fit the same k.",
    ),
    TransportStatus.UNSETTLED: (
        RuntimeError,
        "The barycentre did not settle{where}. Raise max_steps, or lower k.",
    ),
    TransportStatus.OVERFLOW: (
        ValueError,
        "Powers of the atoms{where} overflow. Rescale them, or enable jax_enable_x64. For "
        "moments, pass center= or a lower degree.",
    ),
}


def unless(holds: Bool[Array, "*batch"], trouble: TransportStatus) -> Code:
    return jnp.where(holds, np.int32(TransportStatus.SOLVED), np.int32(trouble))


def first_trouble(*codes: Code) -> Code:
    return functools.reduce(lambda first, later: jnp.where(first != 0, first, later), codes)


def spoil(result: Result, status: Code) -> Result:
    """NaN for an unsolved problem, as a product so that its derivatives are NaN too."""

    def spoil_array(array: Array) -> Array:
        if not eqx.is_inexact_array(array):
            return array
        solved = jnp.expand_dims(status == 0, range(status.ndim, array.ndim))
        return array * jnp.where(solved, 1, jnp.nan).astype(array.dtype)

    return jax.tree.map(spoil_array, result)


def run(
    function: Callable[..., tuple[Result, Code]], *arguments: Any, **static: Hashable
) -> Result:
    """Compile and call a function that returns its status, and act on that status.

    The first concrete trouble raises. A failed fit is not one: it stays NaN in its batch.
    """
    result, status = _compiled(function, tuple(static.items()), *arguments)
    if not isinstance(status, Tracer) and np.count_nonzero(codes := np.asarray(status)):
        for member in np.argwhere(codes > TransportStatus.MISSING).tolist():
            error, message = _ERRORS[TransportStatus(codes[tuple(member)])]
            raise error(message.format(where=f" in member {member} of the batch" if member else ""))
    return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable, static: tuple, *arguments: Any) -> tuple[Any, Code]:
    result, status = function(*arguments, **dict(static))
    return spoil(result, status), status
