"""The HDP paper's marginal density (11) for a finite G, by Pólya's urn.

Given G = Σ β_l δ(θ_l), a group's next row takes atom l with chance (α β_l + c_l) / (α + n), where
c counts its n rows so far by atom. So the law of c is carried from row to row, as in a hidden
Markov model, and the density is the product of the rows' predictive densities. A pass back
gives each row's chance of each atom, and so the derivatives.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps, frozen, matmul, with_derivatives_of
from mixot._density import mix


def state_count(rows: int, k: int) -> int:
    """The ways to share some rows among k atoms."""
    return math.comb(rows + k - 1, k - 1)


def most_rows(k: int, work: int) -> int:
    """The longest group whose rows times states stay within `work`."""
    rows = 1
    while (rows + 1) * state_count(rows + 1, max(k, 2)) <= work:
        rows += 1
    return rows


class Urn(NamedTuple):
    """
    Attributes:
        weights: The β of G.
        fresh: α / (1 + α), the chance that a second row is a new draw from G.
        copied: 1 / (1 + α). Each is held, since either may be too small to be one less the other.
    """

    weights: Float[Array, " k"]
    fresh: Float[Array, ""]
    copied: Float[Array, ""]


Logs = Float[Array, "k width m"]
Present = Bool[Array, "width m"]
Law = Float[Array, "states m"]


@jax.custom_jvp
def log_marginals(urn: Urn, logs: Logs, present: Present) -> Float[Array, " m"]:
    """The log density of m groups, from each row's under each atom."""
    single, rows = _rows(urn, logs, present)
    return single + jnp.log(_forward(urn, rows)[2]).sum(0)


@log_marginals.defjvp
def _log_marginals_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    chances, slopes = posterior(*primals)
    moves = jnp.where(primals[2], tangents[1], 0)
    return log_marginals(*primals), (chances * moves).sum((0, 1)) + matmul(
        slopes, _flat(tangents[0])
    )


def posterior(urn: Urn, logs: Logs, present: Present) -> tuple[Logs, Float[Array, "m k+2"]]:
    """Each row's chance of each atom, and the slope of each log density in the urn's numbers.

    The passes run on a frozen urn, so its derivatives cost no more than a last reweighting.
    """
    # Just off zero, the states that a first bit of weight would open are reached.
    least = eps(logs) ** 1.5
    weights, fresh = (with_derivatives_of(jnp.maximum(a, least), a) for a in urn[:2])
    urn = Urn(weights, fresh, urn.copied)
    held = frozen(urn)
    _, rows = _rows(held, logs, present)
    last, laws, scales = _forward(held, rows)

    def reweighting(numbers: Array) -> Law:
        return _prior_ratio(Urn(numbers[:-2], *numbers[-2:]), held, present)

    ratio = reweighting(_flat(urn))
    total = (last * ratio).sum(0)
    slopes = jax.jacfwd(lambda numbers: (last * reweighting(numbers)).sum(0))(_flat(urn))
    chances = _backward(held, rows, laws, scales, ratio / total)
    return chances[np.argsort(_order(len(present)))].swapaxes(0, 1), slopes / total[:, None]


def _flat(urn: Urn) -> Float[Array, " k+2"]:
    return jnp.append(urn.weights, jnp.stack(urn[1:]))


class _Row(NamedTuple):
    """A row of each group, or all in turn.

    Attributes:
        ratios: Each f / p_G over the urn's total, or zero if there is no row.
        seen: The rows before it.
    """

    ratios: Float[Array, "k m"]
    present: Bool[Array, " m"]
    seen: Float[Array, " m"]


def _order(width: int) -> Int[np.ndarray, " width"]:
    """Sorted rows would lead the law far from where it ends, and the states there underflow."""
    return np.argsort(np.arange(width) * 0.618034 % 1)


def _rows(urn: Urn, logs: Logs, present: Present) -> tuple[Float[Array, " m"], _Row]:
    """The log density of each group if its rows were independent, and the rows."""
    (k, width, m), order = logs.shape, _order(len(present))
    single, ratios = mix(urn.weights, jnp.where(present, logs, 0).reshape(k, -1))
    single = jnp.where(present, single.reshape(width, m), 0).sum(0)
    ratios, present = ratios.reshape(k, width, m).swapaxes(0, 1)[order], present[order]
    seen = (jnp.cumsum(present, 0) - present).astype(logs.dtype)
    scale = jnp.where(present, 1 / jnp.where(seen == 0, 1, urn.fresh + urn.copied * seen), 0)
    return single, _Row(ratios * scale[:, None], present, seen)


