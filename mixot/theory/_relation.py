"""A linear relation among a kernel's derivatives."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_POWERS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Term(NamedTuple):
    """A derivative of f at an atom of G.

    Attributes:
        atom: Its slot in G, or None for the mixture's derivative in what the atoms share.
        derivative: The parameter of each differentiation, such as `("mean", "mean")`.
    """

    atom: int | None
    derivative: tuple[str, ...]

    def __str__(self) -> str:
        function = "p" if self.atom is None else f"f({self.atom})"
        if not self.derivative:
            return function
        counts = collections.Counter(self.derivative).items()
        below = "".join(f"∂{name}{_power(count)}" for name, count in counts)
        return f"∂{_power(len(self.derivative))}{function}/{below}"


@dataclasses.dataclass(frozen=True)
class Relation:
    """Σ coefficient × term = 0 at every x. The first term is the highest, with coefficient one."""

    coefficients: dict[Term, float]

    def __repr__(self) -> str:
        def signed(term: Term, value: float) -> str:
            size = f"{abs(value):.4g} "
            return f"{'−' if value < 0 else '+'} {'' if size == '1 ' else size}{term}"

        return " ".join(signed(*item) for item in self.coefficients.items())[2:] + " = 0"


def reduced(null: Float[np.ndarray, "d m"], noise: float) -> Float[np.ndarray, "d m"]:
    """The same span in rows that each end in a one, in a column that the others do not use."""
    rows, ends = null.copy(), []
    for column in reversed(range(rows.shape[1])):
        rest = rows[len(ends) :]
        if len(rest) and abs(rest[:, column]).max() > noise:
            pivot = len(ends) + abs(rest[:, column]).argmax()
            rows[[len(ends), pivot]] = rows[[pivot, len(ends)]]
            row = rows[len(ends)] / rows[len(ends), column]
            rows -= np.outer(rows[:, column], row)
            rows[len(ends)] = row
            ends.append(column)
    rows = rows[: len(ends)]
    kept = abs(rows) > noise * np.minimum(abs(rows).max(1, keepdims=True), 1 / (2 * noise))
    return np.where(kept & (np.arange(rows.shape[1]) <= np.c_[ends]), rows, 0)[::-1]


def _power(count: int) -> str:
    return str(count).translate(_POWERS) if count > 1 else ""
