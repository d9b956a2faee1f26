"""Every peak of the gradient function D on the line, and a true bound on the highest.

The range of θ is halved again and again. In each cell, the rows that are smooth there join a
Chebyshev series with a known error, those too far away drop out, and the rest wait for a smaller
cell and count at their highest. A row is thus evaluated in a few cells of about its own width,
however the widths differ.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.polynomial import chebyshev

from mixot.nonparametric.likelihood import Likelihood, RowValues
from mixot.nonparametric.peaks import Peaks

_TERMS = 32
_NODES = chebyshev.chebpts2(_TERMS)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, _TERMS - 1))
# An interpolant of a function that is at most M on Bernstein's ellipse errs by M × _REMAINDER.
_ELLIPSE = 4.0
_REMAINDER = 4 * _ELLIPSE ** (1 - _TERMS) / (_ELLIPSE - 1)
# One plus the Lebesgue constant: the error for a function that barely varies, over its variation.
_LEBESGUE = 2 + 2 / np.pi * np.log(_TERMS)
_GRID = chebyshev.chebpts2(129)
_ON_GRID = chebyshev.chebvander(_GRID, _TERMS - 1)
# How far each term, a cosine in the grid's angle, can rise between two points of the grid.
_OVERSHOOT = (np.arange(_TERMS) * np.pi / (len(_GRID) - 1)) ** 2 / 8
_PAIRS_AT_ONCE = 2**14
_PAIRS_IN_MEMORY = 2**22


class _Cells(NamedTuple):
    """Intervals of θ, and pairs of a cell and a waiting row, in the order of the cells."""

    low: Float[np.ndarray, " c"]
    high: Float[np.ndarray, " c"]
    series: Float[np.ndarray, "terms c"]
    cell: Int[np.ndarray, " p"]
    row: Int[np.ndarray, " p"]

    def only(self, kept: Bool[np.ndarray, " c"]) -> "_Cells":
        pairs, number = kept[self.cell], np.cumsum(kept, dtype=np.int32) - 1
        own = self.low[kept], self.high[kept], self.series[:, kept]
        return _Cells(*own, number[self.cell[pairs]], self.row[pairs])


def bounded_peaks(likelihood: Likelihood, log_density: RowValues, tolerance: float) -> Peaks:
    """The peaks above one. The ceiling is loose by `tolerance` or a fiftieth of its excess."""
    assert likelihood.smoothness is not None
    size, error = likelihood.rows.size, tolerance / 8
    kinks = np.unique(likelihood.modes) if likelihood.smoothness.kinked else None
    pairs = np.zeros(size, np.int32), np.arange(size, dtype=np.int32)
    stack = [_Cells(likelihood.lower, likelihood.upper, np.zeros((_TERMS, 1)), *pairs)]
    del pairs
    ceiling, settled = 1.0, []
    while stack:
        cells, waiting = _absorb(likelihood, log_density, stack.pop(), error)
        heights = _ON_GRID @ cells.series
        excess = heights.max(0) - 1
        doubt = _OVERSHOOT @ abs(cells.series) + waiting
        middle = _middles(cells.low, cells.high, kinks)
        done = (excess + doubt <= error) | (doubt <= error + excess / 50)
        done |= ~((cells.low < middle) & (middle < cells.high))
        ceiling = max(ceiling, 1 + (excess + doubt).max(where=done, initial=0))
        shown = done & (excess + doubt > error)
        settled.append((cells.low[shown], cells.high[shown], heights[:, shown].T))
        if not done.all():
            stack += _halves(cells.only(~done), middle[~done])
    points, heights = _local_maxima(*map(np.concatenate, zip(*settled, strict=True)))
    return Peaks(points[:, None], heights, ceiling + error)


def _between(low: np.ndarray, high: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Levels in [-1, 1] as places in each cell, with its ends exact."""
    return np.outer((1 - levels) / 2, low) + np.outer((1 + levels) / 2, high)


