"""Whether an optimum is spurious: a needle that the likelihood rewards without bound."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mixot._arrays import diagonal, matmul, safe_divide
from mixot._density import mix
from mixot.data import OBSERVED, Rows
from mixot.solver.problem import Problem
from mixot.solver.space import Parameters

# A variance this far below the atoms' mean variance makes a needle of a small atom.
_NARROW = 1e-3


@eqx.filter_jit
def find_flaws(problem: Problem, parameters: Parameters) -> Int[Array, " k"]:
    """For each atom, 2 for a needle on a few rows, 1 for one on a tie among other rows, else 0."""
    space, layout, kernel = problem.space, problem.space.layout, problem.kernel
    unbounded = layout.marked("is_scale").any() and set(problem.rows.known) <= {OBSERVED}
    if not (problem.method.is_likelihood and unbounded):
        return jnp.zeros(space.k, jnp.int32)
    table, atoms = layout.table(parameters), layout.measure(parameters).atoms
    weights, d = table[0], problem.rows.columns

    def on_block(block: Rows) -> tuple[Array, Array, Array]:
        logs = kernel.log_densities(atoms, block.x, block.known)
        ratios = mix(weights, logs)[1]
        sums = matmul(ratios, block.weights), matmul(ratios, problem.tallies(block))
        return *sums, matmul(ratios * block.weights, logs.T)

    mass, tally, fits = problem.method.over_rows(on_block, kernel, problem.rows, space.k)
    count, fits = weights * tally, safe_divide(fits, mass[:, None])

    # An atom is isolated if no other could have produced its rows, even as the tail of n draws.
    others = ~np.eye(space.k, dtype=bool) & (weights > 0)
    remoteness = jnp.where(others, diagonal(fits) - fits, jnp.inf).min(1)
    isolated = remoteness > d * (jnp.log1p(problem.count) + 3)

    # A shared scale, or one that the user has bounded, cannot collapse onto one atom's rows.
    collapsible = layout.table(jnp.isfinite(space.floor)) & layout.is_own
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
