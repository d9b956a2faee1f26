"""Simpler or singular measures that n rows could not tell from a fitted one.

Twice the log-likelihood ratio is about 2 n K, or between nearby densities 8 n h², so no rows are
needed.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from mixot.theory._derivatives import Derivatives
from mixot.theory._descent import Linear, Vector, descend
from mixot.theory._distances import hellinger
from mixot.theory._independence import NOISE, decide, right_vectors
from mixot.theory._model import Model
from mixot.theory._neighbourhood import Neighbourhood, Point

Extra = Callable[[Point], tuple[np.ndarray, np.ndarray]]

# The 99% point of χ² with three degrees of freedom.
_WITHIN_ERROR = 11.3
# With a larger margin, or more parameters in an atom, no singular neighbour is sought.
_WIDE_MARGIN, _MOST_DIRECTIONS = 0.2, 12
_NARROW_MARGIN = 1e-6


def fewest_atoms(model: Model, n: float) -> Model:
    """Merge or drop atoms for as long as BIC would gain."""
    penalty = (1 + np.sum(~model.coordinates.shared & ~model.held.all(0))) * math.log(max(n, 3))
    simplest = model
    while simplest.k > 1:
        tried = [_closest(model, start, n)[0] for start in _reductions(simplest)]
        reduced = min(tried, key=lambda other: _information(model, other))
        if 2 * n * _information(model, reduced) > penalty * (model.k - reduced.k):
            break
        simplest = reduced
    return simplest


def singular_neighbour(model: Model, n: float) -> Model | None:
    """A measure of the same order, within sampling error, where first-order independence fails."""
    directions = model.coordinates.directions

    def margin(at: Model) -> float:
        return np.linalg.svd(Derivatives.of(at, 1).at(at.atoms)[0], compute_uv=False)[-1]

    def defect(point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The weakest combination of the derivatives, and its slopes outside the others' span."""
        derivatives = Derivatives.of(model.at(point.weights, point.atoms), 1)
        matrix = derivatives.at(point.atoms)[0]
        *others, weakest = right_vectors(matrix)
        span = np.linalg.qr(matrix @ np.transpose(others))[0]
        owners = (derivatives.owners[:, None] == np.arange(model.k)) * weakest[:, None]
        owners[derivatives.owners < 0] = np.outer(weakest[derivatives.owners < 0], point.weights)
        slopes = np.zeros((model.k, len(directions), len(matrix)))
        for j in np.flatnonzero(~model.held.all(0)):
            steps = 1e-5 * model.units[:, j : j + 1]
            moves = steps * directions[j] * ~model.held[:, j : j + 1]
            ahead, behind = (derivatives.at(point.atoms + sign * moves)[0] for sign in (1, -1))
            slopes[:, j] = ((ahead - behind) @ owners).T / (2 * steps)
        slopes = point.chain(np.zeros((model.k, len(matrix))), slopes - slopes @ span @ span.T)
        return firmness * matrix @ weakest, firmness * slopes

    least, nearest = margin(model), model
    if not NOISE < least < _WIDE_MARGIN or len(directions) > _MOST_DIRECTIONS:
        return None
    # A growing penalty finds the nearest such measure, and plain steps then make it exact.
    firmness = 3 / least
    while margin(nearest) > min(_NARROW_MARGIN, least / 30):
        nearest, statistic = _closest(model, nearest, n, defect)
        firmness *= 10
        if statistic > _WITHIN_ERROR or firmness > 1e12:
            return None
    firmness = 1
    for _ in range(3):
        nearest, _ = _closest(model, nearest, 0, defect)
    nearest = dataclasses.replace(nearest, rounding=max(model.rounding, 1e-5))
    collapsed = nearest.separation < model.separation / 10
    return None if collapsed or decide(Derivatives.of(nearest, 1)).holds else nearest


