from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, replaced
from mixot._spread import weighted_moments
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.methods._frame import Frame
from mixot.methods._histograms import Cells, Masses, Windows, cdf_obstacle, histogram_obstacle
from mixot.methods._matching import Expected, Matching, Scalar
from mixot.status import require_positive
from mixot.transport._entropic import entropic_optimum

_CELLS, _WINDOWS, _MAX_STEPS = 24, 64, 200
# At a much smaller ε, the loss has a near kink where the masses of two clusters balance.
_RELATIVE_EPSILON = 0.2


class Sinkhorn(Matching):
    """Minimum Sinkhorn divergence between the mixture and the data, for the cost |x - y|².

    Both are first put on the same points: about 24 cells of the line, or Gaussian windows about
    64 rows, with more where the atoms have many parameters.

    Args:
        epsilon: ε, in the square of the data's units. By default 0.2 times the mean cost
            between two rows.
    """

    epsilon: Any
    scale: Any = eqx.field(default=None, init=False, repr=False)
    histogram: Cells | Windows | None = eqx.field(default=None, init=False, repr=False)

    is_default = True
    takes = frozenset({"truncation"})
    roughness = 16.0
    tolerances = (3e-5, 1e-7)

    def __init__(self, epsilon: ArrayLike | None = None):
        self.epsilon = None if epsilon is None else as_numbers(epsilon, "epsilon").reshape(())
        self._validate_epsilon()

    def _validate_epsilon(self) -> Any:
        return self.epsilon is None or require_positive(self.epsilon, "epsilon")

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        return self._validate_epsilon()

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        if not kernel.has_variance and self.truncation is None:
            return f"{kernel.name} lacks a variance, which a squared cost needs"
        return histogram_obstacle(kernel, rows, self.truncation)

    @property
    def unit(self) -> Array:
        return self.epsilon

    def framed(self, frame: Frame) -> Self:
        return replaced(super().framed(frame), scale=frame.scale.ravel())

    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        size = k * (1 + len(kernel.domain(rows.x.shape[1:]).marked("shared")))
        if cdf_obstacle(kernel, rows, self.truncation):
            histogram = Windows(kernel, rows, max(_WINDOWS, 3 * size))
        else:
            count = max(_CELLS, 2 * size)
            histogram = Cells(kernel, rows, count, count, self.truncation)
        epsilon = self.epsilon
        if epsilon is None:
            _, (covariance,) = weighted_moments(rows.x.reshape(rows.size, -1).T, rows.weights[None])
            mean_cost = 2 * jnp.sum(jnp.diag(covariance) * self.scale * self.scale)
            epsilon = jnp.where(mean_cost > 0, _RELATIVE_EPSILON * mean_cost, 1)
        return replaced(self, histogram=histogram, epsilon=epsilon)

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        assert self.histogram is not None
        return self.histogram.statistics(kernel, rows)

    def aimed(self, targets: Masses) -> Self:
        assert self.histogram is not None
        _, theirs, _ = self.histogram.shares(targets, targets)
        return super().aimed((targets, self._transport(theirs, theirs)))

    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        assert self.histogram is not None
        return self.histogram.features(kernel, atom)

    def _transport(self, a: Masses, b: Masses) -> Float[Array, ""]:
        """The entropic cost in units of ε."""
        assert self.histogram is not None
        points = self.histogram.points.reshape(len(a), -1) * (self.scale / jnp.sqrt(self.epsilon))
        optimum = entropic_optimum(a, b, ((points[:, None] - points) ** 2).sum(2), _MAX_STEPS)
        return optimum.value * jnp.where(optimum.converged, 1, jnp.nan)

    def discrepancy(self, expected: Expected) -> Scalar:
        assert self.histogram is not None
        targets, within_data = self.targets
        ours, theirs, rest = self.histogram.shares(expected, targets)
        across, within = jax.vmap(self._transport, (None, 0))(ours, jnp.stack([theirs, ours]))
        return across - (within + within_data) / 2 + rest
