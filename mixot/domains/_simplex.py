import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mixot._arrays import MASS_TOLERANCE
from mixot.domains._base import Coordinates
from mixot.domains._numbers import NonNegative


@dataclasses.dataclass(frozen=True)
class Simplex(NonNegative):
    """Probabilities that sum to one along the last axis.

    Args:
        levels: How many entries each row of a matrix uses, if not all. The rest are zero.
    """

    levels: tuple[int, ...] | None = dataclasses.field(default=None, kw_only=True)

    requirement = "probabilities that sum to one, with zeros past each column's levels"
    entangled = True

    @property
    def used(self) -> Bool[np.ndarray, "..."]:
        levels = self.shape[-1] if self.levels is None else np.array(self.levels)[:, None]
        return np.broadcast_to(np.arange(self.shape[-1]) < levels, self.shape)

    @property
    def size(self) -> int:
        return int(self.used.sum())

    @property
    def simplices(self) -> list[Int[np.ndarray, " _"]]:
        return np.split(np.arange(self.size), np.cumsum(self.used.sum(-1))[:-1])

    def contains(self, value: Any) -> Any:
        whole = abs(value.sum(-1, keepdims=True) - 1) < MASS_TOLERANCE
        return (value >= 0) & whole & (self.used | (value == 0))

    def admits(self, lower: Any, upper: Any) -> Any:
        least, most = (
            (end.clip(0, 1) * self.used).sum(-1, keepdims=True) for end in (lower, upper)
        )
        return (least < 1 + MASS_TOLERANCE) & (most > 1 - MASS_TOLERANCE) & (upper >= 0)

    def encode(self, value: Array) -> Coordinates:
        return jnp.ravel(value) if self.used.all() else value[self.used]

    def decode(self, coordinates: Coordinates) -> Array:
        if self.used.all():
            return coordinates.reshape(self.shape)
        return jnp.where(self.used, coordinates[self.used.cumsum().reshape(self.shape) - 1], 0)

    def confine(self, free: Coordinates) -> Coordinates:
        return self.encode(jax.nn.softmax(self.decode(free), where=self.used))

    def spread_bound(self, bound: Any, unbounded: float) -> Any:
        return bound.__array_namespace__().where(self.used, bound, unbounded)
