"""Where an atom's parameters live.

A domain is static, and its methods act on one atom. It says which values are valid, how far
apart two of them are, and how the solver sees them: as a vector of coordinates within bounds.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree


Atom = PyTree[Array]
Coordinates = Float[Array, " size"]


class Domain:
    """The set of values that an atom, or one field of it, can take."""

    @property
    def size(self) -> int:
        """The number of coordinates."""
        raise NotImplementedError

    def conform(self, atoms: Any, leading: tuple[int, ...], name: str) -> PyTree[Array]:
        """`atoms` reshaped to `leading` and this domain's shape, or an error naming `name`."""
        raise NotImplementedError

    def contains(self, atom: Atom) -> Bool[Array, ""]:
        """Whether `atom` is a valid value."""
        raise NotImplementedError

    def embed(self, atom: Atom) -> Float[Array, " m"]:
        """`atom` as a vector, such that the ground metric is Euclidean."""
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(atom)])

    def flatten(self, atom: Atom) -> Coordinates:
        """The solver's coordinates of `atom`."""
        raise NotImplementedError

    def unflatten(self, coordinates: Coordinates) -> Atom:
        """The inverse of `flatten`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Real(Domain):
    shape: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Covariance(Real):
    """Stored as a matrix, a diagonal or one variance; `embed` gives the full matrix."""

    dimension: int = 1

    def embed(self, atom: Array) -> Float[Array, " m"]:
        return jnp.ravel(atom if atom.ndim == 2 else atom * jnp.eye(self.dimension, dtype=atom.dtype))


@dataclasses.dataclass(frozen=True, init=False)
class Record(Domain):
    """Atoms that are dicts, with a domain for each field."""

    fields: tuple[tuple[str, Domain], ...]

    def __init__(self, **fields: Domain):
        object.__setattr__(self, "fields", tuple(fields.items()))

    def embed(self, atom: Mapping[str, Array]) -> Float[Array, " m"]:
        return jnp.concatenate([domain.embed(atom[name]) for name, domain in self.fields])
