"""A kernel at a measure, laid out on the host for every instrument."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mixot._arrays import as_numbers, is_concrete
from mixot.kernels import Kernel, Product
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
from mixot.theory._products import Products
from mixot.theory._sites import DRAWS, Sites, choose_sites

MAX_ATOMS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A measure, and the sites on which its components are compared.

    Attributes:
        slots: Where each atom stood in the user's measure.
        held: The directions in which each atom is not free to move.
        rounding: The relative error of the atoms as they were given.
        products: For a mixture of products, the groups of sites, which then take their place.
    """

    components: Components
    sites: Sites
    weights: Weights
    atoms: Atoms
    slots: Int[np.ndarray, " k"]
    held: Bool[np.ndarray, "k q"]
    rounding: float
    products: Products | None = None

    @property
    def coordinates(self) -> Coordinates:
        return self.components.coordinates

    @property
    def sampled(self) -> bool:
        return self.sites.sampled or self.products is not None

    @property
    def k(self) -> int:
        return len(self.weights)

    def expand(self, atoms: Atoms, order: int) -> tuple[Logs, Ratios]:
        """Each atom's log mass at the sites, and D^α f / f there."""
        x, known, log_weights, _ = self.sites
        logs, ratios = self.components.expand(atoms, x, known, order)
        logs = logs + log_weights
        ratios = np.where((logs < -700)[:, None], 0, ratios)
        if self.products is None:
            return logs, ratios
        return self.products.of(logs, ratios, len(self.coordinates.own), order)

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

    def in_groups(self, sizes: Any, count: int = DRAWS) -> "Model":
        """The mixture of products, for groups of these sizes. None stands for single rows."""
        single = dataclasses.replace(self, products=None)
        if sizes is None:
            return single
        products = Products.draw(single.masses(self.atoms), np.ravel(sizes), count)
        return dataclasses.replace(self, products=products)

    def distinct(self) -> "Model":
        """Without empty atoms, and with those that coincide as one."""
        slots, weights = support_of(self.coordinates, self.weights, self.atoms)
        return self.at(weights, self.atoms[slots], slots)


def read_sizes(kernel: Kernel, sizes: Any) -> tuple[Kernel, np.ndarray | None]:
    """The kernel of single rows, and the sizes of a `Product`'s groups."""
    if isinstance(kernel, Product) and sizes is not None:
        sizes = as_numbers(sizes, "sizes").ravel()
        if not (sizes.size and np.all((sizes >= 1) & (sizes < 2**31) & (sizes % 1 == 0))):
            raise ValueError("sizes must be a positive whole number, or one for each group.")
        return kernel.kernel, sizes.astype(int)
    if sizes is not None:
        raise ValueError("sizes= is for kernels.Product.")
    return kernel, None


def read_mixture(kernel: Kernel, G: MixingMeasure) -> Mixture:
    check_single(G=G)
    if getattr(kernel, "takes_groups", False):
        remedy = "Give a Product's sizes= where that is taken, or else the kernel of single rows"
        raise ValueError(f"{kernel.name} is a kernel of groups. {remedy}.")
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


def read_model(
    kernel: Kernel,
    G: MixingMeasure,
    known: Any,
    sizes: Any = None,
    least: int = 0,
    empty: bool = False,
) -> Model:
    kernel, sizes = read_sizes(kernel, sizes)
    mixture = read_mixture(kernel, G)
    model = model_of(mixture, read_design(mixture, known), least, empty)
    return model.in_groups(sizes, max(least, DRAWS))


def read_pair(
    kernel: Kernel, G: MixingMeasure, H: MixingMeasure, known: Any
) -> tuple[Model, Model]:
    """Two measures on the same sites."""
    check_single(G=G, H=H)
    first, second = (read_model(kernel, measure, known) for measure in (G, H))
    design = read_design(Mixture(kernel, G), known)
    sites = choose_sites(first.components, np.vstack([first.atoms, second.atoms]), design, 0)
    return dataclasses.replace(first, sites=sites), dataclasses.replace(second, sites=sites)
