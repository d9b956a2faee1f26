"""What the prior of an atom must offer, and what makes it conjugate."""

import abc
from typing import Any, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from mixot._arrays import as_numbers, is_concrete
from mixot.domains import Atom, Domain

# Atoms in the form in which the sampler holds them, with a leading axis.
States = PyTree[Array]


class AtomPrior(eqx.Module):
    """The law H of an atom.

    The sampler holds atoms as states, which are the atoms themselves unless `to_atoms` says
    otherwise. Densities are those of the states.
    """

    domain: Domain | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        self.validate()

    @abc.abstractmethod
    def on(self, domain: Domain) -> Self:
        """The law with a value for each entry of an atom. It raises if it cannot lie there."""

    @abc.abstractmethod
    def states(self, key: PRNGKeyArray, k: int) -> States:
        """k draws, which agree in the parameters that atoms share."""

    @abc.abstractmethod
    def log_density(self, states: States) -> Float[Array, " k"]:
        """Of the parameters that atoms do not share. It is NaN or -inf outside the support."""

    def log_shared_density(self, states: States) -> Float[Array, " k"]:
        return jnp.zeros_like(self.log_density(states))

    def sample(self, key: PRNGKeyArray, k: int) -> Atom:
        """k atoms."""
        return self.to_atoms(self.states(key, k))

    def to_atoms(self, states: States) -> Atom:
        return states

    def to_states(self, atoms: Atom) -> States:
        return atoms

    def validate(self) -> Any:
        """Check the law's own parameters, with `require`."""
        return True

    @property
    def flat(self) -> bool:
        """Whether each number in a state can move by itself, as the general moves need."""
        return True

    def marked(self, quality: str) -> Bool[np.ndarray, " p"]:
        """The numbers of a flattened state whose part of the domain has this quality."""
        assert self.domain is not None
        marks = self.domain.join(
            [np.broadcast_to(getattr(p, quality) or False, p.shape) for p in self.domain.parts]
        )
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(marks)]).astype(bool)

    def between(self, gap: PyTree[Array]) -> PyTree[Array]:
        """What two states this far apart add to their merger, over the product of their shares."""
        return jax.tree.map(jnp.zeros_like, gap)


class Conditional(Protocol):
    """The laws of k atoms, given their rows."""

    def draw(self, key: PRNGKeyArray) -> States: ...

    def log_density(self, states: States) -> Float[Array, " k"]: ...

    def typical(self) -> States: ...


class ConjugatePrior(AtomPrior):
    """A law whose posterior follows from statistics of each cluster's rows."""

    @abc.abstractmethod
    def given(self, statistics: PyTree, states: States) -> Conditional:
        """The posterior, or a law near it. Of `states` it reads only what atoms share."""

    def gibbs(self, key: PRNGKeyArray, statistics: PyTree, states: States) -> States:
        """A move that leaves the posterior of the unshared parameters exactly invariant."""
        return self.given(statistics, states).draw(key)

    def gibbs_shared(self, key: PRNGKeyArray, statistics: PyTree, states: States) -> States:
        return states


def numbers(value: Any) -> Any:
    """The converter of a law's parameter."""
    return as_numbers(value, "A prior's parameter")


def shaped(value: Any, shape: tuple[int, ...], name: str) -> Any:
    if value.shape not in ((), (1,), shape, shape[-1:]):
        raise ValueError(f"{name} has shape {value.shape}, but the kernel's atoms need {shape}.")
    xp: Any = np if is_concrete(value) else jnp
    return xp.broadcast_to(value.reshape(()) if value.size == 1 else value, shape)


def total_by_atom(values: Float[Array, "k ..."]) -> Float[Array, " k"]:
    return values.reshape(len(values), -1).sum(1)
