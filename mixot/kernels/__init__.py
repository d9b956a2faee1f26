"""Probability kernels f(x | θ), one family to a file."""

from mixot.kernels._base import Kernel
from mixot.kernels._binomial import Binomial
from mixot.kernels._exponential import Exponential
from mixot.kernels._multivariate_normal import MultivariateNormal
from mixot.kernels._normal import Normal
from mixot.kernels._normal_location import NormalLocation
from mixot.kernels._poisson import Poisson

__all__ = [
    "Binomial",
    "Exponential",
    "Kernel",
    "MultivariateNormal",
    "Normal",
    "NormalLocation",
    "Poisson",
]
