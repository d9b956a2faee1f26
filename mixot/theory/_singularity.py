"""The singularity level of a measure, and the index that gives each parameter its own rate."""

import dataclasses
import math
from fractions import Fraction
from typing import Any

import numpy as np

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._derivatives import Derivatives
from mixot.theory._distances import hellinger
from mixot.theory._independence import decide, obstacle
from mixot.theory._model import Model, read_model
from mixot.theory._search import Search, exponent_of, read_k
from mixot.theory._sizes import field_error, mass_error


@dataclasses.dataclass(frozen=True, repr=False)
class Singularity:
    """How slowly the density changes near G.

    Attributes:
        index: For each field of an atom, the κ with h ≳ error^κ, so that its error falls as
            n^(-1/(2κ)). Under `"weights"`, that of the total weight near each atom of G.
        measured: The exponents before they were rounded, or None if `independence` settled them.
    """

    index: dict[str, float]
    measured: dict[str, float] | None

    @property
    def level(self) -> float:
        """The largest index less one: zero if G is regular, infinite if it is not identified."""
        return max(self.index.values()) - 1

    @property
    def slope(self) -> float:
        """Of log W_r against log n."""
        return -0.5 / (self.level + 1)

    @property
    def r(self) -> float:
        """The level plus one, or 1 if weight is slow to settle, which higher orders magnify."""
        return self.level + 1 if self.index.get("weights", 1) == 1 and self.slope else 1

    def __repr__(self) -> str:
        index = ", ".join(f"{name} {value:.3g}" for name, value in self.index.items())
        caveat = " A numerical search is evidence, not proof." * (self.measured is not None)
        return f"Singularity level {self.level:g}, index ({index}): {rate_in_words(self)}.{caveat}"


def singularity(
    kernel: Kernel,
    G: MixingMeasure,
    k: int | None = None,
    *,
    min_weight: float | None = None,
    known: Any = None,
    sizes: Any = None,
    starts: int = 8,
) -> Singularity:
    """The level and index of G among the measures of k atoms, with `inverse_bound`'s arguments."""
    model = read_model(kernel, G, known, sizes)
    if (k := read_k(k, model)) > model.k and min_weight == 0:
        raise ValueError("With spare atoms the index needs a positive min_weight.")
    return singularity_of(model, k, min_weight, starts)


def singularity_of(model: Model, k: int, min_weight: Any = None, starts: int = 8) -> Singularity:
    coordinates, order = model.coordinates, 1 + (k > model.k)
    fields = list(dict.fromkeys(np.array(coordinates.fields)[~model.held.all(0)].tolist()))
    weights = {"weights": mass_error(model)} if model.k > 1 else {}
    if not obstacle(model.k, len(coordinates.own), order) and decide(Derivatives.of(model, order)):
        own = np.array(coordinates.fields)[~coordinates.shared]
        index = dict.fromkeys(weights, 1.0) | {f: float(order if f in own else 1) for f in fields}
        return Singularity(index, None)
    search = Search.of(model, hellinger(model), k, min_weight, starts=starts)
    sizes = weights | {field: field_error(model, field) for field in fields}
    measured = {name: exponent_of(search.ladder(size)) for name, size in sizes.items()}
    return Singularity({name: _tidy(value) for name, value in measured.items()}, measured)


def rate_in_words(found: Singularity) -> str:
    if found.level == math.inf:
        return "G is not identified"
    return f"W_{found.r:g} falls as n^(-1/{2 * (found.level + 1):g})"


def _tidy(exponent: float) -> float:
    """Exponents are whole numbers, or for a parameter that follows another, simple fractions."""
    if exponent == math.inf:
        return exponent
    if exponent < 1 or abs(exponent - round(exponent)) < 0.07 * exponent:
        return float(max(round(exponent), 1))
    return float(Fraction(exponent).limit_denominator(3))
