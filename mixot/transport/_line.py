"""The optimal plan on the line, which pairs equal quantiles, for every convex cost at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import frozen
from mixot.transport._line_on_host import staircase_on_host
from mixot.transport._mass import Marginals, discard_rounding

# XLA sorts slowly on a CPU. Above this many atoms NumPy repays the call to the host.
HOST_ATOMS = 64


class Staircase(NamedTuple):
    """n + m − 1 moves from left to right. Each changes either the row or the column."""

    rows: Int[Array, " moves"]
    columns: Int[Array, " moves"]
    mass: Float[Array, " moves"]

    def carry(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, " moves"]:
        """The masses that take `a` to `b` along these moves, each summed from the nearer end."""
        row_ends = self.rows[1:] != self.rows[:-1]
        turns = jnp.stack([row_ends, ~row_ends])
        weights = jnp.stack([a[self.rows], b[self.columns]])
        below = jnp.cumsum(jnp.where(turns, weights[:, :-1], 0), 1)
        above = jax.lax.cumsum(jnp.where(turns, weights[:, 1:], 0), 1, reverse=True)
        upper = jnp.cumsum(self.mass)[:-1] > 0.5
        level = jnp.where(row_ends, *jnp.where(upper[None], -above, below))
        return _between(level, upper, a.sum())


def quantile_plan(
    weights: Marginals, x: Float[Array, " n"], y: Float[Array, " m"], precision: float
) -> Staircase:
    """The plan, whose masses have derivatives of every order in the weights."""
    on_host = len(x) + len(y) > HOST_ATOMS and jax.default_backend() == "cpu"
    solver = staircase_on_host if on_host else _staircase
    plan = Staircase(*solver(*frozen((*weights, x, y)), precision))
    return plan._replace(mass=_mass(weights, plan))


@jax.custom_jvp
def _mass(weights: Marginals, plan: Staircase) -> Float[Array, " moves"]:
    return plan.mass


@_mass.defjvp
def _mass_jvp(primals, tangents):
    return _mass(*primals), primals[1].carry(*tangents[0])


def _staircase(a: Array, b: Array, x: Array, y: Array, precision: float) -> tuple[Array, ...]:
    by_x, by_y = (jnp.argsort(atoms).astype(np.int32) for atoms in (x, y))
    upper, level = map(jnp.concatenate, zip(_steps(a[by_x]), _steps(b[by_y]), strict=True))
    order = jnp.lexsort((level, upper))
    upper, level = upper[order], level[order]
    passed = jnp.pad(jnp.cumsum(order < len(a) - 1), (1, 0))
    rows, columns = by_x[passed], by_y[jnp.arange(len(passed)) - passed]
    summed = jnp.pad(abs(level), (0, 1)) + jnp.pad(abs(level), (1, 0))
    lighter_atom = jnp.minimum(a[rows], b[columns])
    mass = discard_rounding(_between(level, upper, 1), summed, lighter_atom, precision)
    return rows, columns, mass


def _steps(weights: Float[Array, " n"]) -> tuple[Bool[Array, " n-1"], Float[Array, " n-1"]]:
    """Where the quantile function steps: at F, or in the upper half at F − 1.

    Each half is summed from its own end, so a light atom in either tail keeps its digits.
    """
    below, above = jnp.cumsum(weights)[:-1], jax.lax.cumsum(weights, reverse=True)[1:]
    return below > above, jnp.where(below > above, -above, below)


def _between(
    level: Float[Array, " moves-1"], upper: Bool[Array, " moves-1"], total: Array | float
) -> Float[Array, " moves"]:
    """The mass between successive levels, of which the `upper` ones are less the `total`."""
    holds_median = jnp.append(upper, True) & ~jnp.append(False, upper)
    return jnp.diff(jnp.pad(level, 1)) + jnp.where(holds_median, total, 0)
