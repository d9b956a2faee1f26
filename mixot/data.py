"""Weighted rows, the one form in which estimators see data."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mixot._arrays import as_numbers, is_concrete
from mixot._grouping import Grouping, lay_out
from mixot._platform import on_cpu

T = TypeVar("T")
Known = dict[str, Any]

# The entry of `known` that marks the cells of x which are not missing.
OBSERVED = "observed"
# The entries that hold the ends of a censored row, whose x is then some point between them.
LOWER, UPPER = "lower", "upper"
# The one entry with a shape of its own. The others have a value for each cell of x.
COVARIATES = "covariates"
# The entry that seeds a simulator's draws for each row.
SEEDS = "seeds"
# The entry that holds the rows' `Grouping`.
GROUPING = "grouping"


def ungrouped(known: Known) -> Known:
    return {name: value for name, value in known.items() if name != GROUPING}


def observed_only(cells: Array, known: Known) -> Array:
    return jnp.where(known[OBSERVED], cells, 0) if OBSERVED in known else cells


class Intervals(eqx.Module):
    """Censored or binned rows, in place of x. Each lies between its ends, both included.

    Equal ends mean an exact value, and an infinite end or None is open.
    """

    lower: Array
    upper: Array

    def __init__(self, lower: ArrayLike | None, upper: ArrayLike | None):
        low = as_numbers(-np.inf if lower is None else lower, "lower")
        high = as_numbers(np.inf if upper is None else upper, "upper")
        if low.shape != high.shape and low.ndim and high.ndim:
            raise ValueError(f"lower has shape {low.shape}, but upper has shape {high.shape}.")
        xp: Any = np if is_concrete(low, high) else jnp
        dtype = xp.result_type(*[end for end in (low, high) if end.ndim] or [low])
        self.lower, self.upper = (end.astype(dtype) for end in xp.broadcast_arrays(low, high))


class Rows(eqx.Module):
    """Observations with their shares of the total weight and their known values.

    The weights sum to one over a whole data set, so sums over blocks of rows add up to means.
    A row of zero weight changes nothing.

    With a `grouping` the observation is the group: `weights`, `size`, `take` and the blocks go by
    group, while x and the known values stay those of single rows.
    """

    x: Float[Array, "n ..."]
    weights: Float[Array, " n"]
    known: Known

    @property
    def grouping(self) -> Grouping | None:
        return self.known.get(GROUPING)

    @property
    def size(self) -> int:
        return self.x.shape[0] if self.grouping is None else self.weights.shape[0]

    @property
    def columns(self) -> int:
        return self.x.size // self.x.shape[0]

    @property
    def covariates(self) -> int:
        return self.known[COVARIATES].shape[1] if COVARIATES in self.known else 0

    @property
    def cell_weights(self) -> Float[Array, "n d"]:
        """Each cell's share of its column's observed weight."""
        if OBSERVED not in self.known:
            return self.weights[:, None]
        weights = self.weights[:, None] * self.known[OBSERVED]
        return weights / weights.sum(0)

    def width(self, k: int, independent: bool = False) -> int:
        """About how many numbers k atoms need for each row.

        Known values make it a matrix each, unless the columns are `independent`.
        """
        return k * (self.columns ** (2 if self.known and not independent else 1) + self.covariates)

    def normalised(self) -> "Rows":
        """The rows with frequencies turned into shares."""
        return Rows(self.x, self.weights / self.weights.sum(), self.known)

    def by_row(self, weights: Array) -> Array:
        """Weights of the observations as weights of single rows."""
        return weights if self.grouping is None else self.grouping.spread(weights)

    def by_observation(self, values: Array) -> Array:
        """Values of single rows, summed over each observation."""
        return values if self.grouping is None else self.grouping.total(values)

    def flat(self) -> "Rows":
        """Single rows, each with the weight of its group."""
        if self.grouping is None:
            return self
        return Rows(self.x, self.by_row(self.weights), ungrouped(self.known))

    def pooled(self) -> "Rows":
        """Single rows, with weights that sum to one."""
        return self if self.grouping is None else self.flat().normalised()

    def regrouped(self, grouping: Grouping, select: Callable, weights: Array) -> "Rows":
        x, known = jax.tree.map(select, (self.x, ungrouped(self.known)))
        return Rows(x, weights, known | {GROUPING: grouping})

    def take(self, index: Array, weights: Array) -> "Rows":
        if self.grouping is not None:
            return self.regrouped(*self.grouping.take(index), weights)
        return Rows(self.x[index], weights, {name: v[index] for name, v in self.known.items()})

    def keeping(self, kept: Bool[Array, " n"]) -> "Rows":
        """The rows, with a copy of the heaviest in the place of each that is not `kept`."""
        xp: Any = np if is_concrete(self, kept) else jnp
        heaviest = xp.argmax(self.weights)
        if self.grouping is not None:
            return self.take(xp.where(kept, xp.arange(self.size), heaviest), self.weights)

        def filled(cells: Array) -> Array:
            # Not a gather of all rows, which would bring every device's share to each.
            mask = kept.reshape(-1, *(1,) * (cells.ndim - 1))
            return xp.where(mask, cells, xp.asarray(cells)[heaviest[None]])

        return Rows(filled(self.x), self.weights, jax.tree.map(filled, self.known))

    def _block(self, start: Array, length: int) -> "Rows":
        def cut(array: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, length, axis)

        if self.grouping is None:
            return jax.tree.map(cut, self)
        block = self.grouping.on_strips(lambda places: cut(places, 1), None, length)
        return self.regrouped(*block, cut(self.weights))

    def sum_over_blocks(
        self, function: Callable[["Rows"], T], width: int, shared: bool = True
    ) -> T:
        """Add `function(block)` over blocks, so that its work stays in the cache.

        Args:
            function: Returns weighted sums over the rows that it is given.
            width: About how many numbers it holds for each row.
            shared: Whether, within `jax.set_mesh`, each device takes a share of the rows.
        """
        budget = 2**18 if on_cpu() else 2**26
        least, step, grouping = 256, 32, self.grouping
        if grouping is not None:
            least, step, width = 16, 8, width * grouping.width
        count = -(-self.size // max(budget // width, least))
        # No block could end between two groups of several strips.
        if count == 1 or (grouping is not None and grouping.owners is not None):
            return function(self)
        if grouping is None and shared and (mesh := jax.sharding.get_abstract_mesh()).auto_axes:
            sums = jax.vmap(lambda own: own.sum_over_blocks(function, width, shared=False))
            return jax.tree.map(lambda a: a.sum(0), sums(self._by_device(mesh)))
        length = step * -(-self.size // (step * count))
        count = -(-self.size // length)

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def on_block(number: Array) -> T:
            # The last block overlaps its neighbour, and the repeated rows get no weight.
            start = jnp.minimum(number * length, self.size - length)
            block = self._block(start, length)
            fresh = start + jnp.arange(length) >= number * length
            return function(Rows(block.x, jnp.where(fresh, block.weights, 0), block.known))

        def add(carry: tuple[T, T], number: Array) -> tuple[tuple[T, T], None]:
            # Kahan's summation: float32 would otherwise blur the gradient over many blocks.
            total, excess = carry
            term = jax.tree.map(jnp.subtract, on_block(number), excess)
            updated = jax.tree.map(jnp.add, total, term)
            return (updated, jax.tree.map(lambda u, t, y: u - t - y, updated, total, term)), None

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_block, 0))
        return jax.lax.scan(add, (zero, zero), jnp.arange(count))[0][0]

    def _by_device(self, mesh: Any) -> "Rows":
        """The rows behind a leading axis, of which each device holds one entry."""
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)

        def dealt(cells: Array, mode: str = "edge") -> Array:
            if spare := -self.size % devices:
                cells = jnp.pad(cells, [(0, spare)] + [(0, 0)] * (cells.ndim - 1), mode)
            cells = cells.reshape(devices, -1, *cells.shape[1:])
            return jax.lax.with_sharding_constraint(cells, jax.P(mesh.auto_axes))

        return Rows(dealt(self.x), dealt(self.weights, "constant"), jax.tree.map(dealt, self.known))


def laid_out(
    rows: Rows, labels: Any, count: int, width: int | None = None
) -> tuple[Rows, Grouping]:
    """Single rows, whose weights are repeats, in the order of their `lay_out`."""
    grouping, cells = lay_out(labels, rows.weights, count, width)
    if cells is None:
        return rows, grouping
    rows = rows if is_concrete(cells) else jax.tree.map(jnp.asarray, rows)
    return rows.take(cells, grouping.repeats.ravel()), grouping
