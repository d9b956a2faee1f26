"""Estimate mixing measures, and measure them by optimal transport."""

from mixot import domains
from mixot.measure import MixingMeasure
from mixot.status import ConvergenceWarning

__all__ = ["ConvergenceWarning", "MixingMeasure", "domains"]
