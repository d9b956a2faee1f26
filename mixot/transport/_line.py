"""The optimal plan on the line, which pairs equal quantiles, for every convex cost at once."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import frozen
from mixot._platform import on_cpu
from mixot.transport._ground import Scalar, positive_or_one, power_mean, unscaled
from mixot.transport._line_on_host import cost_on_host, staircase_on_host
from mixot.transport._mass import Marginals, discard_rounding

# XLA sorts slowly on a CPU. Up to this many atoms it counts instead, and above it calls NumPy.
FEW_ATOMS = 32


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
    solver = staircase_on_host if _goes_to_host(x, y) else _staircase
    plan = Staircase(*solver(*frozen((weights, x, y)), precision))
    return plan._replace(mass=_mass(weights, plan))


def line_distance(
    weights: Marginals, x: Array, y: Array, precision: float, r: float, root: bool
) -> Scalar:
    """W_r or W_r^r between points on the line."""
    distance = _without_plan if _goes_to_host(x, y) else _from_plan
    return distance(weights, x, y, precision, r, root)


def _goes_to_host(x: Array, y: Array) -> bool:
    return len(x) + len(y) > FEW_ATOMS and on_cpu()


def _from_plan(
    weights: Marginals, x: Array, y: Array, precision: float, r: float, root: bool
) -> Scalar:
    plan = quantile_plan(weights, x, y, precision)
    return power_mean(plan.mass, (x[plan.rows] - y[plan.columns])[:, None], r, root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _without_plan(
    weights: Marginals, x: Array, y: Array, precision: float, r: float, root: bool
) -> Scalar:
    longest, value = cost_on_host(weights, x, y, precision, r)
    return longest if r == math.inf else unscaled(value, positive_or_one(longest), r, root)


@_without_plan.defjvp
def _without_plan_jvp(precision, r, root, primals, tangents):
    distance = functools.partial(_from_plan, precision=precision, r=r, root=root)
    return jax.jvp(distance, primals, tangents)


@jax.custom_jvp
def _mass(weights: Marginals, plan: Staircase) -> Float[Array, " moves"]:
    return plan.mass


@_mass.defjvp
def _mass_jvp(primals, tangents):
    return _mass(*primals), primals[1].carry(*tangents[0])


def _staircase(weights: Marginals, x: Array, y: Array, precision: float) -> tuple[Array, ...]:
    (a, b), by_x, by_y = weights, _order(x), _order(y)
    upper, level = map(jnp.concatenate, zip(_steps(a[by_x]), _steps(b[by_y]), strict=True))
    order = _order(level, upper)
    upper, level = upper[order], level[order]
    passed = jnp.pad(jnp.cumsum(order < len(a) - 1), (1, 0))
    rows, columns = by_x[passed], by_y[jnp.arange(len(passed)) - passed]
    summed = jnp.pad(abs(level), (0, 1)) + jnp.pad(abs(level), (1, 0))
    lighter_atom = jnp.minimum(a[rows], b[columns])
    mass = discard_rounding(_between(level, upper, 1), summed, lighter_atom, precision)
    return rows, columns, mass


def _order(*keys: Array) -> Int[Array, " n"]:
    """`lexsort`, by counting what comes before each entry if there are few."""
    index = jnp.arange(len(keys[0]), dtype=np.int32)
    if len(index) > FEW_ATOMS:
        return jnp.lexsort(keys).astype(np.int32)
    before = index[:, None] < index[None]
    for key in keys:
        before = (key[:, None] < key[None]) | ((key[:, None] == key[None]) & before)
    rank = before.sum(0, dtype=np.int32)
    return jnp.where(rank[:, None] == index[None], index[:, None], 0).sum(0, dtype=np.int32)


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
