"""Normal noise with a known covariance in each row."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mixot import _lapack
from mixot._arrays import as_numbers, is_concrete, matmul
from mixot.data import Known
from mixot.domains import FullCovariance, Real
from mixot.kernels._base import Kernel, Scalar, Shape
from mixot.kernels._gaussian import saturate
from mixot.kernels._special import LOG_2PI
from mixot.mixture import Mixture

COVARIANCE = "covariance"


class CorrelatedNormal(Kernel):
    """N(θ, S) for the row's own S, held as the rows of its inverse Cholesky factor."""

    dimension: int = eqx.field(static=True)

    @property
    def known_names(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return tuple(f"whitener {j}" for j in range(self.dimension))

    @property
    def columns(self) -> int:
        return self.dimension

    def domain(self, shape: Shape) -> Real:
        return Real(shape)

    def _whitener(self, known: Known) -> Array:
        return jnp.stack([known[name] for name in self.known_names])

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        # Written out, so that it fuses into one loop over the rows.
        total = jnp.zeros((), x.dtype)
        for j, name in enumerate(self.known_names):
            z = sum(known[name][i] * (x[i] - atom[i]) for i in range(j + 1))
            total += jnp.log(known[name][j]) - (saturate(jnp.asarray(z)) ** 2 + LOG_2PI) / 2
        return total

    def draw(self, key: PRNGKeyArray, atom: Array, known: Known) -> Array:
        noise = jax.random.normal(key, atom.shape, atom.dtype)
        return atom + _lapack.solve_lower(self._whitener(known), noise[:, None])[:, 0]

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        factor = _lapack.solve_lower(self._whitener(known), jnp.eye(len(atom), dtype=atom.dtype))
        return atom, matmul(factor, factor.T)

    def match_moments(self, mean: Array, covariance: Array) -> Array:
        return mean

    def read_covariances(self, known: Any, leading: tuple[int, ...]) -> Known:
        """`known={"covariance": S}` as this kernel's own known values."""
        if not isinstance(known, Mapping) or set(known) != {COVARIANCE}:
            raise ValueError('This model takes known={"covariance": matrices}, and nothing else.')
        matrices, d = as_numbers(known[COVARIANCE], 'known["covariance"]'), self.dimension
        if matrices.shape not in ((d, d), (*leading, d, d)):
            raise ValueError(
                f'known["covariance"] has shape {matrices.shape}, but x needs {(*leading, d, d)}: '
                "a matrix for each row."
            )
        xp: Any = np if is_concrete(matrices) else jnp
        with np.errstate(invalid="ignore"):
            valid = FullCovariance((d, d), dimension=d).contains(matrices).all((-2, -1))
        if is_concrete(valid) and not valid.all():
            raise ValueError(
                'known["covariance"] must be symmetric and positive definite. Row '
                f"{np.argmin(valid)} is not."
            )
        whitener = xp.linalg.inv(xp.linalg.cholesky(matrices))
        whitener = xp.broadcast_to(
            xp.where(valid[..., None, None], whitener, np.nan), (*leading, d, d)
        )
        return {name: whitener[..., j, :] for j, name in enumerate(self.known_names)}


class CorrelatedMixture(Mixture):
    """A mixture of `CorrelatedNormal`, whose methods take `known={"covariance": S}`."""

    def _read_known(self, known: Any, leading: tuple[int, ...]) -> Known:
        assert isinstance(self.kernel, CorrelatedNormal)
        return super()._read_known(self.kernel.read_covariances(known, leading), leading)
