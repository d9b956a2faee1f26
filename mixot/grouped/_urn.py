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
from jaxtyping import Array, Float, Int

from mixot._arrays import eps, frozen, matmul, with_derivatives_of
from mixot._density import mix
from mixot._taylor import row_slopes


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
Ratios = Float[Array, "width k m"]
Law = Float[Array, "states m"]


@jax.custom_jvp
def log_marginals(urn: Urn, logs: Logs) -> Float[Array, " m"]:
    """The log density of m groups, from each row's under each atom.

    A row whose logs are all zero is integrated out, so that is the padding of a short group.
    """
    independent, ratios = _ratios(urn, logs)
    by_urn = independent + jnp.log(_forward(urn, ratios)[2]).sum(0)
    # With no fresh draws, a state that underflows is never reached again.
    return jnp.where(urn.fresh == 0, mix(urn.weights, logs.sum(1))[0], by_urn)


@log_marginals.defjvp
def _log_marginals_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    chances, slopes = posterior(*primals)
    tangent = (chances * tangents[1]).sum((0, 1)) + matmul(_flat(tangents[0]), slopes)
    return log_marginals(*primals), tangent


def posterior(urn: Urn, logs: Logs) -> tuple[Logs, Float[Array, "k+2 m"]]:
    """Each row's chance of each atom, and the slope of each log density in the urn's numbers.

    The passes run on a frozen urn, so its derivatives cost no more than a last reweighting.
    """
    # Just off zero, the states that a first bit of weight would open are reached.
    least, width = eps(logs) ** 1.5, logs.shape[1]
    weights, fresh = (with_derivatives_of(jnp.maximum(a, least), a) for a in urn[:2])
    urn = Urn(weights, fresh, urn.copied)
    held = frozen(urn)
    ratios = _ratios(held, logs)[1]
    last, laws, scales = _forward(held, ratios)

    def reweighting(numbers: Array) -> Float[Array, " states"]:
        return _prior_ratio(Urn(numbers[:-2], *numbers[-2:]), held, width)

    ratio, gains = row_slopes(reweighting, _flat(urn))
    total = matmul(ratio, last)
    chances = _backward(held, ratios, laws, scales, ratio[:, None] / total)
    return chances[np.argsort(_order(width))].swapaxes(0, 1), matmul(gains, last) / total


def _flat(urn: Urn) -> Float[Array, " k+2"]:
    return jnp.append(urn.weights, jnp.stack(urn[1:]))


def _order(width: int) -> Int[np.ndarray, " width"]:
    """Sorted rows would lead the law far from where it ends, and the states there underflow."""
    return np.argsort(np.arange(width) * 0.618034 % 1)


def _ratios(urn: Urn, logs: Logs) -> tuple[Float[Array, " m"], Ratios]:
    """The log density of each group if its rows were independent, and each f / p_G."""
    k, width, m = logs.shape
    single, ratios = mix(urn.weights, logs.reshape(k, -1))
    return single.reshape(width, m).sum(0), ratios.reshape(logs.shape).swapaxes(0, 1)[_order(width)]


def _chances(urn: Urn, counts: np.ndarray, seen: Array) -> Float[Array, "k states 1"]:
    """Of each atom in each state, after some rows. The last has those that the others have not."""
    own = jnp.vstack([counts, jnp.maximum(seen - counts.sum(0), 0)]).astype(urn.fresh.dtype)
    fresh, seen = jnp.where(seen == 0, 1, urn.fresh), seen.astype(own.dtype)
    return ((fresh * urn.weights[:, None] + urn.copied * own) / (fresh + urn.copied * seen))[
        ..., None
    ]


def _forward(urn: Urn, ratios: Ratios) -> tuple[Law, Float[Array, "width states m"], Array]:
    """The law of the counts after all rows and before each, and what each was divided by."""
    width, k, m = ratios.shape
    counts, before, _ = _states(width, k)

    def add(law: Law, row: tuple[Array, Array]) -> tuple[Law, tuple[Law, Array]]:
        own, chances = row[0], _chances(urn, counts, row[1])
        following = own[-1] * chances[-1] * law
        for atom, source in enumerate(before):
            chance = jnp.where(counts[atom, :, None] > 0, _at(chances[atom], source), 0)
            following += own[atom] * chance * _at(law, source)
        scale = frozen(following.sum(0))
        return following * (1 / scale), (law, scale)

    start = jnp.zeros((counts.shape[1], m), ratios.dtype).at[0].set(1)
    last, (laws, scales) = jax.lax.scan(add, start, (ratios, jnp.arange(width)))
    return last, laws, scales


def _backward(urn: Urn, ratios: Ratios, laws: Array, scales: Array, end: Law) -> Ratios:
    """Each row's chance of each atom, by the density of the later rows in each state."""
    counts, _, after = _states(*ratios.shape[:2])
    # It is large only in states whose own chance has underflowed.
    most = float(jnp.finfo(end.dtype).max) ** 0.6

    def remove(later: Law, row: tuple[Array, Array, Law]) -> tuple[Law, Array]:
        own, chances, law = row[0], _chances(urn, counts, row[1]), row[2]
        onward = [*(_at(later, target) for target in after), later]
        terms = [ratio * chance * a for ratio, chance, a in zip(own, chances, onward, strict=True)]
        earlier = functools.reduce(jnp.add, terms)
        return jnp.where(earlier > most, most, earlier), jnp.stack(
            [(law * a).sum(0) for a in terms]
        )

    rows = ratios / scales[:, None], jnp.arange(len(ratios)), laws
    return jax.lax.scan(remove, end, rows, reverse=True)[1]


def _prior_ratio(urn: Urn, held: Urn, width: int) -> Float[Array, " states"]:
    """The chance of a sequence of atoms with each state's counts, over that under `held`."""
    k = len(urn.weights)
    counts = _states(width, k)[0]
    counts = np.vstack([counts, width - counts.sum(0)])

    def factors(urn: Urn) -> Float[Array, "k+1 width"]:
        before = jnp.arange(width, dtype=urn.fresh.dtype)
        # The α of each atom's first row is kept apart, since one of them cancels.
        fresh = jnp.where(before == 0, 1, urn.fresh)
        return fresh * jnp.append(urn.weights, 1)[:, None] + urn.copied * before

    rising = jnp.cumprod(factors(urn) / factors(held), 1)
    own = jnp.where(counts > 0, rising[np.arange(k)[:, None], counts - 1], 1)
    opened = jnp.stack([(urn.fresh / held.fresh) ** j for j in range(k)])[(counts > 0).sum(0) - 1]
    return functools.reduce(jnp.multiply, own) * opened / rising[-1, -1]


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
