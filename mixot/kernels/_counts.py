"""What the kernels on the integers share."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from mixot import _bumps
from mixot._arrays import eps, with_derivatives_of
from mixot.data import Known
from mixot.domains import Atom
from mixot.kernels._base import Scalar
from mixot.kernels._means import MeanKernel


def is_count(value: Any) -> Any:
    return (value >= 0) & (value == value.round())


def count_conditions(x: Any) -> dict[str, Any]:
    return {
        "x must be a count, which cannot be negative": x >= 0,
        "x must be a count, which is a whole number (an integer)": x == x.round(),
    }


def off_zero(mean: Array) -> Array:
    """An expected count moved just off zero, where log f is infinite but f has derivatives."""
    least = 10 * eps(mean)
    return jnp.where(mean < least, with_derivatives_of(jnp.full_like(mean, least), mean), mean)


def log_poisson(x: Array, mean: Array) -> Array:
    """The Poisson log probability in Loader's form, where no two large terms cancel."""
    positive = jnp.where(x > 0, x, 1)
    excess = (mean - x) / positive
    near = abs(excess) < 0.5
    small = jnp.where(near, excess, 0)
    log_ratio = jnp.log(jnp.where(mean > 0, mean, 1)) - jnp.log(positive)
    deviance = jnp.where(near, x * (small - jnp.log1p(small)), mean - x - x * log_ratio)
    log_probability = jnp.where(mean > 0, log_poisson_at_mean(positive) - deviance, -jnp.inf)
    return jnp.where(x > 0, log_probability, -mean)


def log_poisson_at_mean(x: Array) -> Array:
    """x log x - x - log x!, for positive x."""
    large = jnp.maximum(x, 15)
    t = large**-2
    series = (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t * (1 / 1680 - t / 1188)))) / large
    stirling = -0.5 * jnp.log(2 * math.pi * large) - series
    return jnp.where(x > 15, stirling, x * jnp.log(x) - x - gammaln(x + 1))


class CountKernel(MeanKernel):
    """A kernel on the integers whose atoms are means, with MMD by its characteristic function."""

    discrete = True
    interpolates = True  # pyright: ignore
    # Heavier tails need more.
    frequencies: ClassVar[int] = 32

    @abc.abstractmethod
    def log_characteristic(self, w: Array, atom: Atom, known: Known) -> tuple[Array, Array]:
        """The log modulus and the phase of E exp(iwX)."""

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        return jnp.exp(jax.lax.complex(*self.log_characteristic(w, atom, known)))

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        return count_conditions(x)

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, jnp.inf

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        def of_difference(w: Array) -> tuple[Array, Array]:
            log_modulus, phase = self.log_characteristic(w, atom, known)
            return log_modulus, phase - w * x

        mean, variance = self.mean_and_variance(atom, known)
        return _bumps.of_integer(of_difference, mean - x, variance, bandwidth, self.frequencies)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        def of_difference(w: Array) -> tuple[Array, Array]:
            first, second = (self.log_characteristic(w, a, known) for a in (atom, other))
            return first[0] + second[0], first[1] - second[1]

        first, second = (self.mean_and_variance(a, known) for a in (atom, other))
        return _bumps.of_integer(
            of_difference, first[0] - second[0], first[1] + second[1], bandwidth, self.frequencies
        )
