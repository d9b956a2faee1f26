"""Gibbs draws of each row's atom, and of the tables at which a group's rows sit."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot.bayes.sampler.model import over_chunks

Labels = Int[Array, " n"]


class Members(NamedTuple):
    """What G deals to its atoms: rows, whole groups, or in a hierarchy the tables of rows.

    Attributes:
        live: Which entries are members.
        of_rows: Each row's member, or None if that is the row itself.
    """

    labels: Labels
    live: Bool[Array, " n"]
    of_rows: Int[Array, " n"] | None

    def pool(self, logs: Float[Array, "k n"]) -> Float[Array, "k n"]:
        """Each member's sum over its rows."""
        if self.of_rows is None:
            return logs
        return jax.ops.segment_sum(logs.T, self.of_rows, len(self.labels)).T

    def by_row(self, values: Array) -> Array:
        return values if self.of_rows is None else values[..., self.of_rows]

    def counts(self, slots: int, dtype: jnp.dtype) -> Float[Array, " slots"]:
        return jax.ops.segment_sum(self.live.astype(dtype), self.labels, slots)


def draw_labels(
    key: PRNGKeyArray,
    logs_of: Callable[[Int[Array, " chunk"]], Float[Array, "chunk n"]],
    width: Int[Array, ""],
    slots: int,
) -> tuple[Labels, Float[Array, " n"]]:
    """A slot for each column of unnormalised log probabilities, and the log of their sum."""

    def visit(index: Array, carry: tuple[Labels, Array]) -> tuple[Labels, Array]:
        labels, log_total = carry
        logs = jnp.where(index[:, None] < slots, logs_of(index), -jnp.inf)
        top = jnp.maximum(logs.max(0), log_total)
        odds = jnp.exp(logs - top)
        sums = [jnp.exp(log_total - top)]
        for own in odds:
            sums.append(sums[-1] + own)
        level = jax.random.uniform(jax.random.fold_in(key, index[0]), top.shape, top.dtype)
        for slot, own, before in zip(index, odds, sums, strict=False):
            labels = jnp.where((level * sums[-1] >= before) & (own > 0), slot, labels)
        return labels, top + jnp.log(sums[-1])

    like = jax.eval_shape(logs_of, jnp.zeros(1, jnp.int32))
    start = jnp.zeros(like.shape[1], jnp.int32), jnp.full(like.shape[1], -jnp.inf, like.dtype)
    return over_chunks(visit, width, slots, start)


def seat(
    key: PRNGKeyArray,
    labels: Labels,
    groups: Labels,
    live: Bool[Array, " n"],
    rates: Float[Array, " slots"],
) -> Members:
    """Tables for the rows of each group and atom, from a Chinese restaurant with that atom's rate.

    The rows must be sorted by group. Each opens a table or joins an earlier row, all at once, and
    then follows those links to its table's first row.
    """
    n, slots = len(labels), len(rates)
    position, keyed = jnp.arange(n, dtype=jnp.int32), jnp.where(live, labels, slots)
    if n * (slots + 1) < 2**31:
        # XLA sorts plain integers several times faster than pairs.
        order = jnp.sort(keyed * n + position) % n
    else:
        order = jnp.argsort(keyed).astype(jnp.int32)
    keyed, groups = keyed[order], groups[order]
    changes = (keyed != jnp.roll(keyed, 1)) | (groups != jnp.roll(groups, 1))
    first = jax.lax.cummax(jnp.where(changes, position, 0))
    earlier = (position - first).astype(rates.dtype)
    opening, joining = jax.random.uniform(key, (2, n), rates.dtype)
    opens = (1 - opening) * (earlier + rates[keyed]) > earlier
    joined = first + (joining * earlier).astype(jnp.int32)
    links = jnp.where(opens, position, jnp.minimum(joined, position))

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        further = carry[0][carry[0]]
        return further, jnp.any(further != carry[0])

    tables = jax.lax.while_loop(lambda carry: carry[1], halve, (links, jnp.array(True)))[0]
    of_rows = jnp.zeros_like(tables).at[order].set(tables, unique_indices=True)
    return Members(labels[order], (tables == position) & (keyed < slots), of_rows)
