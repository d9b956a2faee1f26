"""Whether a fit's likelihood can be believed, or was bought with a needle."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mixot._arrays import matmul, safe_divide
from mixot.order._task import Task
from mixot.result import Fit
from mixot.status import Status

# How far the log density of a narrow atom, and of a collapsed one, is above that of the widest.
_NARROW, _COLLAPSED = 1.5, 5.0


def is_proper(task: Task, fitted: Fit) -> Bool[Array, ""]:
    """Whether every atom that holds few rows, or one value, is far from all the other atoms.

    Among other rows such an atom gains as much as its floor allows, and would win at any price.
    Far from them it is an outlier or a block of ties, which deserves an atom.
    """
    finite = jnp.isfinite(fitted.objective)
    domain = fitted.measure.domain
    if not (task.method.is_likelihood and domain and domain.marked("is_scale").any()):
        return finite
    doubted = (fitted.status == Status.AT_FLOOR) | (fitted.status == Status.SPURIOUS)
    return finite & jax.lax.cond(doubted, lambda: _needles_are_remote(task, fitted), lambda: True)


def _needles_are_remote(task: Task, fitted: Fit) -> Bool[Array, ""]:
    rows, mixture = task.rows, fitted.mixture.joint()
    measure = mixture.measure
    logs = mixture.kernel.log_densities(measure.atoms, rows.x, rows.known)
    joint = jnp.where(
        measure.weights[:, None] > 0, logs + jnp.log(measure.weights[:, None]), -jnp.inf
    )
    owns = (jnp.argmax(joint, 0) == jnp.arange(measure.k)[:, None]) & (rows.weights > 0)
    rival = jnp.where(owns, -jnp.inf, joint).max(0)
    density = safe_divide(
        matmul(jnp.where(owns, logs, 0), rows.weights), matmul(owns * 1.0, rows.weights)
    )

    counts, handful = measure.weights * task.n, max(5, 2 * (rows.columns + 1))
    light = counts < jnp.where(fitted.status == Status.SPURIOUS, 2 * handful, handful - 0.5)
    usual = density.min(where=~light & owns.any(1), initial=jnp.inf)
    # A floor takes the status that would have told of a narrow atom on twice a handful.
    light |= (counts < 2 * handful) & (density > usual + _NARROW)
    suspect = (counts > 1e-3) & (light | (density > usual + _COLLAPSED))
    suspect &= jnp.arange(measure.k) < fitted.measure.k
    # Further than the tail of n draws reaches, and for a few rows far enough to pay for an atom.
    reach = (rows.columns + light) * (jnp.log1p(task.n) + 3)
    remote = jnp.where(owns, rival, -jnp.inf).max(1) < usual - reach
    return (~suspect | (remote & owns.any(1))).all() & jnp.isfinite(usual)
