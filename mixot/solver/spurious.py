"""Whether an optimum is spurious: a needle that the likelihood rewards without bound."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mixot._arrays import diagonal, matmul, safe_divide
from mixot._density import mix
from mixot.data import Rows
from mixot.solver.problem import Problem
from mixot.solver.space import Parameters

# A variance this far below the atoms' mean variance makes a needle of a small atom.
_NARROW = 1e-3
# Known errors, relative to the data's spread, that allow a needle and that mean an exact value.
_SHARP, _EXACT = 1e-2, 1e-5


@eqx.filter_jit
def find_flaws(problem: Problem, parameters: Parameters) -> Int[Array, " k"]:
    """For each atom, 2 for a needle on a few rows, 1 for one on a tie among other rows, else 0."""
    space, layout, kernel = problem.space, problem.space.layout, problem.kernel
    if not (problem.method.is_likelihood and layout.marked("is_scale").any()):
        return jnp.zeros(space.k, jnp.int32)
    table, atoms = layout.table(parameters), layout.measure(parameters).atoms
    weights, d = table[0], problem.rows.columns

    def on_block(block: Rows) -> tuple[Array, ...]:
        logs = kernel.log_densities(atoms, block.x, block.known)
        ratios, tallies = mix(weights, logs)[1], problem.tallies(block)
        sums = matmul(ratios, block.weights), matmul(ratios * block.weights, logs.T)
        counted = [tallies]
        if "scale" in block.known:
            errors = (block.known["scale"] / problem.ruler).reshape(block.size, -1).min(1)
            counted += [tallies * (errors < limit) for limit in (_SHARP, _EXACT)]
        return *sums, *(weights * matmul(ratios, rows) for rows in counted)

    mass, fits, count, *precise = problem.method.over_rows(on_block, kernel, problem.rows, space.k)
    fits = safe_divide(fits, mass[:, None])
    # Known errors bound the likelihood, unless the atom holds a row whose error is next to none.
    sharp, exact = (rows > 0.5 for rows in precise) if precise else (True, True)

    # An atom is isolated if no other could have produced its rows, even as the tail of n draws.
    others = ~np.eye(space.k, dtype=bool) & (weights > 0)
    remoteness = jnp.where(others, diagonal(fits) - fits, jnp.inf).min(1)
    isolated = remoteness > d * (jnp.log1p(problem.count) + 3)

    # A shared scale, or one that the user has bounded, cannot collapse onto one atom's rows.
    collapsible = layout.table(jnp.isfinite(space.floor)) & layout.is_own
    variances = collapsible & layout.table(layout.marked("is_variance"))
    # Rounding can stall a collapse just short of the floor.
    at_floor = variances & (table < 10 * layout.table(space.lower_at(parameters)))
    at_floor = (at_floor | (collapsible & layout.table(space.at_floor(parameters)))).any(0)
    narrow = (variances & (table < _NARROW * matmul(table, weights)[:, None])).any(0)

    handful = max(5, 2 * (d + 1))
    needed = jnp.where(isolated, d + 1.5, jnp.where(narrow, 2 * handful, handful))
    needed = jnp.where(isolated & (at_floor | narrow), handful - 0.5, needed)
    needle = variances.any(0) & sharp & (count < needed)
    flaws = jnp.where(needle, 2, at_floor & exact & ~isolated)
    # An atom that holds no row is empty, which is no flaw, and nor is the only atom there is.
    return jnp.where((count > 1e-3) & (space.live.sum() > 1), flaws, 0).astype(jnp.int32)
