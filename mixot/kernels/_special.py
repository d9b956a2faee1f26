"""Log gamma and beta densities in forms where no two large terms cancel."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mixot.kernels._line import Line

_SHIFT = 8
LOG_2PI = math.log(2 * math.pi)


def stirling_error(a: Array) -> Array:
    """log Γ(a) - (a - 1/2) log a + a - log √2π, in elementary functions."""
    small = a < _SHIFT
    b = a[..., None] + jnp.arange(_SHIFT, dtype=a.dtype)
    steps = jnp.sum((b + 0.5) * jnp.log1p(1 / b) - 1, -1)
    return _stirling_series(1 / jnp.where(small, a + _SHIFT, a)) + jnp.where(small, steps, 0)


def _stirling_series(inverse: Array) -> Array:
    terms = -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12
    square = inverse * inverse
    return inverse * functools.reduce(lambda total, term: total * square + term, terms)


def log_squared_gamma(a: Array, b: Array) -> Array:
    """log |Γ(a + ib)|², by Stirling's series a few steps to the right."""
    shifted = a + _SHIFT
    squared, angle = shifted**2 + b**2, jnp.arctan2(b, shifted)
    inverse = jax.lax.complex(shifted, -b) / squared
    series = jnp.real(_stirling_series(inverse))
    steps = math.prod(((a + j) ** 2 + b**2) / squared for j in range(_SHIFT))
    log_modulus = (a - 0.5) * jnp.log(squared) - jnp.log(steps)
    return log_modulus + LOG_2PI + 2 * (series - b * angle - shifted)


def capped(exponent: Array) -> Array:
    """An exponent past which a density is long gone, held where its derivatives stay finite."""
    cap = math.log(float(jnp.finfo(exponent.dtype).max)) / 4
    return jnp.where(exponent > cap, cap, exponent)


def deviance(log_ratio: Array) -> Array:
    """r - 1 - log r."""
    log_ratio = capped(log_ratio)
    return jnp.expm1(log_ratio) - log_ratio


def gamma_line(shape: Array, log_mean: Array) -> Line:
    """The law of log X, for a gamma X."""
    peak = (jnp.log(shape) - LOG_2PI) / 2 - stirling_error(shape)
    width = jax.lax.rsqrt(jnp.maximum(shape, 1))
    return Line(lambda z: peak - shape * deviance(z - log_mean), log_mean, width)


def beta_line(a: Array, b: Array) -> Line:
    """The law of logit X, for a beta X."""
    errors = stirling_error(jnp.stack([a, b, a + b]))
    precision = 1 / (1 / a + 1 / b)
    peak = (jnp.log(precision) - LOG_2PI) / 2 - errors[0] - errors[1] + errors[2]

    def log_density(z: Array) -> Array:
        successes = a * deviance(jax.nn.log_sigmoid(z) + jnp.log1p(b / a))
        return peak - successes - b * deviance(jax.nn.log_sigmoid(-z) + jnp.log1p(a / b))

    return Line(log_density, jnp.log(a / b), jax.lax.rsqrt(jnp.maximum(precision, 1)))


def dawson(x: Array) -> Array:
    """Dawson's integral, by Rybicki's sum over the odd multiples of 1/4 near x."""
    centre = jax.lax.stop_gradient(2 * jnp.round(2 * x))[..., None]
    odd = jnp.arange(-27, 28, 2, dtype=x.dtype)
    terms = jnp.exp(-((x[..., None] - centre / 4 - odd / 4) ** 2)) / (centre + odd)
    return terms.sum(-1) / math.sqrt(math.pi)
