"""Whether an optimum is spurious: a needle that the likelihood rewards without bound."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mixot._arrays import diagonal, eps, matmul, safe_divide
from mixot._density import mix
from mixot.data import Rows, ungrouped
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem

# A variance this far below the atoms' mean variance makes a needle of a small atom.
_NARROW = 1e-3
# Known errors, relative to the data's spread, that allow a needle and that mean an exact value.
_SHARP, _EXACT = 1e-2, 1e-5
# The flaws, of which the larger is the worse: an atom on a tie among other rows, or on a few rows.
TIE, NEEDLE = 1, 2


@eqx.filter_jit
def find_flaws(problem: Problem, parameters: Parameters) -> Int[Array, " k"]:
    """Each atom's flaw, or zero."""
    space, layout, kernel = problem.space, problem.space.layout, problem.kernel
    if not (
        problem.method.admits_needles
        and (layout.marked("has_floor") | layout.marked("is_width")).any()
        and not kernel.discrete
    ):
        return jnp.zeros(space.k, jnp.int32)
    problem = problem.in_single_atoms()
    table, atoms = layout.table(parameters), layout.measure(parameters).atoms
    weights, d = table[0], problem.rows.columns + problem.rows.covariates

    def on_block(block: Rows) -> tuple[Array, ...]:
        # It is single rows that make a needle, whatever groups they are in.
        logs = kernel.log_densities(atoms, block.x, ungrouped(block.known))
        ratios = mix(weights, block.by_observation(logs))[1]
        shares, tallies = (
            block.by_row(ratios * w) for w in (block.weights, problem.tallies(block))
        )
        counted = [tallies.sum(1)]
        if "scale" in block.known:
            errors = (block.known["scale"] / problem.ruler).reshape(len(block.x), -1).min(1)
            counted += [(tallies * (errors < limit)).sum(1) for limit in (_SHARP, _EXACT)]
        return shares.sum(1), matmul(shares, logs.T), *(weights * rows for rows in counted)

    mass, fits, count, *precise = problem.method.over_rows(on_block, kernel, problem.rows, space.k)
    fits = safe_divide(fits, mass[:, None])
    # Known errors bound the likelihood, unless the atom holds a row whose error is next to none.
    sharp, exact = (rows > 0.5 for rows in precise) if precise else (True, True)

    # An atom is isolated if no other could have produced its rows, even as the tail of n draws.
    others = ~np.eye(space.k, dtype=bool) & (weights > 0) & layout.is_atom
    remoteness = jnp.where(others, diagonal(fits) - fits, jnp.inf).min(1)
    isolated = remoteness > d * (jnp.log1p(problem.count) + 3)

    # A shared scale, or one that the user has bounded, cannot collapse onto one atom's rows.
    collapsible = layout.table(jnp.isfinite(space.floor)) & layout.is_own
    variances = collapsible & layout.table(layout.marked("is_variance"))
    # Rounding can stall a collapse just short of the floor.
    at_floor = variances & (table < 10 * layout.table(space.lower_at(parameters)))
    at_floor = (at_floor | (collapsible & layout.table(space.at_floor(parameters)))).any(0)
    narrow = (variances & (table < _NARROW * matmul(table, weights * layout.is_atom)[:, None])).any(
        0
    )

    # Any other width is judged by the atom's density on its own rows.
    unlimited = (space.lower == 0) & (space.upper == jnp.inf) & ~layout.marked("has_floor")
    unlimited = layout.table(unlimited & layout.marked("is_width")) & layout.is_own
    widths = (collapsible & layout.table(layout.marked("is_width"))) | unlimited
    if (layout.marked("is_width") & ~layout.marked("is_variance")).any():
        log_width = -diagonal(fits)
        typical = safe_divide(
            matmul(log_width, weights * layout.is_atom), weights.sum(where=layout.is_atom)
        )
        narrow |= widths.any(0) & (2 * (log_width - typical) < np.log(_NARROW))
        least = jnp.log(problem.ruler).sum() + np.log(eps(table)) * 0.6
        at_floor |= unlimited.any(0) & (log_width < least)
        lower, upper = layout.table(space.lower), layout.table(space.upper)
        near = (table < 100 * lower) | (table > 0.1 * upper)
        at_floor |= (widths & ~variances & near).any(0)

    handful = max(5, 2 * (d + 1))
    needed = jnp.where(isolated, d + 1.5, jnp.where(narrow, 2 * handful, handful))
    needed = jnp.where(isolated & (at_floor | narrow), handful - 0.5, needed)
    needle = widths.any(0) & sharp & (count < needed)
    if problem.method.keeps_strays:
        needle &= remoteness <= (d + 1) * (jnp.log1p(problem.count) + 3)
    flaws = jnp.where(needle, NEEDLE, TIE * (at_floor & exact & ~isolated))
    # An atom that holds no row is empty, which is no flaw, and nor is the only atom there is.
    return jnp.where(
        (count > 1e-3) & space.live & (space.live.sum() + layout.background > 1), flaws, 0
    ).astype(jnp.int32)
