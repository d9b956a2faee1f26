"""What is known of f(x | θ) as a function of one real θ, which makes the gap a true bound.

The density of each row rises to a mode and falls again, and continues to complex θ near a centre,
where `growth` bounds it. That bounds the error of interpolating it.
"""

import abc
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, Int

from mixot import kernels
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.kernels._means import MeanKernel

Index = Int[np.ndarray, " p"]
Values = Float[np.ndarray, " p"]


class Smoothness(abc.ABC):
    """Facts about each row of one data set, in a coordinate θ that suits the family.

    Attributes:
        modes: The θ at which each row's density is highest.
        widths: About how far each x can move before it is noticed.
    """

    modes: Float[np.ndarray, " n"]
    widths: Any

    # Each density is convex on either side of its mode, so every atom sits on a mode.
    kinked: ClassVar[bool] = False

    @staticmethod
    def to_atom(kernel: Any, point: Array) -> Array:
        return point

    @staticmethod
    def to_point(kernel: Any, atom: Array) -> Array:
        return atom

    @property
    def ends(self) -> tuple[float, float]:
        """Beyond the last mode every density falls, so no atom lies there."""
        return self.modes.min(), self.modes.max()

    def nearest(self, index: Index, low: Values, high: Values) -> Values:
        """Where in its cell each row's density is highest."""
        return np.clip(self.modes[index], low, high)

    @abc.abstractmethod
    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        """A bound on log |f(θ) / f(c)| for complex θ within `radius` of the cell's centre c."""


class _QuadraticVariance(Smoothness):
    """An exponential family in its mean θ, whose score is (y - θ) / (v0 + v1 θ + v2 θ²)."""

    def __init__(self, kernel: Any, rows: Rows):
        self.modes = np.asarray(kernel.feature(rows.x, rows.known))
        self.coefficients = v0, v1, v2 = list(map(np.asarray, kernel.variance_function(rows.known)))
        varies = v1.any() or v2.any()
        self.widths = np.sqrt(v0 + self.modes * (v1 + self.modes * v2) if varies else v0)

    @staticmethod
    def to_atom(kernel: Any, point: Array) -> Array:
        return kernel.from_mean(point)

    @staticmethod
    def to_point(kernel: Any, atom: Array) -> Array:
        return kernel.to_mean(atom)

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        v0, v1, v2 = (v[index] if v.ndim else v for v in self.coefficients)
        centre, least = (low + high) / 2, v0
        if v1.any() or v2.any():
            variance, slope = v0 + centre * (v1 + centre * v2), v1 + 2 * centre * v2
            least = np.maximum(variance - radius * (abs(slope) + radius * abs(v2)), 0)
        return radius * (abs(self.modes[index] - centre) + radius / 2) / least


class _LogNormal(_QuadraticVariance):
    """log x is normal with mean θ."""

    to_atom, to_point = staticmethod(Smoothness.to_atom), staticmethod(Smoothness.to_point)

    def __init__(self, kernel: Any, rows: Rows):
        self.modes, self.widths = np.log(rows.x), rows.x * np.sqrt(min(kernel.log_variance, 1))
        self.coefficients = list(np.array([kernel.log_variance, 0, 0]))


class _Weibull(Smoothness):
    """In θ = log scale the log density is u - exp(u), for u = shape (log x - θ)."""

    def __init__(self, kernel: Any, rows: Rows):
        self.modes, self.widths = np.log(rows.x), rows.x / max(kernel.shape, 1)
        self.shape = kernel.shape

    @staticmethod
    def to_atom(kernel: Any, point: Array) -> Array:
        return point.__array_namespace__().exp(point)

    @staticmethod
    def to_point(kernel: Any, atom: Array) -> Array:
        return atom.__array_namespace__().log(atom)

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        hazard = np.exp(self.shape * (self.modes[index] - (low + high) / 2))
        return self.shape * radius + hazard * np.expm1(self.shape * radius)


class _Laplace(Smoothness):
    """exp(-|x - θ| / scale), which is entire in a cell that does not hold x."""

    kinked = True

    def __init__(self, kernel: Any, rows: Rows):
        self.modes = np.asarray(rows.x)
        self.widths = np.broadcast_to(np.asarray(rows.known.get("scale", kernel.scale)), rows.size)

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        mode = self.modes[index]
        return np.where((low < mode) & (mode < high), np.inf, radius / self.widths[index])


class _Student(Smoothness):
    """A power of the distances from θ to the two poles x ± i scale √df."""

    def __init__(self, kernel: Any, rows: Rows):
        self.modes, self.df = np.asarray(rows.x), kernel.df
        self.widths, self.pole = kernel.scale * min(kernel.df, 1), kernel.scale * kernel.df**0.5

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        gap = abs(self.modes[index] - (low + high) / 2)
        loss = radius * (2 * gap + radius) / (gap**2 + self.pole**2)
        return -(self.df + 1) / 2 * np.log1p(-np.minimum(loss, 1))


class _VonMises(Smoothness):
    """exp(κ cos(x - θ)), once round the circle."""

    def __init__(self, kernel: Any, rows: Rows):
        self.modes = (np.asarray(rows.x) + np.pi) % (2 * np.pi) - np.pi
        self.pull, self.widths = kernel.concentration, max(kernel.concentration, 1) ** -0.5

    @property
    def ends(self) -> tuple[float, float]:
        return -np.pi, np.pi

    def nearest(self, index: Index, low: Values, high: Values) -> Values:
        centre = (low + high) / 2
        return np.clip(
            centre + (self.modes[index] - centre + np.pi) % (2 * np.pi) - np.pi, low, high
        )

    def growth(self, index: Index, low: Values, high: Values, radius: Values) -> Values:
        slope = abs(np.sin(self.modes[index] - (low + high) / 2))
        return self.pull * (slope * np.sinh(radius) + 2 * np.sinh(radius / 2) ** 2)


_FAMILIES: dict[type, Any] = {
    kernels.LaplaceLocation: _Laplace,
    kernels.StudentT: _Student,
    kernels.Cauchy: _Student,
    kernels.LogNormal: _LogNormal,
    kernels.Weibull: _Weibull,
    kernels.VonMises: _VonMises,
}


def smoothness_of(kernel: Kernel, rows: Rows) -> Smoothness | None:
    """The facts, or None unless rows and atoms are each one number, in a family that has them."""
    if rows.x.ndim > 1 or not set(rows.known) <= set(kernel.known_names):
        return None
    if [part.shape for part in kernel.domain(()).parts] != [()]:
        return None
    if isinstance(kernel, MeanKernel) and kernel.overrides("variance_function"):
        return _QuadraticVariance(kernel, rows)
    family = _FAMILIES.get(type(kernel))
    return family and family(kernel, rows)
