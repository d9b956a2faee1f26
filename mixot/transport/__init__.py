"""Distances between mixing measures, their laws and their densities, under every JAX transform."""

from mixot.transport._align import align
from mixot.transport._barycenter import barycenter
from mixot.transport._batches import pairwise_wasserstein, stack
from mixot.transport._costs import Circular, Cost, Weighted
from mixot.transport._densities.composite import Composite
from mixot.transport._densities.density import Estimate
from mixot.transport._densities.divergences import hellinger, kullback_leibler, total_variation
from mixot.transport._densities.mmd import mmd
from mixot.transport._exact import Solution, solve
from mixot.transport._generalized import generalized_wasserstein
from mixot.transport._ipm import hierarchical_ipm
from mixot.transport._moments import moment_distance
from mixot.transport._nested import nested_wasserstein
from mixot.transport._orlicz import orlicz_wasserstein
from mixot.transport._product import product_distance
from mixot.transport._sinkhorn import EntropicSolution, entropic_transport, sinkhorn_divergence
from mixot.transport._sliced import sliced_wasserstein
from mixot.transport._status import TransportStatus
from mixot.transport._voronoi import uniform_voronoi_loss, voronoi_loss
from mixot.transport._wasserstein import coupling, wasserstein

__all__ = [
    "Circular",
    "Composite",
    "Cost",
    "EntropicSolution",
    "Estimate",
    "Solution",
    "TransportStatus",
    "Weighted",
    "align",
    "barycenter",
    "coupling",
    "entropic_transport",
    "generalized_wasserstein",
    "hellinger",
    "hierarchical_ipm",
    "kullback_leibler",
    "mmd",
    "moment_distance",
    "nested_wasserstein",
    "orlicz_wasserstein",
    "pairwise_wasserstein",
    "product_distance",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "solve",
    "stack",
    "total_variation",
    "uniform_voronoi_loss",
    "voronoi_loss",
    "wasserstein",
]
