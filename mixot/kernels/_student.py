import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import _bumps
from mixot._arrays import matmul
from mixot.data import Known, Rows
from mixot.domains import Atom, Real, Scale, Shape
from mixot.kernels._base import Scalar, Symmetry
from mixot.kernels._family import Family, known_value
from mixot.kernels._gaussian import saturate
from mixot.kernels._line import Line
from mixot.kernels._special import LOG_2PI, capped, gamma_line, stirling_error


def _mean_bump(gap: Array, variances: Array, mass: Array, bandwidth: Array) -> Scalar:
    return matmul(jax.vmap(_bumps.of_normal, (None, 0, None))(gap, variances, bandwidth), mass)


class StudentT(Family):
    """Student's t. Atoms are `{"location", "scale", "df"}`, without those given here.

    An estimate of `df` stops at 10,000, where the component is as good as normal.
    """

    df: Any = eqx.field(default=None, converter=known_value)
    scale: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {
        "location": Real(),
        "scale": Scale(),
        "df": Shape(ceiling=1e4),
    }
    dimensions: ClassVar[dict[str, int]] = {"location": 1, "scale": 1}
    heavy_tailed = True

    @property
    def symmetry(self) -> Symmetry:
        return "affine"

    def line(self, atom: Atom, known: Known) -> Line:
        location, scale, df = self.values(atom)
        errors = stirling_error(jnp.stack([df + 1, df]) / 2)
        peak = (df * jnp.log1p(1 / df) - 1 - LOG_2PI) / 2 + errors[0] - errors[1] - jnp.log(scale)

        def log_density(x: Array) -> Array:
            return peak - (df + 1) / 2 * jnp.log1p(saturate((x - location) / scale) ** 2 / df)

        return Line(log_density, location, scale)

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        location, scale, df = self.values(atom)
        return location + scale * jax.random.t(key, df, dtype=df.dtype)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        location, scale, df = self.values(atom)
        variance = jnp.where(df > 2, scale**2 * df / (df - 2), jnp.inf)
        return jnp.where(df > 1, location, jnp.nan), variance

    def _variances(self, atom: Atom) -> tuple[Array, Array]:
        """The variances and masses of the normals that it mixes, whose precision is gamma."""
        _, scale, df = self.values(atom)
        log_precision, mass = gamma_line(df / 2, jnp.zeros_like(df)).quadrature()
        return scale**2 * jnp.exp(capped(-log_precision)), mass

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        variances, mass = self._variances(atom)
        return jnp.sum(mass * jnp.exp(-0.5 * w**2 * variances)) * jnp.exp(
            1j * w * self.values(atom)[0]
        )

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        return _mean_bump(self.values(atom)[0] - x, *self._variances(atom), bandwidth)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        (variances, mass), (others, other_mass) = self._variances(atom), self._variances(other)
        gap = self.values(atom)[0] - self.values(other)[0]
        sums, masses = variances[:, None] + others, jnp.outer(mass, other_mass)
        return _mean_bump(gap, sums.ravel(), masses.ravel(), bandwidth)

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        """Moments, with the rows weighted as EM would, since the plain ones may not exist."""

        def reweight(atoms: Atom, _: None) -> tuple[Atom, None]:
            location, scale, df = (a.reshape(-1, 1) for a in self.values(atoms))
            kept = weights / (df + saturate((rows.x - location) / scale) ** 2)
            return Family.start(self, rows, kept / matmul(kept, ones), counts), None

        ones = jnp.ones((rows.size, 1), weights.dtype)
        return jax.lax.scan(reweight, Family.start(self, rows, weights, counts), length=6)[0]

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        return self.atom(mean, jnp.sqrt(covariance.reshape(())), jnp.full_like(mean, 4))


class Cauchy(StudentT):
    """Student's t with one degree of freedom. Atoms are `{"location", "scale"}`.

    Args:
        scale: If it is known, atoms are an array of locations.
    """

    has_variance = False

    def __init__(self, scale: Any = None):
        self.df, self.scale = 1.0, scale

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        location, scale, _ = self.values(atom)
        gap = x - location
        return jnp.arctan2(scale, -gap) / math.pi, jnp.arctan2(scale, gap) / math.pi

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        location, scale, _ = self.values(atom)
        return location + scale * jax.random.cauchy(key, dtype=scale.dtype)

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        location, scale, _ = self.values(atom)
        return jnp.exp(1j * w * location - scale * abs(w))
