"""Sums over the rows of each cluster."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mixot._arrays import safe_divide


@dataclasses.dataclass(frozen=True)
class Cells:
    """Weighted rows, dealt to `count` clusters."""

    labels: Int[Array, " n"]
    weights: Float[Array, " n"]
    count: int

    @staticmethod
    def single(weights: Float[Array, " n"]) -> "Cells":
        return Cells(jnp.zeros(len(weights), jnp.int32), weights, 1)

    def sum(self, values: Float[Array, "n ..."]) -> Float[Array, "count ..."]:
        weights = self.weights.reshape(-1, *(1,) * (values.ndim - 1))
        weighted = jnp.where(weights > 0, weights * values, 0)
        if self.count == 1:
            return weighted.sum(0, keepdims=True)
        return jax.ops.segment_sum(weighted, self.labels, self.count)

    def by_row(self, values: Float[Array, "count ..."]) -> Float[Array, "#n ..."]:
        return values if self.count == 1 else values[self.labels]

    def mean(self, values: Array, precision: Array | float = 1.0) -> tuple[Array, Array]:
        """Each cluster's total precision, and its weighted mean, which is zero if it is empty."""
        total = self.sum(precision * jnp.ones_like(values))
        rough = safe_divide(self.sum(precision * values), total)
        # A running sum in float32 loses digits that the posterior of a large cluster needs.
        return total, rough + safe_divide(
            self.sum(precision * (values - self.by_row(rough))), total
        )
