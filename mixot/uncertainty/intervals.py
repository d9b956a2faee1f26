"""Normal intervals, where the loss is close enough to a quadratic for them to hold."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float

from mixot._arrays import replaced
from mixot._setup import parameters_of
from mixot.measure import assemble
from mixot.status import Status
from mixot.uncertainty.entries import Entries, Estimates, Vector
from mixot.uncertainty.sandwich import Sandwich, over_entries, sandwich, set_up

if TYPE_CHECKING:
    from mixot.result import Fit

# The loss is probed this many standard errors from the estimate, and close to it.
_PROBES = -3, -0.2, 0.2, 3
# The factors by which its slope out there may depart from a quadratic's: in the geometric mean
# of the two sides, and on either side. A weight that fails shows overlap, and withholds them all.
_OWN_LIMITS, _WEIGHT_LIMITS = (1.5, 3.0), (1.15, 1.3)


class Wald(NamedTuple):
    """The ends are NaN where they are withheld."""

    errors: Vector
    lower: Vector
    upper: Vector
    regular: Bool[Array, ""]


def wald(fit: "Fit", entries: Entries, level: Float[Array, ""]) -> Wald:
    covariance, centre = sandwich(fit, entries), entries.vector(Estimates.of(fit.mixture))
    assert fit.source is not None
    full = ((fit.measure.weights > 0) == fit.source.constraints.in_use).all()
    regular = (fit.status == Status.CONVERGED) & full & jnp.isfinite(covariance.correlation).all()
    factors, k = _distortion(fit, entries, covariance), fit.measure.k
    distinct = (
        (factors[:k] < jnp.array(_WEIGHT_LIMITS)).all(1) | ~(covariance.errors[:k] > 0)
    ).all()
    holds = regular & distinct & (factors < jnp.array(_OWN_LIMITS)).all(1)
    reach = (ndtri((1 + level) / 2) * covariance.errors).astype(centre.dtype)
    lower, upper = (
        jnp.clip(entries.moved(centre, side * reach), *entries.bounds(centre.dtype))
        for side in (-1, 1)
    )
    lower, upper = (jnp.where(holds | (reach == 0), end, jnp.nan) for end in (lower, upper))
    return Wald(covariance.errors, lower, upper, regular)


def _distortion(fit: "Fit", entries: Entries, covariance: Sandwich) -> Float[Array, "m 2"]:
    """For each entry, how far the loss departs from a quadratic across its interval.

    The other entries follow as the covariance predicts. Where components overlap the valley of
    the loss bends away from that line, and the estimate is far from normal.
    """
    assert fit.source is not None
    rows, estimates = fit.source.rows, Estimates.of(fit.mixture)
    setup = set_up(fit, rows)
    # Without the data's offset, which would round the probes.
    frame = setup.frame
    atoms = frame.kernel.transform(estimates.atoms, frame.shift, jnp.ones_like(frame.scale))
    centre = entries.vector(replaced(estimates, atoms=atoms))
    setup = setup._replace(frame=replaced(frame, shift=jnp.zeros_like(frame.shift)))
    lines = covariance.correlation * jnp.nan_to_num(covariance.errors)

    def slopes(line: Vector) -> Float[Array, " 4"]:
        def loss(t: Array) -> Array:
            at = entries.estimates(entries.normalised(entries.moved(centre, t * line)))
            measure = assemble(at.weights, at.atoms, None)
            return setup.problem.loss(parameters_of(setup, measure, at.background))

        probes = jnp.array(_PROBES, centre.dtype)
        return jax.vmap(lambda t: jax.jvp(loss, (t,), (jnp.ones_like(t),))[1])(probes)

    far_left, left, right, far_right = over_entries(slopes, lines, rows).T
    middle, predicted = (left + right) / 2, (right - left) * (_PROBES[3] / _PROBES[2] / 2)
    ratios = jnp.stack([middle - far_left, far_right - middle]) / predicted
    logs = jnp.log(ratios)
    return jnp.exp(jnp.stack([abs(logs.mean(0)), abs(logs).max(0)], 1))
