"""A fit as a table, in text, HTML or LaTeX."""

import dataclasses
import html
import math
from typing import TYPE_CHECKING

import numpy as np

from mixot._arrays import is_concrete
from mixot.status import Status
from mixot.uncertainty import calls
from mixot.uncertainty.entries import Entries, Estimates

if TYPE_CHECKING:
    from mixot.result import Fit

_NONE = "–"
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", _NONE: "--"}
)


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table of estimates. `print` gives text, and a notebook shows HTML.

    Attributes:
        columns: Each heading's values, unrounded, as `pandas.DataFrame` takes them.
    """

    title: str
    columns: dict[str, list]
    notes: tuple[str, ...]

    @property
    def _cells(self) -> list[list[str]]:
        rows = (
            ["all" if atom is None else str(atom), name, *_rounded(*numbers)]
            for atom, name, *numbers in zip(*self.columns.values(), strict=True)
        )
        return [list(self.columns), *rows]

    def __repr__(self) -> str:
        cells = self._cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(f"{cell:{'<' if j < 2 else '>'}{widths[j]}}" for j, cell in enumerate(row))
            for row in cells
        ]
        rule = "-" * len(lines[0])
        return "\n".join([self.title, rule, lines[0], rule, *lines[1:], rule, *self.notes])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        head, *body = self._cells
        return (
            f"<table><caption>{html.escape(self.title)}</caption><thead>{row(head, 'th')}</thead>"
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        )

    def to_latex(self) -> str:
        """A `table` that needs the booktabs package."""
        head, *body = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in self._cells
        )
        caption = " ".join([f"{self.title}.", *self.notes]).translate(_LATEX)
        opening = [r"\begin{table}", rf"\caption{{{caption}}}", r"\begin{tabular}{llrrrr}"]
        closing = [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        return "\n".join([*opening, r"\toprule", head, r"\midrule", *body, *closing])


def _rounded(estimate: float, error: float, *ends: float) -> list[str]:
    """To the second digit of the standard error."""
    if not error > 0:
        return [f"{estimate:.5g}", "fixed" if error == 0 else _NONE, _NONE, _NONE]
    last = math.floor(math.log10(error)) - 1

    def text(value: float) -> str:
        if not math.isfinite(value):
            return _NONE
        if -7 < last < 5:
            return f"{round(value, -last):.{max(-last, 0)}f}"
        return f"{value:.{max(math.floor(math.log10(abs(value) or error)) - last, 0)}e}"

    return [text(value) for value in (estimate, error, *ends)]


def tabulate(fit: "Fit", level: float, numbers: tuple, notes: list[str]) -> Summary:
    """The table of standard errors and the two ends, each a vector of the fit's `Entries`."""
    if fit.status.ndim or not is_concrete(fit):
        raise ValueError("A summary is of one fit, outside any transform. Pick one: fit[i].")
    source = calls.source_of(fit)
    entries, weights = Entries(source.constraints), np.asarray(fit.measure.weights)
    names, atoms = zip(*entries.rows, strict=True)
    order = sorted(range(entries.size), key=lambda j: (atoms[j] is None, atoms[j]))
    order = [j for j in order if atoms[j] is None or weights[atoms[j]] != 0]
    tail = 50 * (1 - level)
    headings = "Atom", "Parameter", "Estimate", "Std. error", f"{tail:g}%", f"{100 - tail:g}%"
    numbers = entries.vector(Estimates.of(fit.mixture)), *numbers
    columns = atoms, names, *(np.asarray(vector, float).tolist() for vector in numbers)
    title = (
        f"Mixture of {fit.mixture.kernel.name}, k = {np.count_nonzero(weights)}, "
        f"by {type(source.method).__name__}, n = {fit.n:.10g}"
    )
    fitness = f"Log-likelihood {fit.log_likelihood:.2f}, BIC {fit.bic:.2f}. "
    count = f"{fit.parameter_count} free parameters. The fit {fit.message}."
    return Summary(
        title,
        {h: [own[j] for j in order] for h, own in zip(headings, columns, strict=True)},
        (fitness * fit.mixture.kernel.has_density + count, *notes),
    )


def summarise(fit: "Fit", level: float) -> Summary:
    remedy = "See mixot.bootstrap."
    if reason := calls.hindrance(fit):
        blank = np.full(Entries(calls.source_of(fit).constraints).size, np.nan)
        return tabulate(fit, level, (blank,) * 3, [f"{reason}. {remedy}"])
    found, *_ = calls.intervals(fit, level)
    sampled = calls.source_of(fit).weighting == "sampling"
    notes = ["Sandwich standard errors" + ", for sampling weights" * sampled + "."]
    if not np.all(found.regular):
        singular = np.all(fit.status == Status.CONVERGED)
        why = "singular, so k may be too large" if singular else "not at a proper optimum"
        notes.append(f"No intervals: the fit is {why}.")
    else:
        notes[0] += " Normal intervals, on the log or logit scale for bounded parameters."
        if np.any(np.isnan(found.errors)):
            notes.append("A parameter that rests on a bound has no standard error.")
        if np.any(np.isnan(found.lower) & (found.errors > 0)):
            notes.append(
                "Intervals are withheld where the loss is far from quadratic, as when components "
                f"overlap, and those standard errors are unreliable. {remedy}"
            )
    return tabulate(fit, level, found[:3], notes)
