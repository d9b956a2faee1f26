"""A kernel and its rows as NumPy sees them, through a few programs of fixed shape."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._taylor import row_slopes, second_order
from mixot.data import GROUPING, Known, Rows, ungrouped
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.nonparametric.smoothness import Smoothness, smoothness_of

Points = Float[np.ndarray, "m q"]
RowValues = Float[np.ndarray, " n"]

_ATOMS_IN_TILE = 16
# Keeps f / p_G finite, squared, at a row that the mixture has all but lost.
_LARGEST_LOG_RATIO = 200.0


class Gradients(NamedTuple):
    """Lindsay's gradient function D(θ) = mean of f(x | θ) / p_G(x), at several points.

    Attributes:
        information: The curvature of one row's log density, summed with the weights of D.
    """

    height: Float[np.ndarray, " m"]
    slope: Float[np.ndarray, "m q"]
    bend: Float[np.ndarray, "m q q"]
    information: Float[np.ndarray, "m q"]


class Likelihood:
    """f(x_i | θ) for rows whose weights sum to one. A point is θ as a vector of coordinates.

    Attributes:
        modes: The point that suits each row best.
        peaks: Each row's log density there.
        lower, upper: Bounds on the coordinates.
    """

    def __init__(self, kernel: Kernel, rows: Rows):
        self.kernel, self.rows = kernel, rows
        self.weights = np.asarray(rows.weights)
        self.smoothness = smoothness_of(kernel, rows)
        self._tile = 256 if rows.size <= 512 else 1024 if rows.size <= 8192 else 4096
        arrays, static = eqx.partition(kernel, eqx.is_array)
        # Copies, since JAX may remember the user's arrays as it last rounded them.
        self._arrays = jax.device_put(list(map(np.array, jax.tree.leaves(arrays))))
        leaves, tree = jax.tree.flatten(static)
        family = self.smoothness and type(self.smoothness)
        self._static = jax.tree.structure(arrays), tree, tuple(leaves), family

        parts = kernel.domain(rows.x.shape[1:]).parts
        self._periods = np.repeat([part.period or 0 for part in parts], [p.size for p in parts])
        if self.smoothness is None:
            finest: Any = np.full((), 1e-100)
            ends = [np.broadcast_to(np.c_[p.limits(finest)], (p.size, 2)) for p in parts]
            self.lower, self.upper = np.concatenate(ends).T
            modes = [self._run(_modes, *self._cells(i))[:n] for i, n in _spans(rows.size, 256)]
            self.modes = self.inside(np.concatenate(modes))
        else:
            self.modes = self.smoothness.modes[:, None]
            self.lower, self.upper = np.array(self.smoothness.ends)[:, None]
        self.peaks = self.paired(np.arange(rows.size), self.modes)

    def inside(self, points: Points) -> Points:
        """The same angles in one turn, and the other coordinates within their bounds."""
        turns = np.where(self._periods > 0, np.round(points / self._periods), 0)
        return np.clip(points - turns * self._periods, self.lower, self.upper)

    def blocked(self, points: Points, slope: Points) -> Bool[np.ndarray, "m q"]:
        """The coordinates that a bound holds."""
        held = np.where(slope > 0, points >= self.upper, points <= self.lower)
        return held & (self._periods == 0)

    def _run(self, function: Callable, *arguments: Any) -> Any:
        result = _program(function, *self._static)(self._arrays, *arguments)
        return jax.tree.map(np.asarray, result)

    def _cells(self, index: Any) -> tuple[Array, Known]:
        return self.rows.x[index], {name: v[index] for name, v in self.rows.known.items()}

    def atoms(self, points: Points) -> Atom:
        """The kernel's own atoms at these points."""
        return self._converted(_atoms, points)

    def points(self, atoms: Atom) -> Points:
        """The inverse of `atoms`."""
        return self._converted(_points, atoms)

    def _converted(self, function: Callable, values: Any) -> Any:
        count = len(jax.tree.leaves(values)[0])
        tiles = [jax.tree.map(lambda a, i=i: a[i], values) for i, _ in _spans(count, 64)]
        converted = [self._run(function, tile, self.rows.x[:1]) for tile in tiles]
        return jax.tree.map(lambda *a: np.concatenate(a)[:count], *converted)

    def paired(self, index: Int[np.ndarray, " p"], points: Float[np.ndarray, "p q"]) -> RowValues:
        """The log density of each of these rows at a point of its own."""
        logs = []
        for own, count in _spans(len(index), self._tile * (1 if self.rows.grouping else 4)):
            logs.append(self._run(_paired, points[own], *self._cells(index[own]))[:count])
        return np.concatenate(logs)

    def sums_at_nodes(
        self,
        index: Int[np.ndarray, " p"],
        log_factors: Float[np.ndarray, " p"],
        cell: Int[np.ndarray, " p"],
        ends: Float[np.ndarray, "2 c"],
        levels: Float[np.ndarray, " a"],
    ) -> Float[np.ndarray, "a c"]:
        """In each cell on the line, the sum of its rows' factor × f, at these levels in [0, 1].

        The rows come in the order of their cells.
        """
        sums = np.zeros((len(levels), ends.shape[1]))
        for own, count in _spans(len(index), self._tile):
            here, rows = cell[own], self._cells(index[own])
            terms = self._run(_at_nodes, levels, *ends[:, here], log_factors[own], *rows)
            first = np.flatnonzero(np.diff(here, prepend=-1))
            sums[:, here[first]] += np.add.reduceat(terms[:, :count], first, axis=1)
        return sums

    def log_mixture(self, points: Points, weights: Float[np.ndarray, " m"]) -> RowValues:
        """log p_G of each row, for weights that are positive."""
        groups, pieces = list(_tiles(points, _ATOMS_IN_TILE)), []
        for index, count in _spans(self.rows.size, self._tile):
            cells = self._cells(index)
            logs = np.concatenate([self._run(_logs, group, *cells)[:m] for group, m in groups])
            top = logs.max(0)
            # NumPy's exp is slow where it underflows.
            np.exp(np.maximum(np.subtract(logs, top, out=logs), -300, out=logs), out=logs)
            pieces.append((top + np.log(weights @ logs))[:count])
        return np.concatenate(pieces)

    def gradients(self, points: Points, log_density: RowValues) -> Gradients:
        return _add_up(self._over_tiles(_gradients, points, log_density))

    def gradients_and_gram(
        self, points: Points, log_density: RowValues, moving: Any
    ) -> tuple[Gradients, Float[np.ndarray, "p p"]]:
        """Also the mean products of every f / p_G and of the slopes that `moving` marks."""
        size = len(points) + moving.sum()
        sums, gram = [], np.zeros((size, size))
        for gradients, ratios, slopes in self._over_tiles(_with_columns, points, log_density):
            columns = np.concatenate([ratios, slopes[moving]])
            gram += columns @ columns.T
            sums = [_add_up([*sums, gradients])]
        return sums[0], gram

    def _over_tiles(self, function: Callable, points: Points, log_density: RowValues) -> Iterator:
        """`function` on each block of rows, for all points."""
        groups = [tile for tile, _ in _tiles(points, _ATOMS_IN_TILE)]
        for index, count in _spans(self.rows.size, self._tile):
            weights = self.weights[index] * (np.arange(self._tile) < count)
            block = jax.device_put((*self._cells(index), weights, log_density[index]))
            parts = [self._run(function, group, *block) for group in groups]
            yield jax.tree.map(lambda *a: np.concatenate(a)[: len(points)], *parts)


