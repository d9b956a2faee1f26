from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mixot.data import Known, Rows, observed_only
from mixot.kernels._gaussian import GaussianKernel
from mixot.kernels._location import LocationKernel
from mixot.kernels._means import MeanKernel


class NormalLocation(LocationKernel, GaussianKernel, MeanKernel):
    """N(θ, scale²), in any number of columns. Atoms are locations, `(k,)` or `(k, d)`.

    Args:
        scale: The standard deviation: one number, or one for each column. `known["scale"]`
            replaces it row by row.
    """

    sufficient = "means"  # pyright: ignore

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        return atom, known.get("scale", self.scale) ** 2

    def precision(self, rows: Rows) -> Array:
        precision = rows.known.get("scale", self.scale) ** -2
        return observed_only(jnp.broadcast_to(precision, rows.x.shape), rows.known)

    def coordinate_units(self, atom: Array) -> Array:
        return jnp.ones(atom.size, atom.dtype)

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return known.get("scale", self.scale) ** 2, 0.0, 0.0
