"""Where an atom's parameters live.

A domain is static, and its methods act on one atom. It says which values are valid, how far
apart two of them are, and how the solver sees them: as a vector of coordinates within bounds.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PyTree

from mixot._arrays import eps, matmul
from mixot._linalg import ldl

Atom = PyTree[Array]
Coordinates = Float[Array, " size"]


class Domain:
    """The set of values that an atom can take: one `Real` array, or a `Record` of them."""

    def embed(self, atom: Atom) -> Float[Array, " m"]:
        """`atom` as a vector, such that the ground metric is Euclidean."""
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(atom)])

    @property
    def parts(self) -> tuple["Real", ...]:
        """The domain of each array in an atom."""
        raise NotImplementedError

    def split(self, atom: Atom) -> list[Any]:
        """The arrays of an atom, in the order of `parts`."""
        raise NotImplementedError

    def join(self, values: list[Any]) -> Atom:
        """The inverse of `split`."""
        raise NotImplementedError

    def map(self, function: Callable[..., Any], *atoms: Atom) -> Atom:
        """Apply `function(part, *values)` to each array."""
        values = zip(self.parts, *map(self.split, atoms), strict=True)
        return self.join([function(*arguments) for arguments in values])

    def flatten(self, atom: Atom) -> Coordinates:
        """The solver's coordinates of `atom`."""
        return jnp.concatenate(self.split(self.map(lambda part, a: part.encode(a), atom)))

    def unflatten(self, coordinates: Coordinates) -> Atom:
        """The inverse of `flatten`."""
        return self.map(lambda part, a: part.decode(a), self.sections(coordinates))

    def sections(self, coordinates: Coordinates) -> Atom:
        """Each array's own coordinates, in the structure of an atom."""
        ends = np.cumsum([part.size for part in self.parts])
        return self.join(list(jnp.split(coordinates, ends[:-1])))


