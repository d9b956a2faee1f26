import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e, logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import _bumps
from mixot._arrays import eps, frozen, matmul, principal, select
from mixot.data import Known, Rows
from mixot.domains import Angle, Atom, Concentration, Real
from mixot.kernels._base import Scalar
from mixot.kernels._family import Family, known_value
from mixot.kernels._line import Line, legendre
from mixot.kernels._masses import LOG_ZERO, within_extent
from mixot.kernels._special import LOG_2PI

_TURN = 2 * math.pi


class _Pull(Concentration):
    """Zero is the uniform law."""

    requirement = "zero or more"

    def contains(self, value: Any) -> Any:
        return (value >= 0) & (value < np.inf)


class VonMises(Family):
    """The density ∝ exp(κ cos(x - μ)), for angles. Atoms are `{"location", "concentration"}`.

    Angles are radians, in any turn. Draws and estimates lie in [-π, π), and the cdf runs from
    -π. An interval is the arc anticlockwise from its lower end.

    Args:
        concentration: If it is known, atoms are an array of locations.
    """

    concentration: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"location": Angle(), "concentration": _Pull()}
    period = _TURN

    def extent(self, known: Known) -> tuple[Any, Any]:
        return -math.pi, math.pi

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        location, pull = self.values(atom)
        return -2 * pull * jnp.sin((x - location) / 2) ** 2 - _log_i0e(pull) - LOG_2PI

    def _descent(self, start: Scalar, end: Scalar, atom: Atom) -> tuple[Array, Array]:
        """Nodes and log masses between two distances from the location, from 0 to π."""
        location, pull = self.values(atom)
        height = jnp.sin(frozen(start) / 2) ** 2 - 0.45 * math.log(eps(pull)) / frozen(pull)
        end = jnp.where(height < 1, jnp.minimum(end, 2 * jnp.arcsin(jnp.sqrt(height))), end)
        nodes, weights = legendre(pull.dtype, 20, 32)
        length = end - start
        gaps, empty = start + length * nodes, length <= 0
        logs = self.log_density(gaps, self.atom(0 * location, pull), {})
        return gaps, jnp.where(
            empty, LOG_ZERO, logs + jnp.log(jnp.where(empty, 1, length) * weights)
        )

    def log_mass(self, lower: Array, upper: Array, atom: Atom, known: Known) -> Scalar:
        # The arc crosses at most three half turns, in each of which the density is monotone.
        finite = jnp.isfinite(upper - lower)
        length = jnp.where(finite, jnp.minimum(upper - lower, _TURN), _TURN)
        start = principal(jnp.where(finite, lower, 0) - self.values(atom)[0], _TURN)
        half = frozen(jnp.floor(start / math.pi)) + jnp.arange(3, dtype=start.dtype)
        ends = jnp.clip(jnp.stack([start, start + length])[:, None] - half * math.pi, 0, math.pi)
        ends = jnp.where(half % 2 == 0, ends, math.pi - ends[::-1])
        logs = jax.vmap(self._descent, (0, 0, None))(ends[0], ends[1], atom)[1]
        return jnp.where(
            length == 0,
            self.log_density(start + self.values(atom)[0], atom, known),
            logsumexp(logs),
        )

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        early, late = x <= -math.pi, x >= math.pi
        x, end = jnp.where(early | late, 0, x), jnp.full_like(x, math.pi)
        arcs = jnp.stack([-end, x]), jnp.stack([x, end])
        below, above = jax.vmap(self.log_mass, (0, 0, None, None))(*arcs, atom, known)
        return within_extent(below, above, early, late)

    def quadrature(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        location, _ = self.values(atom)
        gaps, logs = self._descent(jnp.zeros_like(location), jnp.full_like(location, math.pi), atom)
        return principal(location + jnp.append(gaps, -gaps), _TURN), jnp.exp(jnp.tile(logs, 2))

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        """Of the angle in the turn about its location."""
        location, _ = self.values(atom)
        x, mass = self.quadrature(atom, known)
        return location, jnp.sum(mass * principal(x - location, _TURN) ** 2)

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        location, pull = (
            jnp.broadcast_to(a, self.values(atoms)[0].shape) for a in self.values(atoms)
        )
        return principal(location[labels] + _Deviation().sample(key, pull, labels, {}), _TURN)

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        """The distance is the chord, which makes ker another von Mises density."""
        return _bumps.of_point(2 * jnp.sin((x - y) / 2), bandwidth)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        location, pull = self.values(atom)
        own = bandwidth**-2
        apart = 4 * pull * own * jnp.sin((x - location) / 2) ** 2
        joint = jnp.sqrt(jnp.maximum((pull + own) ** 2 - apart, 1e-6 * eps(pull)))
        return jnp.exp(_log_i0e(joint) - _log_i0e(pull) - apart / (joint + pull + own))

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        tighter = self.values(atom)[1] >= self.values(other)[1]
        narrow, wide = select(tighter, (atom, other), (other, atom))
        x, mass = self.quadrature(narrow, known)
        return jnp.sum(mass * self.rkhs_mean(bandwidth, x, wide, known))

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "2 n"]:
        return jnp.stack([jnp.cos(rows.x), jnp.sin(rows.x)])

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        cosine, sine = matmul(self.positions(rows, rows.x), weights.T)
        length = jnp.clip(jnp.hypot(cosine, sine) * (1 - 0.1 / (1 + counts) ** 2), 0.05, 1 - 1e-5)
        return self.atom(jnp.arctan2(sine, cosine), length * (2 - length**2) / (1 - length**2))


class _Deviation(Family):
    """The angle from the location, on a chart that opens the circle, for draws by inversion."""

    parameters: ClassVar[dict[str, Real]] = {"concentration": _Pull()}

    def extent(self, known: Known) -> tuple[Any, Any]:
        return -math.pi, math.pi

    def line(self, atom: Atom, known: Known) -> Line:
        chart, zero = self.chart(), jnp.zeros_like(atom)

        def log_density(z: Array) -> Array:
            centred = {"location": zero, "concentration": atom}
            return VonMises().log_density(chart.from_line(z), centred, known) + chart.log_slope(z)

        return Line(log_density, zero, 0.6 * jax.lax.rsqrt(atom + 0.4))


def _log_i0e(x: Array) -> Array:
    """log I₀(x) - x, by series at both ends, where the derivatives of `i0e` lose their digits."""
    small, large = x < 1e-2, x > 200
    s, inverse = jnp.where(small, x, 0), 1 / jnp.where(large, x, 200)
    near = s**2 / 4 * (1 - s**2 / 16 * (1 - s**2 / 9)) - s
    terms = jnp.array([1073 / 5120, 13 / 128, 25 / 384, 1 / 16, 1 / 8, 0], x.dtype)
    far = jnp.polyval(terms, inverse) + (jnp.log(inverse) - LOG_2PI) / 2
    return jnp.where(small, near, jnp.where(large, far, jnp.log(i0e(jnp.clip(x, 5e-3, 400)))))
