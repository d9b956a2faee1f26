"""Pairs of measures that share their moments, and the lower bounds on risk that they give."""

import dataclasses
import math
from typing import Any

import numpy as np

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._coordinates import Atoms, Coordinates, Weights, read_measure, support_of
from mixot.theory._distances import hellinger
from mixot.theory._model import Model, read_model, read_pair
from mixot.theory._neighbourhood import Point
from mixot.theory._search import read_k
from mixot.theory._sizes import transport
from mixot.transport._arguments import as_count, as_order, as_positive

Pair = tuple[tuple[Weights, Atoms], tuple[Weights, Atoms]]


@dataclasses.dataclass(frozen=True, repr=False)
class LowerBound:
    """With n rows, every estimator has E W_r ≥ `risk` at one of two measures.

    Attributes:
        wasserstein: W_r between the `pair`.
        hellinger: h between their densities.
    """

    risk: float
    pair: tuple[MixingMeasure, MixingMeasure]
    wasserstein: float
    hellinger: float

    def __repr__(self) -> str:
        apart = f"{self.wasserstein:.3g} apart, at a Hellinger distance of {self.hellinger:.3g}"
        return f"LowerBound: a risk of at least {self.risk:.3g}, from two measures {apart}."


def matching_pair(
    G: MixingMeasure, k: int, radius: float, *, atom: int = 0, along: str | None = None
) -> tuple[MixingMeasure, MixingMeasure]:
    """Two measures of k atoms near G whose moments agree up to degree 2(k - k₀).

    One atom of G is split in two ways, on points that interlace within `radius` of it.

    Args:
        atom: The slot of the atom to split.
        along: The parameter in which it splits, such as `"mean[1]"`. By default the first.
    """
    coordinates, weights, atoms = read_measure(G)
    slots, weights = support_of(coordinates, weights, atoms)
    if as_count(k, "k") < len(slots):
        raise ValueError(f"k is {k}, but G has {len(slots)} atoms. It must be at least that.")
    if atom not in slots:
        raise ValueError(f"atom must be one of the slots {slots.tolist()}, not {atom}.")
    step = (
        float(as_positive(radius, "radius"))
        * coordinates.directions[_direction(coordinates, along)]
    )
    pair = _split(weights, atoms[slots], list(slots).index(atom), k, step)
    if not all(coordinates.inside(atoms).all() for _, atoms in pair):
        raise ValueError(f"A radius of {radius} takes an atom out of its domain.")
    return coordinates.measure(*pair[0]), coordinates.measure(*pair[1])


def le_cam(
    kernel: Kernel, G: MixingMeasure, H: MixingMeasure, n: float, r: float = 1, *, known: Any = None
) -> LowerBound:
    """Le Cam's bound from two measures: W_r (1 - V) / 2, where h bounds V between n rows."""
    n, r = float(as_positive(n, "n")), as_order(r, finite=True)
    first, second = read_pair(kernel, G, H, known)
    risk, apart, h = _two_points(first, second, n, r)
    return LowerBound(risk, (G, H), apart, h)


def minimax_bound(
    kernel: Kernel,
    G: MixingMeasure,
    n: float,
    k: int | None = None,
    r: float = 1,
    *,
    along: str | None = None,
    known: Any = None,
) -> LowerBound:
    """The best `le_cam` bound from a `matching_pair` at G. It falls as n^(-1/(4(k - k₀) + 2)).

    With one atom in G it bounds the minimax risk over all measures of k atoms.
    """
    n, r = float(as_positive(n, "n")), as_order(r, finite=True)
    model = read_model(kernel, G, known)
    k, coordinates = read_k(k, model), model.coordinates
    direction = _direction(coordinates, along)

    def bound(atom: int, radius: float) -> tuple[tuple[float, float, float], float, Pair]:
        step = radius * model.units[atom, direction] * coordinates.directions[direction]
        pair = _split(model.weights, model.atoms, atom, k, step)
        if not all(coordinates.inside(atoms).all() for _, atoms in pair):
            return (0.0, 0.0, 0.0), radius, pair
        among = np.zeros(k, int)
        return _two_points(model.at(*pair[0], among), model.at(*pair[1], among), n, r), radius, pair

    def best_for(atom: int) -> tuple[tuple[float, float, float], float, Pair]:
        best = None
        radii = np.geomspace(min(0.1 / math.sqrt(n), 0.1), 3, 24)
        for _ in range(3):
            best = max((bound(atom, radius) for radius in radii), key=lambda found: found[0])
            radii = np.minimum(best[1] * (radii[1] / radii[0]) ** np.linspace(-1, 1, 9), 3)
        assert best is not None
        return best

    (risk, apart, h), _, pair = max(map(best_for, range(model.k)), key=lambda found: found[0])
    if not risk:
        raise ValueError("No pair near G lies in the domain. Is an atom on its edge?")
    return LowerBound(
        risk, (coordinates.measure(*pair[0]), coordinates.measure(*pair[1])), apart, h
    )


def product_affinity(squared_hellinger: float, n: float) -> tuple[float, float]:
    """Bounds on h² and V between n independent rows, from h² between single ones."""
    log_affinity = n * math.log1p(-squared_hellinger) if squared_hellinger < 1 else -math.inf
    return -math.expm1(log_affinity), math.sqrt(-math.expm1(2 * log_affinity))


def _two_points(first: Model, second: Model, n: float, r: float) -> tuple[float, float, float]:
    points = Point.fixed(first), Point.fixed(second)
    apart, h = transport(first, r).between(*points), hellinger(first).between(*points)
    return apart * (1 - product_affinity(h**2, n)[1]) / 2, apart, h


def _split(weights: Weights, atoms: Atoms, atom: int, k: int, step: np.ndarray) -> Pair:
    """A divided difference on 2d points is blind to degree 2d - 2, and its signs alternate."""
    count = 2 * (k - len(weights) + 1)
    points = atoms[atom] - np.outer(np.cos(np.linspace(0, np.pi, count)), step)
    shares = np.r_[1, np.full(count - 2, 2), 1] * weights[atom] / (count - 1)
    first, second = (
        (
            np.r_[weights[:atom], shares[side::2], weights[atom + 1 :]],
            np.vstack([atoms[:atom], points[side::2], atoms[atom + 1 :]]),
        )
        for side in range(2)
    )
    return first, second


def _direction(coordinates: Coordinates, along: str | None) -> int:
    names = [
        name
        for name, shared in zip(coordinates.names, coordinates.shared, strict=True)
        if not shared
    ]
    if along is not None and along not in names:
        raise ValueError(f"along must be one of {names}, not {along!r}.")
    return coordinates.names.index(along or names[0])