def _steps(urn: Urn, row: _Row, counts: np.ndarray) -> list[Law]:
    """For each atom, the density in each state that the row comes from it."""
    own = list(jnp.asarray(counts[..., None], row.seen.dtype))
    # The last atom has the rows that the others have not.
    own.append(jnp.maximum(row.seen - counts.sum(0)[:, None].astype(row.seen.dtype), 0))
    fresh = jnp.where(row.seen == 0, 1, urn.fresh)
    terms = zip(row.ratios, urn.weights, own, strict=True)
    return [ratio * (fresh * weight + urn.copied * count) for ratio, weight, count in terms]


def _forward(urn: Urn, rows: _Row) -> tuple[Law, Float[Array, "width states m"], Array]:
    """The law of the counts after all rows and before each, and what each was divided by."""
    (width, k, m), dtype = rows.ratios.shape, rows.ratios.dtype
    counts, before, _ = _states(width, k)

    def add(law: Law, row: _Row) -> tuple[Law, tuple[Law, Array]]:
        *moves, stays = _steps(urn, row, counts)
        following = (stays + ~row.present) * law
        for move, count, source in zip(moves, counts, before, strict=True):
            following += jnp.where(count[:, None] > 0, _at(move * law, source), 0)
        scale = frozen(following.sum(0))
        return following * (1 / scale), (law, scale)

    start = jnp.zeros((counts.shape[1], m), dtype).at[0].set(1)
    last, (laws, scales) = jax.lax.scan(add, start, rows)
    return last, laws, scales


def _backward(urn: Urn, rows: _Row, laws: Array, scales: Array, end: Law) -> Array:
    """Each row's chance of each atom, by the density of the later rows in each state."""
    counts, _, after = _states(*rows.ratios.shape[:2])
    # It is large only in states whose own chance has underflowed.
    most = float(jnp.finfo(end.dtype).max) ** 0.6

    def remove(later: Law, inputs: tuple[_Row, Law, Array]) -> tuple[Law, Array]:
        row, law, scale = inputs
        *moves, stays = _steps(urn, row._replace(ratios=row.ratios / scale), counts)
        terms = [move * _at(later, target) for move, target in zip(moves, after, strict=True)]
        terms.append(stays * later)
        earlier = sum(terms, ~row.present * later)
        return jnp.where(earlier > most, most, earlier), jnp.stack(
            [(law * a).sum(0) for a in terms]
        )

    return jax.lax.scan(remove, end, (rows, laws, scales), reverse=True)[1]


def _prior_ratio(urn: Urn, held: Urn, present: Present) -> Law:
    """The chance of a sequence of atoms with each state's counts, over that under `held`."""
    width, size = len(present), present.sum(0)
    counts = _states(width, len(urn.weights))[0]

    def factors(urn: Urn) -> Float[Array, "k+1 width"]:
        before = jnp.arange(width, dtype=urn.fresh.dtype)
        fresh = jnp.where(before == 0, 1, urn.fresh)
        return fresh * jnp.append(urn.weights, 1)[:, None] + urn.copied * before

    # A first row's factor α is kept apart, since one of them cancels.
    *own, last, total = jnp.pad(
        jnp.cumprod(factors(urn) / factors(held), 1), ((0, 0), (1, 0)), constant_values=1
    )
    rest = jnp.maximum(size - counts.sum(0)[:, None], 0)
    opened = jnp.maximum((counts > 0).sum(0)[:, None] + (rest > 0) - 1, 0)
    powers = jnp.stack([(urn.fresh / held.fresh) ** j for j in range(len(urn.weights))])
    first = math.prod(a[count][:, None] for a, count in zip(own, counts, strict=True))
    return first * last[rest] * powers[opened] / total[size]


def _at(values: Law, index: Int[np.ndarray, " states"]) -> Law:
    return values.at[index].get(mode="promise_in_bounds")


@functools.lru_cache(16)
def _states(rows: int, k: int) -> tuple[Int[np.ndarray, "k-1 states"], ...]:
    """The counts of all atoms but the last, and the states with one row fewer and more in each.

    In lexicographic order, those that have an atom's row are in the same order as those that
    have room for one.
    """
    counts = np.zeros((0, 1), np.int32)
    for _ in range(k - 1):
        room = rows + 1 - counts.sum(0)
        own = np.arange(room.sum()) - (room.cumsum() - room).repeat(room)
        counts = np.vstack([counts.repeat(room, 1), own]).astype(np.int32)
    before, after, roomy = np.zeros_like(counts), np.zeros_like(counts), counts.sum(0) < rows
    for atom, count in enumerate(counts):
        before[atom, count > 0], after[atom, roomy] = np.flatnonzero(roomy), np.flatnonzero(count)
    return counts, before, after
