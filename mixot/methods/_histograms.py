"""The data and a mixture as two sets of masses on the same points.

Both are blurred alike, so a distance between the masses is least at the true measure, however
coarse they are. That keeps the estimate at the root-n rate with no bandwidth to shrink.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot._arrays import even_levels, frozen, matmul, principal, weighted_quantile_rows
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel

Masses = Float[Array, " m"]
Scalar = Float[Array, ""]
_WIDEST_GAPS = 4
# The share of the rows that may be the only ones with their value.
_SINGLES = 0.05


def cdf_obstacle(kernel: Kernel, rows: Rows, truncation: Any) -> str | None:
    if rows.columns > 1:
        return f"{kernel.name} lacks a cdf on these rows, which needs one column"
    if truncation is not None and kernel.period:
        return "it cannot take truncation= on the circle"
    return None if kernel.has_cdf else f"{kernel.name} lacks a cdf"


def histogram_obstacle(kernel: Kernel, rows: Rows, truncation: Any) -> str | None:
    obstacle = cdf_obstacle(kernel, rows, truncation)
    if obstacle is None or truncation is not None:
        return obstacle
    return None if kernel.has_rkhs else f"{kernel.name} lacks both a cdf and Gaussian smoothing"


def sorted_column(kernel: Kernel, rows: Rows) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    x = principal(rows.x.ravel(), kernel.period)
    order = jnp.argsort(frozen(x))
    return x[order], rows.weights[order]


class Histogram(eqx.Module):
    @abc.abstractmethod
    def features(self, kernel: Kernel, atom: Atom) -> Masses: ...

    @abc.abstractmethod
    def statistics(self, kernel: Kernel, rows: Rows) -> Masses: ...

    def shares(self, expected: Masses, targets: Masses) -> tuple[Masses, Masses, Any]:
        """The mixture's masses and the data's, and a loss for any mass that they leave out."""
        expected = jnp.where(expected > 0, expected, 0)
        return expected / expected.sum(), targets, 0.0


class Cells(Histogram):
    """Intervals of the line, which are finer in the tails, and part far rows from the rest."""

    edges: Float[Array, " m+1"]
    points: Float[Array, "m 1"]

    def __init__(self, kernel: Kernel, rows: Rows, count: Any, most: int, truncation: Any):
        """About `count` cells, which may be traced, and at most `most`."""
        x, weights = sorted_column(kernel, rows)
        # A row without weight takes the place of the last one before it that has some.
        index = jax.lax.cummax(jnp.where(weights > 0, jnp.arange(len(x)), jnp.argmax(weights > 0)))
        x, margin = x[index], kernel.cluster_width(rows).reshape(())
        following = jnp.append(x[1:], x[-1] + 2 * margin)
        fraction = jnp.minimum(jnp.arange(1, most + 1, dtype=x.dtype) / (count + 0.382), 1)
        levels = jnp.append(jnp.sin(math.pi / 2 * fraction) ** 2, 0.5)
        quantiles = x[weighted_quantile_rows(weights, levels)]
        median = quantiles[-1]
        # An edge lies halfway to the next distinct value, so that ties stay together.
        last = jnp.searchsorted(frozen(x), frozen(quantiles[:-1]), "right") - 1
        halfway = x[last] + jnp.minimum((following[last] - x[last]) / 2, margin)

        # Two more leave each gap empty that is wide for its distance from the middle.
        gaps, distance = following - x, jnp.minimum(abs(x - median), abs(following - median))
        scores = jnp.where(gaps > 4 * margin, gaps / (distance + margin), 0)
        scores, widest = jax.lax.top_k(frozen(scores), min(_WIDEST_GAPS, len(x)))
        sides = jnp.stack([x[widest] + margin, following[widest] - margin])
        outer = jnp.stack([x[0] - margin, x[-1] + margin])
        edges = jnp.concatenate([outer, halfway, jnp.where(scores > 0, sides, outer[1]).ravel()])
        edges = jnp.sort(edges)
        lower, upper = truncation or (-jnp.inf, jnp.inf)
        lower = jnp.reshape(lower, 1).astype(x.dtype)
        lower = lower if (before := kernel.before(lower)) is None else before
        self.edges = jnp.concatenate([lower, jnp.clip(edges, lower, upper), jnp.reshape(upper, 1)])
        finite = jnp.concatenate([edges[:1] - margin, edges, edges[-1:] + margin])
        self.points = (finite[1:] + finite[:-1])[:, None] / 2

    def features(self, kernel: Kernel, atom: Atom) -> Masses:
        below, above = jax.vmap(lambda x: kernel.extended_tails(x, atom, {}))(self.edges)
        return jnp.where(below[1:] < 0.5, jnp.diff(below), -jnp.diff(above))

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        x = principal(rows.x.ravel(), kernel.period)
        cell = jnp.searchsorted(frozen(self.edges[1:-1]), frozen(x))
        return jax.ops.segment_sum(rows.weights, cell, len(self.points))


class Values(Histogram):
    """The distinct rows of discrete data, and a last point for all others."""

    rows: Rows
    truncation: tuple[Array, Array] | None

    def features(self, kernel: Kernel, atom: Atom) -> Masses:
        atoms = jax.tree.map(lambda leaf: leaf[None], atom)
        masses = jnp.exp(kernel.log_densities(atoms, self.rows.x, {})[0])
        seen = (
            1 if self.truncation is None else jnp.exp(kernel.log_mass(*self.truncation, atom, {}))
        )
        return jnp.append(masses, seen)

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        """Each value's share, on the first row that has it."""
        cells = frozen(rows.x).reshape(rows.size, -1)
        order = jnp.lexsort(cells.T)
        fresh = jnp.append(True, (cells[order[1:]] != cells[order[:-1]]).any(1))
        first = order[jax.lax.cummax(jnp.where(fresh, jnp.arange(rows.size), 0))]
        return jax.ops.segment_sum(rows.weights[order], first, rows.size)

    def shares(self, expected: Masses, targets: Masses) -> tuple[Masses, Masses, Any]:
        return expected[:-1] / expected[-1], targets, 0.0


