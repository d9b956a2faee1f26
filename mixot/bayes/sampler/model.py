"""The rows, the kernel and the prior of an atom, as every move sees them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from mixot.bayes._cells import Cells
from mixot.bayes._random import LOG_ZERO
from mixot.bayes._threefry import fast_key
from mixot.bayes.atoms import AtomPrior, Conjugacy, conjugacy_of
from mixot.bayes.atoms._base import States
from mixot.data import Rows
from mixot.kernels import Kernel

T = TypeVar("T")

# Slots are visited this many at a time, and only as far as they have weight.
CHUNK = 8


class Model(NamedTuple):
    """Rows have weight one, or zero if they are padding.

    Attributes:
        conjugacy: None if atoms need the general move.
        ruler: The prior's spread in each of an atom's `places`.
    """

    kernel: Kernel
    law: AtomPrior
    rows: Rows
    conjugacy: Conjugacy | None
    ruler: Float[Array, " p"]

    @staticmethod
    def of(kernel: Kernel, law: AtomPrior, rows: Rows) -> "Model":
        conjugacy = conjugacy_of(kernel, law, rows)
        if conjugacy is None and not law.flat:
            raise ValueError(
                f"A {type(law).__name__} prior is not conjugate to {kernel.name} on these rows, "
                "and has no other update. Use bayes.Transformed, or leave atoms= out."
            )
        keys = jax.random.split(fast_key(jax.random.key(0)), 32)
        states = jax.vmap(lambda key: take(law.states(key, 1), 0))(keys)
        draws = places(law, states)
        ruler = 1.25 * abs(draws - draws.mean(0)).mean(0)
        return Model(kernel, law, rows, conjugacy, jnp.where(ruler > 0, ruler, 1))

    def log_densities(self, states: States) -> Float[Array, "k n"]:
        return log_densities(self.kernel, self.law, states, self.rows)

    def statistics(self, cells: Cells) -> PyTree:
        assert self.conjugacy is not None
        return self.conjugacy.statistics(self.kernel, self.law, self.rows, cells)


def log_densities(
    kernel: Kernel, law: AtomPrior, states: States, rows: Rows
) -> Float[Array, "k n"]:
    conjugacy = conjugacy_of(kernel, law, rows)
    if conjugacy is not None and conjugacy.log_densities is not None:
        return finite(conjugacy.log_densities(kernel, states, rows))
    return finite(kernel.log_densities(law.to_atoms(states), rows.x, rows.known))


def finite(logs: Array) -> Array:
    """A wild draw from a prior may have no density at all."""
    return jnp.where(abs(logs) < -LOG_ZERO, logs, LOG_ZERO)


def places(law: AtomPrior, states: States) -> Float[Array, "k p"]:
    """A vector for each atom. Those of a flat law are its flattened states."""
    return flatten(states if law.flat else law.to_atoms(states))[0]


def flatten(states: States) -> tuple[Float[Array, "k p"], Callable[[Array], States]]:
    """A vector for each state, and the way back."""
    unravel = ravel_pytree(take(states, 0))[1]
    return jax.vmap(lambda state: ravel_pytree(state)[0])(states), jax.vmap(unravel)


def take(tree: T, index: Array | int | slice) -> T:
    return jax.tree.map(lambda a: a[index], tree)


def put(tree: T, index: Array, values: T) -> T:
    return jax.tree.map(lambda a, b: a.at[index].set(b), tree, values)


def over_chunks(
    function: Callable[[Int[Array, " chunk"], T], T], width: Int[Array, ""], slots: int, start: T
) -> T:
    """Fold `function(slots of a chunk, carry)` over the first `width` slots.

    The last chunk may reach past the end, where reads repeat the last slot and writes are dropped.
    """
    index = jnp.arange(min(CHUNK, slots), dtype=jnp.int32)
    if slots <= CHUNK:
        return function(index, start)
    count = (-(-width // CHUNK)).astype(jnp.int32)
    return jax.lax.fori_loop(
        jnp.int32(0), count, lambda number, carry: function(number * CHUNK + index, carry), start
    )
