from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from mixot._arrays import as_numbers
from mixot.data import Known, Rows
from mixot.domains import Real
from mixot.kernels._base import MeanKernel, Shape
from mixot.kernels._gaussian import GaussianKernel, observed_only
from mixot.status import require


class NormalLocation(GaussianKernel, MeanKernel):
    """N(θ, scale²), in any number of columns. Atoms are locations, `(k,)` or `(k, d)`.

    Args:
        scale: The standard deviation: one number, or one for each column. `known["scale"]`
            replaces it row by row.
    """

    scale: Array

    def __init__(self, scale: ArrayLike = 1.0):
        self.scale = as_numbers(scale, "scale")
        if self.scale.ndim > 1:
            raise ValueError(
                f"scale must be a number or a vector, not of shape {self.scale.shape}."
            )
        if self.scale.size == 1:
            self.scale = self.scale.reshape(())
        self.validate()

    def validate(self) -> Any:
        return require(
            (self.scale > 0) & (self.scale < np.inf), "scale must be positive and finite."
        )

    def domain(self, shape: Shape) -> Real:
        return Real(shape)

    def row_shape(self, columns: int) -> Shape:
        if self.scale.size not in (1, columns):
            raise ValueError(
                f"scale has {self.scale.size} entries, but x has {columns} column(s). For a scale "
                'in each row, pass known={"scale": ...}.'
            )
        return (columns,) if columns > 1 else ()

    def columns_of(self, atom: Array) -> int:
        return jax.tree.leaves(atom)[0].size

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        description = 'known["scale"] must be positive, since an exact row has no density'
        return {description: known["scale"] > 0} if known else {}

    def transform(self, atoms: Array, shift: Array, scale: Array) -> Array:
        return (atoms - shift) / scale

    def rescaled(self, scale: Array) -> Self:
        return eqx.tree_at(lambda kernel: kernel.scale, self, self.scale / scale)

    def noise_scale(self) -> Array:
        return self.scale

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        return atom, known.get("scale", self.scale) ** 2

    def from_mean(self, mean: Array) -> Array:
        return mean

    def precision(self, rows: Rows) -> Array:
        precision = rows.known.get("scale", self.scale) ** -2
        return observed_only(jnp.broadcast_to(precision, rows.x.shape), rows.known)

    def coordinate_units(self, atom: Array) -> Array:
        return jnp.ones_like(atom)

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return known.get("scale", self.scale) ** 2, 0.0, 0.0
