"""Criteria that fit too many atoms once, and reduce that measure to every lower order."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixot.measure import MixingMeasure
from mixot.order._base import Choice, Criterion
from mixot.order._search import explore, is_proper
from mixot.order._task import Task, pick
from mixot.result import Fit


class Reduction(Criterion):
    """Chooses among the reduced measures as they are, and refits only the winner."""

    @abc.abstractmethod
    def reduce(self, task: Task, overfit: Fit) -> tuple[MixingMeasure, Float[Array, " max_k"]]:
        """A measure for each order, in its first slots, and a number for `values`."""

    def values(self, task: Task, fits: Fit, notes: Array) -> Float[Array, " max_k"]:
        """BIC, for the orders whose note is a number."""
        return jnp.where(jnp.isnan(notes), jnp.inf, fits.bic)

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        top = jnp.int32(task.max_k)
        grown = explore(task, key, lambda *_: (top, task.orders < 0), thorough=False).fits
        levels, notes = self.reduce(task, pick(grown, -1))
        limit = task.options.get("max_steps")

        def criterion(fits: Fit, proper: Bool[Array, " max_k"]) -> Array:
            values = self.values(task, fits, notes)
            return jnp.where(proper & ~jnp.isnan(values), values, jnp.inf)

        # One loop scores each level and then refits the best, so that `fit` is compiled once.
        def visit(turn: Array, state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
            fits, proper, values = state
            scoring = turn < task.max_k
            index = jnp.where(scoring, turn, jnp.argmin(values))
            steps = jnp.where(scoring, 0, 2000 if limit is None else limit)
            fitted = task.fit(index + 1, init=pick(levels, index), max_steps=steps)
            believed = is_proper(task, fitted) | (index == 0)
            kept = pick(fits, index)
            fitted = jax.tree.map(lambda a, b: jnp.where(scoring | believed, a, b), fitted, kept)
            fits = jax.tree.map(lambda a, b: a.at[index].set(b), fits, fitted)
            proper = proper.at[index].set(believed)
            return fits, proper, jnp.where(scoring, criterion(fits, proper), values)

        nowhere = jnp.zeros(task.max_k, bool)
        start = grown, nowhere, jnp.zeros_like(grown.objective)
        fits, _, values = jax.lax.fori_loop(0, task.max_k + 1, visit, start)
        return Choice(task.orders[jnp.argmin(values)], fits, values, nowhere)
