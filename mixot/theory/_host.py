"""JAX in float64 whatever the caller's setting, with NumPy on both sides."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

# Rows are evaluated this many at a time, so that one compilation serves any number.
TILE = 512


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, compiled. Whatever is not an array is static."""

    def widened(leaf: Any) -> Any:
        # A copy, since JAX remembers by identity the dtype that it once gave a NumPy array.
        return np.array(leaf, np.float64) if eqx.is_inexact_array(leaf) else leaf

    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, _compiled(function)(*jax.tree.map(widened, arguments)))


def over_tiles(function: Callable[..., Any], fixed: tuple, rows: Any) -> Any:
    """`function(*fixed, rows)`, whose results have the rows on their last axis."""
    count = len(jax.tree.leaves(rows)[0])

    def on_tile(first: int) -> Any:
        chosen = np.minimum(first + np.arange(TILE), count - 1)
        return in_float64(function, *fixed, jax.tree.map(lambda a: a[chosen], rows))

    tiles = map(on_tile, range(0, count, TILE))
    return jax.tree.map(lambda *parts: np.concatenate(parts, -1)[..., :count], *tiles)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return eqx.filter_jit(function)
