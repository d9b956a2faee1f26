"""Families on the line whose named parameters may each be known or estimated."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array

from mixot._arrays import as_numbers, replaced
from mixot.data import Known
from mixot.domains import Atom, Domain, Real, Record
from mixot.kernels._base import Kernel, Scalar, Shape
from mixot.status import require


def known_value(value: Any) -> Any:
    """The converter of a field that holds a known parameter, or None for an estimated one."""
    if value is None:
        return None
    value = as_numbers(value, "A kernel's parameter")
    if value.size != 1:
        raise ValueError(f"A kernel's parameter must be one number, not of shape {value.shape}.")
    return value.reshape(())


class Family(Kernel):
    """A parameter with a field that is not None is known. Atoms hold the others.

    They are a dict, or an array where only one parameter is left.
    """

    parameters: ClassVar[dict[str, Real]]
    # The power of the data's units in each parameter that has any. A location also shifts.
    dimensions: ClassVar[dict[str, int]] = {}

    def __check_init__(self) -> None:
        self.validate()

    @property
    def _known(self) -> dict[str, Array]:
        values = {name: getattr(self, name, None) for name in self.parameters}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def _free(self) -> list[str]:
        return [name for name in self.parameters if name not in self._known]

    def validate(self) -> Any:
        valid = True
        for name, value in self._known.items():
            part = self.parameters[name]
            valid &= require(part.contains(value), f"{name} must be {part.requirement} and finite.")
        return valid

    def domain(self, shape: Shape) -> Domain:
        parts = {name: self.parameters[name] for name in self._free}
        return Record(parts) if len(parts) > 1 else parts[self._free[0]]

    def values(self, atom: Atom) -> list[Array]:
        """All the parameters, in their order."""
        free = dict(zip(self._free, self.domain(()).split(atom), strict=True))
        dtype = free[self._free[0]].dtype
        return [jnp.asarray((self._known | free)[name], dtype) for name in self.parameters]

    def atom(self, *values: Array) -> Atom:
        """The inverse of `values`."""
        named = dict(zip(self.parameters, values, strict=True))
        return self.domain(()).join([named[name] for name in self._free])

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        values = zip(self.parameters, self.values(atoms), strict=True)
        return self.atom(*(self._rescale(name, value, shift, scale) for name, value in values))

    def rescaled(self, scale: Array) -> Self:
        known = self._known.items()
        return replaced(self, **{n: self._rescale(n, value, 0, scale) for n, value in known})

    def _rescale(self, name: str, value: Array, shift: Any, scale: Array) -> Array:
        return (value - shift if name == "location" else value) / scale ** self.dimensions.get(
            name, 0
        )

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """From `line`. A family overrides one or the other."""
        chart = self.chart()
        z = chart.to_line(x)
        return self.line(atom, known).log_density(z) - chart.log_slope(z)
