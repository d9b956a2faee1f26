"""One array of real numbers, and records of domains."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

Atom = PyTree[Array]
Coordinates = Float[Array, " size"]
Marks = Bool[np.ndarray, " size"]
Path = tuple[str | int, ...]


class Domain:
    """The set of values that an atom can take: one `Real` array, or a `Record` of them."""

    def embed(self, atom: Atom) -> Float[Array, " m"]:
        """`atom` as a vector, such that the ground metric is Euclidean."""
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(atom)])

    @property
    def parts(self) -> tuple["Real", ...]:
        """The domain of each array in an atom."""
        raise NotImplementedError

    @property
    def paths(self) -> tuple[Path, ...]:
        """The keys that lead to each of the `parts`."""
        raise NotImplementedError

    def split(self, atom: Atom) -> list[Any]:
        """The arrays of an atom, in the order of `parts`."""
        raise NotImplementedError

    def join(self, values: list[Any]) -> Atom:
        """The inverse of `split`."""
        raise NotImplementedError

    def with_parts(self, parts: list["Real"]) -> "Domain":
        raise NotImplementedError

    def over_columns(self, values: Array) -> list[Array]:
        """Of one value for each column of the data, those that each part describes."""
        return [values] * len(self.parts)

    def map(self, function: Callable[..., Any], *atoms: Atom) -> Atom:
        """Apply `function(part, *values)` to each array."""
        values = zip(self.parts, *map(self.split, atoms), strict=True)
        return self.join([function(*arguments) for arguments in values])

    def flatten(self, atom: Atom) -> Coordinates:
        """The solver's coordinates of `atom`."""
        return jnp.concatenate(self.split(self.map(lambda part, a: part.encode(a), atom)))

    def unflatten(self, coordinates: Coordinates) -> Atom:
        """The inverse of `flatten`."""
        return self.map(lambda part, a: part.decode(a), self.sections(coordinates))

    def sections(self, coordinates: Coordinates) -> Atom:
        """Each array's own coordinates, in the structure of an atom."""
        ends = np.cumsum([part.size for part in self.parts])
        return self.join(list(jnp.split(coordinates, ends[:-1])))

    def atom_at(self, free: Coordinates) -> Atom:
        """The atom that any real numbers stand for, one to a coordinate."""
        return self.map(lambda part, a: part.decode(part.confine(a)), self.sections(free))

    def marked(self, quality: str) -> Marks:
        """The coordinates that their parts mark with this quality."""
        marks = (np.broadcast_to(getattr(part, quality), part.size) for part in self.parts)
        return np.concatenate(list(marks))


