"""Likelihood-ratio tests of k against k + 1, calibrated by the parametric bootstrap."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import as_numbers, is_concrete
from mixot.measure import MixingMeasure
from mixot.order._base import Choice, Criterion, compiled
from mixot.order._needles import is_proper
from mixot.order._resize import resized
from mixot.order._search import SCOUT_STARTS, Explored, explore, scout
from mixot.order._task import Task, pick
from mixot.result import Fit
from mixot.status import require

_LEAST_DRAWS = 19
_SLACK = 0.02
# What a wider search may add to the statistic by chance. More means that the short one missed.
_LUCK = 8.0
# Fits cost less with fewer slots, but each size is compiled. So there are few sizes.
_SLOTS = 4


class Bootstrap(Criterion):
    """The first k that the test does not reject in favour of k + 1, or else `max_k`.

    The path's criterion is each test's p-value, and NaN for the orders that were not tested.

    Args:
        level: The level of each test.
        draws: The most data sets to simulate for one test.
        risk: A test stops once the chance is this small that endless draws would decide
            otherwise. Zero takes all the draws, for a finer p-value.
    """

    level: Array
    draws: Any
    risk: Array

    compares_kernels = False
    simulates = True

    def __init__(self, level: ArrayLike = 0.05, draws: int = 999, *, risk: ArrayLike = 0.002):
        self.level, self.risk = as_numbers(level, "level"), as_numbers(risk, "risk")
        self.draws = np.asarray(operator.index(draws), np.int32)
        require((self.level > 0) & (self.level < 1), "level must be between 0 and 1.")
        require((self.risk >= 0) & (self.risk < 0.5), "risk must be at least 0 and under 0.5.")
        enough = self.level * (self.draws + 1) >= 1 - 1e-9
        require(enough, "draws must be at least 1 / level - 1, or no test could reject.")

    def validate(self, task: Task) -> None:
        if not task.method.is_likelihood:
            raise ValueError("Bootstrap tests the likelihood ratio, so its method must be MLE().")

    def run(self, task: Task, key: PRNGKeyArray) -> Choice:
        """A plain call tests the low orders with few slots, and compiles only what it reaches."""
        constrained = set(task.options) & {"fixed", "bounds", "min_weight"}
        if not is_concrete(self, task, key) or task.max_k <= _SLOTS or constrained:
            return super().run(task, key)
        scouting, testing = jax.random.split(key)
        path = compiled(_explored, task, scouting, np.int32(0))
        values = np.full(task.max_k, np.nan, task.weights.dtype)
        k = 1
        while k < task.max_k:
            own = task.replace(max_k=_SLOTS) if k < _SLOTS else task
            values[k - 1] = compiled(Bootstrap._p_value, self, own, path, np.int32(k), testing)
            if not self._rejects(values[k - 1]):
                break
            k += 1
        if not np.asarray(path.searched)[k - 1]:
            path = compiled(_explored, task, scouting, np.int32(k))
        return Choice(jax.device_put(np.int32(k)), path.fits, jax.device_put(values), path.searched)

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        scouting, testing = jax.random.split(key)

        def tested(path: Explored) -> tuple[Array, Array]:
            def test(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                k, values, _ = state
                value = self._p_value(task, path, k, testing).astype(values.dtype)
                return k + self._rejects(value), values.at[k - 1].set(value), self._rejects(value)

            start = jnp.int32(1), untested, jnp.array(True)
            return jax.lax.while_loop(lambda s: s[2] & (s[0] < task.max_k), test, start)[:2]

        def stage(state: tuple[Explored, Array, Array]) -> tuple[Explored, Array, Array]:
            _, k, values = state
            path = _explored(task, scouting, k)
            return path, *jax.lax.cond(k == 0, lambda: tested(path), lambda: (k, values))

        # A loop, so that the search is compiled once, though the tests may call for a second.
        untested, zero = jnp.full(task.max_k, jnp.nan, task.weights.dtype), jnp.int32(0)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: _explored(task, key, zero)))
        start = blank, zero, untested
        path, k, values = jax.lax.while_loop(lambda s: ~s[0].searched[s[1] - 1], stage, start)
        return Choice(k, path.fits, values, path.searched)

    def _rejects(self, p_value: Any) -> Any:
        return p_value <= self.level * (1 + 1e-6)

    def _p_value(self, task: Task, path: Explored, k: Int[Array, ""], key: PRNGKeyArray) -> Array:
        """Draw zero is the data, so that one search makes every statistic."""
        null, wider = pick(path.fits, k - 1), pick(path.fits, k)
        start = jax.tree.map(lambda leaf: leaf[: task.max_k], null.measure)
        key = jax.random.fold_in(key, k)
        on_path = 2 * task.n * (null.objective - wider.objective)
        observed = jnp.maximum(_statistic(task, k, start, key), on_path - _LUCK)

        def draw(counts: tuple[Array, Array]) -> tuple[Array, Array]:
            drawn, exceeding = counts
            drawing, fitting = jax.random.split(jax.random.fold_in(key, drawn))
            own = task.simulated(null.mixture, drawing, task.length, task.n)
            return drawn + 1, exceeding + (_statistic(own, k, start, fitting) >= observed)

        def undecided(counts: tuple[Array, Array]) -> Bool[Array, ""]:
            drawn, exceeding = (count.astype(observed.dtype) for count in counts)
            # Under the null the exact p-value is uniform, so this is its posterior.
            rejects = betainc(exceeding + 1, drawn - exceeding + 1, self.level.astype(drawn.dtype))
            settled = (jnp.minimum(rejects, 1 - rejects) < self.risk) & (drawn >= _LEAST_DRAWS)
            return ~settled & (drawn < self.draws) & jnp.isfinite(observed)

        drawn, exceeding = jax.lax.while_loop(undecided, draw, (jnp.int32(0), jnp.int32(0)))
        return (exceeding + 1) / (drawn + 1)


def _statistic(
    task: Task, k: Int[Array, ""], start: MixingMeasure, key: PRNGKeyArray
) -> Float[Array, ""]:
    """Twice the log-likelihood that one more atom gains, or zero if it can only be a needle."""
    task = task.summarised()

    def climb(measure: MixingMeasure, order: Array) -> tuple[MixingMeasure, Array]:
        starts = jnp.where(order == k, 1, SCOUT_STARTS)
        fitted = scout(task, order, resized(measure, order, in_place=True), key, starts, _SLACK)
        return fitted.measure, jnp.where(is_proper(task, fitted), fitted.objective, jnp.nan)

    _, (null, wider) = jax.lax.scan(climb, start, jnp.stack([k, k + 1]))
    gain = task.n * (null - wider)
    return jnp.where(gain > _SLACK / 10, 2 * gain, 0)


def _explored(task: Task, key: PRNGKeyArray, k: Int[Array, ""]) -> Explored:
    """The path with order k searched in full, or BIC's choice if k is zero."""

    def referee(fits: Fit, _: Array) -> tuple[Array, Array]:
        leader = jnp.where(k > 0, k, task.orders[jnp.argmin(fits.bic)])
        return leader, task.orders == leader

    return explore(task, key, referee)
