"""What the location families share."""

from typing import Any, Self

import jax
from jaxtyping import Array, ArrayLike

from mixot._arrays import as_numbers, replaced
from mixot.domains import Real
from mixot.kernels._base import Kernel, Shape, Symmetry
from mixot.status import require_positive


class LocationKernel(Kernel):
    """θ plus noise of a known scale, independent between columns."""

    scale: Array

    known_names = ("scale",)
    marginalises = True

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
        return require_positive(self.scale, "scale")

    def domain(self, shape: Shape) -> Real:
        return Real(shape)

    @property
    def collapses(self) -> bool:
        return False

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
        return {description: known["scale"] > 0} if "scale" in known else {}

    @property
    def symmetry(self) -> Symmetry:
        return "affine"

    def transform(self, atoms: Array, shift: Array, scale: Array) -> Array:
        return (atoms - shift) / scale

    def rescaled(self, scale: Array) -> Self:
        return replaced(self, scale=self.scale / scale)

    def noise_scale(self) -> Array:
        return self.scale

    def match_moments(self, mean: Array, covariance: Array) -> Array:
        return mean
