"""What is known of f(x | θ) as a function of one real θ, which makes the gap a true bound.

The density of each row rises to a mode and falls again, and continues to complex θ near a centre,
where `growth` bounds it. That bounds the error of interpolating it.
"""

import abc
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from mixot import kernels
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.kernels._base import MeanKernel

Index = Int[np.ndarray, " p"]
Values = Float[np.ndarray, " p"]


class Smoothness(abc.ABC):
    """Facts about each row of one data set."""

    modes: Float[np.ndarray, " n"]

    # Each density is convex on either side of its mode, so every atom sits on a mode.
    kinked: ClassVar[bool] = False

    @abc.abstractmethod
    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        """A bound on log |f(θ) / f(c)| for complex θ within `radius` of the cell's centre c."""

    @abc.abstractmethod
    def widths(self) -> Any:
        """About how far each row can move from its mode before it is noticed."""


class QuadraticVariance(Smoothness):
    """An exponential family in its mean θ, whose score is (y - θ) / (v0 + v1 θ + v2 θ²)."""

    def __init__(self, modes: Any, coefficients: tuple):
        self.modes = np.asarray(modes)
        self.coefficients = [np.asarray(v) for v in coefficients]

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        v0, v1, v2 = (v[index] if v.ndim else v for v in self.coefficients)
        centre, least = (low + high) / 2, v0
        if v1.any() or v2.any():
            variance, slope = v0 + centre * (v1 + centre * v2), v1 + 2 * centre * v2
            least = np.maximum(variance - radius * (abs(slope) + radius * abs(v2)), 0)
        return radius * (abs(self.modes[index] - centre) + radius / 2) / least

    def widths(self) -> Any:
        v0, v1, v2 = self.coefficients
        return np.sqrt(v0 + self.modes * (v1 + self.modes * v2))


class DoubleExponential(Smoothness):
    """exp(-|x - θ| / scale), which is entire in a cell that does not hold x."""

    kinked = True

    def __init__(self, modes: Any, scale: Any):
        self.modes, self.scale = modes, np.broadcast_to(scale, modes.shape)

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        mode = self.modes[index]
        return np.where((low < mode) & (mode < high), np.inf, radius / self.scale[index])

    def widths(self) -> Any:
        return self.scale


def smoothness_of(kernel: Kernel, rows: Rows) -> Smoothness | None:
    """The facts, or None if the atoms are not one number or the kernel does not offer them."""
    if rows.x.ndim > 1 or sum(part.size for part in kernel.domain(()).parts) > 1:
        return None
    if isinstance(kernel, getattr(kernels, "LaplaceLocation", ())):
        return DoubleExponential(rows.x, rows.known.get("scale", kernel.scale))
    if not isinstance(kernel, MeanKernel):
        return None
    try:
        coefficients = (0.0, 0.0, 1.0) if isinstance(kernel, kernels.Exponential) else kernel.variance_function(rows.known)
    except NotImplementedError:
        return None
    return QuadraticVariance(kernel.feature(rows.x, rows.known), coefficients)
