from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot import _lapack
from mixot._arrays import matmul
from mixot.data import OBSERVED, Known, Rows, observed_only
from mixot.domains import Atom, Covariance, FullCovariance, Real, Record
from mixot.kernels._base import Scalar, Shape, Symmetry
from mixot.kernels._gaussian import (
    GaussianKernel,
    diagonal_em_statistics,
    noise_variance,
    saturate,
)
from mixot.kernels._special import LOG_2PI
from mixot.kernels._sufficient import Sufficient

Structure = Literal["full", "diag", "spherical", "tied"]


class MultivariateNormal(GaussianKernel):
    """N(mean, covariance). Atoms are `{"mean", "covariance"}`.

    `known["scale"]` holds standard errors, one to a row or to a cell, whose squares add to
    each atom's variances.

    Args:
        covariance: `"full"` and `"tied"` (one matrix, repeated in each atom) store `(k, d, d)`,
            `"diag"` stores `(k, d)` and `"spherical"` stores `(k,)`.
    """

    covariance: Structure = eqx.field(static=True, default="full")

    def __check_init__(self) -> None:
        if self.covariance not in get_args(Structure):
            raise ValueError(
                f"covariance must be one of {get_args(Structure)}, not {self.covariance!r}."
            )

    @property
    def _is_matrix(self) -> bool:
        return self.covariance in ("full", "tied")

    @property
    def symmetry(self) -> Symmetry:
        return "isotropic" if self.covariance == "spherical" else "affine"

    @property
    def sufficient(self) -> Sufficient:
        return "covariances" if self._is_matrix else "variances"

    def domain(self, shape: Shape) -> Record:
        (d,) = shape
        if self._is_matrix:
            covariance = FullCovariance((d, d), self.covariance == "tied", dimension=d)
        else:
            covariance = Covariance((d,) if self.covariance == "diag" else (), dimension=d)
        return Record(mean=Real(shape), covariance=covariance)

    def row_shape(self, columns: int) -> Shape:
        return (columns,)

    def columns_of(self, atom: Atom) -> int:
        return atom["mean"].size if isinstance(atom, dict) and "mean" in atom else 1

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        covariance = atoms["covariance"]
        if self._is_matrix:
            covariance = covariance / scale / scale[:, None]
        else:
            own = scale if self.covariance == "diag" else scale[0]
            covariance = covariance / own / own
        return {"mean": (atoms["mean"] - shift) / scale, "covariance": covariance}

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        mean, noise = atom["mean"], noise_variance(known)
        if self._is_matrix:
            noise = noise * jnp.eye(len(mean), dtype=mean.dtype)
        return mean, atom["covariance"] + noise

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        if not self._is_matrix:
            return super().log_density(x, atom, known)
        whitener, log_normaliser = self._whitener(atom, known)
        z = matmul(whitener, x - atom["mean"])
        return log_normaliser - 0.5 * jnp.sum(saturate(z) ** 2)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        if known or not self._is_matrix:
            return super().log_densities(atoms, x, known)
        whitener, log_normaliser = jax.vmap(self._whitener, (0, None))(atoms, known)
        z = matmul(whitener, _centred(x, atoms["mean"]))
        return log_normaliser[:, None] - 0.5 * saturate(jnp.sum(z**2, axis=1), power=2)

    def _whitener(self, atom: Atom, known: Known) -> tuple[Float[Array, "d d"], Scalar]:
        """The inverse Cholesky factor of a row's observed cells, and its density's constant."""
        _, covariance = self.mean_and_variance(atom, known)
        identity = jnp.eye(len(covariance), dtype=covariance.dtype)
        if OBSERVED in known:
            covariance = jnp.where(
                jnp.outer(known[OBSERVED], known[OBSERVED]), covariance, identity
            )
        factor, whitener = _lapack.whitening(covariance)
        log_normaliser = -observed_only(jnp.log(jnp.diag(factor)) + LOG_2PI / 2, known).sum()
        return observed_only(whitener, known), log_normaliser

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        if not self._is_matrix:
            return super().sample(key, atoms, labels, known)
        mean, factors = atoms["mean"][labels], jax.vmap(_lapack.cholesky)(atoms["covariance"])
        own, errors = jax.random.normal(key, (2, *mean.shape), mean.dtype)
        # In batches, or the rows would hold a matrix each.
        spread = jax.lax.map(
            lambda row: (factors[row[0]] * row[1]).sum(1), (labels, own), batch_size=4096
        )
        return mean + spread + known.get("scale", 0.0) * errors

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        if not self._is_matrix:
            covariance = self._pool_columns(jnp.diag(covariance))
        return {"mean": mean, "covariance": covariance}

    def _pool_columns(self, variances: Array) -> Array:
        return variances.mean() if self.covariance == "spherical" else variances

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        if not self._is_matrix:
            over_atoms = jax.vmap(diagonal_em_statistics, (0, 0, None, None, 0))
            return over_atoms(atoms["mean"], atoms["covariance"], rows.x, rows.known, weights)
        if rows.known:
            return jax.vmap(self._conditional_moments, (0, None, 0))(atoms, rows, weights)
        return _two_moments(_centred(rows.x, atoms["mean"]), weights[:, None])

    def _conditional_moments(self, atom: Atom, rows: Rows, weights: Array) -> tuple[Array, Array]:
        """Weighted sums of the moments of the noiseless, centred rows, given what was seen."""
        covariance = atom["covariance"]
        whitener, _ = jax.vmap(self._whitener, (None, 0))(atom, rows.known)
        gain = matmul(whitener, covariance)
        z = (whitener * (rows.x - atom["mean"])[:, None]).sum(2)
        signal = (gain * z[..., None]).sum(1)
        explained = jnp.einsum(
            "nij,nik->jk", gain * weights[:, None, None], gain, precision="highest"
        )
        second = matmul(signal.T * weights, signal) + weights.sum() * covariance - explained
        return matmul(weights, signal), second

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        first, second = statistics
        if self._is_matrix:
            covariance = second - jnp.outer(first, first)
        else:
            covariance = self._pool_columns(second - first**2)
        return {"mean": atom["mean"] + first, "covariance": covariance}

    def coordinate_units(self, atom: Atom) -> Array:
        mean, covariance = atom["mean"], atom["covariance"]
        if not self._is_matrix:
            deviation = jnp.broadcast_to(jnp.sqrt(covariance), mean.shape)
            return jnp.concatenate([deviation, jnp.ravel(covariance)])
        deviation = jnp.sqrt(jnp.diag(covariance))
        conditional = jnp.diag(_lapack.cholesky(covariance))
        # The units of D and L: the rounding of the matrix moves neither by much more than eps.
        diagonal = jnp.eye(len(mean), dtype=bool)
        units = deviation[:, None] * jnp.where(diagonal, conditional, 1 / conditional)
        return jnp.concatenate([deviation, units[np.tril_indices(len(mean))]])

    @property
    def has_polynomials(self) -> bool:
        return self.covariance == "tied"

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return noise_variance(known), 0.0, 0.0

    def latent_normal(self, atom: Atom) -> tuple[Array, Array]:
        return atom["mean"], atom["covariance"]


def _centred(x: Float[Array, "n d"], means: Float[Array, "k d"]) -> Float[Array, "k d n"]:
    """Rows minus each mean, before any product, so that far clusters keep their digits."""
    return x.T - means[..., None]


@jax.custom_jvp
def _two_moments(centred: Float[Array, "k d n"], weights: Array) -> tuple[Array, Array]:
    """With roots of the weights one array serves as both factors, but has no derivative at 0."""
    root = jnp.sqrt(weights)
    scaled = centred * root
    return matmul(scaled, root.mT)[..., 0], matmul(scaled, scaled.mT)


@_two_moments.defjvp
def _two_moments_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (centred, weights), (moves, changes) = primals, tangents
    shifted, gained = moves * weights, centred * changes
    half = matmul(shifted + gained / 2, centred.mT)
    return _two_moments(*primals), ((shifted + gained).sum(2), half + half.mT)
