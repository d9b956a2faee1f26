"""What an optimum makes of the rows, and whether it is spurious."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mixot._arrays import matmul, safe_divide
from mixot._density import mix
from mixot.data import OBSERVED
from mixot.solver.problem import Problem
from mixot.solver.space import Parameters

# A variance this far below the atoms' mean variance makes a needle of a small atom.
_NARROW = 1e-3


class Review(NamedTuple):
    """
    Attributes:
        logs: Each row's log density under each atom.
        flaws: For each atom, 2 for a needle on a handful of rows, 1 for one on a tied value
            among other rows, and 0 if it is proper.
    """

    logs: Float[Array, "k n"]
    flaws: Int[Array, " k"]


@eqx.filter_jit
def review(problem: Problem, parameters: Parameters) -> Review:
    measure, rows = problem.space.layout.measure(parameters), problem.rows
    logs = problem.kernel.log_densities(measure.atoms, rows.x, rows.known)
    unbounded = problem.space.layout.marked("is_scale").any() and set(rows.known) <= {OBSERVED}
    if not (problem.method.is_likelihood and unbounded):
        return Review(logs, jnp.zeros(measure.k, jnp.int32))
    return Review(logs, _flaws(problem, parameters, logs))


def _flaws(problem: Problem, parameters: Parameters, logs: Float[Array, "k n"]) -> Int[Array, " k"]:
    space, layout, rows = problem.space, problem.space.layout, problem.rows
    table, d = layout.table(parameters), rows.columns
    weights = table[0]
    ratios = mix(weights, logs)[1]
    shares, mass = ratios * rows.weights, matmul(ratios, rows.weights)
    count = problem.count * weights * mass

    # An atom is isolated if no other could have produced its rows, even as the tail of n draws.
    fits = safe_divide(matmul(shares, logs.T), mass[:, None])
    others = ~np.eye(space.k, dtype=bool) & (weights > 0)
    remoteness = jnp.where(others, jnp.diag(fits) - fits, jnp.inf).min(1)
    isolated = remoteness > jnp.log1p(problem.count) + 3 * d**0.5

    # A shared scale, or one that the user has bounded, cannot collapse onto one atom's rows.
    collapsible = layout.table(jnp.isfinite(space.floor)) & ~np.append(True, layout.shared)[:, None]
    variances = collapsible & layout.table(layout.marked("is_variance"))
    at_floor = (collapsible & layout.table(space.at_floor(parameters))).any(0)
    narrow = (variances & (table < _NARROW * matmul(table, weights)[:, None])).any(0)

    handful = max(5, 2 * (d + 1))
    needed = jnp.where(isolated, d + 1.5, jnp.where(narrow, 2 * handful, handful))
    needed = jnp.where(isolated & (at_floor | narrow), handful - 0.5, needed)
    needle = variances.any(0) & (count < needed)
    flaws = jnp.where(needle, 2, at_floor & ~isolated)
    # An atom that holds no row is empty, which is no flaw, and nor is the only atom there is.
    return jnp.where((count > 1e-3) & (space.live.sum() > 1), flaws, 0).astype(jnp.int32)