@dataclasses.dataclass(frozen=True)
class Real(Domain):
    """An array of real numbers.

    Args:
        shape: Its shape in one atom.
        shared: Whether every atom has the same value, or that for each coordinate.
    """

    shape: tuple[int, ...] = ()
    shared: bool | tuple[bool, ...] = False

    requirement = "finite"
    # Values that differ by a multiple of this are the same point.
    period: ClassVar[float | None] = None
    # Whether one entry's validity depends on the others.
    entangled: ClassVar[bool] = False

    # Marks on the coordinates, for all of them or for each.
    # It moves by factors.
    is_scale: ClassVar[Any] = False
    # Its default limit is a collapsed component.
    has_floor: ClassVar[Any] = False
    # It can shrink the component onto any few rows, with a likelihood that has no bound.
    is_width: ClassVar[Any] = False
    # It is a width in the square of the data's units.
    is_variance: ClassVar[Any] = False
    # It is a probability or a count's mean, which EM takes to zero only in the limit.
    is_share: ClassVar[Any] = False

    @property
    def parts(self) -> tuple["Real", ...]:
        return (self,)

    @property
    def paths(self) -> tuple[Path, ...]:
        return ((),)

    def split(self, atom: Any) -> list[Any]:
        return [atom]

    def join(self, values: list[Any]) -> Any:
        return values[0]

    def with_parts(self, parts: list["Real"]) -> Domain:
        return parts[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def simplices(self) -> list[Int[np.ndarray, " _"]]:
        """The sets of coordinates that sum to one."""
        return []

    @property
    def ends(self) -> tuple[Any, Any]:
        """The least and the greatest value of every coordinate, or of each."""
        return -np.inf, np.inf

    def contains(self, value: Any) -> Any:
        """Which entries are valid, for NumPy or JAX arrays with any leading axes."""
        return abs(value) < np.inf

    def admits(self, lower: Any, upper: Any) -> Any:
        """Whether a valid value lies between these bounds."""
        return self.contains(lower.__array_namespace__().clip(0.5, lower, upper))

    def encode(self, value: Array) -> Coordinates:
        return jnp.ravel(value)

    def decode(self, coordinates: Coordinates) -> Array:
        return coordinates.reshape(self.shape)

    def release(self, coordinates: Coordinates) -> Coordinates:
        """Unconstrained numbers for these coordinates. A value on an edge moves just inside."""
        return coordinates

    def confine(self, free: Coordinates) -> Coordinates:
        """The inverse of `release`, which takes any real numbers."""
        return free

    def average(self, shares: Float[Array, " k"], values: Array) -> Array:
        return jnp.tensordot(shares, values, 1, precision="highest")

    def limits(self, resolution: Array) -> tuple[Any, Any]:
        """Bounds on the coordinates, given the least standard deviation of each column."""
        return self.ends

    def relative_floor(
        self, coordinates: Coordinates, location: Coordinates, zero: Array
    ) -> Coordinates:
        """A further lower bound, below which rounding the atom would lose its rows.

        Args:
            location: The first field of the same record.
            zero: Where the data's own zero lies.
        """
        return jnp.full_like(coordinates, -np.inf)

    def clip(self, coordinates: Coordinates, lower: Coordinates, upper: Coordinates) -> Coordinates:
        """A nearby valid value within the bounds."""
        return jnp.clip(coordinates, lower, upper)

    def constrainable(self) -> "Real":
        """The same domain, with the value's own entries as coordinates."""
        return self

    def spread_bound(self, bound: Any, unbounded: float) -> Any:
        """One number as a bound on every entry that it can sensibly bound."""
        return bound * np.ones(self.shape)


@dataclasses.dataclass(frozen=True, init=False)
class Record(Domain):
    """Atoms that are dicts, with a domain for each field. The first field orders the atoms."""

    fields: tuple[tuple[Any, Domain], ...]

    def __init__(self, fields: Mapping[Any, Domain] | None = None, /, **named: Domain):
        object.__setattr__(self, "fields", tuple({**(fields or {}), **named}.items()))
        for name, field in self.fields:
            if not isinstance(field, Domain):
                raise TypeError(f"{name!r} must be a domain such as domains.Real(), not {field!r}.")

    @property
    def names(self) -> tuple[Any, ...]:
        return tuple(name for name, _ in self.fields)

    @property
    def parts(self) -> tuple[Real, ...]:
        return tuple(part for _, field in self.fields for part in field.parts)

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple((name, *path) for name, field in self.fields for path in field.paths)

    def split(self, atom: Mapping[Any, Any]) -> list[Any]:
        return [value for name, field in self.fields for value in field.split(atom[name])]

    def join(self, values: list[Any]) -> dict[Any, Any]:
        return {name: field.join(own) for name, field, own in self._deal(values)}

    def with_parts(self, parts: list[Real]) -> Domain:
        return type(self)({name: field.with_parts(own) for name, field, own in self._deal(parts)})

    def _deal(self, values: list[Any]) -> list[tuple[Any, Domain, list[Any]]]:
        rest = iter(values)
        return [(n, f, list(itertools.islice(rest, len(f.parts)))) for n, f in self.fields]

    def over_columns(self, values: Array) -> list[Array]:
        return [own for _, field in self.fields for own in field.over_columns(values)]

    def embed(self, atom: Mapping[Any, Array]) -> Float[Array, " m"]:
        return jnp.concatenate([field.embed(atom[name]) for name, field in self.fields])


class Columns(Record):
    """A record with one field for each column of the data."""

    def over_columns(self, values: Array) -> list[Array]:
        return [values[j] for j, (_, field) in enumerate(self.fields) for _ in field.parts]
