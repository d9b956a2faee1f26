"""What a criterion supplies to `select_order`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import is_concrete
from mixot._programs import bounded_jit
from mixot.methods import MLE, Method
from mixot.order._task import Task
from mixot.result import Fit


class Choice(NamedTuple):
    """The order, and for every order its fit, its criterion and whether it was searched in full."""

    k: Int[Array, ""]
    fits: Fit
    criterion: Float[Array, " max_k"]
    searched: Bool[Array, " max_k"]


class Criterion(eqx.Module):
    """A rule that chooses among the orders 1 to `max_k`."""

    # Lower is better, on a scale that different kernels share.
    compares_kernels: ClassVar[bool] = True
    simulates: ClassVar[bool] = False

    @abc.abstractmethod
    def choose(self, task: Task, key: PRNGKeyArray) -> Choice: ...

    @property
    def default_method(self) -> Method:
        return MLE()

    def validate(self, task: Task) -> None:
        """Raise if the criterion does not apply."""

    def run(self, task: Task, key: PRNGKeyArray) -> Choice:
        """`choose`, compiled."""
        return compiled(type(self).choose, self, task, key)


def compiled(function: Callable, *arguments: Any) -> Any:
    """Call `function` as one program. Under `vmap` the members take turns.

    Each then skips the fits that it does not need, where `vmap` would run them all.
    """
    if is_concrete(arguments):
        return _call(function, *arguments)
    arrays, static = eqx.partition(arguments, eqx.is_array)
    run = jax.custom_batching.sequential_vmap(lambda a: _call(function, *eqx.combine(a, static)))
    return run(arrays)


@bounded_jit
def _call(function: Callable, *arguments: Any) -> Any:
    return function(*arguments)
