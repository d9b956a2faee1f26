"""Point estimates for hierarchies of measures, from rows in groups."""

from mixot.grouped._fit import fit
from mixot.grouped._marginal import group_measures, log_density
from mixot.grouped._multilevel import MultilevelMeans, multilevel_means
from mixot.grouped._result import BaseEstimates, BaseFit

__all__ = [
    "BaseEstimates",
    "BaseFit",
    "MultilevelMeans",
    "fit",
    "group_measures",
    "log_density",
    "multilevel_means",
]
