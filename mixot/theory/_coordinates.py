"""Atoms as rows of float64 numbers, with names, and the directions in which they can move."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import is_concrete
from mixot.domains import Domain, Real
from mixot.measure import MixingMeasure, plain_domain
from mixot.theory._host import in_float64
from mixot.transport._arguments import check_measures

Atoms = Float[np.ndarray, "k size"]
Weights = Float[np.ndarray, " k"]

MAX_COORDINATES = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Coordinates:
    """An atom has `size` coordinates and q directions: in a simplex, the last entry balances.

    Attributes:
        entries: The linear map to the atom's arrays, laid end to end.
        embedding: The linear map to the space where the ground metric is Euclidean.
        directions: The change in the coordinates along each direction.
        own: The coordinate that each direction raises.
        names: Of the directions, such as `covariance[0,1]`.
        fields: The field of the atom that each direction moves.
    """

    domain: Domain
    entries: Float[np.ndarray, "size entries"]
    embedding: Float[np.ndarray, "size m"]
    directions: Float[np.ndarray, "q size"]
    own: Int[np.ndarray, " q"]
    periods: Float[np.ndarray, " size"]
    names: tuple[str, ...]
    fields: tuple[str, ...]

    @property
    def shared(self) -> Bool[np.ndarray, " q"]:
        return self.domain.marked("shared")[self.own]

    def read(self, atoms: Any) -> Atoms:
        """Atoms with one leading axis."""
        arrays = [_as_written(a).reshape(len(a), -1) for a in self.domain.split(atoms)]
        return np.hstack(arrays)[:, self.entries.argmax(1)]

    def arrays(self, atoms: Atoms) -> list[np.ndarray]:
        shapes = [part.shape for part in self.domain.parts]
        pieces = np.split(atoms @ self.entries, np.cumsum(list(map(math.prod, shapes)))[:-1], 1)
        return [a.reshape(len(a), *shape) for a, shape in zip(pieces, shapes, strict=True)]

    def measure(self, weights: Weights, atoms: Atoms) -> MixingMeasure:
        """In the caller's precision."""
        return MixingMeasure(weights, self.domain.join(self.arrays(atoms)), self.domain)

    def inside(self, atoms: Atoms) -> Bool[np.ndarray, " k"]:
        pairs = zip(self.domain.parts, self.arrays(atoms), strict=True)
        return np.all([part.contains(a).reshape(len(a), -1).all(1) for part, a in pairs], 0)

    def on_edge(self, atoms: Atoms) -> Bool[np.ndarray, "k q"]:
        """The directions that would take an atom out of its domain, one way or the other."""
        ends = [
            np.broadcast_arrays(*part.ends, np.zeros(part.size))[:2] for part in self.domain.parts
        ]
        lower, upper = np.hstack(ends)
        return ((atoms <= lower) | (atoms >= upper)) @ (self.directions.T != 0)

    def gaps(self, atoms: Atoms, others: Atoms) -> Float[np.ndarray, "k l size"]:
        """Every difference, with angles taken the short way round."""
        gaps = atoms[:, None] - others
        return gaps - self.periods * np.round(gaps / np.where(self.periods, self.periods, 1))


@functools.lru_cache(64)
def coordinates_of(domain: Domain) -> Coordinates:
    domain = domain.with_parts([part.constrainable() for part in domain.parts])
    if (size := sum(part.size for part in domain.parts)) > MAX_COORDINATES:
        raise ValueError(f"An atom has {size} parameters, and the limit is {MAX_COORDINATES}.")
    tables, embedding = in_float64(_linear_maps, domain, np.eye(size))
    directions, names, fields, periods = np.eye(size), [], [], []
    for path, part, table in zip(domain.paths, domain.parts, tables, strict=True):
        first, field = len(names), ".".join(map(str, path)) or "θ"
        for entry in table[first : first + part.size].argmax(1):
            index = ",".join(map(str, np.unravel_index(entry, part.shape))) if part.shape else ""
            names.append(f"{field}[{index}]" if index else field)
        fields += [field] * part.size
        periods += [part.period or 0.0] * part.size
        for simplex in part.simplices:
            directions[first + simplex, first + simplex[-1]] -= 1
    own = np.flatnonzero(directions.any(1))
    labels = (tuple(labels[i] for i in own) for labels in (names, fields))
    maps = np.hstack(tables), embedding, directions[own]
    return Coordinates(domain, *maps, own, np.array(periods), *labels)


def check_single(**measures: Any) -> None:
    check_measures(**measures)
    for name, measure in measures.items():
        if not is_concrete(measure):
            raise TypeError(f"{name} is traced, and this runs on the host. Call it outside jit.")
        if measure.batch_shape:
            raise ValueError(
                f"{name} is a batch of shape {measure.batch_shape}. Pick one: {name}[i]."
            )
        if not all(np.isfinite(leaf).all() for leaf in map(np.asarray, jax.tree.leaves(measure))):
            raise ValueError(f"{name} holds NaN, as the measure of a failed fit does.")


def read_measure(G: MixingMeasure) -> tuple[Coordinates, Weights, Atoms]:
    check_single(G=G)
    domain = G.domain
    if domain is None:
        plain = plain_domain(G.atoms)
        domain = plain.with_parts([Real(a.shape[1:]) for a in plain.split(G.atoms)])
    coordinates, weights = coordinates_of(domain), _as_written(G.weights)
    return coordinates, weights / weights.sum(), coordinates.read(G.atoms)


def support_of(coordinates: Coordinates, weights: Weights, atoms: Atoms) -> tuple[Any, Weights]:
    """The first slot of each distinct atom that has weight, and that atom's whole weight."""
    (live,) = weights.nonzero()
    first = live[(coordinates.gaps(atoms[live], atoms[live]) == 0).all(-1).argmax(1)]
    slots = np.unique(first)
    return slots, np.bincount(first, weights[live])[slots]


def _as_written(values: Any) -> np.ndarray:
    """float32 numbers as their shortest decimals, so that 2.3 and 3.3 are one apart again."""
    values = np.asarray(values)
    return (values.astype(str) if values.dtype == np.float32 else values).astype(np.float64)


def _linear_maps(domain: Domain, basis: Array) -> tuple[list[Array], Array]:
    atoms = jax.vmap(domain.unflatten)(basis)
    tables = [jnp.reshape(a, (len(basis), -1)) for a in domain.split(atoms)]
    return tables, jax.vmap(domain.embed)(atoms)
