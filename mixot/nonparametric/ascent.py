"""Maximise the likelihood over all measures: add atoms at the peaks of D, then move them all.

G is optimal exactly when D(θ) = mean of f(x | θ) / p_G(x) is nowhere above one, and by Jensen's
inequality no measure gains more than log max D for each observation.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixot.nonparametric.bound import bounded_peaks
from mixot.nonparametric.kinks import has_grid
from mixot.nonparametric.likelihood import Gradients, Likelihood, Points, RowValues
from mixot.nonparametric.peaks import Peaks, climbed_peaks, squared_distances
from mixot.nonparametric.quadratic import constrained_move

_MOST_ROUNDS = 150
_IDLE_ROUNDS = 6
_NEWTON_STEPS = 12
# Beyond this many unknowns, the atoms move one by one instead of by a joint Newton step.
_JOINT = 2500
_FEW_ROWS = 512
# How many starts look for peaks in a round, and the most that must agree that there are none.
_SCOUTS, _WITNESSES = 256, 4096


class TooManyAtoms(ValueError):
    """The estimate needs more atoms than it is allowed."""


class Estimate(NamedTuple):
    points: Points
    weights: Float[np.ndarray, " m"]
    log_density: RowValues

    @staticmethod
    def at(likelihood: Likelihood, points: Points, weights: np.ndarray) -> "Estimate":
        points, weights = points[weights > 0], weights[weights > 0] / weights[weights > 0].sum()
        return Estimate(points, weights, likelihood.log_mixture(points, weights))


class Ascent(NamedTuple):
    """An estimate, the most that D is under it, and the Newton steps that it took."""

    estimate: Estimate
    ceiling: float
    steps: int


def maximise(
    likelihood: Likelihood,
    start: Estimate | None,
    tolerance: float,
    max_atoms: int,
    final: bool = True,
) -> Ascent:
    """Go on until D is nowhere above 1 + `tolerance`, or until no progress is left.

    Args:
        start: An estimate from other rows, whose densities are not used.
        final: Whether the search for peaks must be thorough before it ends.
    """
    rng, newton = np.random.default_rng(0), _Newton(likelihood, tolerance)
    if start is None:
        everyone = np.arange(likelihood.rows.size)
        estimate = Estimate.at(likelihood, *_cover(likelihood, everyone, max_atoms))
        estimate = newton.run(estimate, 3, move=False)
    else:
        estimate = Estimate.at(likelihood, start.points, start.weights)

    def find_peaks(count: int) -> Peaks:
        if likelihood.smoothness is not None:
            return bounded_peaks(likelihood, estimate.log_density, tolerance)
        log_density, atoms = estimate.log_density, estimate.points
        return climbed_peaks(likelihood, log_density, tolerance, atoms, count, rng)

    radius, idle, value, least, best = 0.3, 0, -np.inf, np.inf, None
    for turn in range(_MOST_ROUNDS):
        estimate = _rescue(likelihood, estimate, max_atoms)
        merged = newton.merge(estimate, radius) if turn or start is None else estimate
        merged = newton.run(merged, _NEWTON_STEPS)
        if _gain(likelihood, merged, estimate) < -tolerance / 100:
            radius, merged = radius / 3, newton.run(estimate, _NEWTON_STEPS)
        estimate = _rescue(likelihood, merged, max_atoms)
        peaks = find_peaks(_SCOUTS + len(estimate.points))
        if peaks.ceiling <= 1 + tolerance and final and likelihood.smoothness is None:
            affordable = max(2**22 // likelihood.rows.size, 16 * len(estimate.points), 2 * _SCOUTS)
            peaks = find_peaks(min(affordable, _WITNESSES))
        previous, value = value, likelihood.weights @ estimate.log_density
        progress = value > previous + tolerance / 100 or peaks.ceiling - 1 < 0.7 * least
        least, idle = min(least, peaks.ceiling - 1), 0 if progress else idle + 1
        best = Ascent(estimate, peaks.ceiling, newton.steps)
        if peaks.ceiling <= 1 + tolerance or idle >= _IDLE_ROUNDS or not len(peaks.points):
            break
        fresh = _candidates(peaks, estimate.points)
        points = np.concatenate([estimate.points, fresh])
        weights = np.concatenate([estimate.weights, np.zeros(len(fresh))])
        estimate = newton.run(Estimate(points, weights, estimate.log_density), 1, move=False)
        if len(estimate.points) > 2 * max_atoms:
            raise TooManyAtoms
    assert best is not None
    return best


def _gain(likelihood: Likelihood, new: Estimate, old: Estimate) -> float:
    return float(likelihood.weights @ (new.log_density - old.log_density))


def _cover(likelihood: Likelihood, rows: np.ndarray, max_atoms: int) -> tuple[Points, np.ndarray]:
    """Atoms on some of these rows, the most precise first, until each row has one near it."""
    rows = rows[np.argsort(-likelihood.peaks[rows], kind="stable")]
    reach, points, weights = 1 + likelihood.modes.shape[1], [], []
    while rows.size:
        if len(points) == max_atoms:
            raise TooManyAtoms
        points.append(likelihood.modes[rows[0]])
        logs = likelihood.paired(rows, np.tile(points[-1], (len(rows), 1)))
        near = logs >= likelihood.peaks[rows] - reach
        near[0] = True
        weights.append(likelihood.weights[rows[near]].sum())
        rows = rows[~near]
    return np.array(points), np.array(weights)


def _rescue(likelihood: Likelihood, estimate: Estimate, max_atoms: int) -> Estimate:
    """Give atoms to the rows that alone would lift D far above one. Newton is slow to."""
    lost = likelihood.weights * np.exp(likelihood.peaks - estimate.log_density) > 10
    if not lost.any():
        return estimate
    added = _cover(likelihood, np.flatnonzero(lost), max_atoms)
    return Estimate.at(likelihood, *map(np.concatenate, zip(estimate, added, strict=False)))


def _candidates(peaks: Peaks, atoms: Points) -> Points:
    """The highest peaks. On the line, one between each pair of neighbouring atoms."""
    points = peaks.points[np.argsort(-peaks.heights)]
    if atoms.shape[1] > 1:
        return points[: len(atoms) + 16]
    between = np.searchsorted(np.sort(atoms[:, 0]), points[:, 0])
    return points[np.unique(between, return_index=True)[1]]


class _Newton:
    """Damped Newton steps on the weights p and on the products p × (the move of an atom).

    The density is linear in both, to first order, so the step is a least-squares problem in
    which a weight can reach exactly zero.
    """

    def __init__(self, likelihood: Likelihood, tolerance: float):
        # On few rows a last step or two cost nothing, and give the atoms their digits.
        self.tolerance = tolerance / (8 if likelihood.rows.size > _FEW_ROWS else 1000)
        self.likelihood = likelihood
        smoothness = likelihood.smoothness
        self.moves = not (has_grid(likelihood) if smoothness is None else smoothness.kinked)
        self.damping, self.steps = 0.01, 0

    def run(self, estimate: Estimate, count: int, move: bool = True) -> Estimate:
        for _ in range(count):
            following = self._step(estimate, move and self.moves)
            if following is None:
                break
            estimate, self.steps = following, self.steps + 1
        present = estimate.weights > 0
        return Estimate(estimate.points[present], estimate.weights[present], estimate.log_density)

    def _step(self, estimate: Estimate, move: bool) -> Estimate | None:
        """A better estimate, or None if this one is stationary."""
        likelihood, (points, weights, log_density) = self.likelihood, estimate
        m, q = points.shape
        joint = move and m * (1 + q) <= _JOINT
        at, gram = likelihood.gradients_and_gram(points, log_density, np.full((m, q), joint))
        free = move & ~likelihood.blocked(points, at.slope) & (at.information > 0)
        unit = np.where(free, at.information**-0.5, 0)
        flatness, axes = np.linalg.eigh(np.nan_to_num(-at.bend * unit[:, None] * unit[..., None]))
        flatness = np.maximum(flatness, 0)
        along = np.einsum("mqa,mq->ma", axes, at.slope * unit)
        rise = (along**2 / (flatness + abs(along) + 1e-300)).sum(1) + at.height - 1
        if max(rise.max(), (1 - at.height[weights > 0]).max()) < max(self.tolerance, 1e-13):
            return None
        stranded = at.height < 0.01
        if ((weights > 0) & ((at.height > 3) | stranded)).any():
            # Newton's method can only double a weight, where EM sets it right at once.
            return Estimate.at(likelihood, points, weights * at.height * ~stranded)

        if joint:
            own = np.einsum("mqa,ma,mra->mqr", axes, flatness + self.damping, axes)
            change, shift = self._joint_move(at, gram, own / weights[:, None, None], unit, weights)
        else:
            change = constrained_move(gram, at.height - 1, weights)
            # Mean shift, which is the move of EM.
            shift = np.maximum(weights + change, 0)[:, None] * at.slope * unit**2
        return self._line_search(estimate, change, shift, unit)

    @staticmethod
    def _joint_move(
        at: Gradients, gram: np.ndarray, own: np.ndarray, unit: Points, weights: np.ndarray
    ) -> tuple[np.ndarray, Points]:
        m, q = unit.shape
        scale = np.concatenate([np.ones(m), unit.ravel()])
        hessian, place = gram * scale * scale[:, None], m + np.arange(m * q).reshape(m, q)
        hessian[place[..., None], place[:, None]] += own
        descent = np.concatenate([at.height - 1, at.slope.ravel()]) * scale
        move = constrained_move(hessian, descent, weights) * scale
        return move[:m], move[m:].reshape(m, q)

    def _line_search(
        self, estimate: Estimate, change: np.ndarray, shift: Points, unit: Points
    ) -> Estimate | None:
        likelihood, (points, weights, log_density) = self.likelihood, estimate
        rounding = 1e-15 * (1 + likelihood.weights @ abs(log_density))
        for share in (1, 0.7, 0.3, 0.1, 0.01, 1e-3, 1e-5):
            reached = weights + share * change
            if not reached.sum() > 0.1:
                continue
            move = np.clip(np.nan_to_num(share * shift / reached[:, None]), -unit, unit)
            trial = Estimate.at(likelihood, likelihood.inside(points + move), reached)
            # The quadratic model would give up a light row for too little.
            keeps_rows = (trial.log_density - log_density).min() > -5
            if keeps_rows and _gain(likelihood, trial, estimate) > -rounding:
                break
        else:
            trial = None
        if shift.any():
            self.damping = np.clip(self.damping * (0.2 if share == 1 else 3 / share), 1e-12, 10)
        return trial

    def merge(self, estimate: Estimate, radius: float) -> Estimate:
        """Pool the atoms that lie within `radius` standard errors of one row from each other."""
        points, weights, log_density = estimate
        if not self.moves:
            return estimate
        at = self.likelihood.gradients(points, log_density)
        distances = squared_distances(points, points, at.information)
        close = np.maximum(distances, distances.T) <= radius**2
        host = np.where(close, weights, -1).argmax(1)
        if (host == np.arange(len(host))).all():
            return estimate
        mass, moment = np.bincount(host, weights, len(host)), np.zeros_like(points)
        np.add.at(moment, host, weights[:, None] * (points - points[host]))
        return Estimate.at(self.likelihood, points + moment / mass[:, None], mass)
