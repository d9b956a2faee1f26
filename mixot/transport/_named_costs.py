"""From the `cost=` that a user gives to a `Cost`."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mixot.domains import Atom
from mixot.measure import MixingMeasure
from mixot.transport._arguments import check_measures
from mixot.transport._bures import Bures
from mixot.transport._costs import Circular, Cost, Custom, Euclidean
from mixot.transport._ground import take
from mixot.transport._pairs import aligned_atoms
from mixot.transport._traced import TracedFunction

CostLike = Cost | Literal["euclidean", "circular", "bures"] | Callable[[Atom, Atom], Array] | None

_NAMED = {"euclidean": Euclidean, "circular": Circular, "bures": Bures}
_DEFAULT = Euclidean()  # Building a module takes as long as a small distance does.


def as_cost(cost: CostLike, G: MixingMeasure, H: MixingMeasure) -> Cost:
    """The cost between the atoms of these measures, which are checked to be measures."""
    check_measures(G=G, H=H)
    if cost is None:
        return _DEFAULT
    if isinstance(cost, Cost):
        return cost
    if isinstance(cost, str) and cost in _NAMED:
        return _NAMED[cost]()
    if callable(cost) and not isinstance(cost, type):
        return _custom(cost, G, H)
    raise ValueError(
        f"cost must be None, one of {list(_NAMED)}, a cost such as transport.Weighted(...), or a "
        f"function of two atoms, not {cost!r}. For a matrix of costs, use transport.solve."
    )


def _custom(cost: Callable[[Atom, Atom], Array], G: MixingMeasure, H: MixingMeasure) -> Custom:
    def first_atoms(*batches: MixingMeasure) -> tuple[Atom, Atom]:
        members = (take(batch, (0,) * len(batch.batch_shape)) for batch in batches)
        return take(aligned_atoms(*members)[1:], 0)

    def distance(x: Atom, y: Atom) -> Array:
        value = jnp.asarray(cost(x, y), dtype=jax.tree.leaves(x)[0].dtype)
        if value.size != 1:
            raise ValueError(f"cost must return one number for two atoms, not shape {value.shape}.")
        return value.reshape(())

    return Custom(TracedFunction(distance, *jax.eval_shape(first_atoms, G, H)))
