from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import even_levels, frozen, matmul, replaced, weighted_quantile_rows
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.methods._histograms import cdf_obstacle, sorted_column
from mixot.methods._matching import Expected, Matching, Scalar

_COARSE_POINTS = 128


class KS(Matching):
    """Minimum Kolmogorov-Smirnov distance: the loss is sup |F_G(x) - F_n(x)|, on the line.

    The supremum is reached at a row, or just before one. Cramér and von Mises's loss guides
    each start, and then the supremum itself is minimised.
    """

    is_robust = is_default = True
    takes = frozenset({"truncation"})
    streams = False  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        return cdf_obstacle(kernel, rows, self.truncation)

    @property
    def is_supremum(self) -> bool:
        return not self.smooth

    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        return self

    def box(self, kernel: Kernel, rows: Rows) -> tuple[Any, Any]:
        """Past the rows a light atom changes nothing, and could drift to any distance."""
        if (
            self.truncation is not None
            or not np.isin(kernel.symmetry, ("affine", "isotropic")).all()
        ):
            return super().box(kernel, rows)
        domain, unit = kernel.domain(rows.x.shape[1:]), jnp.ones_like(rows.x[0])
        coordinates = jnp.ones((1, len(domain.marked("shared"))), unit.dtype)
        shifted = kernel.transform(jax.vmap(domain.unflatten)(coordinates), unit, unit)
        is_location = jax.vmap(domain.flatten)(shifted)[0] < 0.5
        x, counted = rows.x.ravel(), rows.weights > 0
        low, high = x.min(where=counted, initial=jnp.inf), x.max(where=counted, initial=-jnp.inf)
        reach = jnp.where(is_location & (low < high), high - low, jnp.inf)
        return low - reach, high + reach

    def statistics(self, kernel: Kernel, rows: Rows) -> tuple[Array, Array, Array, Array]:
        """The sorted rows with their weights, and F_n just before each and at it."""
        x, weights = sorted_column(kernel, rows)
        cumulative = jnp.append(0, jnp.cumsum(weights))
        cumulative /= cumulative[-1]
        index, rises = jnp.arange(len(x)), frozen(x[1:] > x[:-1])
        first = jax.lax.cummax(jnp.where(jnp.append(True, rises), index, 0))
        last = jax.lax.cummin(jnp.where(jnp.append(rises, True), index, len(x)), reverse=True)
        return x, weights, cumulative[first], cumulative[last + 1]

    def coarse(self) -> Self:
        x, weights, before, at = self.targets
        index = weighted_quantile_rows(weights, even_levels(_COARSE_POINTS, x.dtype))
        even = jnp.full(_COARSE_POINTS, 1 / _COARSE_POINTS, x.dtype)
        return replaced(self, targets=(x[index], even, before[index], at[index]))

    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        """The cdf at the rows, just before them if it has jumps, and at any truncation's ends."""
        x = self.targets[0]
        points = [x] if (before := kernel.before(x)) is None else [x, before]
        if self.truncation is None:
            return jax.vmap(lambda x: kernel.tails(x, atom, {})[0])(jnp.concatenate(points))
        lower, upper = (end.reshape(1) for end in self.truncation)
        outside = kernel.before(lower)
        points = jnp.concatenate([*points, upper, lower if outside is None else outside])
        below, above = jax.vmap(lambda x: kernel.extended_tails(x, atom, {}))(points)
        # The mass from the lower end, by whichever tails are smaller.
        return jnp.where(below[-1] < 0.5, below - below[-1], above[-1] - above)[:-1]

    def _cdf(self, expected: Expected) -> tuple[Array, Array]:
        """F_G just before the rows, and at them."""
        if self.truncation is not None:
            expected = expected[:-1] / expected[-1]
        count = len(self.targets[0])
        return expected[-count:], expected[:count]

    def gaps(self, expected: Expected) -> Float[Array, " 2*n"]:
        before, at = self._cdf(expected)
        return jnp.append(before - self.targets[2], self.targets[3] - at)

    def discrepancy(self, expected: Expected) -> Scalar:
        over, under = jnp.split(self.gaps(expected), 2)
        return matmul((over - under) ** 2, self.targets[1])
