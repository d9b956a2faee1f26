"""A few weighted rows that stand in for many while the solver searches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import even_levels, replaced, safe_divide, weighted_quantile_rows
from mixot.data import GROUPING, Rows
from mixot.kernels import Kernel
from mixot.solver.problem import Problem

# With this many cells a loss that is smooth in x is the full data's, but for rounding.
_FINE_CELLS = 256


def summarise(problem: Problem, fine: bool = False) -> Problem | None:
    """The problem on fewer rows, or None where that would save little.

    Args:
        fine: Whether it must have the same optimum, and not only optima near the same ones.
    """
    rows, layout, kernel = problem.rows, problem.space.layout, problem.kernel
    if rows.grouping is not None:
        return _summarise_groups(problem, fine)
    if takes_nodes(kernel, rows):
        cells = max(32 * -(-layout.k // 4), _FINE_CELLS * fine)
        if rows.size <= (8 if fine else 16) * cells:
            return None
        summary = problem.on(on_nodes(kernel, rows, cells, problem.method.is_likelihood))
    else:
        if fine or rows.size <= 2 * (size := _sample_size(problem)):
            return None
        summary = problem.on(_subsample(problem, size), sampled=True)
    return replaced(summary, method=problem.method.coarse())


def _sample_size(problem: Problem) -> int:
    return max(2048, 32 * problem.space.k * (problem.rows.columns + problem.rows.covariates))


def _summarise_groups(problem: Problem, fine: bool) -> Problem | None:
    """Shorter groups where the model has such, and a sample of them if they are many."""
    rows = None if fine else problem.method.shortened(problem.rows, problem.space.k)
    summary = problem if rows is None else problem.on(rows)
    grouping, size = summary.rows.known[GROUPING], _sample_size(problem)
    size = size if problem.kernel.shares_atom else max(4 * size // grouping.width, 256)
    # A sample of groups that span several strips would keep all the rows.
    if fine or grouping.owners is not None or summary.rows.size <= 2 * size:
        return None if rows is None else summary
    if problem.kernel.shares_atom:
        return summary.on(_subsample(summary, size), sampled=True)
    weights = summary.rows.weights
    index = weighted_quantile_rows(weights, even_levels(size, weights.dtype))
    return summary.on(summary.rows.take(index, jnp.full(size, weights.sum() / size)), sampled=True)


def takes_nodes(kernel: Kernel, rows: Rows) -> bool:
    return rows.columns == 1 and not rows.known and kernel.interpolates


def on_nodes(kernel: Kernel, rows: Rows, cells: int, for_likelihood: bool) -> Rows:
    """Rows on the line as 4 × `cells` weighted nodes."""
    logs = kernel.logarithmic and for_likelihood
    x = kernel.feature(rows.x, {}) if logs else rows.x
    nodes, weights = _gauss_nodes(x.ravel(), rows.weights, cells)
    return Rows((jnp.exp(nodes) if logs else nodes).reshape(-1, *rows.x.shape[1:]), weights, {})


def _gauss_nodes(x: Float[Array, " n"], weights: Array, cells: int) -> tuple[Array, Array]:
    """Two nodes to a cell that keep its mass and its first three moments.

    The edges are a grid, which splits gaps and tails, and as many rows of the data, which
    resolve the crowded places. Each family's count of edges below x rises with x, so their sum
    numbers the cells without any sorting.
    """
    counted = weights > 0
    low = x.min(where=counted, initial=jnp.inf)
    high = x.max(where=counted, initial=-jnp.inf)
    edges = x[weighted_quantile_rows(weights, even_levels(cells, x.dtype))]
    middle = jnp.median(edges)
    reach = 6 * jnp.median(abs(edges - middle))

    def warp(x: Array) -> Array:
        """Even near the bulk, and squeezed where heavy tails or outliers would take all cells."""
        return safe_divide(x - middle, reach + abs(x - middle)) + safe_divide(
            x - middle, high - low
        )

    level = safe_divide(warp(x) - warp(low), warp(high) - warp(low))
    grid = jnp.clip(level * cells, 0, cells - 1).astype(jnp.int32)
    cell = grid + (x > edges[:, None]).sum(0, dtype=jnp.int32)

    def in_cells(reduce: Callable, values: Array) -> Array:
        return reduce(values, cell, 2 * cells, mode="promise_in_bounds")

    # Moments about a row of the same cell keep their digits.
    centre = jnp.maximum(in_cells(jax.ops.segment_max, x), low)
    offset = x - centre.at[cell].get(mode="promise_in_bounds")
    mass, *sums = (in_cells(jax.ops.segment_sum, weights * offset**power) for power in range(4))
    drift, second, third = (safe_divide(total, mass) for total in sums)
    variance = jnp.maximum(second - drift**2, 0)
    lean = safe_divide(third - drift * (3 * variance + drift**2), 2 * variance)
    lean = jnp.where(variance > 1e-3 * second, lean, 0)
    half_gap = jnp.sqrt(lean**2 + variance)
    sides = jnp.array([[-1], [1]], x.dtype)
    nodes = jnp.clip(centre + (drift + lean + sides * half_gap), low, high)
    return nodes.ravel(), (mass * (1 - sides * safe_divide(lean, half_gap)) / 2).ravel()


def _subsample(problem: Problem, size: int) -> Rows:
    """An importance sample. A quarter of it favours far rows, or a small cluster could be lost."""
    rows = problem.rows
    features = problem.positions
    centre = (features * rows.weights).sum(1, keepdims=True)
    distance = ((features - centre) ** 2).sum(0)
    odds = 0.75 + 0.25 * safe_divide(distance, jnp.sum(rows.weights * distance))
    index = weighted_quantile_rows(rows.weights * odds, even_levels(size, odds.dtype))
    return rows.take(index, 1 / odds[index]).normalised()
