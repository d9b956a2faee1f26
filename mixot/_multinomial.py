"""Multinomial counts that stay exact in float32 for billions of trials.

JAX's own sampler holds counts as floats, and its test of acceptance loses all its digits there.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixot._arrays import safe_divide

# Below this mean a binomial is drawn by inversion, whose terms then cover all but 1e-12.
_SMALL_MEAN, _TERMS = 10, 40


def multinomial(
    key: PRNGKeyArray, n: Int[Array, ""], masses: Float[Array, " m"]
) -> Int[Array, " m"]:
    """Halve the cells again and again, and split each count by a binomial draw."""
    depth = max((len(masses) - 1).bit_length(), 1)
    level, pairs = jnp.pad(masses, (0, 2**depth - len(masses))), []
    for _ in range(depth):
        pairs.append(jnp.pad(level, (0, 2**depth - len(level))).reshape(-1, 2))
        level = level[::2] + level[1::2]

    def split(counts: Array, step: tuple[PRNGKeyArray, Array]) -> tuple[Array, None]:
        (key, halves), parents = step, counts[: len(counts) // 2]
        # The lighter half is drawn, since its share keeps its digits.
        light = _binomial(key, parents, safe_divide(halves.min(1), halves.sum(1)))
        left = jnp.where(halves[:, 0] <= halves[:, 1], light, parents - light)
        return jnp.stack([left, parents - left], 1).ravel(), None

    start = jnp.zeros(2**depth, np.int32).at[0].set(n)
    steps = jax.random.split(key, depth), jnp.stack(pairs[::-1])
    return jax.lax.scan(split, start, steps)[0][: len(masses)]


def _binomial(key: PRNGKeyArray, n: Int[Array, " m"], p: Float[Array, " m"]) -> Int[Array, " m"]:
    """For p up to one half."""
    small, (first, second) = n * p < _SMALL_MEAN, jax.random.split(key)
    few = _by_inversion(first, n, jnp.where(small, p, 0))
    many = _by_rejection(second, jnp.where(small, 1000, n), jnp.where(small, 0.5, p), small)
    return jnp.where(small, jnp.minimum(few, n), many)


def _by_inversion(key: PRNGKeyArray, n: Array, p: Array) -> Int[Array, " m"]:
    trials, odds = n.astype(p.dtype), p / (1 - p)

    def next_mass(mass: Array, k: Array) -> tuple[Array, Array]:
        mass *= jnp.maximum(trials - k, 0) * odds / (k + 1)
        return mass, mass

    def passed(carry: tuple[Array, Array], mass: Array) -> tuple[tuple[Array, Array], None]:
        tail = carry[0] + mass
        return (tail, carry[1] + (level < tail)), None

    none = jnp.exp(trials * jnp.log1p(-p))
    _, masses = jax.lax.scan(next_mass, none, jnp.arange(_TERMS, dtype=p.dtype))
    # Summed from the far tail, so that rounding cannot put a row where there is no mass.
    level = 1 - jax.random.uniform(key, p.shape, p.dtype)
    return jax.lax.scan(passed, (jnp.zeros_like(p), jnp.zeros_like(n)), masses, reverse=True)[0][1]


def _by_rejection(key: PRNGKeyArray, n: Array, p: Array, idle: Array) -> Int[Array, " m"]:
    """Hörmann's transformed rejection (1993), with the draw held as its gap from the mode."""
    trials = n.astype(p.dtype)
    deviation = jnp.sqrt(trials * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, alpha = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * deviation
    mode = jnp.floor((trials + 1) * p)
    below, above = mode + 1, trials - mode + 1

    def log_ratio(gap: Array) -> Array:
        """log f(mode + gap) / f(mode), from terms no larger than the gap."""
        tilt = gap * jnp.log(p / (1 - p) * above / below)
        return tilt - _bend(below, gap) - _bend(above, -gap)

    def attempt(state: tuple) -> tuple:
        key, gaps, done = state
        key, own = jax.random.split(key)
        u, v = jax.random.uniform(own, (2, *p.shape), p.dtype)
        margin = 0.5 - abs(u - 0.5)
        gap = jnp.floor((2 * a / margin + b) * (u - 0.5) + (trials * p - mode + 0.5))
        inside = (gap > -below) & (gap < above) & (v > 0)
        accepted = inside & (jnp.log(v * alpha / (a / margin**2 + b)) <= log_ratio(gap))
        return key, jnp.where(accepted & ~done, gap, gaps), done | accepted

    _, gaps, _ = jax.lax.while_loop(lambda s: ~s[2].all(), attempt, (key, jnp.zeros_like(p), idle))
    return mode.astype(n.dtype) + gaps.astype(n.dtype)


def _bend(z: Array, gap: Array) -> Array:
    """log Γ(z + gap) - log Γ(z) - gap log z, by Stirling's formula and its remainder."""
    return (z + gap - 0.5) * jnp.log1p(gap / z) - gap + _remainder(z + gap) - _remainder(z)


def _remainder(z: Array) -> Array:
    near = jnp.minimum(z, 10)
    exact = gammaln(near) - (near - 0.5) * jnp.log(near) + near - 0.5 * np.log(2 * np.pi).item()
    return jnp.where(z < 10, exact, (1 / 12 - (1 / 360 - 1 / 1260 / z**2) / z**2) / z)
