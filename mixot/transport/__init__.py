"""Optimal transport between mixing measures, under every JAX transform."""

from mixot.transport._exact import Solution, solve
from mixot.transport._sinkhorn import sinkhorn_divergence
from mixot.transport._status import TransportStatus
from mixot.transport._wasserstein import wasserstein

__all__ = ["Solution", "TransportStatus", "sinkhorn_divergence", "solve", "wasserstein"]
