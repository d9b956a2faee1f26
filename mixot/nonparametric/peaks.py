"""Peaks of the gradient function D in any dimension, by climbing from many starts."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixot.nonparametric.kinks import climb_grid, has_grid
from mixot.nonparametric.likelihood import Gradients, Likelihood, Points, RowValues

_MOST_STEPS = 40
# Climbers this close, in standard errors of one row, are on their way to the same peak.
_SAME_PATH = 0.15


class Peaks(NamedTuple):
    """Places where D is above one, and the most that D is anywhere."""

    points: Points
    heights: Float[np.ndarray, " m"]
    ceiling: float


def climbed_peaks(
    likelihood: Likelihood,
    log_density: RowValues,
    tolerance: float,
    atoms: Points,
    count: int,
    rng: np.random.Generator,
) -> Peaks:
    """The peaks that a climb reaches from the atoms and from `count` other starts.

    The starts are rows' modes, which favour the rows that are explained worst, and points
    between a mode and its nearest atom.
    """
    size = likelihood.rows.size
    surprise = np.log(likelihood.weights) + (likelihood.peaks - log_density) / 2
    chosen = np.argsort(rng.gumbel(size=size) + surprise)[-(3 * count // 4) :]
    modes = likelihood.modes[chosen]
    tethered = modes[rng.integers(len(modes), size=min(count // 4, 4 * size))]
    unit = _metric(likelihood.gradients(atoms, log_density))
    nearest = atoms[squared_distances(tethered, atoms, unit).argmin(1)]
    between = nearest + rng.uniform(0.3, 1.5, (len(tethered), 1)) * (tethered - nearest)
    starts = likelihood.inside(np.concatenate([atoms, modes, between]))
    if has_grid(likelihood):
        points, heights = climb_grid(likelihood, log_density, starts)
    else:
        points, heights = _climb(likelihood, log_density, starts, tolerance)
    above = heights > 1 + tolerance / 8
    return Peaks(points[above], heights[above], max(heights.max(), 1.0))


def _metric(at: Gradients) -> Float[np.ndarray, "m q"]:
    """The information in a typical row of those that make up D at each point."""
    return at.information / np.maximum(at.height, 1e-300)[:, None]


def squared_distances(
    points: Points, others: Points, metric: Float[np.ndarray, "o q"]
) -> Float[np.ndarray, "m o"]:
    """From each point to each of the others, in the metric of the latter."""
    columns = zip(points.T, others.T, metric.T, strict=True)
    return sum((np.subtract.outer(a, b) ** 2 * c for a, b, c in columns), np.zeros(()))


def _climb(
    likelihood: Likelihood, log_density: RowValues, points: Points, tolerance: float
) -> tuple[Points, Float[np.ndarray, " m"]]:
    """Newton steps on log D within a trust region, for as long as a climber could pass one."""
    best = likelihood.gradients(points, log_density)
    radius, alive = np.ones(len(points)), np.ones(len(points), bool)
    climbing = np.flatnonzero(best.height > 0)
    for _ in range(_MOST_STEPS):
        here, at = points[climbing], Gradients(*(value[climbing] for value in best))
        overtaken = _overtaken(here, at)
        alive[climbing[overtaken]] = False
        move, gain, length = _ascent(at, ~likelihood.blocked(here, at.slope), radius[climbing])
        going = ~overtaken & (gain > np.maximum(tolerance / 50, abs(np.log(at.height)) / 200))
        climbing, length = climbing[going], length[going]
        if not climbing.size:
            break
        trial = likelihood.inside((here + move)[going])
        reached = likelihood.gradients(trial, log_density)
        better = reached.height > best.height[climbing]
        for held, value in zip((points, *best), (trial, *reached), strict=True):
            held[climbing[better]] = value[better]
        radius[climbing] = np.where(better, np.minimum(2 * radius[climbing], 2), length / 4)
    kept = np.flatnonzero(alive)
    kept = kept[~_overtaken(points[kept], Gradients(*(value[kept] for value in best)))]
    return points[kept], best.height[kept]


def _overtaken(points: Points, at: Gradients) -> Bool[np.ndarray, " m"]:
    """Whether a higher climber is in the same small box. It needs no distances between pairs."""
    unit = 2 ** np.ceil(np.log2(_metric(at) + 1e-300) / 2) / _SAME_PATH
    boxes = np.c_[np.floor(points * unit), unit]
    order = np.lexsort((-at.height, *boxes.T))
    overtaken = np.zeros(len(points), bool)
    overtaken[order[1:]] = (boxes[order[1:]] == boxes[order[:-1]]).all(1)
    return overtaken


def _ascent(
    at: Gradients, free: Bool[np.ndarray, "m q"], radius: Float[np.ndarray, " m"]
) -> tuple[Points, np.ndarray, np.ndarray]:
    """Each climber's move, what its slope promises for it, and its length."""
    metric = _metric(at)
    unit = np.where(free & (metric > 0), metric**-0.5, 0)
    slope = at.slope / at.height[:, None] * unit
    bend = at.bend / at.height[:, None, None] * unit[:, None] * unit[..., None]
    curvature, axes = np.linalg.eigh(np.nan_to_num(slope[:, None] * slope[..., None] - bend))
    along = np.einsum("mqa,mq->ma", axes, slope)
    least = np.linalg.norm(slope, axis=1) / radius + 1e-300
    step = along / np.maximum(curvature, least[:, None])
    move = np.einsum("mqa,ma->mq", axes, step) * unit
    return move, (along * step).sum(1), np.linalg.norm(step, axis=1)
