"""Strong identifiability: whether a kernel's derivatives at G's atoms are linearly independent.

A singular value near zero has two causes. Either a relation holds, or many overlapping components
leave less than float64 can resolve. A relation shows itself: it involves one atom alone, or it
vanishes when the atoms move a little, or the singular values fall off a cliff.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._coordinates import Atoms, coordinates_of
from mixot.theory._derivatives import Derivatives, Matrix
from mixot.theory._model import Model, model_of, read_design, read_mixture, read_sizes
from mixot.theory._relation import Relation
from mixot.theory._sites import DRAWS
from mixot.transport._arguments import as_count

# The singular values that rounding in float64 can account for.
NOISE = 2e-13
MAX_ORDER, MAX_FUNCTIONS, _MAX_TENSOR = 6, 2000, 4096


@dataclasses.dataclass(frozen=True)
class Independence:
    """Whether the derivatives up to `order` are linearly independent.

    Attributes:
        margin: The least singular value of those functions, each of unit length in L²(1 / p̄),
            where p̄ is the mean of the components. It is one if they are orthogonal.
        relations: If it fails, the relations of the lowest order among the fewest atoms.
        resolved: False if no relation was found, but the margin is lost in float64's rounding.
        differentiable: False if it fails because f has a kink, or a support that moves with θ.
    """

    holds: bool
    order: int
    margin: float
    relations: tuple[Relation, ...] = ()
    resolved: bool = True
    differentiable: bool = True

    @property
    def relation(self) -> Relation | None:
        return self.relations[0] if self.relations else None

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        start = f"Independence at order {self.order}"
        if not self.differentiable:
            return f"{start} fails: the density is not that often differentiable in θ."
        if not self.holds:
            return "\n  ".join([f"{start} fails:", *map(repr, self.relations)])
        if not self.resolved:
            return f"{start} shows no relation, but its margin is below what float64 resolves."
        return f"{start} holds, with a margin of {self.margin:.2g}."


def independence(
    kernel: Kernel, G: MixingMeasure, order: int = 1, *, known: Any = None, sizes: Any = None
) -> Independence:
    """Whether f and its derivatives in θ, up to `order`, are linearly independent at G's atoms.

    Order 1 gives an exact fit the rate n^(-1/2) in W_1. Order 2 gives a fit with spare atoms, and a
    floor on its weights, the rate n^(-1/4) in W_2. A measure that is singular up to the rounding of
    its atoms fails.

    Args:
        G: One concrete measure. Empty atoms are left out, and those that coincide are one.
        order: From 0, which is plain identifiability, to 6.
        known: Known values as `fit` takes them: one for all rows, or those of a design.
        sizes: For a `Product`, the rows in a group: one number, or one for each group.
    """
    order, (kernel, sizes) = as_count(order, "order", least=0), read_sizes(kernel, sizes)
    if sizes is not None and order > 2:
        raise ValueError(f"order is {order}, and the limit for a Product is 2.")
    mixture = read_mixture(kernel, G)
    q = len(coordinates_of(mixture.measure.domain).own)
    k = int(np.count_nonzero(G.weights))
    if reason := obstacle(k, q, order):
        raise ValueError(reason)
    least = 4 * k * math.comb(q + order, q)
    model = model_of(mixture, read_design(mixture, known), least)
    return decide(Derivatives.of(model.in_groups(sizes, max(least, DRAWS)), order))


def obstacle(k: int, q: int, order: int) -> str | None:
    if order > MAX_ORDER:
        return f"order is {order}, and the limit is {MAX_ORDER}."
    if (count := k * math.comb(q + order, q)) > MAX_FUNCTIONS:
        return f"Order {order} has {count} derivatives here, and the limit is {MAX_FUNCTIONS}."
    if q**order > _MAX_TENSOR:
        most = int(math.log(_MAX_TENSOR, q))
        return f"With {q} parameters in an atom, the limit of order is {most}."
    return None


def decide(derivatives: Derivatives) -> Independence:
    model, order = derivatives.model, derivatives.order
    matrix, lengths = derivatives.at(model.atoms)
    rng = np.random.default_rng(0)
    slight = 0.003 * min(model.separation, 1) * model.units
    rounding = max(16 * model.rounding, 1e-12) * abs(model.atoms[:, model.coordinates.own])
    steps = 3 * [np.minimum(rounding, slight)] + [slight]
    *rounded, moved = (derivatives.at(_jittered(model, step, rng))[0] for step in steps)

    outcomes = functools.cache(lambda: _distinct_rows(matrix, rng))

    def vanishing(columns: np.ndarray) -> tuple[np.ndarray, int, bool]:
        """The singular values, how many may be zero, and whether by the atoms' rounding."""
        values = _spectrum(matrix[:, columns])
        highest = np.max([_spectrum(other[:, columns]) for other in rounded], 0)
        by_rounding = highest > np.maximum(2 * values, NOISE)
        return values, int(np.sum(by_rounding | (values < NOISE))), bool(by_rounding.any())

    def relations_in(columns: np.ndarray, alone: bool) -> list[Relation]:
        values, nullity, by_rounding = vanishing(columns)
        if not nullity:
            return []
        kept = values[:-nullity]
        special = _spectrum(moved[:, columns]) > np.maximum(10 * values, NOISE)
        # Crowding can cube a step between singular values, as two close atoms do.
        cliff = kept[-1] * np.min(kept[1:] / kept[:-1], initial=1) ** 3 > 100 * NOISE
        too_few = outcomes() < len(columns)
        if not (alone or by_rounding or special[-nullity:].any() or cliff or too_few):
            return []
        null = right_vectors(matrix[:, columns])[-nullity:]
        noise = 30 * max(values[-nullity], 1e-16) / kept[-1]
        noise = np.clip(noise, max(1e-9, 8 * model.rounding), 1e-3)
        return derivatives.relations(columns, null, lengths, noise)

    values, nullity, _ = vanishing(np.arange(len(lengths)))
    if not nullity:
        return Independence(True, order, float(values[-1]))
    for size, sets in _candidates(derivatives):
        if relations := [found for columns in sets for found in relations_in(columns, size == 1)]:
            # A true derivative of a density integrates to zero. Autodiff misses a jump's share.
            used = np.concatenate(sets)
            used = used[derivatives.degrees[used] > 0]
            integrals = np.exp(derivatives.log_mean / 2) @ matrix[:, used]
            if (abs(integrals) > (0.25 if model.sampled else 0.02)).any():
                return Independence(False, order, float(values[-1]), differentiable=False)
            return Independence(False, order, float(values[-1]), tuple(relations))
    return Independence(True, order, float(values[-1]), resolved=False)


