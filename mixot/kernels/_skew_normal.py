import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import select
from mixot.data import Known, Rows
from mixot.domains import Atom, Real, Variance
from mixot.kernels._base import Scalar, Symmetry
from mixot.kernels._family import Family
from mixot.kernels._gaussian import saturate
from mixot.kernels._guesses import set_moments
from mixot.kernels._line import Line, legendre
from mixot.kernels._special import LOG_2PI, dawson

# E|Z| for a standard normal Z.
_HALF_MEAN = math.sqrt(2 / math.pi)
# No mass of |Z| lies past this.
_REACH = 7.0


class _Slant(Real):
    """The likelihood often rises all the way to a half-normal, so estimates stop near one."""

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return -100.0, 100.0


class SkewNormal(Family):
    """The density (2 / √v) φ(z) Φ(m z), where z = (x - μ) / √v.

    Atoms are `{"location", "squared_scale", "shape"}`: the survey's (μ, v, m). An estimate of
    the shape stays within ±100.
    """

    parameters: ClassVar[dict[str, Real]] = {
        "location": Real(),
        "squared_scale": Variance(),
        "shape": _Slant(),
    }
    dimensions: ClassVar[dict[str, int]] = {"location": 1, "squared_scale": 2}

    @property
    def symmetry(self) -> Symmetry:
        return "affine"

    def _parts(self, atom: Atom) -> tuple[Array, Array, Array]:
        """The location, and the scales of the half-normal and the normal that add up to x."""
        location, squared_scale, shape = self.values(atom)
        symmetric = jnp.sqrt(squared_scale / (1 + shape**2))
        return location, shape * symmetric, symmetric

    def line(self, atom: Atom, known: Known) -> Line:
        location, squared_scale, shape = self.values(atom)
        peak = math.log(2) - (LOG_2PI + jnp.log(squared_scale)) / 2

        def log_density(x: Array) -> Array:
            z = (x - location) * jax.lax.rsqrt(squared_scale)
            return peak - saturate(z) ** 2 / 2 + _log_normal_cdf(shape * z)

        return Line(log_density, location, self._parts(atom)[2])

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        location, half, symmetric = self._parts(atom)
        first, second = jax.random.normal(key, (2,), location.dtype)
        return location + half * abs(first) + symmetric * second

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        location, half, symmetric = self._parts(atom)
        return location + _HALF_MEAN * half, symmetric**2 + (1 - _HALF_MEAN**2) * half**2

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        location, half, symmetric = self._parts(atom)
        u = w * half / math.sqrt(2)
        of_half = jnp.exp(-(u**2)) + 2j / math.sqrt(math.pi) * dawson(u)
        return of_half * jnp.exp(1j * w * location - (w * symmetric) ** 2 / 2)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        location, half, symmetric = self._parts(atom)
        return _blurred(x - location, half, symmetric**2, bandwidth)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        """The narrower of the two half-normals is integrated, and the rest has a closed form."""
        parts = self._parts(atom), self._parts(other)
        narrow, wide = select(abs(parts[0][1]) <= abs(parts[1][1]), parts, parts[::-1])
        nodes, weights = legendre(bandwidth.dtype, 24, 48)
        z, mass = (
            _REACH * nodes,
            _REACH * weights * _HALF_MEAN * np.exp(-((_REACH * nodes) ** 2) / 2),
        )
        gaps, variance = narrow[0] + narrow[1] * z - wide[0], narrow[2] ** 2 + wide[2] ** 2
        return jnp.sum(mass * _blurred(gaps, wide[1], variance, bandwidth))

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        """Three moments, with the shape kept off zero, where the gradient always vanishes."""
        mean, covariance = set_moments(self, rows, weights, counts)
        variance = covariance.ravel()
        z = (rows.x - mean[:, None]) * jax.lax.rsqrt(variance)[:, None]
        skewness = jnp.sum(weights * jnp.clip(z, -1e3, 1e3) ** 3, 1)
        size = jnp.cbrt(jnp.clip(abs(skewness), 0.1, 0.85) / (2 - math.pi / 2))
        offset = jnp.where(skewness < 0, -size, size) * jnp.sqrt(variance)
        squared_scale, half = variance + offset**2, offset / _HALF_MEAN
        return self.atom(
            mean - offset, squared_scale, half * jax.lax.rsqrt(squared_scale - half**2)
        )


def _blurred(gap: Array, half: Array, variance: Array, bandwidth: Array) -> Array:
    """E ker(gap, half |Z| + √variance Z'), which is a skew-normal density again."""
    symmetric = variance + bandwidth**2
    unit = jax.lax.rsqrt(symmetric + half**2)
    z = saturate(gap * unit)
    return 2 * bandwidth * unit * jnp.exp(-(z**2) / 2) * ndtr(half * jax.lax.rsqrt(symmetric) * z)


def _log_normal_cdf(u: Array) -> Array:
    """log Φ, by its asymptotic form where the derivatives of `log_ndtr` lose their digits."""
    edge = -12 if u.dtype == jnp.float32 else -200
    far = u < edge
    v = jnp.clip(u, -1e9, edge)
    tail = -(v**2 + LOG_2PI) / 2 - jnp.log(-v) + (2.5 / v**2 - 1) / v**2
    return jnp.where(far, tail, log_ndtr(jnp.clip(jnp.where(far, 0, u), max=40)))
