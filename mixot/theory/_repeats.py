"""How many draws from one atom a mixture of products needs."""

import dataclasses
import functools
from typing import Any

import numpy as np

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._components import Logs, Ratios
from mixot.theory._coordinates import Atoms
from mixot.theory._derivatives import Derivatives
from mixot.theory._independence import decide, obstacle
from mixot.theory._model import Model, read_model

_GROUPS = 2048


@dataclasses.dataclass(frozen=True)
class Repeats:
    """Numbers N of draws in each group.

    Attributes:
        least: The survey's n₁: the least N at which first-order independence holds, so that G is
            identified among its neighbours and estimated at the usual rate. None if the kernel
            itself is singular at an atom, which no N cures.
        identifying: An N from which no other measure of k atoms has G's law (Theorems 4.1, 4.3).
        determining: One from which no measure of any order has it (Theorems 4.2, 4.3).
    """

    least: int | None
    identifying: int
    determining: int


def least_repeats(kernel: Kernel, G: MixingMeasure, *, known: Any = None) -> Repeats:
    """The repeats that identify G, when each group is N independent draws from one atom."""
    model = read_model(kernel, G, known)
    if reason := obstacle(model.k, len(model.coordinates.own), 1):
        raise ValueError(reason)
    apart = decide(Derivatives.of(model, 0))
    k = min(model.k, 2) if apart.holds and apart.resolved else model.k
    return Repeats(first_order_length(model), 2 * k - 1, 2 * k)


def first_order_length(model: Model) -> int | None:
    if decide(Derivatives.of(model, 1)).holds:
        return 1
    # Polynomials of degree 2k - 1 tell any k points and their tangents apart.
    for length in range(2, 2 * model.k):
        expand = functools.partial(_of_products, model, _groups(model, length))
        if decide(Derivatives.of(model, 1, expand)).holds:
            return length
    return None


def _groups(model: Model, length: int) -> np.ndarray:
    """Tuples of sites: draws from one component, of which a random share repeat a single site.

    The repeats reach outcomes, such as all successes, that the components seldom give.
    """
    rng, masses = np.random.default_rng(0), model.masses(model.atoms)
    count = max(_GROUPS // model.k, 8 * (1 + len(model.coordinates.own)))

    def draws(mass: np.ndarray, *shape: int) -> np.ndarray:
        return rng.choice(len(mass), shape, p=mass / mass.sum())

    groups = np.vstack([draws(mass, count, length) for mass in masses])
    repeats = rng.random(groups.shape) < rng.uniform(-1, 1, (len(groups), 1))
    return np.where(repeats, draws(np.sqrt(masses.sum(0)), len(groups), 1), groups)


def _of_products(model: Model, groups: np.ndarray, atoms: Atoms, order: int) -> tuple[Logs, Ratios]:
    """To first order, where the scores of the draws add. Every group gets the same weight."""
    logs, ratios = (a[..., groups].sum(-1) for a in model.expand(atoms, order))
    ratios[:, 0] = 1
    return logs - np.logaddexp.reduce(logs), ratios