class Windows(Histogram):
    """Gaussian windows about some of the rows, which stand for equal shares of the data."""

    points: Float[Array, "m ..."]
    bandwidth: Array

    def __init__(self, kernel: Kernel, rows: Rows, count: int, narrowing: float = 1.0):
        # In sorted order, so that the choice does not depend on the order of the rows.
        order = jnp.lexsort(frozen(rows.x).reshape(rows.size, -1).T[:4][::-1])
        levels = even_levels(count, rows.x.dtype)
        self.points = rows.x[order[weighted_quantile_rows(rows.weights[order], levels)]]
        self.bandwidth = narrowing * math.sqrt(rows.columns) / 2 * kernel.cluster_width(rows)

    def features(self, kernel: Kernel, atom: Atom) -> Masses:
        return jax.vmap(lambda x: kernel.rkhs_mean(self.bandwidth, x, atom, {}))(self.points)

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        def window(x: Array, y: Array) -> Scalar:
            return kernel.rkhs_points(self.bandwidth, x, y, {})

        def on_block(block: Rows) -> Masses:
            heights = jax.vmap(jax.vmap(window, (None, 0)), (0, None))(self.points, block.x)
            return matmul(heights, block.weights)

        return rows.sum_over_blocks(on_block, len(self.points) * rows.columns)

    def shares(self, expected: Masses, targets: Masses) -> tuple[Masses, Masses, Any]:
        # A little of both keeps the ratio steady in a window that holds only its own row.
        ballast = 0.02 * targets.mean()
        ratios = (jnp.maximum(expected, -ballast / 2) + ballast) / (
            jnp.maximum(targets, 0) + ballast
        )
        even = jnp.full_like(ratios, 1 / len(ratios))
        return ratios / ratios.sum(), even, (jnp.sqrt(ratios.mean()) - 1) ** 2 / 2


class ValuesIfTheyRecur(Histogram):
    """The frequencies of values that were seen once say little, so then a coarser histogram serves.

    Its features and masses are those of both, with placeholders for the one that is not in use.
    """

    values: Values
    coarse: Cells | Windows
    sparse: Bool[Array, ""]

    def __init__(self, kernel: Kernel, values: Values, coarse: Cells | Windows, count: Scalar):
        shares = frozen(values.statistics(kernel, values.rows))
        self.values, self.coarse = values, coarse
        self.sparse = jnp.sum(shares, where=shares * count < 1.5) > _SINGLES

    def features(self, kernel: Kernel, atom: Atom) -> Masses:
        def only(histogram: Histogram, padding: tuple[int, int]) -> Callable[[Atom], Masses]:
            return lambda atom: jnp.pad(
                histogram.features(kernel, atom), padding, constant_values=1
            )

        coarse = only(self.coarse, (self.values.rows.size + 1, 0))
        return jax.lax.cond(
            self.sparse, coarse, only(self.values, (0, len(self.coarse.points))), atom
        )

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        return jnp.append(
            self.values.statistics(kernel, rows), self.coarse.statistics(kernel, rows)
        )

    def shares(self, expected: Masses, targets: Masses) -> tuple[Masses, Masses, Any]:
        size = self.values.rows.size
        fine = self.values.shares(expected[: size + 1], targets[:size])
        coarse = self.coarse.shares(expected[size + 1 :], targets[size:])
        theirs = jnp.append(fine[1] * ~self.sparse, coarse[1] * self.sparse)
        return jnp.append(fine[0], coarse[0]), theirs, coarse[2] * self.sparse
