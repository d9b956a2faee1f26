"""Priors on mixing measures, and their posteriors."""

from mixot.bayes._diagnostics import effective_size, r_hat
from mixot.bayes._sample import admixture, dp, finite, hdp, sample
from mixot.bayes._topics import Topics, topics
from mixot.bayes.atoms import (
    AtomPrior,
    Beta,
    Columns,
    Conjugacy,
    ConjugatePrior,
    Dirichlet,
    Gamma,
    MeanAndVariance,
    Normal,
    Transformed,
    register,
)
from mixot.bayes.posterior import Ball, HierarchicalPosterior, Posterior
from mixot.bayes.priors import (
    DirichletProcess,
    FiniteDirichlet,
    Hierarchy,
    MixtureOfFiniteMixtures,
)

__all__ = [
    "AtomPrior",
    "Ball",
    "Beta",
    "Columns",
    "Conjugacy",
    "ConjugatePrior",
    "Dirichlet",
    "DirichletProcess",
    "FiniteDirichlet",
    "Gamma",
    "HierarchicalPosterior",
    "Hierarchy",
    "MeanAndVariance",
    "MixtureOfFiniteMixtures",
    "Normal",
    "Posterior",
    "Topics",
    "Transformed",
    "admixture",
    "dp",
    "effective_size",
    "finite",
    "hdp",
    "r_hat",
    "register",
    "sample",
    "topics",
]
