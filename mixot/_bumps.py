"""E exp(-|D|² / 2γ²) for some laws of a difference D. The bandwidth γ may differ by column."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax.scipy.special import erfc
from jaxtyping import Array, Float

from mixot import _lapack
from mixot._arrays import frozen


def of_point(gap: Array, bandwidth: Array) -> Float[Array, ""]:
    """D is `gap`."""
    return jnp.exp(-0.5 * jnp.sum((gap / bandwidth) ** 2))


def of_normal(mean: Array, covariance: Array, bandwidth: Array) -> Float[Array, ""]:
    """D is normal, with a full covariance matrix or its diagonal."""
    mean = mean / bandwidth
    if covariance.ndim < 2:
        variance = jnp.broadcast_to(1 + covariance / bandwidth**2, mean.shape)
        return jnp.exp(-0.5 * jnp.sum(mean**2 * (1 / variance) + jnp.log(variance)))
    bandwidth = jnp.broadcast_to(bandwidth, mean.shape)
    identity = jnp.eye(len(mean), dtype=mean.dtype)
    factor, whitener = _lapack.whitening(identity + covariance / jnp.outer(bandwidth, bandwidth))
    whitened = (whitener * mean).sum(1)
    return jnp.exp(-0.5 * jnp.sum(whitened**2) - jnp.log(jnp.diag(factor)).sum())


def of_exponential(rate: Array, x: Array, bandwidth: Array) -> Float[Array, ""]:
    """D = Y - x, where Y is exponential: the exponentially modified normal density."""
    rate, x = rate * bandwidth, x / bandwidth
    u = (rate - x) / math.sqrt(2)
    far = u > 4
    # Laplace's continued fraction for erfcx keeps its derivatives free of cancellation.
    large = fraction = jnp.where(far, u, 4)
    for depth in range(16, 0, -1):
        fraction = large + depth / 2 / fraction
    tail = jnp.exp(-0.5 * x**2) / (math.sqrt(math.pi) * fraction)
    body = jnp.exp(jnp.where(far, 0, rate * (rate / 2 - x))) * erfc(u)
    return rate * math.sqrt(math.pi / 2) * jnp.where(far, tail, body)


def of_integer(
    log_characteristic: Callable[[Array], tuple[Array, Array]],
    mean: Array,
    variance: Array,
    bandwidth: Array,
    frequencies: int,
) -> Float[Array, ""]:
    """D is an integer with light tails, given by the log modulus and phase of its transform.

    The midpoint rule at spacing 2π/P is exact but for copies of D shifted by P. So P follows
    the width of D, and a D that is over P/2 from zero contributes nothing.
    """
    width = jnp.sqrt(frozen(variance + bandwidth**2))
    period = jnp.maximum(2 * frequencies, 3.5 * frequencies**0.5 * width)
    w = (jnp.arange(frequencies, dtype=width.dtype) + 0.5) * (2 * math.pi / period)
    log_modulus, phase = log_characteristic(w)
    terms = _lattice_spectrum(w, bandwidth) * jnp.exp(log_modulus) * jnp.cos(phase)
    return jnp.where(abs(mean) < period / 2, 2 * terms.sum() / period, 0)


def _lattice_spectrum(w: Array, bandwidth: Array) -> Array:
    """Σ_j ker(j, 0) cos(jw), by whichever side of Poisson's summation formula is shorter."""
    j = jnp.arange(-4, 5, dtype=w.dtype)[:, None]
    direct = jnp.exp(-0.5 * (j / bandwidth) ** 2) * jnp.cos(j * w)
    images = jnp.exp(-0.5 * (bandwidth * (w + 2 * math.pi * j)) ** 2)
    return jnp.where(bandwidth < 0.5, direct, math.sqrt(2 * math.pi) * bandwidth * images).sum(0)
