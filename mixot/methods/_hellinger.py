from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from mixot._arrays import eps, frozen, replaced
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.methods._frame import Frame
from mixot.methods._histograms import (
    Cells,
    Histogram,
    Masses,
    Values,
    ValuesIfTheyRecur,
    Windows,
    cdf_obstacle,
    histogram_obstacle,
)
from mixot.methods._matching import Expected, Matching, Scalar

_CELLS, _WINDOWS = 64, 256


class Hellinger(Matching):
    """Minimum Hellinger distance: the loss is h² = 1 - Σ √(p q), between two sets of masses.

    For discrete rows that recur they are the probabilities and the frequencies. Otherwise they
    are those of about 2 n^0.4 cells of the line, or of Gaussian windows about 256 rows.
    """

    histogram: Histogram | None = eqx.field(default=None, init=False, repr=False)
    count: Scalar | None = eqx.field(default=None, init=False, repr=False)

    is_robust = is_default = True
    takes = frozenset({"truncation"})

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        exact = kernel.discrete and kernel.has_density
        return None if exact else histogram_obstacle(kernel, rows, self.truncation)

    @property
    def streams(self) -> bool:
        return not isinstance(self.histogram, Values | ValuesIfTheyRecur)

    def framed(self, frame: Frame) -> Self:
        return replaced(super().framed(frame), count=frozen(frame.count))

    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        assert self.count is not None
        count = jnp.maximum(self.count, jnp.sum(rows.weights > 0))
        if not (kernel.discrete and kernel.has_density):
            return replaced(self, histogram=self._blurred(kernel, rows, k, count))
        histogram = Values(rows, self.truncation)
        if histogram_obstacle(kernel, rows, self.truncation) is None:
            blurred = self._blurred(kernel, rows, k, count)
            histogram = ValuesIfTheyRecur(kernel, histogram, blurred, count)
        return replaced(self, histogram=histogram)

    def _blurred(self, kernel: Kernel, rows: Rows, k: int, count: Scalar) -> Cells | Windows:
        if cdf_obstacle(kernel, rows, self.truncation):
            # A few columns leave enough rows in a narrow window, which blurs the clusters less.
            return Windows(kernel, rows, _WINDOWS, min(rows.columns**0.5 / 2, 1))
        least = 2 * k * (1 + len(kernel.domain(rows.x.shape[1:]).marked("shared")))
        most = max(_CELLS, least)
        cells = jnp.clip(jnp.round(2 * count**0.4), least, most)
        return Cells(kernel, rows, cells, most, self.truncation)

    def statistics(self, kernel: Kernel, rows: Rows) -> Masses:
        assert self.histogram is not None
        return self.histogram.statistics(kernel, rows)

    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        assert self.histogram is not None
        return self.histogram.features(kernel, atom)

    def discrepancy(self, expected: Expected) -> Scalar:
        assert self.histogram is not None
        ours, theirs, rest = self.histogram.shares(expected, self.targets)
        return 1 - jnp.sum(theirs * _root(ours / jnp.where(theirs > 0, theirs, 1))) + rest


def _root(ratio: Array) -> Array:
    """The square root, with a finite slope at zero."""
    return jnp.sqrt(ratio + eps(ratio) ** 2)
