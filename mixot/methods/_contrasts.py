"""Matching a finite list of unbiased estimates, in one of three norms."""

import abc
from typing import Literal, Self, get_args

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot import _lapack
from mixot._arrays import diagonal, frozen, matmul, replaced
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.methods._matching import Expected, Matching, Scalar

Norm = Literal["efficient", "euclidean", "sup"]
# Keeps the weighting defined when the estimates are linearly dependent on these rows.
_RIDGE = 1e-3


class Contrasts(Matching):
    """The differences between G φ and the mean of t_φ(x), for each φ in a list.

    Attributes:
        whitener: The inverse Cholesky factor of the covariance of the t_φ.
        size: Their typical standard deviation, which the solver divides by.
    """

    norm: Norm = eqx.field(static=True)
    whitener: Float[Array, "m m"] | None = eqx.field(default=None, init=False, repr=False)
    size: Scalar | None = eqx.field(default=None, init=False, repr=False)

    # Such losses have valleys so flat that a loose tolerance would stop far from the bottom.
    tolerances = (2e-7, 1e-12)

    def __check_init__(self) -> None:
        if self.norm not in get_args(Norm):
            raise ValueError(f"norm must be one of {get_args(Norm)}, not {self.norm!r}.")

    @abc.abstractmethod
    def tests(self, kernel: Kernel, rows: Rows) -> tuple[Float[Array, "m n"], Float[Array, " n"]]:
        """Each t_φ at each row, and the weights to average them by."""

    def _width(self, rows: Rows) -> int:
        return 64 * rows.columns

    def statistics(self, kernel: Kernel, rows: Rows) -> tuple[Expected, Scalar]:
        def on_block(block: Rows) -> tuple[Array, Array]:
            values, weights = self.tests(kernel, block)
            return matmul(values, weights), weights.sum()

        return rows.sum_over_blocks(on_block, self._width(rows))

    def weighted(self, kernel: Kernel, rows: Rows, floor: float | None = None) -> Self:
        """The method with its weighting. Each variance counts as `floor` more than it is."""
        sums, total = self.statistics(kernel, rows)

        def on_block(block: Rows) -> Array:
            values, weights = self.tests(kernel, block)
            deviations = values - (sums / total)[:, None]
            return matmul(deviations * (weights / total), deviations.T)

        covariance = rows.sum_over_blocks(on_block, self._width(rows))
        variances = diagonal(covariance)
        least = variances.min(where=variances > 0, initial=jnp.inf) if floor is None else floor
        variances += jnp.where(least < jnp.inf, least, 1)
        _, whitener = _lapack.whitening(covariance + _RIDGE * jnp.diag(variances))
        return replaced(self, whitener=whitener, size=frozen(jnp.sqrt(variances.mean())))

    @property
    def estimates(self) -> Expected:
        return self.targets[0] / self.targets[1]

    @property
    def is_supremum(self) -> bool:
        return self.norm == "sup" and not self.smooth

    @property
    def unit(self) -> Array | float:
        assert self.size is not None
        return {"efficient": 1.0, "euclidean": self.size**2, "sup": self.size}[self.norm]

    def discrepancy(self, expected: Expected) -> Scalar:
        assert self.whitener is not None and self.size is not None
        residual = expected - self.estimates
        euclidean = self.norm == "euclidean"
        residual = residual / self.size if euclidean else (self.whitener * residual).sum(1)
        return 0.5 * jnp.sum(residual**2)

    def gaps(self, expected: Expected) -> Float[Array, " 2*m"]:
        assert self.size is not None
        residual = (expected - self.estimates) / self.size
        return jnp.append(residual, -residual)
