"""Weighted rows, the one form in which estimators see data."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, is_concrete

T = TypeVar("T")
Known = dict[str, Array]

# The entry of `known` that marks the cells of x which are not missing.
OBSERVED = "observed"
# The entries that hold the ends of a censored row, whose x is then some point between them.
LOWER, UPPER = "lower", "upper"
# The one entry with a shape of its own. The others have a value for each cell of x.
COVARIATES = "covariates"
# The entry that seeds a simulator's draws for each row.
SEEDS = "seeds"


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
    """

    x: Float[Array, "n ..."]
    weights: Float[Array, " n"]
    known: Known

    @property
    def size(self) -> int:
        return self.x.shape[0]

    @property
    def columns(self) -> int:
        return self.x.size // self.size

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

    def take(self, index: Array, weights: Array) -> "Rows":
        return Rows(self.x[index], weights, {name: v[index] for name, v in self.known.items()})

    def sum_over_blocks(self, function: Callable[["Rows"], T], width: int) -> T:
        """Add `function(block)` over blocks, so that its work stays in the cache.

        Args:
            function: Returns weighted sums over the rows that it is given.
            width: About how many numbers it holds for each row.
        """
        budget = 2**18 if jax.default_backend() == "cpu" else 2**26
        count = -(-self.size // max(budget // width, 256))
        if count == 1:
            return function(self)
        length = 32 * -(-self.size // (32 * count))
        count = -(-self.size // length)

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def on_block(number: Array) -> T:
            # The last block overlaps its neighbour, and the repeated rows get no weight.
            start = jnp.minimum(number * length, self.size - length)
            block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, length), self)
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
