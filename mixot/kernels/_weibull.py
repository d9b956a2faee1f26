import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, PRNGKeyArray

from mixot.data import Known
from mixot.domains import Atom, Concentration, Real, Shape
from mixot.kernels._base import Scalar, Symmetry
from mixot.kernels._family import Family, known_value
from mixot.kernels._line import Line
from mixot.kernels._masses import within_extent
from mixot.kernels._special import capped


class Weibull(Family):
    """The survival function exp(-(x / scale)^shape). Atoms are `{"scale", "shape"}`.

    Args:
        shape: If it is known, atoms are an array of scales.
    """

    shape: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"scale": Shape(), "shape": Concentration(power=1)}
    dimensions: ClassVar[dict[str, int]] = {"scale": 1}

    @property
    def symmetry(self) -> Symmetry:
        return "scale"

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, math.inf

    def _log_hazard(self, z: Array, atom: Atom) -> Array:
        """The logarithm of the cumulative hazard at exp(z)."""
        scale, shape = self.values(atom)
        return capped(shape * (z - jnp.log(scale)))

    def line(self, atom: Atom, known: Known) -> Line:
        scale, shape = self.values(atom)

        def log_density(z: Array) -> Array:
            u = self._log_hazard(z, atom)
            return jnp.log(shape) + u - jnp.exp(u)

        return Line(log_density, jnp.log(scale), 1 / shape)

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        u = self._log_hazard(self.chart().to_line(jnp.where(x > 0, x, 1)), atom)
        early = u < -15
        below = jnp.log(-jnp.expm1(-jnp.exp(jnp.where(early, 0, u))))
        below = jnp.where(early, u - jnp.exp(u) / 2, below)
        return within_extent(below, -jnp.exp(u), x <= 0, jnp.isposinf(x))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        scale, shape = self.values(atom)
        x = scale * jnp.exp(-jax.random.gumbel(key, dtype=scale.dtype) / shape)
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        scale, shape = self.values(atom)
        first, second = gammaln(1 + 1 / shape), gammaln(1 + 2 / shape)
        mean = scale * jnp.exp(first)
        return mean, mean**2 * jnp.expm1(second - 2 * first)

    @property
    def logarithmic(self) -> bool:
        return True

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        shape = math.pi / jnp.sqrt(6 * covariance.reshape(())) if self.shape is None else self.shape
        return self.atom(jnp.exp(mean + float(np.euler_gamma) / shape), shape)
