"""The global search: descents from many starts, for as long as their optima disagree."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import select
from mixot.batching import regroup
from mixot.solver import starts
from mixot.solver.descent import Descent
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem
from mixot.solver.spurious import find_flaws


class Search(NamedTuple):
    """
    Attributes:
        best: The descent to the best optimum so far.
        flaws: What is spurious about each of its atoms.
        tried: How many starts have been descended.
        barren: How many since the best last improved.
        rivals: How many of all ended at another proper optimum that is not far worse.
    """

    best: Descent
    flaws: Int[Array, " k"]
    tried: Int[Array, ""]
    barren: Int[Array, ""]
    rivals: Int[Array, ""]


def search(
    problem: Problem,
    descend: Callable[[Parameters, Float[Array, ""], Descent | None], Descent],
    key: PRNGKeyArray | None,
    first: Parameters | None,
    count: int | Int[Array, ""] | None,
) -> Search:
    """The best of `count` starts, or of as many as the optima call for.

    The first is `first` or a k-means++ partition. Later ones take turns: an atom of the best
    optimum moves to a badly fitted ball of rows, or splits another, or all start afresh. A
    traced count of zero stands for no count and no `first`.
    `descend` is told the loss to beat, and the best descent so far.
    """
    k, dtype = problem.space.k, problem.rows.x.dtype
    zero, worst = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, dtype)
    single = isinstance(count, int) and count == 1
    if key is None:
        assert first is not None
        descent = descend(first, worst, None)
        return Search(descent, find_flaws(problem, descent.best.parameters), zero + 1, zero, zero)
    # A Kronecker sequence spreads the starts, and costs one call of the generator for all.
    offset, stride = jax.random.uniform(key, (2, starts.Draws.size(k)), jnp.float32).astype(dtype)

    def propose(problem: Problem, state: Search) -> Parameters:
        draws = starts.Draws.split((offset + state.tried * stride) % 1, k)
        if single and first is not None:
            return first
        if single:
            return starts.from_shares(
                problem, starts.seeded(problem, starts.positions(problem), draws, True)
            )
        turn = state.tried % 4
        points = starts.positions(problem, whiten=state.tried % 3 != 0)
        optimum = state.best.best.parameters
        shares = jax.lax.cond(
            (turn == 0) | ~jnp.isfinite(state.best.best.value) | (problem.space.live.sum() == 1),
            lambda: starts.seeded(problem, points, draws, state.tried % 12 == 0),
            lambda: starts.relocated(problem, points, optimum, state.flaws, draws, turn == 2),
        )
        start = starts.from_shares(problem, shares)
        if problem.space.labelled:
            start = jnp.where(state.tried % 3 == 1, starts.swapped(problem, optimum, draws), start)
        opens = (state.tried == 0) & (count is None or count > 0)
        return start if first is None else jnp.where(opens, first, start)

    def attempt(state: Search) -> Search:
        held, held_flaw = state.best.best.value, state.flaws.max()
        gap = _agreement(problem, jnp.where(jnp.isfinite(held), held, 0))
        start = propose(problem.in_single_atoms(), state)
        descent = descend(start, jnp.where(held_flaw > 0, worst, held - gap), state.best)
        flaws = find_flaws(problem, descent.best.parameters)
        value, flaw = descent.best.value, flaws.max()
        same = abs(value - held) <= gap
        better = jnp.where(
            flaw == held_flaw, (value < held) & ~same, flaw < held_flaw
        ) & jnp.isfinite(value)
        better |= ~jnp.isfinite(held)
        best, flaws = select(better, (descent, flaws), (state.best, state.flaws))
        rival = ~same & (flaw <= held_flaw) & (state.tried > 0) & (value - held < _near(problem))
        barren = jnp.where(better & ~same, 0, state.barren + 1)
        return Search(best, flaws, state.tried + 1, barren, state.rivals + rival)

    def unfinished(state: Search) -> Bool[Array, ""]:
        patient = (state.tried == 0) | (state.barren < _patience(problem, state))
        return patient if count is None else jnp.where(count > 0, state.tried < count, patient)

    parameters = jax.ShapeDtypeStruct(problem.space.lower.shape, dtype)
    descent = jax.tree.map(jnp.zeros_like, jax.eval_shape(descend, parameters, worst, None))
    descent = descent._replace(best=descent.best._replace(value=worst))
    start = Search(descent, jnp.zeros(k, jnp.int32), zero, zero, zero)
    return attempt(start) if single else regroup.while_loop(unfinished, attempt, start)


def _agreement(problem: Problem, value: Float[Array, ""]) -> Float[Array, ""]:
    """Losses this close belong to one optimum, or to two that no one could tell apart."""
    return 0.005 / problem.evidence + 20 * problem.rounding(value)


def _near(problem: Problem) -> Float[Array, ""]:
    """An optimum this much worse still hints that a better one may exist.

    It is what an atom's parameters gain by chance, several times over. Far worse ones only show
    that a start was bad.
    """
    return (10 + 3 * len(problem.space.layout.position)) / problem.evidence


def _patience(problem: Problem, state: Search) -> Array:
    """How many starts in a row may fail to improve before the search ends."""
    k = problem.space.live.sum()
    base = (
        (k - 1 + problem.space.layout.background)
        * jnp.clip(2000 / problem.count, 1.5, 4)
        * (1 + problem.space.labelled)
    )
    flawed = state.flaws.max() > 0
    patience = jnp.minimum(base + 4 * state.rivals + 8 * flawed, 16 * k)
    return jnp.where(state.tried < 50 * k, patience, 0)