def _add_up(terms: Any) -> Gradients:
    return Gradients(*functools.reduce(lambda a, b: list(map(np.add, a, b)), terms))


def _spans(size: int, length: int) -> Iterator[tuple[Any, int]]:
    """Indices of one length, each with its count of entries. The last repeats its final entry."""
    for start in range(0, size, length):
        if start + length <= size:
            yield slice(start, start + length), length
        else:
            yield np.minimum(start + np.arange(length), size - 1), size - start


def _tiles(array: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, int]]:
    return ((array[index], count) for index, count in _spans(len(array), length))


class _Chart(NamedTuple):
    """Coordinates for a kernel's atoms: its family's on the line, or else its domain's."""

    kernel: Kernel
    family: type[Smoothness] | None

    def atom(self, point: Float[Array, " q"], x: Array) -> Atom:
        if self.family is not None:
            return self.family.to_atom(self.kernel, point[0])
        domain = self.kernel.domain(x.shape[1:])
        # Probabilities move freely above zero, and stand for their shares of the total.
        return domain.map(
            lambda part, a: a / a.sum(-1, keepdims=True) if part.simplices else a,
            domain.unflatten(point),
        )

    def point(self, atom: Atom, x: Array) -> Float[Array, " q"]:
        if self.family is not None:
            return self.family.to_point(self.kernel, atom)[None]
        return self.kernel.domain(x.shape[1:]).flatten(atom)

    def logs(self, point: Float[Array, " q"], x: Array, known: Known) -> Float[Array, " n"]:
        atom = jax.tree.map(lambda leaf: leaf[None], self.atom(point, x))
        return self.kernel.log_densities(atom, x, known)[0]


