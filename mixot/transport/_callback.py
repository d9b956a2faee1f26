"""NumPy functions inside traced programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, DTypeLike

from mixot._platform import on_cpu


def on_host(
    function: Callable[..., Sequence[Any]],
    results: Sequence[tuple[tuple[int, ...], DTypeLike]],
    *arrays: Array,
) -> list[Array]:
    """`function(*arrays)`, with no derivatives. Under `vmap`, every array has the batch axes.

    Args:
        results: The shape and dtype of each array that `function` returns.
    """
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    arrays = jax.lax.stop_gradient(arrays)

    def evaluate(*inputs: Any) -> list[np.ndarray]:
        values = function(*map(np.asarray, inputs))
        return [np.asarray(x, shape.dtype) for x, shape in zip(values, shapes, strict=True)]

    def fill(_, buffers: list[Any], *inputs: Any) -> None:
        for buffer, value in zip(buffers, function(*map(np.asarray, inputs)), strict=True):
            np.asarray(buffer)[...] = value

    # A CPU can lend its buffers, which takes a tenth of the time of `pure_callback`'s copies.
    if on_cpu():
        return buffer_callback(fill, shapes, vmap_method="broadcast_all")(*arrays)
    return jax.pure_callback(evaluate, shapes, *arrays, vmap_method="broadcast_all")


def one_by_one(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """A function of one problem, whose first array is a vector, looped over any batch axes."""

    def over_batch(*arrays: np.ndarray) -> Sequence[Any]:
        batch = arrays[0].shape[:-1]
        if not batch:
            return function(*arrays)
        solved = [function(*(array[index] for array in arrays)) for index in np.ndindex(batch)]
        return [np.reshape(x, batch + np.shape(x[0])) for x in zip(*solved, strict=True)]

    return over_batch
