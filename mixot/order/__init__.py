"""Criteria for `select_order`, and ways to reduce a measure that has too many atoms."""

from mixot.order._base import Criterion
from mixot.order._bootstrap import Bootstrap
from mixot.order._cross_validation import CrossValidation
from mixot.order._dendrogram import Dendrogram, Tree, dendrogram
from mixot.order._group_sort_fuse import GroupSortFuse
from mixot.order._information import AIC, BIC, ICL
from mixot.order._merge_truncate_merge import merge_truncate_merge
from mixot.order._result import Comparison, Path, Selection
from mixot.order._threshold import Threshold

__all__ = [
    "AIC",
    "BIC",
    "ICL",
    "Bootstrap",
    "Comparison",
    "Criterion",
    "CrossValidation",
    "Dendrogram",
    "GroupSortFuse",
    "Path",
    "Selection",
    "Threshold",
    "Tree",
    "dendrogram",
    "merge_truncate_merge",
]
