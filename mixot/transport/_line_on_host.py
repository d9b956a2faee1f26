"""Transport on the line for many atoms, by NumPy's vectorised sort of integers.

Sorting plain integers is several times quicker than `argsort`, so whatever must travel with a key
rides in its lowest bits. Weights are fixed-point numbers, whose sums are exact.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Array, Float

from mixot.transport._callback import on_host
from mixot.transport._mass import Marginals, discard_rounding

UNIT_MASS = 2**62
# Moves in a block of problems, which stays in cache.
BLOCK_MOVES = 2**14

Block = np.ndarray  # A row for each problem.


def staircase_on_host(
    weights: Marginals, x: Float[Array, " n"], y: Float[Array, " m"], precision: float
) -> list[Array]:
    """The row, the column and the mass of each move."""

    def solve(a: Block, b: Block, x: Block, y: Block) -> Sequence[Block]:
        (by_x, _), (by_y, _) = _sorted(x), _sorted(y)
        i, j, mass = _moves(a.take(by_x), b.take(by_y), precision)
        return by_x.take(i) % x.shape[1], by_y.take(j) % y.shape[1], mass

    results = [((len(x) + len(y) - 1,), dtype) for dtype in (np.int32, np.int32, x.dtype)]
    return on_host(functools.partial(_in_blocks, solve), results, *weights, x, y)


def cost_on_host(
    weights: Marginals, x: Float[Array, " n"], y: Float[Array, " m"], precision: float, r: float
) -> list[Array]:
    """The longest move, and W_r^r in units of it. Sending the moves back would double the time."""

    def solve(a: Block, b: Block, x: Block, y: Block) -> Sequence[Block]:
        (by_x, x), (by_y, y) = _sorted(x), _sorted(y)
        i, j, mass = _moves(a.take(by_x), b.take(by_y), precision)
        length = x.take(i)
        length -= y.take(j)
        length[mass == 0] = 0
        longest = np.abs(length, out=length).max(1)
        length *= 1 / np.where(longest > 0, longest, 1)[:, None]
        if 1 < r < math.inf:
            length **= r
        return longest, np.einsum("ij,ij->i", mass, length)

    return on_host(functools.partial(_in_blocks, solve), 2 * [((), x.dtype)], *weights, x, y)


def _in_blocks(solve: Callable[..., Sequence[Block]], *arrays: np.ndarray) -> list[np.ndarray]:
    batch = arrays[0].shape[:-1]
    a, b, x, y = (array.reshape(-1, array.shape[-1]) for array in arrays)
    size = max(BLOCK_MOVES // (a.shape[1] + b.shape[1]), 1)
    with np.errstate(all="ignore"):  # A failed fit is NaN, and has its status already.
        solved = [
            solve(*(part[start : start + size].astype(float, copy=False) for part in (a, b, x, y)))
            for start in range(0, max(len(a), 1), size)
        ]
    return [np.concatenate(p).reshape(batch + p[0].shape[1:]) for p in zip(*solved, strict=True)]


def _sorted(x: Block) -> tuple[Block, Block]:
    """Indices into the flattened block that sort each row, and the sorted rows."""
    index_bits = (1 << x.size.bit_length()) - 1
    bits = x.view(np.int64)
    order = bits >> 63
    order &= 2**63 - 1
    order ^= bits  # Integers in the order of the floats.
    order &= ~index_bits
    order |= np.arange(x.size).reshape(x.shape)
    order.sort()
    order &= index_bits
    ascending = x.take(order)
    # Values that differ only in the bits given to the index may still be out of order.
    if (ascending[:, 1:] < ascending[:, :-1]).any():
        order = np.take_along_axis(order, ascending.argsort(kind="stable"), 1)
        ascending = x.take(order)
    return order, ascending


def _moves(a: Block, b: Block, precision: float) -> tuple[Block, Block, Block]:
    """For sorted weights, each move's indices into the flattened blocks, and its mass."""
    (count, n), m = a.shape, b.shape[1]
    # Where each atom ends, with the last bit set for a row.
    ends = np.empty((count, n + m), np.int64)
    _accumulate(a, out=ends[:, :n])
    _accumulate(b, out=ends[:, n:])
    ends[:, :n] |= 1
    # Nothing follows the last row and the last column, so their places hold the two extremes.
    ends[:, n - 1], ends[:, -1] = 0, UNIT_MASS | 1
    ends.sort(kind="stable")  # It merges the runs.
    i = ends[:, :-1] & 1
    i[:, 0] = np.arange(count) * n
    i.cumsum(1, out=i)
    j = np.add.outer(np.arange(count) * (n + m), np.arange(n + m - 1))
    j -= i
    ends &= ~1
    mass = (ends[:, 1:] - ends[:, :-1]) * (1 / UNIT_MASS)

    summed = 1 + 2 * (n + m) / UNIT_MASS / precision  # Each weight was rounded up a little.
    small = np.flatnonzero(mass <= 2 * precision * summed)
    lighter_atom = np.minimum(a.take(i.take(small)), b.take(j.take(small)))
    mass.put(small, discard_rounding(mass.take(small), summed, lighter_atom, precision))
    return i, j, mass


def _accumulate(weights: Block, out: Block) -> None:
    """Cumulative weights as even integers. The heaviest takes the rounding, to spare the tails."""
    scaled = weights * (UNIT_MASS // 2 / weights.sum(1, keepdims=True))
    units = np.ceil(scaled, out=scaled).astype(np.int64)
    units <<= 1
    units[np.arange(len(units)), units.argmax(1)] += UNIT_MASS - units.sum(1)
    units.cumsum(1, out=out)
