"""Divergences between two normals, accurate where they are nearly equal too.

All but Kullback-Leibler come from the affinity M(s) = ∫ p^s q^(1−s), at s = 1/2 + it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from mixot import _lapack
from mixot._arrays import frozen
from mixot.transport._densities.density import Normals
from mixot.transport._ground import Scalar, positive_or_one

Matrix = Float[Array, "d d"]

# The trapezoid rule in u, for t ∝ log(1 + eᵘ): geometric steps near zero, then even ones.
_STEP = 0.25
_GRID = np.arange(-25, 200, _STEP)
# A smooth end to the oscillations of M, which fade only as a power of t.
_WINDOW = np.exp(-((np.maximum(_GRID, 0) / 125) ** 8))


def squared_hellinger(p: Normals, q: Normals) -> Scalar:
    """1 − M(1/2)."""
    return -jnp.expm1(_log_affinity(p, q, jnp.zeros(1, p.mean.dtype))[0])


def total_variation(p: Normals, q: Normals) -> Scalar:
    """(1/π) ∫ (1 − Re M(1/2 + it)) / (1/4 + t²) dt, over positive t.

    For min(p, q) is √(pq) exp(−|log p/q| / 2), and 1 / (1/4 + t²) is that factor's transform.
    """
    dtype = p.mean.dtype
    # About the standard deviation of log p/q, which sets the scale on which M varies.
    spread = frozen(jnp.sqrt(abs(8 * _log_affinity(p, q, jnp.zeros(1, dtype))[0])))
    unit = 2 / positive_or_one(spread)
    t = unit * np.logaddexp(0, _GRID).astype(dtype)
    dt = unit * (_STEP / (1 + np.exp(-_GRID))).astype(dtype)
    log = _log_affinity(p, q, 1j * t)
    shortfall = 2 * jnp.sin(log.imag / 2) ** 2 - jnp.expm1(log.real) * jnp.cos(log.imag)
    window = _WINDOW.astype(dtype)
    body = jnp.sum(dt / t / (0.25 / t + t) * (window * shortfall + (1 - window)))
    tail = 2 * jnp.arctan(0.5 / (t[-1] + dt[-1] / 2))
    return jnp.where(spread == 0, 0, (body + tail) / np.pi)


def kullback_leibler(p: Normals, q: Normals) -> Scalar:
    factor = _lapack.cholesky(q.covariance)
    excess = _whitened(p.covariance - q.covariance, factor)
    gap = _lapack.solve_lower(factor, p.mean - q.mean)
    return (jnp.trace(excess) - _log_ratio(p.covariance, factor, excess) + jnp.sum(gap**2)) / 2


def _log_affinity(p: Normals, q: Normals, offsets: Inexact[Array, " n"]) -> Inexact[Array, " n"]:
    """log M(1/2 + offset), in coordinates where the covariances are I − E and I + E."""
    factor = _lapack.cholesky((p.covariance + q.covariance) / 2)
    excess = _whitened((q.covariance - p.covariance) / 2, factor)
    gap = _lapack.solve_lower(factor, p.mean - q.mean)
    of_p, of_q = _log_ratio(p.covariance, factor, -excess), _log_ratio(q.covariance, factor, excess)

    def at(offset: Array) -> Array:
        log_determinant, form = _eliminate(2 * offset * excess, gap.astype(offset.dtype))
        normalisers = (of_p + of_q) / 2 + offset * (of_q - of_p)
        return (normalisers - log_determinant - (0.5 + offset) * form * (0.5 - offset)) / 2

    return jax.vmap(at)(offsets)


def _whitened(matrix: Matrix, factor: Matrix) -> Matrix:
    return _lapack.solve_lower(factor, _lapack.solve_lower(factor, matrix).T)


def _log_ratio(covariance: Matrix, factor: Matrix, excess: Matrix) -> Scalar:
    """log det(I + excess), which is that of `covariance` once whitened by `factor`."""
    near = jnp.sum(excess**2) < 0.25
    direct = 2 * jnp.log(jnp.diag(_lapack.cholesky(covariance)) / jnp.diag(factor)).sum()
    return jnp.where(near, _eliminate(jnp.where(near, excess, 0), 0 * excess[0])[0], direct)


def _eliminate(excess: Inexact[Array, "d d"], vector: Inexact[Array, " d"]) -> tuple[Array, Array]:
    """log det(I + excess) and vᵀ (I + excess)⁻¹ v, with I left implicit to keep small digits.

    Every pivot has a positive real part, so their logarithms add up on the right branch.
    """
    index = jnp.arange(len(vector))

    def pivot(state: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Array]:
        table, rest = state
        column, size = jnp.where(index > j, table[j], 0), 1 + table[j, j]
        terms = jnp.stack([jnp.log1p(table[j, j]), rest[j] ** 2 / size])
        return (table - jnp.outer(column / size, column), rest - column * (rest[j] / size)), terms

    log_determinant, form = jax.lax.scan(pivot, (excess, vector), index)[1].sum(0)
    return log_determinant, form
