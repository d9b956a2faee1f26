"""The parts of a simulation study: its grid, its checkpoint and its results."""

from mixot.studies.checkpoint import CheckpointWarning
from mixot.studies.rates import Rate
from mixot.studies.result import Study

__all__ = ["CheckpointWarning", "Rate", "Study"]
