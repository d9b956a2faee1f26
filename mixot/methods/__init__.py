"""Estimators: each says how far a measure is from the data, and shares one solver."""

from mixot.methods._base import Method
from mixot.methods._mle import MLE
from mixot.methods._mmd import MMD
from mixot.methods._moments import Moments

__all__ = ["MLE", "MMD", "Method", "Moments"]
