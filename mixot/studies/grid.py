"""The cells of a study, and what each has yielded."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mixot._arguments import as_size

Label = str | int | float | bool | None
Factors = dict[str, dict[Label, Any]]

CONVERGED = "converged"
# The experiment's arguments, the columns that frames and tables add, and the options beside labels.
RESERVED = (
    *("key", "n", "replicate", "mean", "standard_error", "deviation", "replicates", "failed"),
    *("keep_failed", "ax", "slope"),
)
MAX_CELLS = 100_000


class Cell(NamedTuple):
    """A sample size, and each factor's name and label."""

    n: int
    labels: tuple[tuple[str, Label], ...]

    @property
    def identity(self) -> tuple:
        """The same whatever the order of the factors."""
        return self.n, frozenset(self.labels)

    def __str__(self) -> str:
        return ", ".join(f"{name}={label!r}" for name, label in (("n", self.n), *self.labels))


class Outcomes(NamedTuple):
    """Some replicates of one cell: their numbers, and the values of each result."""

    replicates: np.ndarray
    values: dict[str, np.ndarray]

    @staticmethod
    def join(parts: list["Outcomes"], count: float = np.inf) -> "Outcomes":
        """The replicates below `count`, in order and once each."""
        numbers, first = np.unique(np.concatenate([p.replicates for p in parts]), return_index=True)
        kept = first[numbers < count]
        values = {n: np.concatenate([p.values[n] for p in parts])[kept] for n in parts[0].values}
        return Outcomes(numbers[numbers < count], values)

    def failed(self, *names: str) -> np.ndarray:
        """Which did not converge, or have no finite value for one of these results."""
        sound = self.values.get(CONVERGED, np.ones(len(self.replicates))) > 0
        for name in names:
            sound &= np.isfinite(self.values[name])
        return ~sound


def missing_spans(parts: list[Outcomes], count: int) -> list[tuple[int, int]]:
    """The runs of replicates below `count` that no part has."""
    missing = np.ones(count, bool)
    for part in parts:
        missing[part.replicates[part.replicates < count]] = False
    changes = np.flatnonzero(np.diff(missing, prepend=False, append=False))
    return [(start, stop) for start, stop in changes.reshape(-1, 2).tolist()]


def read_sizes(sizes: Any) -> list[int]:
    """Whole numbers, which may be written as floats such as 1e5."""
    if isinstance(sizes, str) or not np.iterable(sizes):
        raise TypeError(f"sizes must be a list of sample sizes such as [100, 1000], not {sizes!r}.")
    counts = [as_size(size, "Each of sizes") for size in sizes]
    if not counts or len(set(counts)) < len(counts):
        raise ValueError(f"sizes must hold at least one size, and each once, not {counts}.")
    return counts


def read_factors(factors: Any) -> Factors:
    """Each factor's values by label. In a list, each value is its own label."""
    if not isinstance(factors, Mapping | None):
        raise TypeError(f"factors must be a dict such as {{'k': [2, 3]}}, not {factors!r}.")
    read: Factors = {}
    for name, levels in (factors or {}).items():
        if not isinstance(name, str) or name in (*RESERVED, CONVERGED):
            raise ValueError(f"A factor cannot be named {name!r}. Taken: {', '.join(RESERVED)}.")
        if isinstance(levels, str) or not np.iterable(levels):
            raise TypeError(
                f"factors[{name!r}] must be {{label: value}} or a list, not {levels!r}."
            )
        if isinstance(levels, Mapping):
            pairs = [(_label(label, name), value) for label, value in levels.items()]
        else:
            pairs = [(label, label) for label in (_label(value, name) for value in levels)]
        read[name] = dict(pairs)
        if not pairs or len(read[name]) < len(pairs):
            raise ValueError(f"factors[{name!r}] must have at least one label, and each once.")
    return read


def _label(value: Any, factor: str) -> Label:
    label = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(label, Label) or label != label:
        raise TypeError(
            f"The labels of factors[{factor!r}] must be text or numbers, not {value!r}. "
            "Give the factor as {label: value}."
        )
    return label


def cells_of(sizes: list[int], factors: Factors) -> list[Cell]:
    count = np.prod([len(sizes), *map(len, factors.values())], dtype=float)
    if count > MAX_CELLS:
        raise ValueError(f"The grid has {count:.0f} cells, and the limit is {MAX_CELLS}.")
    combinations: Any = itertools.product(*factors.values(), sizes)
    return [Cell(n, tuple(zip(factors, labels, strict=True))) for *labels, n in combinations]
