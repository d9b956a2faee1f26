"""Polynomials in a row whose means are the powers of its atom: the survey's t_α."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot.data import Rows

if TYPE_CHECKING:
    from mixot.kernels._base import Kernel


def of_quadratic_variance(
    kernel: "Kernel", rows: Rows, direction: Array, centre: Array, order: int
) -> Float[Array, "order n"]:
    """The three-term recurrence of a natural exponential family with a quadratic variance."""
    v0, v1, v2 = kernel.variance_function(rows.known)

    def over_cells(terms: Array) -> Float[Array, " n"]:
        return jnp.broadcast_to(terms, rows.x.shape).reshape(rows.size, -1).sum(1)

    u = over_cells(direction * (kernel.feature(rows.x, rows.known) - centre))
    variance = over_cells(direction**2 * (v0 + centre * (v1 + centre * v2)))
    slope = over_cells(direction * (v1 + 2 * centre * v2))
    # Only a row without weight can lie this far out, and its powers must not overflow.
    cap = float(jnp.finfo(u.dtype).max) ** (1 / (2 * order + 2))
    u = jnp.clip(u, -cap, cap)
    powers = [jnp.ones_like(u), u]
    for j in range(1, order):
        following = (u - j * slope) * powers[j] - j * variance * powers[j - 1]
        divisor = 1 + j * v2
        powers.append(following / jnp.where(divisor > 0, divisor, 1))
    return jnp.stack(powers[1:])


def of_draws(
    counts: Float[Array, "n m"], values: Float[Array, " m"], order: int
) -> Float[Array, "order n"]:
    """The mean product of the values of j distinct draws, by Newton's identities."""
    trials = counts.sum(1)
    sums = [(counts * values**j).sum(1) for j in range(order + 1)]
    means = [jnp.ones_like(trials)]
    for j in range(1, order + 1):
        factor, mean = jnp.ones_like(trials), jnp.zeros_like(trials)
        for i in range(1, j + 1):
            factor /= jnp.maximum(trials - j + i, 1)
            mean += factor * means[j - i] * sums[i]
            factor *= i - j
        means.append(mean)
    return jnp.stack(means[1:])
