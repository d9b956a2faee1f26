"""A kernel at a measure, laid out on the host for every instrument."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mixot._arrays import is_concrete
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.theory._components import Components, Known, Logs, Ratios
from mixot.theory._coordinates import (
    Atoms,
    Coordinates,
    Weights,
    check_single,
    read_measure,
    support_of,
)
from mixot.theory._sites import Sites, choose_sites

MAX_ATOMS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A measure, and the sites on which its components are compared.

    Attributes:
        slots: Where each atom stood in the user's measure.
        held: The directions in which each atom is not free to move.
        rounding: The relative error of the atoms as they were given.
    """

    components: Components
    sites: Sites
    weights: Weights
    atoms: Atoms
    slots: Int[np.ndarray, " k"]
    held: Bool[np.ndarray, "k q"]
    rounding: float

    @property
    def coordinates(self) -> Coordinates:
        return self.components.coordinates

    @property
    def k(self) -> int:
        return len(self.weights)

    def expand(self, atoms: Atoms, order: int) -> tuple[Logs, Ratios]:
        """Each atom's log mass at the sites, and D^α f / f there."""
        x, known, log_weights, _ = self.sites
        logs, ratios = self.components.expand(atoms, x, known, order)
        logs = logs + log_weights
        return logs, np.where((logs < -700)[:, None], 0, ratios)

    def masses(self, atoms: Atoms) -> Float[np.ndarray, "k n"]:
        return np.exp(self.expand(atoms, 0)[0])

    @functools.cached_property
    def units(self) -> Float[np.ndarray, "k q"]:
        """The move along each direction that carries one unit of a component's own information."""
        logs, ratios = self.expand(self.atoms, 1)
        sizes = np.linalg.norm(np.exp(logs / 2)[:, None] * ratios[:, 1:], axis=-1)
        return 1 / np.where(sizes > 0, sizes, 1)

    @functools.cached_property
    def separation(self) -> float:
        """The least distance between two atoms, in their `units`."""
        gaps = self.coordinates.gaps(self.atoms, self.atoms)[..., self.coordinates.own]
        distances = np.linalg.norm(gaps / self.units, axis=-1)
        return distances.min(initial=np.inf, where=distances > 0)

    def at(self, weights: Weights, atoms: Atoms, among: Any = slice(None)) -> "Model":
        """Another measure on the same sites, whose atoms take the places of those `among`."""
        changes = {"slots": self.slots[among], "held": self.held[among]}
        return dataclasses.replace(self, weights=weights, atoms=atoms, **changes)

    def distinct(self) -> "Model":
        """Without empty atoms, and with those that coincide as one."""
        slots, weights = support_of(self.coordinates, self.weights, self.atoms)
        return self.at(weights, self.atoms[slots], slots)


def read_mixture(kernel: Kernel, G: MixingMeasure) -> Mixture:
    check_single(G=G)
    mixture = Mixture(kernel, G)
    if not is_concrete(kernel):
        raise TypeError("kernel is traced, and this runs on the host. Call it outside jit.")
    if not kernel.has_density:
        kernel.lacks("a density, whose derivatives the theory is about")
    if (order := np.count_nonzero(G.weights)) > MAX_ATOMS:
        raise ValueError(f"G has {order} atoms, and the limit is {MAX_ATOMS}.")
    return mixture


def read_design(mixture: Mixture, known: Any) -> Known:
    """Known values as `fit` takes them: one for all rows, or one for each."""
    values = known.values() if isinstance(known, Mapping) else ()
    rows = max((len(value) for value in values if np.ndim(value)), default=1)
    return {name: np.asarray(value) for name, value in mixture._read_known(known, (rows,)).items()}


def model_of(mixture: Mixture, design: Known, least: int = 0, empty: bool = False) -> Model:
    """Every slot of the measure if `empty`, and otherwise its distinct atoms."""
    coordinates, weights, atoms = read_measure(mixture.measure)
    slots = np.arange(len(weights))
    if not empty:
        slots, weights = support_of(coordinates, weights, atoms)
    components = Components(mixture.kernel, coordinates, mixture.row_shape)
    least = max(least, 4 * len(slots) * (1 + len(coordinates.own)))
    sites = choose_sites(components, atoms[slots], design, least)
    rounding = max(float(np.finfo(a.dtype).eps) for a in jax.tree.leaves(mixture.measure.atoms))
    held = np.zeros((len(slots), len(coordinates.own)), bool)
    return Model(components, sites, weights, atoms[slots], slots, held, rounding)


def read_model(kernel: Kernel, G: MixingMeasure, known: Any, **options: Any) -> Model:
    mixture = read_mixture(kernel, G)
    return model_of(mixture, read_design(mixture, known), **options)


def read_pair(
    kernel: Kernel, G: MixingMeasure, H: MixingMeasure, known: Any
) -> tuple[Model, Model]:
    """Two measures on the same sites."""
    check_single(G=G, H=H)
    first, second = (read_model(kernel, measure, known) for measure in (G, H))
    design = read_design(Mixture(kernel, G), known)
    sites = choose_sites(first.components, np.vstack([first.atoms, second.atoms]), design, 0)
    return dataclasses.replace(first, sites=sites), dataclasses.replace(second, sites=sites)
