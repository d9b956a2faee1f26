from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot._arrays import frozen
from mixot.data import Known
from mixot.domains import Atom, NonNegative, Real, Shape
from mixot.kernels._base import Scalar
from mixot.kernels._counts import CountKernel, log_poisson, off_zero
from mixot.kernels._family import Family, known_value
from mixot.kernels._masses import within_extent
from mixot.kernels._special import beta_line, deviance, stirling_error


class NegativeBinomial(Family, CountKernel):
    """Counts with variance mean + mean² / size. Atoms are `{"mean", "size"}`.

    Args:
        size: If it is known, atoms are an array of means.
    """

    size: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"mean": NonNegative(), "size": Shape(ceiling=1e9)}
    frequencies = 128

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return _log_probability(x, *self.values(atom))

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        mean, size = self.values(atom)
        return _log_probability(x, off_zero(mean), size)

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        mean, size = self.values(atom)
        spread, count = jax.random.split(key)
        rate = mean * jax.random.gamma(spread, size, dtype=size.dtype) / size
        return jax.random.poisson(count, rate).astype(mean.dtype)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        mean, size = self.values(atom)
        return mean, mean + mean**2 / size

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        mean, size = self.values(atom)
        line = beta_line(size, frozen(jnp.floor(jnp.maximum(x, 0))) + 1)
        tails = line.log_tails(jnp.log(size) - jnp.log(off_zero(mean)))
        return within_extent(*tails, x < 0, jnp.isposinf(x))

    def log_characteristic(self, w: Array, atom: Atom, known: Known) -> tuple[Array, Array]:
        mean, size = self.values(atom)
        odds, sine = mean / size, jnp.sin(w / 2) ** 2
        log_modulus = -jnp.log1p(4 * odds * (1 + odds) * sine) / 2
        return size * log_modulus, size * jnp.arctan2(odds * jnp.sin(w), 1 + 2 * odds * sine)

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        # A set of neighbouring rows is narrower than its component, so allow it some excess.
        excess = jnp.maximum(covariance.reshape(()) - mean, 0.3 * mean + 1e-3)
        return self.atom(mean, jnp.maximum(mean**2 / excess, 0.1))

    @property
    def has_em(self) -> bool:
        return self.size is not None

    @property
    def has_polynomials(self) -> bool:
        return self.has_em

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return 0.0, 1.0, 1 / self.size


def _log_probability(x: Array, mean: Array, size: Array) -> Array:
    """Loader's form, which tends to the Poisson's without cancellation as the size grows."""
    excess, ratio = (x - mean) / (size + mean), (size + x) / (size + mean)
    near = excess > -0.5
    log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(ratio))
    correction = stirling_error(size + x) - stirling_error(size) - jnp.log1p(x / size) / 2
    return log_poisson(x, mean * ratio) - size * deviance(log_ratio) + correction
