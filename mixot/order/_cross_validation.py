"""The order that best predicts rows which it was not fitted to."""

import operator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot.order._base import Choice, Criterion
from mixot.order._search import explore, scout_all
from mixot.order._task import Task


class CrossValidation(Criterion):
    """The least k whose held-out loss is within one standard error of the best.

    The loss is the method's, and the path's criterion is its mean for each unit of weight.
    Frequencies are dealt out to the folds one observation at a time.

    Args:
        folds: How many parts the observations are split into.
    """

    folds: int = eqx.field(static=True, default=5, converter=operator.index)

    def __check_init__(self) -> None:
        if self.folds < 2:
            raise ValueError(f"folds must be at least 2, not {self.folds}.")

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        dealing, training, finishing = jax.random.split(key, 3)
        held_out = _deal(task.weights, self.folds, dealing)

        def losses_of(weights: Array) -> Float[Array, " max_k"]:
            train = task.replace(weights=jnp.maximum(task.weights - weights, 0))
            losses = jax.lax.map(task.replace(weights=weights).loss, scout_all(train, training))
            return jnp.where(weights.any() & train.weights.any(), losses, 0)

        losses = jax.lax.map(losses_of, held_out)
        shares = held_out.sum(1, keepdims=True) / task.n
        criterion = jnp.nan_to_num((shares * losses).sum(0), nan=jnp.inf, posinf=jnp.inf)
        # The folds share their luck among the orders, so the error is that of the differences.
        excess = losses - losses[:, jnp.argmin(criterion), None]
        error = excess.std(0, ddof=1) / self.folds**0.5
        k = task.orders[jnp.argmax(criterion - criterion.min() <= error)]
        fits, _, searched = explore(task, finishing, lambda *_: (k, task.orders == k))
        return Choice(k, fits, criterion, searched)


def _deal(weights: Array, folds: int, key: PRNGKeyArray) -> Float[Array, "folds n"]:
    """Each fold's part of each row's weight. A fraction of an observation stays in one piece."""
    whole, keys = jnp.floor(weights), jax.random.split(key, 2)
    chances = jnp.full((len(weights), folds), 1 / folds, weights.dtype)
    counts = jax.random.multinomial(keys[0], whole, chances, dtype=weights.dtype).T
    owner = jax.random.randint(keys[1], weights.shape, 0, folds)
    return counts + (weights - whole) * (owner == jnp.arange(folds)[:, None])
