"""Inverse bounds, W_r^r ≲ a distance between laws, by a search for the worst perturbation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._distances import read_distance
from mixot.theory._model import read_model
from mixot.theory._search import Found, Search, exponent_of, read_k
from mixot.theory._sizes import Size, transport
from mixot.transport._arguments import as_order


@dataclasses.dataclass(frozen=True, repr=False)
class InverseBound:
    """What a search found. It is evidence, not proof: a worse perturbation may exist.

    Attributes:
        exponent: The power s at which the least distance falls, as W_r^s. It is infinite if
            another measure has the same law, to rounding.
        constant: distance / W_r^r between `worst` and `reference`, the least that was found so
            close to G. Unless the bound `holds`, it goes on to zero.
        reference: G, or in a uniform bound the other measure of the worst pair.
        radii: W_r along the path that gave the exponent.
        distances: The distance along that path.
    """

    r: float
    exponent: float
    constant: float
    worst: MixingMeasure
    reference: MixingMeasure
    radii: Float[np.ndarray, " rungs"]
    distances: Float[np.ndarray, " rungs"]

    @property
    def holds(self) -> bool:
        return self.exponent < self.r + 0.25

    def __repr__(self) -> str:
        W = f"W_{self.r:g}"
        finding = f"distance ≥ {self.constant:.3g} {W}^{self.r:g} near G"
        if self.exponent == math.inf:
            finding = "another measure near G is at no distance from it"
        elif not self.holds:
            finding = f"no bound by {W}^{self.r:g}: the distance falls as {W}^{self.exponent:.2f}"
        return f"InverseBound: {finding}. A numerical search is evidence, not proof."


def inverse_bound(
    kernel: Kernel,
    G: MixingMeasure,
    k: int | None = None,
    *,
    r: float | None = None,
    distance: str | Callable[[Atom], Array] = "hellinger",
    uniform: bool = False,
    min_weight: float | None = None,
    known: Any = None,
    sizes: Any = None,
    starts: int = 8,
) -> InverseBound:
    """Minimise distance(H, G) / W_r^r(H, G) over the measures H of k atoms, as they near G.

    Args:
        k: By default G's own order.
        r: By default what strong identifiability gives: 1 for an exact fit, 2 with spare atoms,
            and 2(k - k₀) + 1 for a uniform bound.
        distance: `"hellinger"`, `"total_variation"`, `"kolmogorov_smirnov"`, or `"moments"` up to
            degree 2k - 1. Or a class Φ: a function that gives every φ(θ) at an atom, for the
            distance sup |H φ - G φ|.
        uniform: Let both measures move, as in the local bound behind minimax rates.
        min_weight: The least weight in H. By default a tenth of the most that G allows.
        known, sizes: As for `independence`.
        starts: The random starts of the search.
    """
    model = read_model(kernel, G, known, sizes)
    k = read_k(k, model)
    usual = 2 * (k - model.k) + 1 if uniform else 1 + (k > model.k)
    r = as_order(usual if r is None else r, finite=True)
    search = Search.of(model, read_distance(distance, model, k), k, min_weight, uniform, starts)
    # In the domain's metric, the units of one parameter could hide another at every size tried.
    rungs, size = search.ladder(transport(model, r, standardised=True)), transport(model, r)
    path = [search.points(rung[0]) for rung in rungs]
    radii = np.array([size.between(*pair) for pair in path])
    distances = np.array([search.distance.between(*pair) for pair in path])

    last = max([0] + [j for j, rung in enumerate(rungs) if rung[0].length > 1e-10])
    rivals = [search.minimise(one.near, one.vector, size, radii[last]) for one in rungs[last]]
    rivals += search.scattered(size, radii[last], rungs[last][0].size)
    rivals = sorted(rivals, key=lambda one: _ratio(search, one, size))
    if search.distance.norm != 2:
        rivals = [_in_own_norm(search, one, size, radii[last]) for one in rivals[:3]]
    worst = min(rivals, key=lambda one: _ratio(search, one, size))
    perturbed, reference = (model.coordinates.measure(*point[:2]) for point in search.points(worst))
    ratio = _ratio(search, worst, size)
    return InverseBound(r, exponent_of(rungs), ratio, perturbed, reference, radii, distances)


def _ratio(search: Search, found: Found, size: Size) -> float:
    if found.length == np.inf:
        return np.inf
    pair = search.points(found)
    return search.distance.between(*pair) / size.power(*pair)[0]


def _in_own_norm(search: Search, found: Found, size: Size, radius: float) -> Found:
    """Least squares, reweighted towards a sum of sizes or, by Lawson's rule, the largest."""
    distance, tried, squares = search.distance, [found], 1.0
    for _ in range(20):
        ours, theirs = (distance.image(point)[0] for point in search.points(tried[-1]))
        residuals = abs(ours - theirs)
        if not search.resolves(tried[-1]):
            break
        if distance.norm == 1:
            squares = 1 / (residuals + 1e-3 * found.length / distance.emphasis**2)
        else:
            squares = squares * (residuals / residuals.max() + 1e-6)
        emphasis = np.sqrt(squares)
        emphasis *= found.length / np.linalg.norm(emphasis * residuals)
        tried.append(search.minimise(found.near, tried[-1].vector, size, radius, emphasis))
    return min(tried, key=lambda one: _ratio(search, one, size))
