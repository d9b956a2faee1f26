"""What `study` returns."""

import math
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from mixot._optional import optional
from mixot.studies.checkpoint import as_directory, read_parts
from mixot.studies.grid import CONVERGED, Cell, Label, Outcomes
from mixot.studies.rates import Rate

Library = Literal["pandas", "polars"]


class Estimate(NamedTuple):
    """A result over one cell's replicates. `replicates` counts the failed ones too."""

    mean: float
    standard_error: float
    deviation: float
    replicates: int
    failed: int

    @staticmethod
    def of(values: np.ndarray, failed: np.ndarray, keep_failed: bool) -> "Estimate":
        used = (values if keep_failed else values[~failed]).astype(float)
        with np.errstate(invalid="ignore"):
            mean = used.mean() if len(used) else np.nan
            deviation = used.std(ddof=1) if len(used) > 1 else np.nan
        error = deviation / max(len(used), 1) ** 0.5
        return Estimate(float(mean), float(error), float(deviation), len(values), int(failed.sum()))


class Study:
    """The results of every replicate in every cell.

    A replicate fails for a result if it did not converge, or if that value is not finite. Means
    leave the failures out, unless `keep_failed`, and always come with their count.
    """

    def __init__(self, outcomes: dict[Cell, Outcomes]):
        self._outcomes = outcomes

    @staticmethod
    def load(checkpoint: str | os.PathLike) -> "Study":
        """All that a checkpoint holds, finished or not, without the experiment."""
        parts, cells, grouped = read_parts(as_directory(checkpoint)), {}, {}
        if not parts:
            raise FileNotFoundError(f"There are no replicates of a study in {checkpoint}.")
        if len({(*part.origin[:2], frozenset(dict(part.cell.labels))) for part in parts}) > 1:
            raise ValueError(f"{checkpoint} holds the files of several studies.")
        for part in parts:
            cell = cells.setdefault(part.cell.identity, part.cell)
            grouped.setdefault(cell, []).append(part.outcomes)
        return Study({cell: Outcomes.join(own) for cell, own in grouped.items()})

    @property
    def sizes(self) -> list[int]:
        return sorted({cell.n for cell in self._outcomes})

    @property
    def factors(self) -> dict[str, list[Label]]:
        """Each factor's labels."""
        labels = {}
        for name, label in dict.fromkeys(pair for cell in self._outcomes for pair in cell.labels):
            labels.setdefault(name, []).append(label)
        return labels

    @property
    def names(self) -> list[str]:
        """The names of the results."""
        return list(dict.fromkeys(name for own in self._outcomes.values() for name in own.values))

    @property
    def failed(self) -> int:
        """How many replicates did not converge, or have a result that is not finite."""
        return sum(self._failures().values())

    def to_frame(self, library: Library = "pandas") -> Any:
        """A row for each cell and replicate, the failed ones too."""
        outcomes = self._outcomes.values()
        lengths = [len(own.replicates) for own in outcomes]
        columns = {n: np.repeat(a, lengths) for n, a in self._columns(self._outcomes).items()}
        columns["replicate"] = np.concatenate([own.replicates for own in outcomes])
        for name in self.names:
            absent = True if name == CONVERGED else np.nan
            parts = [own.values.get(name, absent) for own in outcomes]
            columns[name] = np.concatenate(list(map(np.broadcast_to, parts, lengths)))
        return _frame(columns, library)

    def table(
        self,
        name: str,
        *,
        baseline: dict[str, Label] | None = None,
        keep_failed: bool = False,
        library: Library = "pandas",
    ) -> Any:
        """A row for each cell: the mean of a result, its Monte Carlo error, and the failures.

        Args:
            baseline: Labels such as `{"method": "MLE"}`. Each replicate is then less that of the
                cell with these labels, which saw the same draws.
        """
        if baseline is None:
            estimates = self.estimates(name, keep_failed=keep_failed)
        else:
            estimates = self._differences(name, baseline, keep_failed)
        fields = map(np.array, zip(*estimates.values(), strict=True))
        columns = self._columns(estimates) | dict(zip(Estimate._fields, fields, strict=True))
        return _frame(columns, library)

    def estimates(
        self, name: str, /, *, keep_failed: bool = False, **labels: Any
    ) -> dict[Cell, Estimate]:
        """The rows of `table` that have these labels. A list, for `n=` too, allows any of it."""
        return {
            cell: Estimate.of(own.values[name], own.failed(name) & (name != CONVERGED), keep_failed)
            for cell, own in self._select(name, labels).items()
        }

    def rate(self, name: str, /, *, keep_failed: bool = False, **labels: Any) -> Rate:
        """The slope of log mean on log n, for one label of each factor. `n=` picks sizes."""
        estimates = self.estimates(name, keep_failed=keep_failed, **labels)
        for factor in self.factors:
            if len(levels := dict.fromkeys(dict(cell.labels)[factor] for cell in estimates)) > 1:
                raise ValueError(
                    f"A rate does not pool factors. Give {factor}= one of {[*levels]}."
                )
        if len(estimates) < 2:
            raise ValueError("A rate needs at least two sizes.")
        for cell, estimate in estimates.items():
            if not 0 < estimate.mean < np.inf:
                raise ValueError(
                    f"A rate needs positive means, but that of {name!r} at {cell} is "
                    f"{estimate.mean}, with {estimate.failed} of {estimate.replicates} failed."
                )
        means, errors, *_, failed = map(np.array, zip(*estimates.values(), strict=True))
        return Rate.of(np.array([cell.n for cell in estimates]), means, errors, int(failed.sum()))

    def plot(
        self, name: str, /, ax: Any = None, *, slope: float | None = None, **labels: Any
    ) -> Any:
        """Means against n on log-log axes, a line to each set of labels, and a reference slope."""
        from mixot.studies.figure import plot_rates

        return plot_rates(self.estimates(name, **labels), name, ax, slope)

    def describe_failures(self) -> str:
        failures, total = self._failures(), sum(len(o.replicates) for o in self._outcomes.values())
        worst = max(failures, key=failures.__getitem__)
        return (
            f"{self.failed} of {total} replicates failed, and most at {worst}: {failures[worst]}. "
            "Tables count them, and leave them out of the means."
        )

    def _failures(self) -> dict[Cell, int]:
        return {cell: int(own.failed(*own.values).sum()) for cell, own in self._outcomes.items()}

    def _select(self, name: str, labels: dict[str, Any]) -> dict[Cell, Outcomes]:
        if name not in self.names:
            raise ValueError(f"There is no result {name!r}. The experiment gave {self.names}.")
        levels = self.factors | {"n": self.sizes}
        chosen = {cell: own for cell, own in self._outcomes.items() if name in own.values}
        for factor, given in labels.items():
            if factor not in levels:
                raise ValueError(f"There is no factor {factor!r}. The study has {list(levels)}.")
            allowed = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
            allowed = [_matched(label, levels[factor]) for label in allowed]
            if unknown := [label for label in allowed if label not in levels[factor]]:
                raise ValueError(f"{factor} has no label {unknown[0]!r}. It has {levels[factor]}.")
            chosen = {c: o for c, o in chosen.items() if dict(c.labels, n=c.n)[factor] in allowed}
        if not chosen:
            raise ValueError(f"No cell with the labels {labels} has the result {name!r}.")
        return chosen

    def _differences(
        self, name: str, baseline: dict[str, Label], keep_failed: bool
    ) -> dict[Cell, Estimate]:
        if not isinstance(baseline, dict) or "n" in baseline:
            raise TypeError("baseline must give factors' labels, such as {'method': 'MLE'}.")
        baseline = {f: _matched(a, self.factors.get(f, [])) for f, a in baseline.items()}
        bases = {cell.identity: own for cell, own in self._select(name, baseline).items()}
        estimates = {}
        for cell, own in self._select(name, {}).items():
            partner = Cell(cell.n, tuple((dict(cell.labels) | baseline).items())).identity
            if partner == cell.identity or partner not in bases:
                continue
            base = bases[partner]
            _, here, there = np.intersect1d(own.replicates, base.replicates, return_indices=True)
            with np.errstate(invalid="ignore"):
                gaps = own.values[name][here].astype(float) - base.values[name][there]
            failed = (own.failed(name)[here] | base.failed(name)[there]) & (name != CONVERGED)
            estimates[cell] = Estimate.of(gaps, failed, keep_failed)
        if not estimates:
            raise ValueError(f"No other cell can be compared with the baseline {baseline}.")
        return estimates

    def _columns(self, cells: Iterable[Cell]) -> dict[str, np.ndarray]:
        """Each cell's labels and size. A factor that mixes text and numbers becomes text."""
        rows, columns = [dict(cell.labels, n=cell.n) for cell in cells], {}
        for name in (*self.factors, "n"):
            labels = [row[name] for row in rows]
            numeric = all(isinstance(label, int | float) for label in labels)
            columns[name] = np.array(labels) if numeric else np.array([*map(str, labels)], object)
        return columns

    def __repr__(self) -> str:
        counts = sorted({len(own.replicates) for own in self._outcomes.values()})
        each = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        lines = [f"Study: {len(self._outcomes)} cells of {each} replicates"]
        listed = {"n": self.sizes, **self.factors, "results": self.names}
        lines += [f"{name}: {', '.join(map(str, labels))}" for name, labels in listed.items()]
        return "\n  ".join([*lines, self.describe_failures() if self.failed else "None failed."])


def _matched(label: Any, labels: list) -> Any:
    """The label itself, or the one float that differs from it only by rounding."""
    if isinstance(label, str | None) or label in labels:
        return label
    close = [a for a in labels if isinstance(a, float) and math.isclose(a, label, rel_tol=1e-6)]
    return close[0] if len(close) == 1 else label


def _frame(columns: dict[str, np.ndarray], library: Library) -> Any:
    if library not in ("pandas", "polars"):
        raise ValueError(f'library must be "pandas" or "polars", not {library!r}.')
    return optional(library, library).DataFrame(columns)
