"""A user's function as an argument of a compiled one."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.core import eval_jaxpr
from jaxtyping import Array

from mixot._fingerprint import Program


class TracedFunction(eqx.Module):
    """A function that returns one array, as it stands now, for arguments like `examples`.

    As a static argument, each new lambda would compile again and an old one would freeze the
    globals that it reads. This one is known by its program, and what it closes over is data.
    """

    program: Program = eqx.field(static=True)
    constants: list[Array]

    def __init__(self, function: Callable[..., Array], *examples: Any):
        closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(*examples)
        self.program = Program(closed.jaxpr, differentiable=True)
        self.constants = list(closed.consts)

    def __call__(self, *arguments: Any) -> Array:
        return eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(arguments))[0]
