"""The plan on the line for many atoms, by NumPy's vectorised sort of integers.

Sorting plain integers is several times quicker than `argsort`, so whatever must travel with a key
rides in its lowest bits. Weights are fixed-point numbers, whose sums are exact.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot.transport._callback import on_host
from mixot.transport._mass import discard_rounding

UNIT_MASS = 2**61
# Atoms in a block of problems, which stays in cache.
BLOCK_ATOMS = 2**14


def staircase_on_host(
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    x: Float[Array, " n"],
    y: Float[Array, " m"],
    precision: float,
) -> tuple[Array, Array, Array]:
    """The row, the column and the mass of each move."""
    moves = len(a) + len(b) - 1
    results = [((moves,), dtype) for dtype in (np.int32, np.int32, a.dtype)]
    rows, columns, mass = on_host(_in_blocks, results, a, b, x, y)
    summed = 1 + moves / UNIT_MASS / precision  # Each weight was rounded up by under one unit.
    lighter_atom = jnp.minimum(a[rows], b[columns])
    return rows, columns, discard_rounding(mass, summed, lighter_atom, precision)


def _in_blocks(*arrays: np.ndarray) -> list[np.ndarray]:
    a, b, x, y = (array.reshape(-1, array.shape[-1]) for array in arrays)
    moves = a.shape[1] + b.shape[1] - 1
    results = [np.empty((len(a), moves), dtype) for dtype in (np.int32, np.int32, a.dtype)]
    size = max(BLOCK_ATOMS // moves, 1)
    for start in range(0, len(a), size):
        block = slice(start, start + size)
        solved = _staircases(a[block], b[block], x[block], y[block])
        for result, part in zip(results, solved, strict=True):
            result[block] = part
    return [result.reshape(*arrays[0].shape[:-1], moves) for result in results]


def _staircases(a: np.ndarray, b: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    by_x, by_y = _argsort(x), _argsort(y)
    # The last bit of a level says whether a row ends there.
    ends = np.hstack([_levels(_take(a, by_x)) | 1, _levels(_take(b, by_y))])
    ends.sort()
    passed = np.zeros((len(a), ends.shape[1] + 1), np.int64)
    np.cumsum(ends & 1, 1, out=passed[:, 1:])
    mass = np.diff(ends >> 1, prepend=0, append=UNIT_MASS) * (1 / UNIT_MASS)
    return [_take(by_x, passed), _take(by_y, np.arange(passed.shape[1]) - passed), mass]


def _levels(weights: np.ndarray) -> np.ndarray:
    """Twice the cumulative weights. The heaviest atom absorbs the rounding, so tails are exact."""
    factor = UNIT_MASS / weights.sum(1, np.float64, keepdims=True)
    units = np.ceil(weights * factor).astype(np.int64)
    units[np.arange(len(units)), units.argmax(1)] += UNIT_MASS - units.sum(1)
    return units[:, :-1].cumsum(1) << 1


def _argsort(x: np.ndarray) -> np.ndarray:
    index_bits = (1 << x.shape[1].bit_length()) - 1
    bits = x.astype(np.float64, copy=False).view(np.int64)
    keys = bits ^ ((bits >> 63) & (2**63 - 1))  # Integers in the order of the floats.
    keys &= ~index_bits
    keys |= np.arange(x.shape[1])
    keys.sort()
    order = keys & index_bits
    # Values that differ only in the bits given to the index may still be out of order.
    if ((keys[:, 1:] ^ keys[:, :-1]).view(np.uint64) <= index_bits).any():
        return _take(order, _take(x, order).argsort(kind="stable"))
    return order


def _take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`np.take_along_axis` on the last axis, as one flat gather, which is quicker."""
    if len(values) > 1:
        indices = indices + np.arange(0, values.size, values.shape[1])[:, None]
    return values.take(indices)