@functools.lru_cache(128)
def _program(function: Callable, arrays: Any, rest: Any, leaves: tuple, family: Any) -> Callable:
    """A plain `jit`: these calls are many and short, and filtering would take most of the time."""

    def run(values: list, *arguments: Any) -> Any:
        kernel = eqx.combine(arrays.unflatten(values), rest.unflatten(leaves))
        return function(_Chart(kernel, family), *arguments)

    return jax.jit(run)


def _atoms(chart: _Chart, points: Array, x: Array) -> Atom:
    return jax.vmap(chart.atom, (0, None))(points, x)


def _points(chart: _Chart, atoms: Atom, x: Array) -> Array:
    return jax.vmap(chart.point, (0, None))(atoms, x)


def _modes(chart: _Chart, x: Array, known: Known) -> Array:
    """The kernel's own start for each row. With covariates its neighbours settle the slopes."""
    n = known[GROUPING].count if GROUPING in known else len(x)
    rows = Rows(x, jnp.full(n, 1 / n), known)
    sets = sum(0.1 ** min(j, 1) * np.roll(np.eye(n), j, 1) for j in range(1 + rows.covariates))
    sets = jnp.asarray(sets / np.sum(sets, 1))
    return _points(chart, chart.kernel.start(rows, sets, jnp.full(n, 1e4)), x)


def _paired(chart: _Chart, points: Array, x: Array, known: Known) -> Array:
    def one(point: Array, row: Array, own: Known) -> Array:
        return chart.kernel.log_likelihood(row, chart.atom(point, x), own)

    if (grouping := known.get(GROUPING)) is None:
        return jax.vmap(one)(points, x, known)
    return grouping.total(jax.vmap(one)(grouping.each(points.T).T, x, ungrouped(known)))


def _at_nodes(
    chart: _Chart, levels: Array, low: Array, high: Array, log_factors: Array, *cells: Any
) -> Array:
    def at(level: Array) -> Array:
        return _ratio(_paired(chart, (low + level * (high - low))[:, None], *cells), -log_factors)

    return jax.vmap(at)(levels)


def _logs(chart: _Chart, points: Array, x: Array, known: Known) -> Array:
    return jax.vmap(chart.logs, (0, None, None))(points, x, known)


def _ratio(logs: Array, log_density: Array) -> Array:
    excess = logs - log_density
    # Exact zeros, since products of tiny numbers are slow.
    return jnp.where(excess > -100, jnp.exp(jnp.minimum(excess, _LARGEST_LOG_RATIO)), 0)


def _with_columns(
    chart: _Chart, points: Array, x: Array, known: Known, weights: Array, log_density: Array
) -> tuple[Gradients, Array, Array]:
    def at(point: Array) -> tuple[Gradients, Array, Array]:
        def logs(point: Array) -> Array:
            return chart.logs(point, x, known)

        values, scores = row_slopes(logs, point)
        ratio = _ratio(values, log_density)
        shares = ratio * weights
        *_, own_bend = second_order(lambda point: logs(point) @ shares, point)
        outer = (scores * shares) @ scores.T
        information = jnp.maximum(jnp.diag(outer), abs(jnp.diag(own_bend)))
        sums: Any = ratio @ weights, scores @ shares, outer + own_bend, information
        column = ratio * jnp.sqrt(weights)
        return Gradients(*sums), column, column * scores

    return jax.vmap(at)(points)


def _gradients(*arguments: Any) -> Gradients:
    return _with_columns(*arguments)[0]