def has_stand_in(model: Model) -> bool:
    """Whether a component elsewhere is a combination of G's components and their slopes.

    A light atom there is then nearly free, which is why Definition 3.8 looks beyond G's atoms.
    """
    derivatives, q = Derivatives.of(model, 1), len(model.coordinates.own)
    span = np.linalg.qr(derivatives.at(model.atoms)[0])[0]

    def linearise(near: Neighbourhood, vector: Vector) -> Linear | None:
        """The part outside the span, over the squared distance with which it vanishes anyway."""
        if (point := near.at(vector)) is None:
            return None
        logs, ratios = model.expand(point.atoms, 1)
        functions = np.exp(np.minimum(logs[0] - derivatives.log_mean / 2, 100)) * ratios[0]
        outside = functions - functions @ span @ span.T
        gaps = model.coordinates.gaps(point.atoms, model.atoms)[0][:, model.coordinates.own]
        squares = np.sum((gaps / model.units) ** 2, 1)
        j = squares.argmin()
        if squares[j] < 1e-4 or not np.isfinite(outside).all() or np.exp(logs).sum() < 0.5:
            return None
        slopes = outside[1:] - np.outer(2 * gaps[j] / model.units[j] ** 2 / squares[j], outside[0])
        return Linear(outside[0] / squares[j], point.chain(0 * outside[:1], slopes) / squares[j])

    for j in range(model.k * (q <= _MOST_DIRECTIONS)):
        near = Neighbourhood(model.at(np.ones(1), model.atoms[[j]], [j]), np.zeros(1, int), 0, 4)
        moves = np.eye(near.size)[near.small]
        for start in 0.7 * np.r_[moves, -moves]:
            found = linearise(near, descend(functools.partial(linearise, near), start, 1.0, 30))
            if found is not None and found.length < 1e-10:
                return True
    return False


def _information(model: Model, other: Model) -> float:
    """K, which unlike h keeps growing as a lost cluster moves away."""
    p, q = (
        np.logaddexp.reduce(model.expand(side.atoms, 0)[0] + np.log(side.weights[:, None]))
        for side in (model, other)
    )
    p, q = np.maximum([p, q], -1e300)
    return float(np.sum(np.exp(p) * (p - q - 1) + np.exp(q)))


def _reductions(model: Model) -> list[Model]:
    """Without the lightest atom, and with either of the two closest pairs merged."""
    weights, atoms, roots = model.weights, model.atoms, np.sqrt(model.masses(model.atoms))
    unlike = 1 - roots @ roots.T

    def merged(kept: int, lost: int, share: float) -> Model:
        rest, new_weights, new_atoms = np.arange(model.k) != lost, weights.copy(), atoms.copy()
        new_weights[kept] += weights[lost]
        new_atoms[kept] += share * model.coordinates.gaps(atoms[[lost]], atoms[[kept]])[0, 0]
        return model.at(new_weights[rest], new_atoms[rest], rest)

    pairs = sorted(
        itertools.combinations(range(model.k), 2),
        key=lambda pair: unlike[pair] / np.sum(1 / weights[list(pair)]),
    )
    lightest = int(weights.argmin())
    host = int(np.where(np.arange(model.k) == lightest, np.inf, unlike[lightest]).argmin())
    merges = [merged(i, j, weights[j] / (weights[i] + weights[j])) for i, j in pairs[:2]]
    return [*merges, merged(host, lightest, 0)]


def _closest(
    target: Model, start: Model, n: float, extra: Extra | None = None
) -> tuple[Model, float]:
    """The measure near `start` with the least 8 n h² from `target`, and that statistic."""
    distance, scale = hellinger(target), math.sqrt(8 * n)
    wanted, held = distance.image(Point.fixed(target))[0], start.coordinates.on_edge(start.atoms)
    near = Neighbourhood(
        dataclasses.replace(start, held=start.held | held), np.arange(start.k), 0, 8
    )

    def linearise(vector: Vector) -> Linear | None:
        if (point := near.at(vector)) is None:
            return None
        image, slopes = distance.image(point)
        if not np.isfinite(slopes).all():
            return None
        parts = [(scale * (image - wanted), scale * slopes)] + ([extra(point)] if extra else [])
        residuals, jacobian = (np.concatenate(side, -1) for side in zip(*parts, strict=True))
        return Linear(residuals, jacobian)

    # With no rows to hold it, only short steps keep the measure near its start.
    vector = descend(linearise, np.zeros(near.size), 0.5 if n else 0.02, 60, 1e-3)
    point = near.at(vector) or Point.fixed(start)
    statistic = 8 * n * distance.between(point, Point.fixed(target)) ** 2
    return start.at(point.weights, point.atoms), statistic
