"""Arrays whose entries each lie in an interval, or on the circle."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Float

from mixot._arrays import eps, principal
from mixot.domains._base import Coordinates, Real


@dataclasses.dataclass(frozen=True)
class Between(Real):
    """Numbers from `lower` to `upper`, which are finite and both included."""

    lower: float = dataclasses.field(default=0.0, kw_only=True)
    upper: float = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        if not -math.inf < self.lower < self.upper < math.inf:
            raise ValueError(f"Between needs finite lower < upper, not {self.lower, self.upper}.")

    @property
    def requirement(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"between {self.lower:g} and {self.upper:g}"

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    def contains(self, value: Any) -> Any:
        return (value >= self.lower) & (value <= self.upper)

    def release(self, coordinates: Coordinates) -> Coordinates:
        share, least = (coordinates - self.lower) / (self.upper - self.lower), eps(coordinates)
        return logit(jnp.clip(share, least, 1 - least))

    def confine(self, free: Coordinates) -> Coordinates:
        return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(free)


class UnitInterval(Between):
    """Probabilities."""

    is_share = True


class _HalfLine(Real):
    @property
    def ends(self) -> tuple[Any, Any]:
        return 0.0, np.inf

    def release(self, coordinates: Coordinates) -> Coordinates:
        return jnp.log(jnp.where(coordinates > 0, coordinates, eps(coordinates)))

    def confine(self, free: Coordinates) -> Coordinates:
        return jnp.exp(free)

    def _for_entries(self, by_column: Array) -> Array:
        return by_column if by_column.shape == self.shape else by_column.max()


class NonNegative(_HalfLine):
    requirement = "zero or more"
    is_share = True

    def contains(self, value: Any) -> Any:
        return (value >= 0) & (value < np.inf)


class Positive(_HalfLine):
    """Positive numbers of no known role. Any of them may let a component collapse."""

    requirement = "positive"
    is_scale = is_width = True

    def contains(self, value: Any) -> Any:
        return (value > 0) & (value < np.inf)


@dataclasses.dataclass(frozen=True)
class Shape(Positive):
    """Positive numbers that cannot collapse a component. Estimates stay at or under `ceiling`."""

    ceiling: float = dataclasses.field(default=math.inf, kw_only=True)

    is_width = False

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, self.ceiling


class Rate(Positive):
    """The reciprocal of a scale about zero, so its floor is a ceiling."""

    has_floor, is_width = True, False

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, 1 / self._for_entries(resolution)


@dataclasses.dataclass(frozen=True)
class Concentration(Positive):
    """A number without units that narrows a component: its relative width to the `-power`."""

    power: int = dataclasses.field(default=2, kw_only=True)

    has_floor = True

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, (1e3 if resolution.dtype == jnp.float32 else 1e5) ** self.power


class Scale(Positive):
    """A width in the data's units, about a location that is the first field of its `Record`."""

    has_floor = True

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return self._for_entries(resolution), np.inf


class Variance(Scale):
    """The square of a `Scale`."""

    is_variance = True

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return self._for_entries(resolution) ** 2, np.inf

    def relative_floor(
        self, coordinates: Coordinates, location: Coordinates, zero: Array
    ) -> Coordinates:
        floor = (4 * eps(location) * (location - zero)) ** 2
        return floor if floor.shape == self.shape[:1] else floor.max(keepdims=True)


class Angle(Real):
    """Radians, whose ground metric is arc length."""

    period = 2 * math.pi

    def clip(self, coordinates: Coordinates, lower: Coordinates, upper: Coordinates) -> Coordinates:
        ends = jnp.stack([lower, upper, lower + math.pi, upper - math.pi])
        middle = jnp.where(jnp.isfinite(lower), ends[2], jnp.where(upper < np.inf, ends[3], 0))
        middle = jnp.where(jnp.isfinite(ends[:2]).all(0), lower / 2 + upper / 2, middle)
        return jnp.clip(middle + principal(coordinates - middle, self.period), lower, upper)

    def average(self, shares: Float[Array, " k"], values: Array) -> Array:
        sine, cosine = (Real.average(self, shares, f(values)) for f in (jnp.sin, jnp.cos))
        return jnp.arctan2(sine, cosine)
