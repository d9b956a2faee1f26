"""Peaks of the gradient function D for Laplace noise in several columns.

Along each column D is convex between the rows' values, so every peak takes each coordinate from
some row. Newton's method would stall on those kinks.
"""

import numpy as np
from jaxtyping import Float

from mixot.data import OBSERVED
from mixot.kernels import LaplaceLocation
from mixot.nonparametric.likelihood import Likelihood, Points, RowValues

_MOST_SWEEPS = 30
_CELLS_AT_ONCE = 2**21


def has_grid(likelihood: Likelihood) -> bool:
    return isinstance(likelihood.kernel, LaplaceLocation) and likelihood.rows.x.ndim == 2


def climb_grid(
    likelihood: Likelihood, log_density: RowValues, points: Points
) -> tuple[Points, Float[np.ndarray, " m"]]:
    """Move each coordinate in turn to its highest place, until none of them moves."""
    kernel, rows = likelihood.kernel, likelihood.rows
    assert isinstance(kernel, LaplaceLocation)
    x = np.asarray(rows.x)
    rates = np.asarray(rows.known.get(OBSERVED, True) / rows.known.get("scale", kernel.scale))
    rates = np.broadcast_to(rates, x.shape)
    tops = np.log(likelihood.weights) + likelihood.peaks - log_density

    def sweep(points: Points) -> tuple[Points, np.ndarray]:
        points, heights = points.copy(), np.zeros(len(points))
        for j in range(x.shape[1]):
            others = (i for i in range(x.shape[1]) if i != j)
            logs = tops - sum(abs(points[:, i, None] - x[:, i]) * rates[:, i] for i in others)
            along = _along_column(logs, x[:, j], rates[:, j])
            points[:, j], heights = x[along.argmax(1), j], along.max(1)
        return points, heights

    peaks, heights = [], []
    for turn in range(_MOST_SWEEPS):
        batches = np.array_split(
            points, min(1 + len(points) * len(x) // _CELLS_AT_ONCE, len(points))
        )
        moved, reached = map(np.concatenate, zip(*map(sweep, batches), strict=True))
        settled = (moved == points).all(1) | (turn == _MOST_SWEEPS - 1)
        peaks.append(moved[settled])
        heights.append(reached[settled])
        if not len(points := np.unique(moved[~settled], axis=0)):
            break
    distinct, first = np.unique(np.concatenate(peaks), axis=0, return_index=True)
    return distinct, np.concatenate(heights)[first]


def _along_column(
    logs: Float[np.ndarray, "m n"], x: RowValues, rates: RowValues
) -> Float[np.ndarray, "m n"]:
    """Σ_i exp(logs_i - rates_i |x_i - t|) at t = each x."""
    if np.ptp(rates) > 0:
        terms, blocks = np.exp(logs), np.array_split(x, 1 + len(x) ** 2 // _CELLS_AT_ONCE)
        return np.hstack([terms @ np.exp(-rates * abs(t[:, None] - x)).T for t in blocks])
    # With one rate, the sums from the left and from the right are running sums.
    order = np.argsort(x)
    logs, u = logs[:, order], x[order] * rates[0]
    left = np.logaddexp.accumulate(logs + u, axis=1) - u
    right = np.logaddexp.accumulate((logs - u)[:, ::-1], axis=1)[:, ::-1] + u
    return (np.exp(left) + np.exp(right) - np.exp(logs))[:, np.argsort(order)]
