"""A user's function as a field of a module."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


class Closure(eqx.Module):
    """A callable whose leaves are only its arrays, so that plain `jit` and `vmap` can return it."""

    arrays: list[Any]
    rest: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], name: str):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}.")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [leaf for leaf in leaves if eqx.is_array(leaf)]
        self.rest = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)

    @property
    def function(self) -> Callable[..., Any]:
        arrays = iter(self.arrays)
        return self.structure.unflatten(
            next(arrays) if leaf is None else leaf for leaf in self.rest
        )

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)
