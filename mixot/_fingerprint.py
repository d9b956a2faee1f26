"""Recognise a traced program that was seen before. JAX compares programs by identity alone."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# Their rules are new closures at each trace, and play no part in a program that is only run.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """A value that two programs share only if they compute the same thing.

    The program's own constants count as inputs. Callbacks are compared by identity.
    """
    numbers = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, _contents(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def describe(equation: JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive.name in _WITH_RULES:
            params = {key: params[key] for key in params.keys() & {"call", "call_jaxpr"}}
        variables = tuple(map(name, [*equation.invars, *equation.outvars]))
        return equation.primitive, variables, _parameter(sorted(params.items()))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(describe, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _parameter(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr), tuple(map(_contents, value.consts))
    if isinstance(value, Jaxpr):
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    return value


def _contents(value: Any) -> bytes:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
