"""Estimators: each says how far a measure is from the data, and shares one solver."""

from mixot.methods._base import Method
from mixot.methods._hellinger import Hellinger
from mixot.methods._ks import KS
from mixot.methods._mle import MLE
from mixot.methods._mmd import MMD
from mixot.methods._moments import Moments
from mixot.methods._phi import PhiDistance
from mixot.methods._sinkhorn import Sinkhorn

__all__ = ["KS", "MLE", "MMD", "Hellinger", "Method", "Moments", "PhiDistance", "Sinkhorn"]
