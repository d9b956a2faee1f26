"""Criteria that fit too many atoms once, and reduce that measure to every lower order."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot.measure import MixingMeasure
from mixot.order._base import Choice, Criterion
from mixot.order._needles import is_proper
from mixot.order._task import Task, pick
from mixot.result import Fit


class _State(NamedTuple):
    fits: Fit
    values: Float[Array, " max_k"]
    turn: Int[Array, ""]
    done: Bool[Array, ""]


class Reduction(Criterion):
    """Chooses among the reduced measures, and refits the winner.

    A winner that becomes a needle when it is refitted gives way to the next.
    """

    # Whether every level is refitted before it is scored, and not only the winner.
    refits: ClassVar[bool] = False

    @abc.abstractmethod
    def overfit(self, task: Task, key: PRNGKeyArray) -> Fit:
        """A fit with `max_k` atoms."""

    @abc.abstractmethod
    def reduce(self, task: Task, overfit: Fit) -> tuple[MixingMeasure, Float[Array, " max_k"]]:
        """A measure for each order, in its first slots, and a number for `values`."""

    def values(self, task: Task, fits: Fit, notes: Array) -> Float[Array, " max_k"]:
        """BIC, for the orders whose note is a number."""
        return jnp.where(jnp.isnan(notes), jnp.inf, fits.bic)

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        overfit = self.overfit(task, key)
        levels, notes = self.reduce(task, overfit)
        limit = task.options.get("max_steps")

        # One loop scores each level and then refits the best, so that `fit` is compiled once.
        def visit(state: _State) -> _State:
            scoring = state.turn < task.max_k
            index = jnp.where(scoring, state.turn, jnp.argmin(state.values))
            steps = jnp.where(scoring & (not self.refits), 0, 2000 if limit is None else limit)
            fitted = task.fit(index + 1, init=pick(levels, index), max_steps=steps)
            fits = jax.tree.map(lambda a, b: a.at[index].set(b), state.fits, fitted)
            believed = is_proper(task, fitted) | (index == 0)
            value = jnp.where(scoring, self.values(task, fits, notes), state.values)[index]
            values = state.values.at[index].set(
                jnp.where(believed & (value == value), value, jnp.inf)
            )
            return _State(fits, values, state.turn + 1, believed & ~scoring)

        blank = jax.tree.map(lambda a: jnp.broadcast_to(a, (task.max_k, *a.shape)), overfit)
        start = _State(blank, jnp.zeros_like(blank.objective), jnp.int32(0), jnp.array(False))
        fits, values, *_ = jax.lax.while_loop(lambda state: ~state.done, visit, start)
        return Choice(task.orders[jnp.argmin(values)], fits, values, task.orders < 0)
