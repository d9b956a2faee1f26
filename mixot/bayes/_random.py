"""Random draws that are quick on a CPU, and stay finite for the smallest concentrations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

# Finite, so that differences of logarithms are never NaN, and safe to add a million times.
LOG_ZERO = -1e30


def index_below(key: PRNGKeyArray, count: int | Array, shape: tuple[int, ...] = ()) -> Array:
    """Uniform integers, for a count so far below 2^32 that remainders are as good as even."""
    return (jax.random.bits(key, shape, jnp.uint32) % jnp.uint32(count)).astype(jnp.int32)


def open_uniform(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
    """Strictly between zero and one."""
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


@jax.jit
def log_gamma(key: PRNGKeyArray, shape: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """Logarithms of Gamma(shape) draws, by Marsaglia and Tsang's method in vectorised rounds.

    A draw of shape a is one of shape a + 1 times U^(1/a). A shape of zero gives -inf.
    """
    d = shape + 2 / 3

    def attempt(carry: tuple) -> tuple:
        key, logs, pending = carry
        key, own = jax.random.split(key)
        first, second, third = open_uniform(own, (3, *d.shape), d.dtype)
        z = math.sqrt(2) * jax.lax.erf_inv(2 * first - 1)
        step = z * jax.lax.rsqrt(9 * d)
        log_cube = 3 * jnp.log1p(step)
        # The series spares float32 a cancellation where the shape is large.
        series = step**4 * (-3 / 4 + step * (3 / 5 + step * (-1 / 2 + step * 3 / 7)))
        rest = jnp.where(abs(step) < 0.03, series, log_cube - step * (3 + step * (step - 1.5)))
        rejected = (step <= -1) | (jnp.log(second) > d * rest)
        drawn = jnp.log(d) + log_cube + jnp.log(third) / jnp.maximum(shape, 1e-25)
        return key, jnp.where(pending, drawn, logs), pending & rejected

    start = key, jnp.full_like(d, -jnp.inf), shape != 0
    return jax.lax.while_loop(lambda carry: carry[2].any(), attempt, start)[1]


def log_dirichlet(
    key: PRNGKeyArray, shape: Float[Array, "*s"], axis: int = -1
) -> Float[Array, "*s"]:
    return jax.nn.log_softmax(log_gamma(key, shape), axis)


def choose(key: PRNGKeyArray, logs: Float[Array, "*s k"]) -> Int[Array, "*s"]:
    """An index for each set of unnormalised log probabilities. NaN counts as impossible."""
    return jax.random.categorical(key, jnp.fmax(logs, -jnp.inf)).astype(jnp.int32)


def accepts(key: PRNGKeyArray, log_ratio: Float[Array, "*s"]) -> Bool[Array, "*s"]:
    """The Metropolis-Hastings decision. NaN is refused."""
    return log_ratio > -jax.random.exponential(key, log_ratio.shape, log_ratio.dtype)
