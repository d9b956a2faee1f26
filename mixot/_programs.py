"""A `jit` that keeps only its most recent programs.

On a CPU a compiled fit holds about a thousand memory mappings, and Linux allows a process 65,530.
`jax.jit` keeps every program, so a process with some seventy kinds of fit would crash.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np

from mixot._arrays import is_concrete

KEPT_PROGRAMS = 32

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Slot(NamedTuple):
    """An array argument. Its tracer tells the transforms apart, which compile separately."""

    tracer: type | None
    shape: tuple[int, ...]
    dtype: Any

    @staticmethod
    def of(array: Any) -> "_Slot":
        return _Slot(None if is_concrete(array) else type(array), array.shape, array.dtype)


def bounded_jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `eqx.filter_jit`: arrays are traced, and all else is static."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, tree = jax.tree.flatten((args, kwargs))
        signature = tuple(_Slot.of(a) if eqx.is_array(a) else a for a in leaves)
        # JAX remembers by identity the dtype it gave a NumPy array, even across `enable_x64`.
        arrays = [a.view() if isinstance(a, np.ndarray) else a for a in leaves if eqx.is_array(a)]
        return _program(function, tree, signature)(arrays)

    return call


@functools.lru_cache(KEPT_PROGRAMS)
def _program(function: Callable, tree: Any, signature: tuple) -> Callable[[list], Any]:
    """JAX frees the executable along with this closure."""
    static = None

    @jax.jit
    def run(arrays: list) -> Any:
        nonlocal static
        given = iter(arrays)
        args, kwargs = tree.unflatten(next(given) if isinstance(a, _Slot) else a for a in signature)
        result, static = eqx.partition(function(*args, **kwargs), eqx.is_array)
        return result

    return lambda arrays: eqx.combine(run(arrays), static)
