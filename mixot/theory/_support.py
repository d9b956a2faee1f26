"""The geometry of a measure's support: covering numbers, and the HDP paper's sparsity."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from mixot.measure import MixingMeasure
from mixot.theory._coordinates import Atoms, Coordinates, Weights, read_measure
from mixot.transport._arguments import as_positive

MAX_POINTS = 4096


@dataclasses.dataclass(frozen=True, repr=False)
class Sparsity:
    """Coverings of the support by balls that lie apart, from coarse to fine (Definition 2.1).

    Attributes:
        counts: K(ε), the number of balls at each of the `radii`.
        gauges: g(ε), the least mass of a ball.
        separations: The least gap between two balls, over their radius: the paper's c₂.
        kind: Whether K is nearer a power of 1 / ε, `"ordinary"`, or of log(1 / ε), `"supersparse"`.
            It is `"finite"` if there are too few scales to tell.
        gamma: (γ₀, γ₁), those powers in K and in 1 / g, over the finer half of the scales.
    """

    radii: Float[np.ndarray, " scales"]
    counts: Int[np.ndarray, " scales"]
    gauges: Float[np.ndarray, " scales"]
    separations: Float[np.ndarray, " scales"]
    kind: Literal["finite", "supersparse", "ordinary"]
    gamma: tuple[float, float]

    def __repr__(self) -> str:
        powers = f"γ₀ = {self.gamma[0]:.2f} and γ₁ = {self.gamma[1]:.2f}"
        return f"Sparsity: {self.kind}, with {powers} over {len(self.radii)} scales."


def covering_number(G: MixingMeasure, radius: float) -> int:
    """The closed balls of this radius that cover the support, in the domain's metric.

    On the line it is the least number. Elsewhere it is a greedy cover by balls on the atoms, whose
    count lies between the least numbers for this radius and for half of it.
    """
    radius, (coordinates, _, atoms) = float(as_positive(radius, "radius")), _read_support(G)
    points, count = atoms @ coordinates.embedding, 0
    if points.shape[1] == 1 and not coordinates.periods.any():
        points, first = np.sort(points[:, 0]), 0
        while first < len(points):
            first, count = np.searchsorted(points, points[first] + 2 * radius, "right"), count + 1
        return count
    nearest = np.full(len(atoms), np.inf)
    while nearest.max() > radius:
        nearest = np.minimum(nearest, _distances(coordinates, atoms[[nearest.argmax()]], atoms)[0])
        count += 1
    return count


def sparsity(G: MixingMeasure) -> Sparsity:
    """How the support thins out, as far as G resolves it. Its clusters are single linkage's."""
    from scipy.cluster.hierarchy import fcluster, linkage

    coordinates, weights, atoms = _read_support(G)
    if len(atoms) > MAX_POINTS:
        raise ValueError(f"G has {len(atoms)} atoms, and the limit is {MAX_POINTS}.")
    distances = _distances(coordinates, atoms, atoms)
    diameter, scales = distances.max(), {}
    if diameter:
        tree = linkage(distances[np.triu_indices(len(atoms), 1)], "single")
        heights = tree[tree[:, 2] > 0, 2]
        # One cut to an octave, placed off the gaps of a dyadic set.
        for height in 0.9 * 2.0 ** np.unique(np.ceil(np.log2(heights / heights.max() / 0.9))):
            labels = fcluster(tree, height * heights.max(), "distance") - 1
            scales[labels.max() + 1] = _cover(coordinates, weights, atoms, labels)
    table = [(count, *row) for count, row in sorted(scales.items()) if count > 1 and row[2] > 0]
    counts, radii, gauges, separations = np.reshape(table, (-1, 4)).T
    arrays = radii, counts.astype(int), gauges, separations
    if len(radii) < 4:
        return Sparsity(*arrays, "finite", (0.0, 0.0))

    depth, logs = np.log(diameter / radii), np.log([counts, 1 / gauges]).T
    scores = {"ordinary": depth, "supersparse": np.log(depth)}
    kind = max(scores, key=lambda kind: np.corrcoef(scores[kind], logs[:, 0])[0, 1])
    finer = slice(len(radii) // 2 - 1, None)
    powers = np.polyfit(scores[kind][finer], logs[finer], 1)[0]
    return Sparsity(*arrays, kind, (float(powers[0]), float(powers[1])))  # pyright: ignore


def _read_support(G: MixingMeasure) -> tuple[Coordinates, Weights, Atoms]:
    coordinates, weights, atoms = read_measure(G)
    return coordinates, weights[weights > 0], atoms[weights > 0]


def _distances(coordinates: Coordinates, atoms: Atoms, others: Atoms) -> np.ndarray:
    gaps = (coordinates.gaps(atom[None], others)[0] @ coordinates.embedding for atom in atoms)
    return np.array([np.linalg.norm(own, axis=-1) for own in gaps])


def _cover(
    coordinates: Coordinates, weights: Weights, atoms: Atoms, labels: np.ndarray
) -> tuple[float, float, float]:
    """The radius, gauge and separation of equal balls about the middles of the clusters."""
    centres, radius = [], 0.0
    for label in range(labels.max() + 1):
        members = atoms[labels == label]
        gaps = coordinates.gaps(members, members[:1])[:, 0]
        centres.append(members[0] + (gaps.min(0) + gaps.max(0)) / 2)
        radius = max(radius, _distances(coordinates, centres[-1][None], members).max())
    between = _distances(coordinates, np.array(centres), np.array(centres))
    nearest = between.min(initial=np.inf, where=~np.eye(len(between), dtype=bool))
    if not radius or nearest == np.inf:
        return 0.0, 0.0, 0.0
    # The clusters of a truncated set are too small, so balls grow until they are a diameter apart.
    radius = max(radius, nearest / 4)
    return radius, np.bincount(labels, weights).min(), nearest / radius - 2
