"""Estimate mixing measures, and measure them by optimal transport."""

from mixot import domains, kernels, order, rkhs, transport
from mixot._empirical_bayes import Posteriors, empirical_bayes
from mixot._fit import fit
from mixot._npmle import NonparametricFit, npmle
from mixot._replicate import replicate
from mixot._select_order import select_order
from mixot.measure import MixingMeasure
from mixot.methods import MLE, MMD, Method, Moments
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.status import ConvergenceWarning, Status
from mixot.transport import wasserstein

__all__ = [
    "MLE",
    "MMD",
    "ConvergenceWarning",
    "Fit",
    "Method",
    "MixingMeasure",
    "Mixture",
    "Moments",
    "NonparametricFit",
    "Posteriors",
    "Status",
    "domains",
    "empirical_bayes",
    "fit",
    "kernels",
    "npmle",
    "order",
    "replicate",
    "rkhs",
    "select_order",
    "transport",
    "wasserstein",
]
