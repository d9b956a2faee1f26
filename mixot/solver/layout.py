"""The free parameters of a fit as one vector, and its map to a measure.

The first k entries are the weights themselves. A shared coordinate appears once.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot.domains import Domain
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Table, measure_of

Parameters = Float[Array, " p"]


class Simplices:
    """The sets of parameters that sum to one: the weights, and any atom's probabilities."""

    def __init__(self, sets: list[np.ndarray], size: int):
        self.count, self.number = len(sets), np.full(size, -1)
        self.members = np.zeros((len(sets), max(map(len, sets))), int)
        self.present = np.zeros(self.members.shape, bool)
        for number, own in enumerate(sets):
            self.members[number, : len(own)], self.present[number, : len(own)] = own, True
            self.number[own] = number
        self.inside = self.number >= 0

    def total(self, values: Array) -> Array:
        """For each entry on the last axis, the sum over its set. Zero outside every set."""
        if self.count == 1:
            sums = jnp.where(self.inside, values, 0).sum(-1, keepdims=True)
        else:
            sums = jnp.where(self.present, values[..., self.members], 0).sum(-1)[..., self.number]
        return jnp.where(self.inside, sums, 0)

    def largest(self, scores: Parameters) -> Bool[Array, " p"]:
        """One entry of each set, with its highest score."""
        index = jnp.arange(len(scores))
        if self.count == 1:
            return index == jnp.argmax(scores[: self.members.size])
        best = jnp.argmax(jnp.where(self.present, scores[self.members], -jnp.inf), 1)
        chosen = jnp.asarray(self.members)[np.arange(self.count), best]
        return (index == chosen[self.number]) & self.inside


class Layout(eqx.Module):
    """Where each entry of a `Table` sits among the parameters.

    Attributes:
        background: Whether the last of the k atoms is a background.
    """

    domain: Domain = eqx.field(static=True)
    k: int = eqx.field(static=True)
    background: bool = eqx.field(static=True, default=False)

    @property
    def shared(self) -> Bool[np.ndarray, " q"]:
        return self.domain.marked("shared")

    @property
    def is_own(self) -> Bool[np.ndarray, "1+q 1"]:
        """The rows of a table that hold a coordinate of each atom's own."""
        return ~np.append(True, self.shared)[:, None]

    @property
    def position(self) -> Int[np.ndarray, "1+q k"]:
        own = ~np.append(False, self.shared)[:, None] | (np.arange(self.k) == 0)
        return own.cumsum().reshape(own.shape) - 1

    @property
    def size(self) -> int:
        return int(self.position.max()) + 1

    @property
    def is_weight(self) -> Bool[np.ndarray, " p"]:
        return np.arange(self.size) < self.k

    @property
    def is_atom(self) -> Bool[np.ndarray, " k"]:
        return np.arange(self.k) < self.k - self.background

    @property
    def simplices(self) -> Simplices:
        return _simplices(self)

    def marked(self, quality: str) -> Bool[np.ndarray, " p"]:
        """The parameters that their domains mark with this quality."""
        marks = np.append(False, self.domain.marked(quality))
        return self.gather(np.broadcast_to(marks[:, None], self.position.shape))

    def used(self, present: Bool[Array, " k"]) -> Bool[Array, " p"]:
        """The weights of the components that are present, and the coordinates of such atoms."""
        table = jnp.vstack(
            [present, jnp.broadcast_to(present & self.is_atom, self.position[1:].shape)]
        )
        return self.add_up(table.ravel().astype(jnp.int32)) > 0

    def table(self, parameters: Any) -> Any:
        return parameters[self.position] if self.shared.any() else parameters.reshape(-1, self.k)

    def gather(self, table: Any) -> Any:
        """The parameters of a table, with shared ones read from the first atom."""
        if not self.shared.any():
            return table.ravel()
        return table.ravel()[np.unique(self.position, return_index=True)[1]]

    def add_up(self, entries: Array) -> Array:
        """Sum the leading axis, of a flattened table, over the atoms that share a parameter."""
        if not self.shared.any():
            return entries
        return jax.ops.segment_sum(entries, self.position.ravel(), self.size)

    def pull_back(self, derivatives: Derivatives) -> Derivatives:
        value, gradient, hessian, metric = derivatives
        hessian = self.add_up(self.add_up(hessian).T)
        return Derivatives(value, self.add_up(gradient), hessian, self.add_up(metric))

    def tabulate(self, weights: Array, atoms: Any) -> Table:
        return jnp.concatenate([weights[None], jax.vmap(self.domain.flatten, out_axes=1)(atoms)])

    def measure(self, parameters: Parameters) -> MixingMeasure:
        return measure_of(self.table(parameters), self.domain)


@functools.lru_cache(64)
def _simplices(layout: Layout) -> Simplices:
    position, sets, first = layout.position, [np.arange(layout.k)], 1
    for part in layout.domain.parts:
        for own in part.simplices:
            sets += list(np.unique(position[first + own].T, axis=0))
        first += part.size
    return Simplices(sets, layout.size)
