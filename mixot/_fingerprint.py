"""Recognise a traced program that was seen before. JAX compares programs by identity alone."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# Their rules are new closures at each trace, and play no part in a program that is only run.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr that equals another only if the two compute the same thing.

    Its own constants count as inputs. Callbacks are compared by identity, and so are custom
    derivative rules if the program is `differentiable`.
    """

    jaxpr: Jaxpr = dataclasses.field(repr=False)
    differentiable: bool = False

    @functools.cached_property
    def _identity(self) -> Hashable:
        return _fingerprint(self.jaxpr, () if self.differentiable else _WITH_RULES)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _fingerprint(jaxpr: Jaxpr, ruleless: tuple[str, ...]) -> Hashable:
    numbers = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, _contents(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def describe(equation: JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive.name in ruleless:
            params = {key: params[key] for key in params.keys() & {"call", "call_jaxpr"}}
        variables = tuple(map(name, [*equation.invars, *equation.outvars]))
        return equation.primitive, variables, _parameter(sorted(params.items()), ruleless)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(describe, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _parameter(value: Any, ruleless: tuple[str, ...]) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _fingerprint(value.jaxpr, ruleless), tuple(map(_contents, value.consts))
    if isinstance(value, Jaxpr):
        return _fingerprint(value, ruleless)
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, ruleless) for item in value)
    return value


def _contents(value: Any) -> bytes:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
