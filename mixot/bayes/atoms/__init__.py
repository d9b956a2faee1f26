"""The prior H of one atom, and the kernels to which each such law is conjugate."""

from mixot.bayes.atoms._base import AtomPrior, ConjugatePrior
from mixot.bayes.atoms._columns import Columns
from mixot.bayes.atoms._conjugacy import Conjugacy, conjugacy_of, default_prior, register
from mixot.bayes.atoms._elementary import Beta, Dirichlet, Gamma, Normal
from mixot.bayes.atoms._mean_and_variance import MeanAndVariance
from mixot.bayes.atoms._transformed import Transformed

__all__ = [
    "AtomPrior",
    "Beta",
    "Columns",
    "Conjugacy",
    "ConjugatePrior",
    "Dirichlet",
    "Gamma",
    "MeanAndVariance",
    "Normal",
    "Transformed",
    "conjugacy_of",
    "default_prior",
    "register",
]
