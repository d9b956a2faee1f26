"""The scatter of responses about their own lines, before any fit says which those are."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import eps, frozen, matmul, safe_divide
from mixot.data import COVARIATES, Rows

LINES, _STEPS = 4, 30
ByLine = Float[Array, "lines n"]


def pilot_residuals(residuals_for: Callable[[ByLine], ByLine], rows: Rows) -> Float[Array, " n"]:
    """Each row's residual from the nearest of a few lines, fitted by EM with heavy tails.

    Args:
        residuals_for: The residuals of weighted least squares, for each set of weights.
    """
    (pooled,) = residuals_for(rows.weights[None])
    tiny = (eps(pooled) * matmul(rows.weights, abs(pooled))) ** 2 + 1e-30

    def variance(squares: Float[Array, " n"]) -> Array:
        """By the geometric mean, which far rows barely move, of squares kept off zero."""
        rough = jnp.exp(matmul(rows.weights, jnp.log(squares + tiny)))
        return 3 * jnp.exp(matmul(rows.weights, jnp.log(squares + rough / 10)))

    def step(residuals: ByLine, _: None) -> tuple[ByLine, None]:
        nearness = 1 / (1 + residuals**2 / (3 * variance((residuals**2).min(0))))
        shares = nearness**4 + 1e-12
        weights = rows.weights * (shares / shares.sum(0) * nearness + 1e-9)
        return residuals_for(weights / weights.sum(1, keepdims=True)), None

    # The lines start apart in level and in every slope, or crossing ones would stay together.
    design = rows.known[COVARIATES] - matmul(rows.weights, rows.known[COVARIATES])
    design = safe_divide(design, matmul(rows.weights, abs(design)))
    tilts = np.cos(np.outer(np.arange(LINES) + 0.5, np.arange(2, 2 + design.shape[1])) * 1.7)
    levels = np.linspace(-1, 1, LINES)[:, None].astype(pooled.dtype)
    offsets = levels + matmul(jnp.asarray(tilts / design.shape[1] ** 0.5, pooled.dtype), design.T)
    start = pooled - jnp.sqrt(variance(pooled**2)) / 2 * offsets
    residuals, _ = jax.lax.scan(step, start, length=_STEPS)
    return jnp.take_along_axis(residuals, jnp.argmin(frozen(abs(residuals)), 0)[None], 0)[0]