@dataclasses.dataclass(frozen=True)
class Real(Domain):
    """An array of real numbers.

    Args:
        shape: Its shape in one atom.
        shared: Whether every atom has the same value.
    """

    shape: tuple[int, ...] = ()
    shared: bool = False

    requirement = "finite"
    # Values that differ by a multiple of this are the same point.
    period: ClassVar[float | None] = None

    @property
    def parts(self) -> tuple["Real", ...]:
        return (self,)

    def split(self, atom: Any) -> list[Any]:
        return [atom]

    def join(self, values: list[Any]) -> Any:
        return values[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scale(self) -> Bool[np.ndarray, " size"]:
        """The coordinates that move by factors, and whose limit is a collapsed component."""
        return np.zeros(self.size, bool)

    @property
    def is_variance(self) -> Bool[np.ndarray, " size"]:
        """The scales that can shrink onto any few rows, with a likelihood that has no bound."""
        return np.zeros(self.size, bool)

    def contains(self, value: Any) -> Any:
        """Which entries are valid, for NumPy or JAX arrays with any leading axes."""
        return abs(value) < np.inf

    def encode(self, value: Array) -> Coordinates:
        return jnp.ravel(value)

    def decode(self, coordinates: Coordinates) -> Array:
        return coordinates.reshape(self.shape)

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        """Bounds on the coordinates, given the least standard deviation of each column."""
        return -np.inf, np.inf

    def relative_floor(self, coordinates: Coordinates, location: Coordinates) -> Coordinates:
        """A further lower bound, below which rounding the atom would lose its rows.

        Args:
            location: The atom's first field, measured from the data's own zero.
        """
        return jnp.full_like(coordinates, -np.inf)

    def clip(self, coordinates: Coordinates, lower: Coordinates, upper: Coordinates) -> Coordinates:
        """A nearby valid value within the bounds."""
        return jnp.clip(coordinates, lower, upper)

    def constrainable(self) -> "Real":
        """The same domain, with the value's own entries as coordinates."""
        return self

    def spread_bound(self, bound: Any, unbounded: float) -> Any:
        """One number as a bound on every entry that it can sensibly bound."""
        return bound * np.ones(self.shape)


class NonNegative(Real):
    requirement = "zero or more"

    def contains(self, value: Any) -> Any:
        return (value >= 0) & (value < np.inf)

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, np.inf


class UnitInterval(Real):
    requirement = "between 0 and 1"

    def contains(self, value: Any) -> Any:
        return (value >= 0) & (value <= 1)

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, 1.0


class Positive(Real):
    requirement = "positive"

    @property
    def is_scale(self) -> Bool[np.ndarray, " size"]:
        return np.ones(self.size, bool)

    def contains(self, value: Any) -> Any:
        return (value > 0) & (value < np.inf)

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, np.inf


class Rate(Positive):
    """The reciprocal of a scale, so its floor is a ceiling."""

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 0.0, 1 / resolution


class Variance(Positive):
    """The variance about a mean, which is the first field of its `Record`."""

    @property
    def is_variance(self) -> Bool[np.ndarray, " size"]:
        return self.is_scale

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return (resolution if self.shape else resolution.max()) ** 2, np.inf

    def relative_floor(self, coordinates: Coordinates, location: Coordinates) -> Coordinates:
        floor = (4 * eps(location) * location) ** 2
        return floor if self.shape else floor.max(keepdims=True)


@dataclasses.dataclass(frozen=True)
class Covariance(Variance):
    """A diagonal covariance, stored as its diagonal or as one variance for all columns."""

    dimension: int = 1

    def embed(self, atom: Array) -> Float[Array, " m"]:
        full = atom if atom.ndim == 2 else atom * jnp.eye(self.dimension, dtype=atom.dtype)
        return jnp.ravel(full)


@dataclasses.dataclass(frozen=True)
class FullCovariance(Covariance):
    """A positive definite matrix.

    The coordinates are the factors of L D Lᵀ, in which a floor on the conditional variances D
    is a plain bound. A user's constraints need the matrix's own entries: `factored=False`.
    """

    factored: bool = True

    requirement = "symmetric and positive definite"

    @property
    def size(self) -> int:
        return self.dimension * (self.dimension + 1) // 2

    @property
    def is_scale(self) -> Bool[np.ndarray, " size"]:
        return np.equal(*self._triangle)

    @property
    def _triangle(self) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(self.dimension)

    def _symmetric(self, coordinates: Coordinates) -> Float[Array, "d d"]:
        position = np.zeros(self.shape, int)
        position[self._triangle] = position.T[self._triangle] = np.arange(self.size)
        return coordinates[position]

    def _factor(self, coordinates: Coordinates) -> Float[Array, "d d"]:
        identity = jnp.eye(self.dimension, dtype=coordinates.dtype)
        return jnp.tril(self._symmetric(coordinates), -1) + identity

    def contains(self, value: Any) -> Any:
        xp = value.__array_namespace__()
        deviation = xp.sqrt(abs(xp.diagonal(value, axis1=-2, axis2=-1)))
        scale = deviation[..., None] * deviation[..., None, :]
        correlation = xp.nan_to_num(value / xp.where(scale > 0, scale, 1))
        definite = xp.linalg.eigvalsh(correlation)[..., :1, None] > 0
        return definite & (abs(correlation - correlation.mT) < 1e-4)

    def encode(self, value: Array) -> Coordinates:
        return (ldl(value, 10 * eps(value)) if self.factored else value)[self._triangle]

    def decode(self, coordinates: Coordinates) -> Array:
        if not self.factored:
            return self._symmetric(coordinates)
        factor = self._factor(coordinates)
        product = matmul(factor * coordinates[self.is_scale], factor.T)
        return (product + product.T) / 2

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return jnp.where(self.is_scale, resolution[self._triangle[0]] ** 2, -np.inf), np.inf

    def relative_floor(self, coordinates: Coordinates, location: Coordinates) -> Coordinates:
        floor = super().relative_floor(coordinates, location)
        if self.factored:
            # Rounding the matrix disturbs each D by what the regression on earlier columns cancels.
            factor = self._factor(coordinates)
            inverse = solve_triangular(
                factor, jnp.eye(self.dimension, dtype=floor.dtype), lower=True
            )
            variances = (factor**2 * coordinates[self.is_scale]).sum(1)
            explained = (jnp.tril(inverse, -1) ** 2 * variances).sum(1)
            floor = jnp.maximum(floor, max(100 * eps(floor), 1e-10) * explained)
        return jnp.where(self.is_scale, floor[self._triangle[0]], -np.inf)

    def clip(self, coordinates: Coordinates, lower: Coordinates, upper: Coordinates) -> Coordinates:
        if self.factored:
            return jnp.clip(coordinates, lower, upper)
        # Shrinking a variance alone could leave a correlation above one.
        shrink = jnp.sqrt(jnp.fmin(upper / coordinates, 1)[self.is_scale])
        inside = jnp.clip(coordinates * jnp.outer(shrink, shrink)[self._triangle], lower, upper)
        # So could a covariance that is held off zero. Then the variances grow to make room.
        matrix = self._symmetric(inside)
        unit = jax.lax.rsqrt(jnp.diag(matrix))
        least = jnp.linalg.eigvalsh(matrix * jnp.outer(unit, unit))[0]
        growth = jnp.where(self.is_scale & (least < 100 * eps(least)), 1.1 - least, 1)
        return jnp.minimum(inside * growth, upper)

    def constrainable(self) -> "FullCovariance":
        return dataclasses.replace(self, factored=False)

    def spread_bound(self, bound: Any, unbounded: float) -> Any:
        """One number bounds the variances, and leaves the covariances free."""
        xp = bound.__array_namespace__()
        return xp.where(np.eye(self.dimension, dtype=bool), bound, unbounded)


@dataclasses.dataclass(frozen=True, init=False)
class Record(Domain):
    """Atoms that are dicts, with a domain for each field. The first field orders the atoms."""

    fields: tuple[tuple[str, Real], ...]

    def __init__(self, **fields: Real):
        object.__setattr__(self, "fields", tuple(fields.items()))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.fields)

    @property
    def parts(self) -> tuple[Real, ...]:
        return tuple(part for _, part in self.fields)

    def split(self, atom: Mapping[str, Any]) -> list[Any]:
        return [atom[name] for name in self.names]

    def join(self, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def embed(self, atom: Mapping[str, Array]) -> Float[Array, " m"]:
        return jnp.concatenate([part.embed(atom[name]) for name, part in self.fields])


class Angle(Real):
    """Radians, whose ground metric is arc length."""

    period = 2 * math.pi