def _absorb(
    likelihood: Likelihood, log_density: RowValues, cells: _Cells, error: float
) -> tuple[_Cells, Float[np.ndarray, " c"]]:
    """The cells after taking in the rows that they can, and the most that the others could add.

    Each row's f / p_G is within `error` of what stands for it, and so is their mean.
    """
    smoothness, count = likelihood.smoothness, len(cells.low)
    assert smoothness is not None
    values, waiting = np.zeros((_TERMS, count)), np.zeros(count)
    waits, ends = np.zeros(len(cells.row), bool), np.stack([cells.low, cells.high])

    def ratios(row: np.ndarray, points: np.ndarray) -> np.ndarray:
        return np.exp(np.maximum(likelihood.paired(row, points[:, None]) - log_density[row], -300))

    for start in range(0, len(cells.row), _PAIRS_AT_ONCE):
        own = slice(start, start + _PAIRS_AT_ONCE)
        cell, row = cells.cell[own].astype(np.intp), cells.row[own].astype(np.intp)
        low, high = cells.low[cell], cells.high[cell]
        top = ratios(row, smoothness.nearest(row, low, high))
        growth = smoothness.growth(row, low, high, (high - low) * (_ELLIPSE + 1 / _ELLIPSE) / 4)
        near = top > error
        smooth = near & (top * np.exp(growth) <= error / _REMAINDER)
        # At the edge of the domain there is no such bound, but a small enough cell is flat.
        edge = np.flatnonzero(near & ~np.isfinite(growth))
        edge = edge[(low[edge] == likelihood.lower) | (high[edge] == likelihood.upper)]
        if edge.size and not (smoothness.kinked or likelihood.kernel.period):
            bottom = np.minimum(*(ratios(row[edge], end[edge]) for end in (low, high)))
            smooth[edge] = _LEBESGUE * (top[edge] - bottom) <= error
        waits[own] = near & ~smooth
        waiting += np.bincount(cell, np.where(waits[own], top * likelihood.weights[row], 0), count)
        row = row[smooth]
        factors = np.log(likelihood.weights[row]) - log_density[row]
        values += likelihood.sums_at_nodes(row, factors, cell[smooth], ends, (1 + _NODES) / 2)
    series = cells.series + _TO_SERIES @ values
    return cells._replace(series=series, cell=cells.cell[waits], row=cells.row[waits]), waiting


def _middles(low: np.ndarray, high: np.ndarray, kinks: np.ndarray | None) -> np.ndarray:
    """Where to cut each cell: on a kink near its middle, if it holds any."""
    middle = (low + high) / 2
    if kinks is None:
        return middle
    after = np.searchsorted(kinks, middle)
    below, above = kinks[np.maximum(after - 1, 0)], kinks[np.minimum(after, len(kinks) - 1)]
    nearest = np.where((middle - below < above - middle) | (above >= high), below, above)
    return np.where((low < nearest) & (nearest < high), nearest, middle)


def _halves(cells: _Cells, middle: np.ndarray) -> list[_Cells]:
    """Both halves of every cell, in one batch if that is small enough."""
    cut, end = 2 * (middle - cells.low) / (cells.high - cells.low) - 1, np.ones_like(middle)

    def series_on(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        nodes = _between(low, high, _NODES)
        return _TO_SERIES @ chebyshev.chebval(nodes, cells.series, tensor=False)

    left = cells._replace(high=middle, series=series_on(-end, cut))
    right = cells._replace(low=middle, series=series_on(cut, end))
    if 2 * len(cells.row) > _PAIRS_IN_MEMORY:
        return [left, right]
    right = right._replace(cell=cells.cell + np.int32(len(middle)))
    return [_Cells(*(np.concatenate(both, -1) for both in zip(left, right, strict=True)))]


def _local_maxima(
    low: np.ndarray, high: np.ndarray, heights: Float[np.ndarray, "c grid"]
) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(low)
    low, high, heights = low[order], high[order], heights[order]
    distinct = np.ones(heights.shape, bool)
    distinct[:-1, -1] = high[:-1] != low[1:]
    points, heights = _between(low, high, _GRID).T[distinct], heights[distinct]
    beside = np.pad(heights, 1)
    peak = (heights > 1) & (heights > beside[:-2]) & (heights >= beside[2:])
    return points[peak], heights[peak]
