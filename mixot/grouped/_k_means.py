"""Weighted k-means, from which multilevel means start at every level."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import matmul, total, weighted_quantile_rows

_TRIALS, _MOST_STEPS = 3, 500


def squared_distances(x: Float[Array, "a d"], y: Float[Array, "b d"]) -> Float[Array, "a b"]:
    return total((x.T[:, :, None] - y.T[:, None]) ** 2)


def centred(atoms: Float[Array, "... d"], mass: Array, moments: Float[Array, "... d"]) -> Array:
    """The mean of what each atom receives. One that receives nothing stays."""
    return jnp.where(mass[..., None] > 0, moments / mass[..., None], atoms)


def k_means(
    key: PRNGKeyArray, x: Float[Array, "n d"], mass: Float[Array, " n"], k: int, starts: int
) -> tuple[Float[Array, " k"], Float[Array, "k d"]]:
    """The mass and the centre of each cell, from the best of some greedy k-means++ starts."""

    def seed(nearest: Array, levels: Array) -> tuple[Array, Array]:
        first, odds = jnp.isinf(nearest[0]), mass * nearest
        index = weighted_quantile_rows(jnp.where(first | (odds.sum() == 0), mass, odds), levels)
        trials = jnp.minimum(squared_distances(x[index], x), nearest)
        best = jnp.argmin(matmul(trials, mass)) * ~first
        return trials[best], x[index[best]]

    def step(state: tuple) -> tuple:
        _, centres, cost, _, steps = state
        distances = squared_distances(centres, x)
        shares = (distances.argmin(0) == jnp.arange(k)[:, None]) * mass
        reached, weights = matmul(distances.min(0), mass), shares.sum(1)
        return (
            weights,
            centred(centres, weights, matmul(shares, x)),
            reached,
            reached < cost,
            steps + 1,
        )

    def descend(levels: Array) -> tuple:
        worst = jnp.full((), jnp.inf, x.dtype)
        centres = jax.lax.scan(seed, jnp.full_like(mass, worst), levels)[1]
        start = jnp.zeros(k, x.dtype), centres, worst, True, 0
        return jax.lax.while_loop(lambda s: s[3] & (s[4] < _MOST_STEPS), step, start)[:3]

    levels = jax.random.uniform(key, (starts, k, _TRIALS), x.dtype)
    weights, centres, costs = jax.lax.map(descend, levels)
    return weights[costs.argmin()], centres[costs.argmin()]
