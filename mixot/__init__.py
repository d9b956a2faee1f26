"""Estimate mixing measures, and measure them by optimal transport."""

from mixot import (
    background,
    bayes,
    domains,
    grouped,
    kernels,
    order,
    penalties,
    rkhs,
    theory,
    transport,
)
from mixot._binned import sample_binned
from mixot._bootstrap import bootstrap
from mixot._empirical_bayes import Posteriors, empirical_bayes
from mixot._fit import fit
from mixot._npmle import NonparametricFit, npmle
from mixot._replicate import replicate
from mixot._resamples import Refits
from mixot._select_order import select_order
from mixot._stream import Stream
from mixot._study import study
from mixot._unconstrained import Unconstrained
from mixot._version import __version__
from mixot.data import Intervals
from mixot.groups import Groups
from mixot.measure import MixingMeasure
from mixot.methods import KS, MLE, MMD, Hellinger, Method, Moments, PhiDistance, Sinkhorn
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.status import ConvergenceWarning, Status
from mixot.studies import CheckpointWarning, Rate, Study
from mixot.transport import wasserstein

__all__ = [
    "KS",
    "MLE",
    "MMD",
    "CheckpointWarning",
    "ConvergenceWarning",
    "Fit",
    "Groups",
    "Hellinger",
    "Intervals",
    "Method",
    "MixingMeasure",
    "Mixture",
    "Moments",
    "NonparametricFit",
    "PhiDistance",
    "Posteriors",
    "Rate",
    "Refits",
    "Sinkhorn",
    "Status",
    "Stream",
    "Study",
    "Unconstrained",
    "__version__",
    "background",
    "bayes",
    "bootstrap",
    "domains",
    "empirical_bayes",
    "fit",
    "grouped",
    "kernels",
    "npmle",
    "order",
    "penalties",
    "replicate",
    "rkhs",
    "sample_binned",
    "select_order",
    "study",
    "theory",
    "transport",
    "wasserstein",
]
