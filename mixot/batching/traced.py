"""A random experiment as a program of one key."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import Array, PRNGKeyArray, UInt32

from mixot._arguments import is_typed_key
from mixot._fingerprint import Program

Result = TypeVar("Result")


def size_in_bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Replicates:
    """The program of one replicate. Two are equal if they compute the same thing.

    Attributes:
        numbers: Where its first inputs, which were Python numbers, lie among the constants.
    """

    program: Program
    outputs: list[jax.ShapeDtypeStruct] = dataclasses.field(compare=False)
    numbers: tuple[tuple[str, int], ...] = ()

    def __call__(
        self, constants: tuple, key: PRNGKeyArray, indices: UInt32[Array, " width"]
    ) -> list[Array]:
        arrays, packed = constants
        numbers = [packed[dtype][place] for dtype, place in self.numbers]

        def one(index: Array) -> list[Array]:
            return eval_jaxpr(self.program.jaxpr, arrays, *numbers, jax.random.fold_in(key, index))

        if len(indices) == 1:  # `vmap` would run both branches of every `cond`.
            return [jnp.expand_dims(output, 0) for output in one(indices[0])]
        if "rbg" in str(jax.random.key_impl(key)):
            raise ValueError(
                "The draws of an rbg key depend on the batch. Use JAX's default, threefry, or "
                "batch_size=1."
            )
        return jax.vmap(one)(indices)


@dataclasses.dataclass(frozen=True)
class Traced(Generic[Result]):
    """A function's program, what it closes over, and a map from stacked outputs to its pytree."""

    replicates: Replicates
    constants: tuple
    assemble: Callable[[list], Result]

    def with_numbers_as_inputs(self) -> "Traced[Result]":
        """The same, so that experiments which differ only in a number share a compilation."""
        jaxpr, literals = _lift_literals(self.replicates.program.jaxpr)
        places, lists = [], {}
        for literal in literals:
            alike = lists.setdefault(literal.aval.dtype.name, [])
            places.append((literal.aval.dtype.name, len(alike)))
            alike.append(np.asarray(literal.val, literal.aval.dtype))
        packed = {dtype: np.stack(values) for dtype, values in lists.items()}
        replicates = Replicates(Program(jaxpr), self.replicates.outputs, tuple(places))
        return Traced(replicates, (self.constants[0], packed), self.assemble)


def trace(fn: Callable[[PRNGKeyArray], Result], key: PRNGKeyArray) -> Traced[Result]:
    """Every call traces afresh: a cache on `fn` would miss a change to a global that it reads."""
    seen = {}

    def flat(key: PRNGKeyArray) -> list[Array]:
        seen["leaves"], seen["tree"] = jax.tree.flatten(fn(key))
        return [_raw(leaf) for leaf in seen["leaves"] if _is_stacked(leaf)]

    def restore(leaf: Any, outputs: Iterator[Array]) -> Any:
        if is_typed_key(leaf):
            return jax.random.wrap_key_data(next(outputs), impl=jax.random.key_impl(leaf))
        return next(outputs) if _is_stacked(leaf) else leaf

    def assemble(outputs: list[Array]) -> Result:
        remaining = iter(outputs)
        return seen["tree"].unflatten([restore(leaf, remaining) for leaf in seen["leaves"]])

    closed, outputs = jax.make_jaxpr(flat, return_shape=True)(key)
    return Traced(Replicates(Program(closed.jaxpr), outputs), (tuple(closed.consts), {}), assemble)


def _is_stacked(leaf: Any) -> bool:
    is_text = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "OSUT"
    return eqx.is_array_like(leaf) and not is_text


def _raw(leaf: Any) -> Array:
    """A leaf as an array that NumPy can hold."""
    return jax.random.key_data(leaf) if is_typed_key(leaf) else jnp.asarray(leaf)


def _lift_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The program with its outermost scalars as its first inputs, and those scalars."""
    variables, literals = [], []

    def lift(atom: Any) -> Any:
        kind = atom.aval
        if not isinstance(atom, Literal) or kind.shape or kind.dtype.kind not in "iuf":
            return atom
        literals.append(atom)
        variables.append(Var(atom.aval))
        return variables[-1]

    eqns = [equation.replace(invars=list(map(lift, equation.invars))) for equation in jaxpr.eqns]
    outvars = list(map(lift, jaxpr.outvars))
    return jaxpr.replace(invars=[*variables, *jaxpr.invars], eqns=eqns, outvars=outvars), literals
