"""Integrals of a density with one mode on the line, for kernels with no closed forms.

The support is opened to the whole line by a logarithm or a logit, and the nodes are Gauss's in
t = asinh((z - centre) / width), which spans a narrow peak and a heavy tail alike. The nodes are
held fixed, so the results have derivatives of every order in every parameter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from mixot._arrays import eps, frozen, with_derivatives_of

Scalar = Float[Array, ""]
_LADDER = 2 ** np.arange(-7, 6.6, 0.75)
_BODY = 3.5


class Chart(NamedTuple):
    """A map from the open interval between these ends to the whole line."""

    lower: float
    upper: float

    def to_line(self, x: Array) -> Array:
        """Points on or past an end go to a large finite value."""
        if self == (-math.inf, math.inf):
            return x
        gaps = (x - self.lower, 1), (self.upper - x, -1)
        tiny = jnp.finfo(x.dtype).tiny
        finite = (gap for gap, end in zip(gaps, self, strict=True) if abs(end) < math.inf)
        return sum(sign * jnp.log(jnp.where(gap < tiny, tiny, gap)) for gap, sign in finite)  # pyright: ignore

    def from_line(self, z: Array) -> Array:
        if self.upper == math.inf:
            return z if self.lower == -math.inf else self.lower + jnp.exp(z)
        if self.lower == -math.inf:
            return self.upper - jnp.exp(-z)
        return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(z)

    def log_slope(self, z: Array) -> Array:
        """log dx/dz."""
        if self.upper == math.inf:
            return jnp.zeros_like(z) if self.lower == -math.inf else z
        if self.lower == -math.inf:
            return -z
        return math.log(self.upper - self.lower) + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)


class Line(NamedTuple):
    """A log density of z, with a point near its mode and the width of its sharper side."""

    log_density: Callable[[Scalar], Scalar]
    centre: Scalar
    width: Scalar

    @property
    def _farthest(self) -> float:
        return 20.0 if self.width.dtype == jnp.float32 else 60.0

    def _stretch(self, z: Array) -> Array:
        t = jnp.arcsinh((z - frozen(self.centre)) / frozen(self.width))
        return jnp.clip(t, 1 - self._farthest, self._farthest - 1)

    def _at(self, t: Float[Array, " m"]) -> tuple[Float[Array, " m"], Float[Array, " m"]]:
        """z, and the log density of t."""
        centre, width = frozen((self.centre, self.width))
        # Cheaper than sinh and cosh, and as accurate beside the width.
        rise, fall = jnp.exp(t) / 2, jnp.exp(-t) / 2
        z = centre + width * (rise - fall)
        return z, jax.vmap(self.log_density)(z) + jnp.log(width * (rise + fall))

    def _reach(self, t: Scalar, side: Array | float) -> Scalar:
        """How far past t the density falls to nothing beside its value there."""
        ladder = jnp.minimum(_LADDER.astype(t.dtype), self._farthest - abs(t))
        _, logs = self._at(t + side * jnp.append(0, ladder))
        alive = logs[1:] > logs[0] + 0.85 * math.log(eps(t)) - 2
        return frozen(ladder[jnp.minimum(alive.sum(), len(ladder) - 1)])

    def log_tails(self, z: Scalar) -> tuple[Scalar, Scalar]:
        """log P(Z ≤ z) and log P(Z > z). The tail away from the mode is the one integrated."""
        t = self._stretch(z)
        side = jnp.where(t > 0, 1, -1).astype(t.dtype)
        reach = self._reach(frozen(t), side)
        nodes, weights = legendre(t.dtype, 24, 48)
        outer = logsumexp(self._at(t + side * reach * nodes)[1] + jnp.log(reach * weights))
        outer = with_derivatives_of(jnp.minimum(outer, -eps(t)), outer)
        inner = jnp.log(-jnp.expm1(outer))
        return jnp.where(t > 0, inner, outer), jnp.where(t > 0, outer, inner)

    def _span(self) -> Float[Array, " 2"]:
        zero = jnp.zeros_like(self.width)
        return jnp.stack([-self._reach(zero, -1.0), self._reach(zero, 1.0)])

    def quadrature(self, ends: Float[Array, " 2"] | None = None) -> tuple[Array, Array]:
        """Points z and their masses, between these ends. Panels meet at the centre."""
        span = self._span()
        if ends is None:
            # The far tails have panels of their own, so that they take no nodes from the body.
            body = jnp.clip(span, -_BODY, _BODY)
            panels = [(jnp.zeros_like(body), body, 18, 28), (body, span, 6, 10)]
        else:
            ends = jnp.clip(self._stretch(frozen(ends)), *span)
            panels = [(jnp.full_like(ends, jnp.clip(0, *ends)), ends, 20, 32)]
        points, cells = [], []
        for start, end, *counts in panels:
            nodes, weights = legendre(span.dtype, *counts)
            points.append((start[:, None] + (end - start)[:, None] * nodes).ravel())
            cells.append((abs(end - start)[:, None] * weights).ravel())
        z, logs = self._at(jnp.concatenate(points))
        return z, jnp.concatenate(cells) * jnp.exp(logs)

    def table(self) -> tuple[Array, Array]:
        """A rough cdf on a fine grid of z."""
        first, last = self._span()
        z, logs = self._at(jnp.linspace(first, last, 4097))
        density = jnp.nan_to_num(jnp.exp(logs))
        mass = jnp.append(0, jnp.cumsum(density[1:] + density[:-1]))
        return frozen((mass / mass[-1], z))

    def refine(self, z: Scalar, level: Scalar) -> Scalar:
        """Newton's steps from near a quantile, which also give it two derivatives."""

        def step(z: Scalar, _: None) -> tuple[Scalar, None]:
            below, above = jnp.exp(jnp.stack(self.log_tails(z)))
            excess = jnp.where(level < 0.5, below - level, 1 - level - above)
            limit = frozen(0.1 * jnp.hypot(self.width, z - self.centre))
            move = excess * jnp.exp(-jnp.maximum(self.log_density(z), -60))
            return z - jnp.clip(move, -limit, limit), None

        return jax.lax.scan(step, z, length=2)[0]


