"""Recognise a traced program that was seen before. JAX compares programs by identity alone."""

import dataclasses
import enum
import functools
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# Their rules are new closures at each trace, and play no part in a program that is only run.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_PLAIN = str | int | float | enum.Enum | np.dtype | np.generic | None


class _Fingerprint(NamedTuple):
    """A digest that is the same in every process, and the objects that it cannot describe."""

    digest: str
    objects: tuple


# The programs that `jit` remembers are most of any other, and are read once.
_SEEN: weakref.WeakKeyDictionary[Any, dict[bool, _Fingerprint]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr that equals another only if the two compute the same thing.

    Its own constants count as inputs. Callbacks are compared by identity, and so are custom
    derivative rules if the program is `differentiable`.
    """

    jaxpr: Jaxpr = dataclasses.field(repr=False)
    differentiable: bool = False

    @functools.cached_property
    def _identity(self) -> _Fingerprint:
        return _fingerprint(self.jaxpr, self.differentiable)

    @property
    def digest(self) -> str:
        """Names the program across processes, but for what its callbacks do."""
        return self._identity.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.digest)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, those within loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def digest_of(*values: Any) -> str:
    """A name for the contents of arrays and keys."""
    digest = hashlib.sha256()
    for value in values:
        if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()


def _fingerprint(jaxpr: Jaxpr, with_rules: bool) -> _Fingerprint:
    seen = _SEEN.setdefault(jaxpr, {})
    if with_rules in seen:
        return seen[with_rules]
    numbers, objects = {}, []

    def name(variable: Any) -> Any:
        literal = isinstance(variable, Literal)
        if not literal and variable in numbers:
            return numbers[variable]
        kind = [str(getattr(variable.aval, a, "")) for a in ("shape", "dtype", "weak_type")]
        if literal:
            return kind, digest_of(variable.val)
        return kind, numbers.setdefault(variable, len(numbers))

    def parameter(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            inner = _fingerprint(value if isinstance(value, Jaxpr) else value.jaxpr, with_rules)
            objects.append(inner.objects)
            return inner.digest, digest_of(*getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return [parameter(item) for item in value]
        if isinstance(value, _PLAIN):
            return value
        objects.append(value)
        return type(value).__name__

    def describe(equation: JaxprEqn) -> Any:
        params = equation.params
        if equation.primitive.name in _WITH_RULES and not with_rules:
            params = {key: params[key] for key in params.keys() & {"call", "call_jaxpr"}}
        objects.append(equation.primitive)
        variables = [name(variable) for variable in (*equation.invars, *equation.outvars)]
        return equation.primitive.name, variables, parameter(sorted(params.items()))

    inputs = [name(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)]
    text = repr((inputs, [describe(e) for e in jaxpr.eqns], [name(v) for v in jaxpr.outvars]))
    seen[with_rules] = _Fingerprint(hashlib.sha256(text.encode()).hexdigest(), tuple(objects))
    return seen[with_rules]
