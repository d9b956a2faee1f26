"""How many draws from one atom a mixture of products needs."""

import dataclasses
from typing import Any

from mixot.kernels import Kernel, Product
from mixot.measure import MixingMeasure
from mixot.theory._derivatives import Derivatives
from mixot.theory._independence import decide, obstacle
from mixot.theory._model import Model, read_model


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
    model = read_model(kernel.kernel if isinstance(kernel, Product) else kernel, G, known)
    if reason := obstacle(model.k, len(model.coordinates.own), 1):
        raise ValueError(reason)
    apart = decide(Derivatives.of(model, 0))
    k = min(model.k, 2) if apart.holds and apart.resolved else model.k
    return Repeats(first_order_length(model), 2 * k - 1, 2 * k)


def first_order_length(model: Model) -> int | None:
    # Polynomials of degree 2k - 1 tell any k points and their tangents apart.
    for length in range(1, 2 * model.k):
        if decide(Derivatives.of(model.in_groups(length if length > 1 else None), 1)).holds:
            return length
    return None