def locate(log_density: Callable[[Scalar], Scalar], hints: Float[Array, " h"]) -> Line:
    """The line of a density about which nothing is known. Its mode may lie near a hint."""

    def at(z: Array) -> Array:
        logs = jax.vmap(log_density)(z)
        return frozen(jnp.where(logs < jnp.inf, logs, -jnp.inf))

    dtype = hints.dtype
    wide = jnp.append(np.sinh(np.linspace(-30, 30, 121)).astype(dtype), frozen(hints))
    best = wide[jnp.argmax(at(wide))]

    def zoom(state: tuple[Scalar, Scalar], _: None) -> tuple[tuple[Scalar, Scalar], None]:
        grid = state[0] + state[1] * np.linspace(-1, 1, 17).astype(dtype)
        return (grid[jnp.argmax(at(grid))], state[1] / 8), None

    (centre, _), _ = jax.lax.scan(zoom, (best, jnp.hypot(best, 1)), length=10)
    steps = (2.0 ** np.arange(-45, 45)).astype(dtype)
    logs = at(centre + jnp.concatenate([jnp.zeros(1, dtype), steps, -steps]))
    fallen = (logs[1:] < logs[0] - 0.4).reshape(2, -1).any(0)
    return Line(log_density, centre, jnp.where(fallen, steps, steps[-1]).min())


def legendre(dtype: jnp.dtype, single: int, double: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's rule on [0, 1], with this many nodes in float32 and in float64."""
    nodes, weights = np.polynomial.legendre.leggauss(single if dtype == jnp.float32 else double)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)
