import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mixot._arrays import matmul
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import Method
from mixot.status import require

# Keeps the weighting defined when the data have fewer than 2k distinct values.
_RIDGE = 1e-3


class _Estimates(NamedTuple):
    """Unbiased estimates of the moments of (θ - centre) / scale, and their weighting."""

    centre: Float[Array, ""]
    scale: Float[Array, ""]
    moments: Float[Array, " m"]
    whitener: Float[Array, "m m"]


class Moments(Method):
    """The generalised method of moments, for `NormalLocation`, `Poisson` and `Binomial`.

    It matches the first 2k - 1 moments of G to their unbiased estimates, with atoms inside the
    data's range. The loss is half the squared distance between them, weighted by the inverse
    covariance of the estimates. It is zero when some measure has exactly those moments.
    """

    estimates: _Estimates | None = eqx.field(default=None, kw_only=True, repr=False)

    reads_rows = False
    # High moments make valleys so flat that a loose tolerance would stop far from the bottom.
    tolerances = (2e-7, 1e-12)

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        with np.errstate(divide="ignore"):
            *_, v2 = kernel.variance_function(rows.known)
        if rows.columns > 1:
            raise NotImplementedError("Moments() takes one column. Use MLE() or MMD().")
        return require(
            (1 + (2 * k - 2) * v2 > 1e-6) | (rows.weights == 0),
            f"Moments() needs at least 2k - 1 = {2 * k - 1} trials in each row. Lower k.",
        )

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        y, weights = kernel.feature(rows.x, rows.known), rows.weights
        v0, v1, v2 = kernel.variance_function(rows.known)
        if "scale" in rows.known:
            # A vague row's polynomials have a huge variance. Weighting by its error adds no bias.
            typical = jnp.exp(matmul(weights, jnp.log(v0)))
            weights = weights * (1 + v0 / (4 * typical)) ** (1 - 2 * k)
            weights /= weights.sum()
        centre = matmul(weights, y)
        noise = v0 + centre * (v1 + centre * v2)
        spread = matmul(weights, (y - centre) ** 2 + noise)
        scale = jnp.sqrt(jnp.where(spread > 0, spread, 1))
        slope = (v1 + 2 * centre * v2) / scale
        t = _unbiased_powers((y - centre) / scale, noise / scale**2, slope, v2, 2 * k - 1)
        moments = matmul(t, weights)
        deviations = t - moments[:, None]
        covariance = matmul(deviations * weights, deviations.T)
        factor = jnp.linalg.cholesky(covariance + _RIDGE * jnp.diag(1 + jnp.diag(covariance)))
        whitener = solve_triangular(factor, jnp.eye(len(t), dtype=t.dtype), lower=True)
        return dataclasses.replace(self, estimates=_Estimates(centre, scale, moments, whitener))

    def box(self, kernel: Kernel, rows: Rows) -> tuple[Any, Any]:
        y, counted = kernel.feature(rows.x, rows.known), rows.weights > 0
        return y.min(where=counted, initial=jnp.inf), y.max(where=counted, initial=-jnp.inf)

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        assert self.estimates is not None
        centre, scale, moments, whitener = self.estimates
        atoms = (measure.atoms - centre) / scale
        powers = jnp.stack([atoms**j for j in range(1, len(moments) + 1)])
        residual = (whitener * ((powers * measure.weights).sum(1) - moments)).sum(1)
        return 0.5 * jnp.sum(residual**2)


def _unbiased_powers(
    u: Float[Array, " n"], variance: Array, slope: Array, v2: Any, order: int
) -> Float[Array, "order n"]:
    """Polynomials t_j in the centred rows `u` whose means are the powers of the centred atom.

    This is the three-term recurrence of a family with a quadratic variance function, which has
    this value, slope and leading coefficient at the centre.
    """
    # Only a row without weight can lie this far out, and its powers must not overflow.
    cap = float(jnp.finfo(u.dtype).max) ** (1 / (2 * order + 2))
    u = jnp.clip(u, -cap, cap)
    powers = [jnp.ones_like(u), u]
    for j in range(1, order):
        following = (u - j * slope) * powers[j] - j * variance * powers[j - 1]
        divisor = 1 + j * v2
        powers.append(following / jnp.where(divisor > 0, divisor, 1))
    return jnp.stack(powers[1:])
