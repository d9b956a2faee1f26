"""Probability kernels f(x | θ), one family to a file."""

from mixot.kernels._base import Kernel
from mixot.kernels._beta import Beta
from mixot.kernels._binomial import Binomial
from mixot.kernels._categorical import Bernoulli, Categorical
from mixot.kernels._custom import Custom
from mixot.kernels._exponential import Exponential
from mixot.kernels._gamma import Gamma
from mixot.kernels._ghs import GHS
from mixot.kernels._independent import Independent
from mixot.kernels._laplace_location import LaplaceLocation
from mixot.kernels._log_normal import LogNormal
from mixot.kernels._multinomial import Multinomial
from mixot.kernels._multivariate_normal import MultivariateNormal
from mixot.kernels._negative_binomial import NegativeBinomial
from mixot.kernels._normal import Normal
from mixot.kernels._normal_location import NormalLocation
from mixot.kernels._poisson import Poisson
from mixot.kernels._product import Product
from mixot.kernels._regression import Regression
from mixot.kernels._skew_normal import SkewNormal
from mixot.kernels._student import Cauchy, StudentT
from mixot.kernels._von_mises import VonMises
from mixot.kernels._weibull import Weibull

__all__ = [
    "GHS",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Custom",
    "Exponential",
    "Gamma",
    "Independent",
    "Kernel",
    "LaplaceLocation",
    "LogNormal",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalLocation",
    "Poisson",
    "Product",
    "Regression",
    "SkewNormal",
    "StudentT",
    "VonMises",
    "Weibull",
]
