"""Fewer rows that lead to about the same estimate."""

import numpy as np

from mixot.data import Rows
from mixot.nonparametric.likelihood import Likelihood

# The width of a cell, in standard deviations of a row, and of a class of known values, in logs.
_CELL, _COARSE_CELL, _CLASS = 1 / 48, 1 / 4, 0.07
_LEAST_SAMPLE = 2000


def summarise(likelihood: Likelihood) -> Rows | None:
    """Rows at most a quarter as many, or None if there are too few to gain by it."""
    rows = likelihood.rows
    if rows.size < 4 * _LEAST_SAMPLE:
        return None
    if likelihood.smoothness is not None and not likelihood.kernel.discrete:
        binned = _binned(rows, likelihood.smoothness.widths)
        return binned if 4 * binned.size <= rows.size else None
    count = max(rows.size // 8, _LEAST_SAMPLE)
    drawn = np.random.default_rng(0).multinomial(count, likelihood.weights / rows.weights.sum())
    return rows.take(np.flatnonzero(drawn), drawn[drawn > 0] / count)  # pyright: ignore


def _binned(rows: Rows, widths: np.ndarray) -> Rows:
    """Two rows to a cell, which keep its mean and variance, at the mean of its known values."""
    x, weights = np.asarray(rows.x), np.asarray(rows.weights)
    if np.ptp(widths) == 0:
        keys = [np.floor(x / (_CELL * np.max(widths)))]
    else:
        cell = _COARSE_CELL if rows.known else _CELL
        level = np.floor(np.log(widths) / _CLASS)
        keys = [level, np.floor(x / (cell * np.exp(level * _CLASS)))]
    first, label = _groups(keys)
    del keys
    mass = np.bincount(label, weights)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(label, weights * values) / mass

    offset = x - x[first][label]
    drift = mean(offset)
    deviation = np.sqrt(np.maximum(mean(offset**2) - drift**2, 0))
    nodes = np.clip(x[first] + drift + np.outer([-1, 1], deviation), x.min(), x.max()).ravel()
    known = {name: np.tile(mean(np.square(v)) ** 0.5, 2) for name, v in rows.known.items()}
    return Rows(nodes, np.tile(mass / 2, 2), known)  # pyright: ignore


def _groups(keys: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """One member of each group of rows that agree in every key, and the group of each row."""
    label, count = np.zeros(len(keys[0]), np.intp), 1
    for key in keys:
        own, levels = _ranks(key)
        label, count = (own, levels) if count == 1 else _ranks(label * levels + own)
    member = np.empty(count, np.intp)
    member[label] = np.arange(len(label))
    return member, label


def _ranks(key: np.ndarray) -> tuple[np.ndarray, int]:
    """Each value's place among the distinct ones. Nearby integers need no sorting."""
    offset = np.subtract(key, key.min(), dtype=float)
    if offset.max() > 4 * len(key) or (offset != np.floor(offset)).any():
        levels, ranks = np.unique(key, return_inverse=True)
        return ranks, len(levels)
    offset = offset.astype(np.intp)
    places = np.cumsum(np.bincount(offset) > 0) - 1
    return places[offset], int(places[-1]) + 1
