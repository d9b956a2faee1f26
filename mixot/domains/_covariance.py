import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot import _lapack
from mixot._arrays import eps, matmul
from mixot._linalg import ldl
from mixot.domains._base import Coordinates, Marks
from mixot.domains._numbers import Variance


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
    entangled = True

    @property
    def size(self) -> int:
        return self.dimension * (self.dimension + 1) // 2

    @property
    def is_scale(self) -> Marks:  # pyright: ignore[reportIncompatibleVariableOverride]
        return np.equal(*self._triangle)

    has_floor = is_width = is_variance = is_scale  # pyright: ignore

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

    @property
    def ends(self) -> tuple[Any, Any]:
        return np.where(self.is_scale, 0, -np.inf), np.inf

    def contains(self, value: Any) -> Any:
        xp = value.__array_namespace__()
        deviation = xp.sqrt(abs(xp.diagonal(value, axis1=-2, axis2=-1)))
        scale = deviation[..., None] * deviation[..., None, :]
        correlation = xp.nan_to_num(value / xp.where(scale > 0, scale, 1))
        if xp is np:
            definite = np.linalg.eigvalsh(correlation)[..., :1, None] > 0
        else:
            # float32 eigenvalues would round below zero for a fit's own covariance at its floor.
            factor = jnp.vectorize(_lapack.cholesky, signature="(d,d)->(d,d)")(correlation)
            definite = factor[..., -1:, -1:] > 0
        return definite & (abs(correlation - correlation.mT) < 1e-4)

    def admits(self, lower: Any, upper: Any) -> Any:
        return (upper > 0) | ~np.eye(self.dimension, dtype=bool)

    def release(self, coordinates: Coordinates) -> Coordinates:
        return jnp.where(self.is_scale, super().release(coordinates), coordinates)

    def confine(self, free: Coordinates) -> Coordinates:
        return jnp.where(self.is_scale, jnp.exp(jnp.where(self.is_scale, free, 0)), free)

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

    def relative_floor(
        self, coordinates: Coordinates, location: Coordinates, zero: Array
    ) -> Coordinates:
        floor = super().relative_floor(coordinates, location, zero)
        if self.factored:
            # Rounding the matrix disturbs each D by what the regression on earlier columns cancels.
            factor = self._factor(coordinates)
            inverse = _lapack.solve_lower(factor, jnp.eye(self.dimension, dtype=floor.dtype))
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
        least = _lapack.eigvalsh(matrix * jnp.outer(unit, unit))[0]
        growth = jnp.where(self.is_scale & (least < 100 * eps(least)), 1.1 - least, 1)
        return jnp.minimum(inside * growth, upper)

    def constrainable(self) -> "FullCovariance":
        return dataclasses.replace(self, factored=False)

    def spread_bound(self, bound: Any, unbounded: float) -> Any:
        """One number bounds the variances, and leaves the covariances free."""
        xp = bound.__array_namespace__()
        return xp.where(np.eye(self.dimension, dtype=bool), bound, unbounded)
