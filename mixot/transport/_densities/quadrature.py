"""Adaptive integrals and sums on the line, with static shapes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import frozen

Panels = Float[Array, " panels"]
Nodes = Float[Array, "panels nodes"]

NODES = 9
# Chebyshev's points on [0, 1]. They include the ends, so no kink can hide there, and every other
# one of them is the coarser rule that measures the error.
_POINTS = np.sin(np.linspace(0, np.pi / 2, NODES)) ** 2


def integrate(
    function: Callable[[Float[Array, " n"]], Float[Array, " n"]],
    edges: Float[Array, " edges"],
    *,
    rounds: int,
    splits: int,
    discrete: bool = False,
) -> Float[Array, ""]:
    """The integral from the least edge to the greatest, or the sum over the integers between.

    Each of the `rounds` halves the `splits` worst panels. Derivatives keep the panels fixed.
    """

    def measure(left: Panels, right: Panels) -> Float[Array, "4 panels"]:
        offsets, fine, coarse = (_sum_rule if discrete else _integral_rule)(right - left)
        values = function((left[:, None] + offsets).ravel()).reshape(offsets.shape)
        infinite = values == jnp.inf
        values = jnp.where(infinite, 0, values)
        total = jnp.sum(fine * values, 1) + jnp.where((infinite & (fine != 0)).any(1), jnp.inf, 0)
        return jnp.stack([left, right, abs(jnp.sum((fine - coarse) * values, 1)), total])

    def refine(table: Array, free: Array) -> tuple[Array, None]:
        worst = jax.lax.top_k(frozen(table[2]), splits)[1]
        left, right = frozen(table[:2, worst])
        middle = jnp.floor((left + right) / 2) if discrete else (left + right) / 2
        halves = measure(jnp.append(left, middle), jnp.append(middle, right))
        return table.at[:, jnp.append(worst, free)].set(halves, unique_indices=True), None

    edges = jnp.sort(frozen(edges))
    table = jnp.pad(measure(edges[:-1], edges[1:]), [(0, 0), (0, rounds * splits)])
    free = len(edges) - 1 + jnp.arange(rounds * splits, dtype=np.int32).reshape(rounds, splits)
    return jax.lax.scan(refine, table, free)[0][3].sum()


def _integral_rule(width: Panels) -> tuple[Nodes, Nodes, Nodes]:
    """Clenshaw and Curtis's nodes and weights, and the weights of the coarser rule."""
    rules = _POINTS, *_both_weights(_POINTS, np.inf, np)
    offsets, fine, coarse = (width[:, None] * rule.astype(width.dtype)[None] for rule in rules)
    return offsets, fine, coarse


def _sum_rule(width: Panels) -> tuple[Nodes, Nodes, Nodes]:
    """The same for `width` integers. If there are few, each is a node of weight one."""
    index = jnp.arange(NODES, dtype=width.dtype)

    def for_one(width: Array) -> tuple[Array, Array, Array]:
        count = jnp.maximum(width, NODES)
        offsets = index + jnp.round((count - NODES) * _POINTS.astype(width.dtype))
        fine, coarse = (
            jnp.where(width > NODES, width * weights, index < width)
            for weights in _both_weights((offsets + 0.5) / count, count, jnp)
        )
        return offsets, fine, coarse

    return jax.vmap(for_one)(width)


def _both_weights(points: Any, count: Any, xp: Any) -> tuple[Array, Array]:
    """Weights that average polynomials exactly over `count` even cells of [0, 1].

    Gram's polynomials are orthogonal there, so all but the first have mean zero.
    """

    def weights(t: Array) -> Array:
        gram = [xp.ones_like(t), t]
        for k in range(1, len(t) - 1):
            gram.append(t * gram[-1] - k**2 * (1 - (k / count) ** 2) / (4 * k**2 - 1) * gram[-2])
        return xp.linalg.inv(xp.stack(gram))[:, 0]

    coarse = weights(2 * points[::2] - 1)
    return weights(2 * points - 1), xp.stack([coarse, 0 * coarse], 1).ravel()[:-1]
