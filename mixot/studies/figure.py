"""The log-log figure of a study."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mixot._optional import optional
from mixot.studies.grid import Cell
from mixot.studies.rates import Rate

if TYPE_CHECKING:
    from mixot.studies.result import Estimate


def plot_rates(estimates: dict[Cell, "Estimate"], name: str, ax: Any, slope: float | None) -> Any:
    """Bars span two standard errors. The legend has each line's slope and its failures."""
    if any(estimate.mean <= 0 for estimate in estimates.values()):
        raise ValueError(f"A log-log figure needs positive means, which {name!r} does not have.")
    ax = optional("matplotlib.pyplot", "plot").subplots()[1] if ax is None else ax
    lines = {}
    for cell in sorted(estimates, key=lambda cell: cell.n):
        lines.setdefault(cell.labels, []).append((cell.n, *estimates[cell]))
    shared, handles = set.intersection(*map(set, lines)), {}
    for labels, rows in lines.items():
        sizes, means, errors, *_, failed = map(np.array, zip(*rows, strict=True))
        words = [_word(*pair) for pair in labels if pair not in shared]
        if (seen := np.isfinite(means)).sum() > 1:
            words.append(f"slope {Rate.of(sizes[seen], means[seen], errors[seen], 0).slope:.2f}")
        if failed.any():
            words.append(f"{failed.sum()} failed")
        bars = ax.errorbar(sizes, means, 2 * errors, marker="o", markersize=4, capsize=2)
        handles[bars] = ", ".join(words)
    if slope is not None:
        ends = np.array([f(cell.n for cell in estimates) for f in (min, max)], float)
        height = 0.8 * np.nanmin([own.mean / cell.n**slope for cell, own in estimates.items()])
        handles[ax.plot(ends, height * ends**slope, "--", color="0.4")[0]] = f"slope {slope:.3g}"
    ax.set(xscale="log", yscale="log", xlabel="n", ylabel=f"mean {name}")
    ax.legend(list(handles), list(handles.values()), frameon=False)
    return ax


def _word(factor: str, label: Any) -> str:
    return label if isinstance(label, str) else f"{factor} = {label}"
