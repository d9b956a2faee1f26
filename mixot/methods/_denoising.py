"""Direct estimates on the line from estimated moments m_1, m_2 and so on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot import _lapack
from mixot._arrays import eps, matmul, safe_divide
from mixot._quadratic import least_point

_GRID = 256


def denoised_quadrature(
    moments: Float[Array, " 2*k-1"], whitener: Array, ends: Float[Array, " 2"]
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """Wu and Yang's estimate: the Gauss rule of the nearest moments of a law between the ends.

    The nearest point of a convex hull is a non-negative least squares problem, once a row of
    ones is added. Its dual is the shortest vector y - e with every column · y ≤ 0.
    """
    grid = jnp.linspace(ends[0], ends[1], _GRID)
    powers = jnp.stack([grid**j for j in range(1, len(moments) + 1)], 1)
    columns = jnp.column_stack([matmul(powers - moments, whitener.T), jnp.ones_like(grid)])
    lengths = jnp.linalg.norm(columns, axis=1)
    columns /= lengths[:, None]
    identity = jnp.eye(columns.shape[1], dtype=grid.dtype)
    _, index, multipliers = least_point(identity, columns, -columns[:, -1], 10 * eps(grid))
    weights = multipliers / lengths[index]
    return gauss_rule(grid[index], safe_divide(weights, weights.sum()), (len(moments) + 1) // 2)


def gauss_rule(x: Array, weights: Array, k: int) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """The k weights and nodes that share 2k - 1 moments with a discrete law, by Lanczos."""
    before, vector, link = jnp.zeros_like(x), jnp.sqrt(weights), jnp.zeros_like(x[0])
    centres, links = [], []
    for _ in range(k):
        centres.append(jnp.sum(x * vector**2))
        rest = (x - centres[-1]) * vector - link * before
        link = jnp.linalg.norm(rest)
        # A law with fewer atoms leaves the other nodes without weight.
        link = jnp.where(link > 100 * eps(x), link, 0)
        before, vector = vector, safe_divide(rest, link)
        links.append(link)
    below = jnp.diag(jnp.stack(links)[:-1], -1)
    nodes, vectors = _lapack.eigh(jnp.diag(jnp.stack(centres)) + below + below.T)
    return vectors[0] ** 2, nodes


def lindsay(moments: Float[Array, " 2*k"]) -> tuple[Float[Array, ""], Float[Array, " 2*k"]]:
    """The largest normal variance that leaves valid moments, and the moments that it leaves."""
    order = len(moments)
    raw, index = jnp.append(1, moments), np.arange(order // 2 + 1)
    j, i = np.arange(order + 1)[:, None], index
    pairings = [math.prod(range(2 * a - 1, 0, -2)) for a in i]
    table = (np.vectorize(math.comb)(j, 2 * i) * np.array(pairings, float)).astype(raw.dtype)

    def without(variance: Array) -> Array:
        signs = jnp.cumprod(jnp.where(i > 0, -variance, 1))
        return (table * signs * raw[np.maximum(j - 2 * i, 0)]).sum(1)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        valid = _lapack.eigvalsh(without(middle)[index + index[:, None]])[0] > 0
        return jnp.where(valid, middle, ends[0]), jnp.where(valid, ends[1], middle)

    total = moments[1] - moments[0] ** 2
    variance, _ = jax.lax.fori_loop(0, 30, halve, (jnp.zeros_like(total), total))
    return variance, without(variance)[1:]