def right_vectors(matrix: Matrix) -> np.ndarray:
    """All the right singular vectors, as rows, with the weakest last."""
    return np.linalg.svd(np.linalg.qr(matrix, "r"))[2]


def _spectrum(matrix: Matrix) -> np.ndarray:
    values = np.linalg.svd(matrix, compute_uv=False)
    return np.pad(values, (0, matrix.shape[1] - len(values)))


def _distinct_rows(matrix: Matrix, rng: np.random.Generator) -> int:
    """Up to a factor. Outcomes with the same sufficient statistics count once."""
    first, second = rng.normal(size=(2, matrix.shape[1])) @ matrix[matrix.any(1)].T
    angles: Any = np.sort(np.arctan(first / second))
    return 1 + int(np.sum(angles[1:] > angles[:-1] + 1e-10))


def _candidates(derivatives: Derivatives) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Sets of columns: order by order, those of each atom, of each pair, and of all."""
    k, owners, degrees = derivatives.model.k, derivatives.owners, derivatives.degrees
    for order in range(derivatives.order + 1):
        for size in range(1, min(k, 3)):
            groups = itertools.combinations(range(k), size)
            yield size, [np.flatnonzero(np.isin(owners, g) & (degrees <= order)) for g in groups]
        yield k, [np.flatnonzero(degrees <= order)]


def _jittered(model: Model, steps: np.ndarray, rng: np.random.Generator) -> Atoms:
    moves = steps * rng.normal(size=steps.shape)
    moves = np.where(model.coordinates.shared, moves[0], moves) @ model.coordinates.directions
    inside = model.coordinates.inside(model.atoms + moves)
    return model.atoms + moves * inside[:, None]
