"""The measures of a given size that are hardest to tell apart, at ever smaller sizes."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from mixot.theory._derivatives import Derivatives
from mixot.theory._descent import Linear, Vector, descend
from mixot.theory._distances import Distance
from mixot.theory._independence import decide
from mixot.theory._model import Model
from mixot.theory._neighbourhood import Neighbourhood, Point
from mixot.theory._sizes import Size
from mixot.transport._arguments import as_count

MAX_PARAMETERS = 200
# The sizes halve from this share of the reach.
_FIRST, _RUNGS = 0.16, 7
# How firmly the size is held: a miss of one is a factor of exp(1 / 6).
_FIRMNESS = 6.0
_SURVIVORS = 3
_UNRESOLVED = 2e-13


class Found(NamedTuple):
    """A local minimum, with the least-squares length that stands in for its distance."""

    near: Neighbourhood
    vector: Vector
    size: float
    length: float


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """Measures of k atoms against G, or if `uniform`, against one another.

    Attributes:
        blur: The distance, per unit of size, that is due to G being singular only up to rounding.
    """

    model: Model
    distance: Distance
    k: int
    floor: float
    uniform: bool
    starts: int
    blur: float
    rng: np.random.Generator

    @staticmethod
    def of(
        model: Model,
        distance: Distance,
        k: int,
        min_weight: Any = None,
        uniform: bool = False,
        starts: int = 8,
    ) -> "Search":
        q, crowd = len(model.coordinates.own), k - model.k + 1
        if (count := k * (q + 1)) > MAX_PARAMETERS:
            raise ValueError(
                f"The search has {count} parameters, and the limit is {MAX_PARAMETERS}."
            )
        most = model.weights.min() / crowd
        floor = most / 10 if min_weight is None else float(min_weight)
        if not 0 <= floor < most:
            raise ValueError(f"min_weight must be from 0 to under {most:.3g}, not {min_weight}.")
        verdict = decide(Derivatives.of(model, 1))
        blur = 0.0 if verdict.holds else 30 * verdict.margin
        starts, rng = as_count(starts, "starts"), np.random.default_rng(0)
        return Search(model, distance, k, floor, uniform, starts, blur, rng)

    @property
    def reach(self) -> float:
        return min(1.0, self.model.separation / 2)

    def pair(self, near: Neighbourhood, vector: Vector) -> tuple[Point | None, Point | None]:
        if not self.uniform:
            return near.at(vector), Point.fixed(self.model)
        return near.at(vector[: near.size]), near.at(vector[near.size :])

    def points(self, found: Found) -> tuple[Point, Point]:
        point, other = self.pair(found.near, found.vector)
        assert point is not None and other is not None
        return point, other

    def minimise(
        self, near: Neighbourhood, start: Vector, size: Size, radius: float, emphasis: Any = None
    ) -> Found:
        emphasis = self.distance.emphasis if emphasis is None else emphasis
        truth = None if self.uniform else self.distance.image(Point.fixed(self.model))

        def linearise(vector: Vector) -> Linear | None:
            point, other = self.pair(near, vector)
            if point is None or other is None:
                return None
            power, slopes = size.power(point, other)
            ours, theirs = self.distance.image(point), truth or self.distance.image(other)
            residuals, jacobian = ours[0] - theirs[0], np.vstack([ours[1], -theirs[1]])
            if not (power > 0 and np.isfinite(jacobian).all() and np.isfinite(residuals).all()):
                return None
            firm = _FIRMNESS / size.r
            miss = firm * (math.log(power) - size.r * math.log(radius))
            return Linear(
                residuals * emphasis, jacobian * emphasis, miss, firm * slopes / power, firm
            )

        small, steps = self._small(near), 160 if self.uniform else 80
        vector = descend(linearise, start, np.where(small, abs(start[small]).max(), 1), steps)
        if (here := linearise(vector)) is None:
            return Found(near, vector, radius, np.inf)
        return Found(near, vector, radius * math.exp(here.miss / _FIRMNESS), here.length)

    def scattered(self, size: Size, radius: float, spread: float) -> list[Found]:
        """Minima from random starts. The spare atoms visit each atom of G, and then scatter."""
        k0, spare, found = self.model.k, self.k - self.model.k, []
        for start in range(max(self.starts, 2 * k0 if spare else 0)):
            crowded = start < 2 * k0 or start % 2
            hosts = (
                np.full(spare, start // 2 % k0) if crowded else self.rng.integers(k0, size=spare)
            )
            near = Neighbourhood(self.model, np.r_[np.arange(k0), hosts], self.floor, self.reach)
            small = self._small(near)
            vector = self.rng.normal(size=len(small)) * np.where(small, spread, 0.7)
            found.append(self.minimise(near, vector, size, radius))
        return [one for one in found if one.length < np.inf]

    def ladder(self, size: Size) -> list[list[Found]]:
        """The minima at each size that float64 resolves, best first. The first is always kept."""
        radius = _FIRST * self.reach
        paths = [[found] for found in self.scattered(size, radius, radius)]
        if not paths:
            raise ValueError("No measure near G lies in the domain. Is an atom on its edge?")
        rungs = [sorted((path[-1] for path in paths), key=_length)]
        while len(rungs) < _RUNGS and self.resolves(rungs[-1][0]):
            radius /= 2
            for path in paths:
                path.append(self.minimise(path[-1].near, self._predicted(path), size, radius))
            rung = sorted((path[-1] for path in paths), key=_length)
            if not self.resolves(rung[0]):
                break
            rungs.append(rung)
            # A path that falls steeply may overtake later.
            paths.sort(key=lambda path: math.log(path[-1].length) - 2 * slope(*path[-2:]))
            paths = [path for path in paths if path[-1].length < np.inf][:_SURVIVORS]
        return rungs

    def resolves(self, found: Found) -> bool:
        return _UNRESOLVED + self.blur * found.size < found.length < np.inf

    def _small(self, near: Neighbourhood) -> np.ndarray:
        return np.tile(near.small, 1 + self.uniform)

    def _predicted(self, path: list[Found]) -> Vector:
        """Each small entry goes on shrinking as it last did, or else halves."""
        last, ratios = path[-1].vector, 0.5
        if len(path) > 1:
            ratios = last / np.where(path[-2].vector == 0, np.inf, path[-2].vector)
            ratios = np.where((ratios > 0) & (ratios < 0.9), ratios, 0.5)
        return np.where(self._small(path[-1].near), ratios * last, last)


def slope(larger: Found, smaller: Found) -> float:
    if smaller.length == np.inf or smaller.size >= larger.size:
        return 0.0
    return math.log(larger.length / smaller.length) / math.log(larger.size / smaller.size)


def exponent_of(rungs: list[list[Found]]) -> float:
    """The power of the size in the least distance. It is infinite if that is lost in rounding."""
    return slope(rungs[-2][0], rungs[-1][0]) if len(rungs) > 1 else math.inf


def read_k(k: Any, model: Model) -> int:
    if k is not None and as_count(k, "k") < model.k:
        raise ValueError(f"k is {k}, but G has {model.k} atoms. It must be at least that.")
    return model.k if k is None else int(k)


def _length(found: Found) -> float:
    return found.length
