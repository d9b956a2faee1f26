"""Whether a fit's likelihood can be believed, or was bought with a needle."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot._arrays import diagonal, matmul, safe_divide
from mixot._setup import Request, parameters_of, prepare
from mixot._spread import weighted_moments
from mixot.data import ungrouped
from mixot.methods import MLE
from mixot.order._task import Task
from mixot.result import Fit
from mixot.solver.descent import Limits
from mixot.status import Status

# How far the log density of a narrow atom is above that of the widest.
_NARROW = 1.5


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
    logs = mixture.kernel.log_densities(measure.atoms, rows.x, ungrouped(rows.known))
    prior = jnp.log(measure.weights[:, None])
    joint, whole = (
        jnp.where(prior > -jnp.inf, a + prior, -jnp.inf) for a in (logs, rows.by_observation(logs))
    )
    # It is single rows that make a needle, whatever groups they are in.
    held = rows.by_row((jnp.argmax(whole, 0) == jnp.arange(measure.k)[:, None]) * rows.weights)
    owns, shares = held > 0, safe_divide(held, held.sum(1, keepdims=True))
    density = (shares * jnp.where(owns, logs, 0)).sum(1)

    counts = task.n * (measure.weights if rows.grouping is None else held.sum(1))
    handful = max(5, 2 * (rows.columns + 1))
    collapsed = _collapsed(task, fitted)
    light = counts < jnp.where(fitted.status == Status.SPURIOUS, 2 * handful, handful - 0.5)
    # The anchors show how wide a cluster is. In a small sample light atoms have to.
    wide = owns.any(1) & ~collapsed
    anchors = wide & jnp.where((wide & ~light).any(), ~light, counts > rows.columns + 1.5)
    usual = density.min(where=anchors, initial=jnp.inf)
    # A floor takes the status that would have told of a narrow atom on twice a handful.
    narrow = (counts < 2 * handful) & (density > usual + _NARROW)
    anchors, light = anchors & ~narrow, light | narrow
    suspect = (counts > 1e-3) & (light | collapsed) & (jnp.arange(measure.k) < fitted.measure.k)

    # Further than the tail of n draws reaches, and for a few rows far enough to pay for an atom.
    reach = ((rows.columns + light) * (jnp.log1p(task.n) + 3))[:, None]
    nearest = jax.lax.map(lambda own: jnp.where(own, joint, -jnp.inf).max(1), owns)
    near_anchor = anchors & (nearest > density - reach)
    # A few rows can be narrow by chance, so those are taken to have the usual width.
    unsure = suspect | (anchors & (counts < 2 * handful))
    near_unsure = unsure & (_apart(task, shares, anchors * measure.weights) < reach)
    crowded = ((near_anchor | near_unsure) & ~jnp.eye(measure.k, dtype=bool)).any(1)
    remote = (~suspect | (~crowded & owns.any(1))).all()
    # With nothing but ties, two values are two groups, and more look like rounding.
    return jnp.where(anchors.any(), remote, (suspect.sum() <= 2) & ~(suspect & light).any())


def _apart(task: Task, shares: Float[Array, "k n"], mass: Float[Array, " k"]) -> Array:
    """Half the squared distances between the atoms' rows, in the spread of those with this mass."""
    rows = task.rows.flat()
    points = task.kernel.feature(rows.x, rows.known).reshape(rows.size, -1).T
    means, covariances = weighted_moments(points, shares)
    variances = matmul(safe_divide(mass, mass.sum()), diagonal(covariances))
    return safe_divide((means[:, None] - means) ** 2, variances).sum(2) / 2


def _collapsed(task: Task, fitted: Fit) -> Bool[Array, " k"]:
    """The atoms with a width at or near its floor."""
    rows, mixture = task.rows, fitted.mixture
    constraints = task.constraints(mixture.kernel.domain(rows.x.shape[1:]), task.max_k)
    parts = rows, mixture.kernel, mixture.background, MLE(), constraints
    setup = prepare(Request(*parts, None, None, Limits(fitted.n, fitted.steps), None, 1, ()))
    space, parameters = (
        setup.problem.space,
        parameters_of(setup, fitted.measure, fitted.background_weight),
    )
    at_floor = space.layout.table(space.at_floor(parameters, 10))
    # A column that is constant or redundant collapses every atom alike, which favours none.
    present = (parameters[: space.k] > 0) & space.layout.is_atom
    universal = (at_floor | ~present).all(1, keepdims=True) & (rows.columns > 1)
    return (at_floor & ~universal).any(0)
