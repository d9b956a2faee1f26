"""A component's mass in a tail or an interval."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from mixot._arrays import eps
from mixot.data import Known
from mixot.domains import Atom

if TYPE_CHECKING:
    from mixot.kernels._base import Kernel

Scalar = Float[Array, ""]
# Stands for log 0, where infinity would spoil derivatives.
LOG_ZERO = -1e18


def within_extent(below: Scalar, above: Scalar, early: Array, late: Array) -> tuple[Scalar, Scalar]:
    """Log tails, replaced where x lies before or after the support."""
    return (
        jnp.where(early, LOG_ZERO, jnp.where(late, 0, below)),
        jnp.where(early, 0, jnp.where(late, LOG_ZERO, above)),
    )


def log_tails_by_quadrature(
    kernel: "Kernel", x: Array, atom: Atom, known: Known
) -> tuple[Scalar, Scalar]:
    if not kernel.integrable:
        kernel.lacks("a cdf")
    chart, line = kernel.chart(), kernel.line(atom, known)
    early, late = x <= chart.lower, x >= chart.upper
    z = jnp.where(early | late, line.centre, chart.to_line(x))
    return within_extent(*line.log_tails(z), early, late)


def log_mass(kernel: "Kernel", lower: Array, upper: Array, atom: Atom, known: Known) -> Scalar:
    before = kernel.before(lower)
    under, over_lower = kernel.extended_tails(
        lower if before is None else before, atom, known, True
    )
    under_upper, over = kernel.extended_tails(upper, atom, known, True)
    # A difference of whichever tails are smaller.
    left = under < over
    outer, inner = jnp.where(left, under_upper, over_lower), jnp.where(left, under, over)
    close = inner - outer > -(eps(outer) ** 0.25) / 2
    wide = outer + jnp.log(-jnp.expm1(jnp.clip(inner - outer, -80, -1e-12)))
    exact = (lower == upper).reshape(())
    if not kernel.has_density:
        return wide
    if kernel.discrete:
        return jnp.where(exact, kernel.smooth_log_density(_only(exact, lower), atom, known), wide)

    # The tails of a narrow interval cancel, but two of Gauss's nodes then suffice.
    lowest, highest = kernel.extent(known)
    inside = ((lower > lowest) & (upper < highest)).reshape(())
    narrow = exact | (close & inside & (outer > LOG_ZERO))
    lower, width = _only(narrow, lower), jnp.where(narrow & ~exact, upper - lower, 0)
    logs = [kernel.smooth_log_density(lower + t * width, atom, known) for t in _GAUSS]
    log_width = jnp.log(jnp.where(width > 0, width, 1) / 2).reshape(())
    return jnp.where(narrow, logsumexp(jnp.stack(logs)) + log_width, wide)


_GAUSS = 0.5 - 12**-0.5, 0.5 + 12**-0.5


def _only(used: Array, x: Array) -> Array:
    """x where it is used, and elsewhere a point at which every density is finite."""
    return jnp.where(used, x, 0.5)
