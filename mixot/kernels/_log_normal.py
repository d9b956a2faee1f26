import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jaxtyping import Array, PRNGKeyArray

from mixot.data import Known
from mixot.domains import Atom, Real, Variance
from mixot.kernels._base import Scalar, Symmetry
from mixot.kernels._family import Family, known_value
from mixot.kernels._gaussian import saturate
from mixot.kernels._line import Line
from mixot.kernels._masses import within_extent
from mixot.kernels._special import LOG_2PI


class _LogVariance(Variance):
    """A variance without units, whose floor is no matter of the data's spread."""

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        return 1e-10 if resolution.dtype == jnp.float32 else 1e-18, math.inf


class LogNormal(Family):
    """log x is normal. Atoms are `{"log_mean", "log_variance"}`: the moments of log x.

    Args:
        log_variance: If it is known, atoms are an array of the means of log x.
    """

    log_variance: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"log_mean": Real(), "log_variance": _LogVariance()}

    @property
    def symmetry(self) -> Symmetry:
        return "scale"

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        mean, variance = self.values(atoms)
        return self.atom(mean - jnp.log(scale), variance)

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, math.inf

    def _score(self, z: Array, atom: Atom) -> Array:
        mean, variance = self.values(atom)
        return (z - mean) * jax.lax.rsqrt(variance)

    def line(self, atom: Atom, known: Known) -> Line:
        mean, variance = self.values(atom)
        constant = jnp.log(variance) + LOG_2PI
        return Line(
            lambda z: -0.5 * (saturate(self._score(z, atom)) ** 2 + constant),
            mean,
            jnp.sqrt(variance),
        )

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        z = self._score(jnp.log(jnp.where(x > 0, x, 1)), atom)
        return within_extent(log_ndtr(z), log_ndtr(-z), x <= 0, jnp.isposinf(x))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        mean, variance = self.values(atom)
        return jnp.exp(mean + jnp.sqrt(variance) * jax.random.normal(key, dtype=mean.dtype))

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        mean, variance = self.values(atom)
        return jnp.exp(mean + variance / 2), jnp.expm1(variance) * jnp.exp(2 * mean + variance)

    @property
    def logarithmic(self) -> bool:
        return True

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        return self.atom(mean, covariance.reshape(()))
