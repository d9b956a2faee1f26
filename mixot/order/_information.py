"""Criteria that charge the likelihood for each parameter."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import matmul
from mixot.order._base import Choice, Criterion
from mixot.order._search import explore
from mixot.order._task import Task
from mixot.result import Fit

# An order gets the whole search if it scouts this close to the leader, or within this share of
# the price of an atom. The more parameters an atom has, the more a scout can miss.
_MARGIN, _SHARE = 8.0, 0.4


class _Information(Criterion):
    """Misfit plus a price for each parameter. Lower is better."""

    @abc.abstractmethod
    def price(self, n: Float[Array, ""]) -> Array | float: ...

    def validate(self, task: Task) -> None:
        if not task.kernel.has_density:
            task.kernel.lacks(f"a density, which {type(self).__name__} needs. Use Threshold()")

    def misfit(self, task: Task, fitted: Fit) -> Float[Array, ""]:
        return -2 * fitted.log_likelihood

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        def values(fits: Fit, misfits: Array) -> Array:
            return misfits + self.price(task.n) * fits.parameter_count.astype(misfits.dtype)

        def referee(fits: Fit, misfits: Array) -> tuple[Array, Array]:
            criterion = values(fits, misfits)
            price = self.price(task.n) * fits.parameter_count[-1] / task.max_k
            doubts = criterion < criterion.min() + jnp.maximum(_MARGIN, _SHARE * price)
            return task.orders[jnp.argmin(criterion)], doubts

        fits, misfits, searched = explore(task, key, referee, lambda f, *_: self.misfit(task, f))
        return Choice(referee(fits, misfits)[0], fits, values(fits, misfits), searched)


class BIC(_Information):
    """Schwarz's criterion: -2 log L + (parameters) log n. It finds the true order as n grows."""

    def price(self, n: Float[Array, ""]) -> Array:
        return jnp.log(n)


class AIC(_Information):
    """Akaike's criterion: -2 log L + 2 (parameters). It aims at prediction, and often overfits."""

    def price(self, n: Float[Array, ""]) -> float:
        return 2.0


class ICL(BIC):
    """The integrated completed likelihood: BIC - 2 Σ log (each row's highest responsibility).

    It counts clusters that can be told apart, so it takes overlapping atoms for one.
    """

    def misfit(self, task: Task, fitted: Fit) -> Float[Array, ""]:
        certainty = fitted.mixture.responsibilities(task.x, known=task.known).max(-1)
        doubt = -matmul(jnp.where(task.weights > 0, jnp.log(certainty), 0), task.weights)
        return super().misfit(task, fitted) + 2 * doubt
