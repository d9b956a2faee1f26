from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot.data import Known, Rows
from mixot.domains import Atom, Real, Record, Variance
from mixot.kernels._base import Shape
from mixot.kernels._gaussian import GaussianKernel, diagonal_em_statistics, noise_variance


class Normal(GaussianKernel):
    """N(mean, variance) on the line. Atoms are `{"mean", "variance"}`.

    The square of `known["scale"]` adds to each atom's variance.

    Args:
        shared_variance: Whether all atoms have one variance, which is repeated in each.
    """

    shared_variance: bool = eqx.field(static=True, default=False)

    sufficient = "variances"  # pyright: ignore

    def domain(self, shape: Shape) -> Record:
        return Record(mean=Real(), variance=Variance(shared=self.shared_variance))

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        mean, variance = atoms["mean"], atoms["variance"]
        return {"mean": (mean - shift) / scale, "variance": variance / scale / scale}

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        return atom["mean"], atom["variance"] + noise_variance(known)

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        return {"mean": mean, "variance": covariance.reshape(())}

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        over_atoms = jax.vmap(diagonal_em_statistics, (0, 0, None, None, 0))
        return over_atoms(atoms["mean"], atoms["variance"], rows.x, rows.known, weights)

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        first, second = statistics
        return {"mean": atom["mean"] + first, "variance": second - first**2}

    def coordinate_units(self, atom: Atom) -> Array:
        return jnp.stack([jnp.sqrt(atom["variance"]), atom["variance"]])

    @property
    def has_polynomials(self) -> bool:
        return self.shared_variance

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return noise_variance(known), 0.0, 0.0

    def latent_normal(self, atom: Atom) -> tuple[Array, Array]:
        return atom["mean"], atom["variance"]
