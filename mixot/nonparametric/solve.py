"""From checked rows to the NPMLE, rounded to the caller's dtype, with its gap."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mixot._intake import compact
from mixot.data import GROUPING, LOWER, OBSERVED, Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.nonparametric.ascent import Ascent, Estimate, TooManyAtoms, maximise
from mixot.nonparametric.likelihood import Likelihood
from mixot.nonparametric.products import GroupLikelihood, as_means
from mixot.nonparametric.summary import summarise
from mixot.status import Status

# D is a sum of rounded terms, and cannot be shown to lie closer to one than this.
_RESOLUTION = 2e-12
# An ascent that ran out of progress has converged if it came within this many tolerances.
_LENIENCE = 10

# A row whose log density ends this far above its supposed peak has none.
_UNBOUNDED = 20


class Solution(NamedTuple):
    weights: Float[np.ndarray, " m"]
    atoms: Atom
    log_likelihood: Any
    gap: Any
    n: Any
    status: Any
    steps: Any


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Evaluate at once and in float64, whatever transform or dtype the caller is under."""
    with jax.core.eval_context(), jax.enable_x64(True), np.errstate(all="ignore"):  # pyright: ignore
        yield


@in_float64()
def solve(kernel: Kernel, rows: Rows, tolerance: float, max_atoms: int, dtype: Any) -> Solution:
    """The estimate for NumPy rows whose weights are frequencies."""
    kernel, rows = jax.tree.map(_widened, (kernel, rows))
    if (reduced := as_means(kernel, rows)) is not None:
        solution = solve(*reduced[:2], tolerance, max_atoms, dtype)
        return solution._replace(log_likelihood=solution.log_likelihood + reduced[2])
    n = float(rows.weights.sum())
    # Weights that were scaled down, to sum to one say, still stand for a row each.
    relative = max(tolerance / max(n, int(np.count_nonzero(rows.weights))), _RESOLUTION)
    tabular = kernel.discrete or LOWER in rows.known
    rows = _informative(compact(rows, kernel) if tabular else rows)
    total = float(rows.weights.sum())
    shift: Any = np.zeros(rows.x.shape[1:])
    if kernel.symmetry in ("affine", "isotropic") and set(rows.known) <= {
        "scale",
        OBSERVED,
        GROUPING,
    }:
        shift = np.median(rows.x[:: 1 + rows.size // 1000], axis=0)
    unit: Any = np.ones_like(shift)
    family = Likelihood if rows.grouping is None else GroupLikelihood
    likelihood = family(kernel, Rows(rows.x - shift, rows.weights / total, rows.known))
    del rows
    if not (np.isfinite(likelihood.peaks)).all():
        at = np.argmin(np.isfinite(likelihood.peaks), keepdims=True)
        row = likelihood.rows.take(at, at).x[0] + shift  # pyright: ignore
        raise ValueError(
            f"The density of the row {row} has no bound under {kernel.name}, so there "
            "is no NPMLE. Drop such rows, or use fit with a given k."
        )

    (points, weights, log_density), ceiling, steps = _ascend(likelihood, relative, max_atoms)
    if len(weights) > max_atoms:
        raise TooManyAtoms
    sizes = 1 if (grouping := likelihood.rows.grouping) is None else grouping.sizes
    if (
        likelihood.smoothness is None
        and (log_density - likelihood.peaks > _UNBOUNDED * sizes).any()
    ):
        raise ValueError(
            f"The likelihood of {kernel.name} seems unbounded, as an atom has collapsed onto a "
            "row, so there is no NPMLE. Fix its width, or choose k with select_order."
        )
    order = np.lexsort(points.T[::-1])
    atoms = kernel.transform(likelihood.atoms(points[order]), -shift, unit)
    weights, atoms = jax.tree.map(lambda a: np.asarray(a, dtype), (weights[order], atoms))

    # The bound on the optimum stands, so the gap grows only by what rounding loses.
    points = likelihood.points(kernel.transform(jax.tree.map(_widened, atoms), shift, unit))
    rounded = Estimate.at(likelihood, points, weights.astype(float)).log_density
    lost = total * (likelihood.weights @ (log_density - rounded))
    if dtype == np.float32 and not lost <= max(5 * tolerance, 5e-7 * total):
        raise ValueError(
            f"Rounding the atoms to float32 would lose {lost:.3g} of the log-likelihood. Call "
            'jax.config.update("jax_enable_x64", True) first, or subtract an offset.'
        )
    gap = max(total * np.log(ceiling) + lost, 0.0)
    status = Status.CONVERGED if ceiling <= 1 + _LENIENCE * relative else Status.STALLED
    return Solution(weights, atoms, total * (likelihood.weights @ rounded), gap, n, status, steps)


def _widened(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return leaf
    return np.asarray(leaf, float if leaf.dtype.kind == "f" else None)


def _informative(rows: Rows) -> Rows:
    """Without the rows of no weight, or of no trials, which are certain under every atom."""
    kept = np.asarray(rows.weights > 0)
    if "trials" in rows.known and rows.grouping is None:
        tried = kept & np.reshape(rows.known["trials"], (rows.size, -1)).any(1)
        kept = tried if tried.any() else kept
    return rows if kept.all() else rows.take(np.flatnonzero(kept), rows.weights[kept])  # pyright: ignore


def _ascend(likelihood: Likelihood, tolerance: float, max_atoms: int, final: bool = True) -> Ascent:
    """Solve a summary of the rows first, and start from its estimate."""
    summary = summarise(likelihood)
    if summary is None:
        return maximise(likelihood, None, tolerance, max_atoms, final)
    smoothness = likelihood.smoothness
    faithful = smoothness is not None and not summary.known and not smoothness.kinked
    rough = tolerance / 4 if faithful else max(tolerance, 0.1 / summary.size)
    start, _, steps = _ascend(type(likelihood)(likelihood.kernel, summary), rough, max_atoms, False)
    if smoothness is not None and smoothness.kinked:
        modes = np.sort(likelihood.modes, axis=0)
        after = np.searchsorted(modes[:-1, 0], start.points[:, 0])
        start = start._replace(points=modes[after])
    ascent = maximise(likelihood, start, tolerance, max_atoms, final)
    return ascent._replace(steps=steps + ascent.steps)
