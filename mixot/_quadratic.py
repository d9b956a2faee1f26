"""Small quadratic programmes with many constraints, by Goldfarb and Idnani's dual method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot import _lapack
from mixot._arrays import eps, matmul


class _State(NamedTuple):
    """The optimum under the `active` constraints, on its way to meeting `entering` too."""

    x: Float[Array, " p"]
    active: Int[Array, " p"]
    multipliers: Float[Array, " p"]
    used: Bool[Array, " p"]
    entering: Int[Array, ""]
    pending: Float[Array, ""]
    steps: Int[Array, ""]


def least_point(
    metric: Float[Array, "p p"],
    normals: Float[Array, "m p"],
    limits: Float[Array, " m"],
    tolerance: Array | float,
) -> tuple[Float[Array, " p"], Int[Array, " p"], Float[Array, " p"]]:
    """Minimise xᵀ metric x / 2 where normals x ≤ limits.

    Returns:
        x, and p constraints with their multipliers, of which the positive ones are active.
    """
    p, slots = len(metric), jnp.arange(len(metric))
    cap = 20 * p

    def worst(x: Array, index: Array, used: Array) -> tuple[Array, Array]:
        excess = matmul(normals, x) - limits
        excess = excess.at[jnp.where(used, index, len(limits))].set(-jnp.inf, mode="drop")
        return jnp.argmax(excess).astype(jnp.int32), excess.max() > tolerance

    def pivot(state: _State) -> _State:
        x, index, multipliers, used, entering, pending, steps = state
        normal, active = normals[entering], jnp.where(used[:, None], normals[index], 0)
        system = jnp.block([[metric, active.T], [active, jnp.diag(used - 1.0).astype(x.dtype)]])
        move, change = jnp.split(_lapack.solve(system, jnp.pad(-normal, (0, p))), 2)
        # A normal that depends on the active ones cannot be met by moving, so one must leave.
        rate = -jnp.sum(normal * move)
        moves = ~used.all() & (rate > 10 * eps(x) * jnp.sum(abs(normal * move)))
        full = jnp.where(moves, (jnp.sum(normal * x) - limits[entering]) / rate, jnp.inf)
        room = jnp.where(used & (change < 0), -multipliers / change, jnp.inf)
        length, joins = jnp.minimum(full, room.min()), full <= room.min()
        stuck = ~(length < jnp.inf)
        length = jnp.where(stuck, 0, jnp.maximum(length, 0))
        x += jnp.where(moves & ~stuck, length * move, 0)
        multipliers = jnp.maximum(multipliers + jnp.where(used & ~stuck, length * change, 0), 0)
        slot = (slots == jnp.where(joins, jnp.argmin(used), jnp.argmin(room))) & ~stuck
        index, used = jnp.where(slot, entering, index), jnp.where(slot, joins, used)
        multipliers = jnp.where(slot, joins * (pending + length), multipliers)
        following, violated = worst(x, index, used)
        finished = stuck | (joins & ~violated)
        return _State(
            x,
            index,
            multipliers,
            used,
            jnp.where(joins, following, entering),
            jnp.where(joins, 0, pending + length),
            jnp.where(finished, cap, steps + 1),
        )

    zero, index, used = jnp.zeros_like(metric[0]), jnp.zeros(p, jnp.int32), jnp.zeros(p, bool)
    entering, violated = worst(zero, index, used)
    start = _State(zero, index, zero, used, entering, zero[0], jnp.where(violated, 0, cap))
    return jax.lax.while_loop(lambda state: state.steps < cap, pivot, start)[:3]
