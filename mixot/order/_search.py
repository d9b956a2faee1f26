"""A fit of every order, with the effort spent where the choice is made.

Each order is first scouted: a few starts that add an atom to the order below. The leader is then
challenged from both sides, and it and its close rivals get the whole search of `fit`. That search
costs most where there are too many atoms, which is where it matters least. On the line all this
is done on one summary of the rows. Last, the orders that were searched are polished on the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import eps, select
from mixot._fit import read_limits
from mixot.measure import MixingMeasure, assemble
from mixot.order._needles import is_proper
from mixot.order._resize import resized, thinned
from mixot.order._task import Task, pick
from mixot.result import Fit

# The order that leads, and the orders that must be searched before it can be declared.
Referee = Callable[[Fit, Float[Array, " max_k"]], tuple[Int[Array, ""], Bool[Array, " max_k"]]]
# From a fit, its order, and the scores that all orders have so far.
Score = Callable[[Fit, Int[Array, ""], Float[Array, " max_k"]], Float[Array, ""]]

# The given start, one that moves the spare atom to badly fitted rows, and one that splits an atom.
SCOUT_STARTS = 3
# The log-likelihood that a scout may leave ungained, near the leader and well past it, and that
# a whole search may leave to the polish.
_NEAR_SLACK, _FAR_SLACK, _SEARCH_SLACK = 0.02, 1.0, 1e-5
# The kinds of fit, in their order of priority.
_GROW, _MERGE, _DROP, _SEARCH, _POLISH = range(5)


class Explored(NamedTuple):
    """The best fit with at most each number of atoms, its score, and if it was searched in full."""

    fits: Fit
    scores: Float[Array, " max_k"]
    searched: Bool[Array, " max_k"]


def scout(
    task: Task, k: Array, start: MixingMeasure, key: PRNGKeyArray, starts: Array, slack: ArrayLike
) -> Fit:
    """A search that may stop about `slack` short in log-likelihood. Zero `starts` is all of it."""
    return task.fit(k, key=key, init=start, starts=starts, tolerance=_tolerance(task, slack))


def _tolerance(task: Task, slack: ArrayLike) -> ArrayLike:
    given = task.options.get
    tolerance = read_limits(
        given("tolerance"), None, task.weights.dtype, task.method, given("optimizer")
    )[0].tolerance
    loose = jnp.sqrt(2 * slack / task.n) * task.method.is_likelihood
    return jnp.where(tolerance >= 0, jnp.maximum(tolerance, loose), tolerance)


class _State(NamedTuple):
    """
    Attributes:
        due: The fits still to make, by kind and order.
        polished: The orders whose fit is stationary on all the rows, at the caller's tolerance.
        news: The orders that have improved since their neighbours last started from them.
    """

    fits: Fit
    proper: Bool[Array, " max_k"]
    scores: Float[Array, " max_k"]
    due: Bool[Array, "kinds max_k"]
    searched: Bool[Array, " max_k"]
    polished: Bool[Array, " max_k"]
    news: Bool[Array, " max_k"]
    leader: Int[Array, ""]
    turn: Int[Array, ""]


def explore(
    task: Task,
    key: PRNGKeyArray,
    referee: Referee,
    score: Score = lambda fitted, *_: fitted.objective,
    thorough: bool = True,
) -> Explored:
    """Fit the orders until the referee has no doubts.

    Args:
        score: What the referee needs to know of a fit, apart from its count of parameters.
        thorough: If false, each order is scouted once and no more.
    """
    slots, rough = jnp.arange(task.max_k), task.summarised()
    blank = jax.eval_shape(lambda: rough.fit(1, key=key))
    blank = jax.tree.map(lambda a: jnp.zeros((task.max_k, *a.shape), a.dtype), blank)

    def attempt(state: _State) -> _State:
        kind, index = jnp.divmod(jnp.argmax(state.due).astype(jnp.int32), task.max_k)
        held = pick(state.fits, index)
        found = _fit(task, rough, state, kind, index, jax.random.fold_in(key, state.turn), thorough)
        # With one atom there is nothing else to prefer, and a failure must show.
        proper = is_proper(task, found) | (index == 0)
        gain = jnp.where(state.proper[index], held.objective - found.objective, jnp.inf)
        rounding = 20 * eps(gain) * (1 + abs(found.objective)) * task.method.is_likelihood
        adopted = jnp.where(proper, ~(gain <= rounding) | (kind == _POLISH), ~state.proper[index])
        here, kept = slots == index, select(adopted, found, held)
        value = jax.lax.cond(
            adopted, lambda: score(found, index + 1, state.scores), lambda: state.scores[index]
        )
        state = state._replace(
            fits=jax.tree.map(lambda a, b: a.at[index].set(b), state.fits, kept),
            proper=jnp.where(here & adopted, proper, state.proper),
            scores=state.scores.at[index].set(value),
            due=state.due.at[kind, index].set(False),
            searched=state.searched | (here & (kind == _SEARCH)),
            polished=(state.polished & ~(here & adopted)) | (here & (kind == _POLISH)),
            news=state.news | (here & adopted & proper & (gain * task.n > 1)),
            turn=state.turn + 1,
        )
        order, doubts = referee(*_nested(state)[:2])
        state = state._replace(leader=order - 1)
        return _plan(state, doubts | task.exhaustive) if thorough else state

    nowhere, zero = jnp.zeros(task.max_k, bool), jnp.zeros((), jnp.int32)
    due = jnp.zeros((_POLISH + 1, task.max_k), bool).at[_GROW].set(True)
    scores = jnp.zeros_like(blank.objective)
    start = _State(blank, nowhere, scores, due, nowhere, nowhere, nowhere, zero, zero)
    return _nested(jax.lax.while_loop(lambda state: state.due.any(), attempt, start))


def scout_all(task: Task, key: PRNGKeyArray) -> Fit:
    """A fit of each order from one short search."""
    top = jnp.int32(task.max_k)
    return explore(task, key, lambda *_: (top, task.orders < 0), thorough=False).fits


def _fit(
    task: Task,
    rough: Task,
    state: _State,
    kind: Int[Array, ""],
    index: Int[Array, ""],
    key: PRNGKeyArray,
    polishes: bool,
) -> Fit:
    """A fit of any kind. They differ only in traced values, so that the solver is compiled once."""
    source = pick(_nested(state).fits, index + jnp.array([-1, 1, 1, 0, 0])[kind])
    start, in_place = source.measure, bool({"fixed", "bounds"} & set(task.options))
    if polishes and not in_place:
        start = jax.lax.cond(
            (kind == _MERGE) | (kind == _DROP),
            lambda: thinned(rough, source, index + 1, kind == _MERGE),
            lambda: start,
        )
    start = select(state.turn == 0, _first_start(start), resized(start, index + 1, in_place))
    starts = jnp.array([SCOUT_STARTS, 1, 1, task.options.get("starts", 0), 1])[kind]
    growing = jnp.where(index > state.leader + 1, _FAR_SLACK, _NEAR_SLACK)
    slack = jnp.array([growing, _NEAR_SLACK, _NEAR_SLACK, _SEARCH_SLACK, 0], task.weights.dtype)[
        kind
    ]

    def searched() -> Fit:
        return scout(rough, index + 1, start, key, starts, slack)

    if rough is task:
        return searched()
    if not polishes:
        return task.rescored(searched())
    return jax.lax.cond(
        kind == _POLISH,
        lambda: task.fit(index + 1, init=start, starts=1),
        lambda: task.rescored(searched()),
    )


def _plan(state: _State, doubts: Bool[Array, " max_k"]) -> _State:
    """What to do next, once all that was due is done."""
    slots, idle = jnp.arange(len(doubts)), ~state.due.any()
    leads, beside = slots == state.leader, abs(slots - state.leader) == 1
    challenged = idle & state.news[state.leader]
    due = state.due.at[_GROW].max(challenged & (slots == state.leader + 1))
    due = due.at[_MERGE : _DROP + 1].max(challenged & (slots == state.leader - 1) & (slots > 0))
    # Beside the leader, a scout that found only needles has shown nothing.
    doubts = (doubts | leads | (beside & ~state.proper)) & ~state.searched
    due = due.at[_SEARCH].max(~due.any() & doubts & (slots == jnp.argmax(doubts * (1 + leads))))
    due = due.at[_POLISH].max(~due.any() & state.searched & ~state.polished)
    return state._replace(due=due, news=state.news & ~(challenged & leads))


def _nested(state: _State) -> Explored:
    """Each order falls back on a lower one whose fit is better, or proper where its own is not."""
    slots = jnp.arange(len(state.proper))
    losses = jnp.where(state.proper, state.fits.objective, jnp.inf)
    record = state.proper & (losses <= jax.lax.cummin(losses))
    source = jax.lax.cummax(jnp.where(record, slots, 0))
    counts = jax.lax.cummax(state.fits.parameter_count)
    fits = eqx.tree_at(lambda f: f.parameter_count, pick(state.fits, source), counts)
    return Explored(fits, state.scores[source], state.searched)


def _first_start(blank: MixingMeasure) -> MixingMeasure:
    """Any valid measure. The scout's later starts come from the rows."""
    domain = blank.domain
    assert domain is not None
    atom = domain.map(
        lambda part, a: part.decode(part.confine(jnp.zeros(part.size, a.dtype))), blank.atoms
    )
    atoms = jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape), atom, blank.atoms)
    return assemble(jnp.zeros_like(blank.weights).at[0].set(1), atoms, domain)
