"""A `while_loop` whose batch does not wait on its slowest members."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from mixot._arrays import select
from mixot._platform import on_cpu

State = TypeVar("State")

# One member in this many is a straggler. They regroup once, since each width is compiled apart.
_SHRINK = 16
# A narrower batch costs an accelerator about as much as one member.
LEAST_WIDTH = 256


def while_loop(
    unfinished: Callable[[State], Bool[Array, ""]], step: Callable[[State], State], state: State
) -> State:
    """Under `vmap` on an accelerator, the last few members finish in a narrow batch of their own.

    It has no derivatives. A CPU takes members one by one anyway.
    """
    if on_cpu():
        return jax.lax.while_loop(unfinished, step, state)
    # A batching rule must be given what the functions close over.
    test, body = (jax.make_jaxpr(function)(state) for function in (unfinished, step))
    leaves, tree = jax.tree.flatten(state)

    def going(constants: Any, leaves: list) -> Bool[Array, ""]:
        return eval_jaxpr(test.jaxpr, constants[0], *leaves)[0]

    def advance(constants: Any, leaves: list) -> list:
        return eval_jaxpr(body.jaxpr, constants[1], *leaves)

    def plain(constants: Any, leaves: list) -> list:
        return jax.lax.while_loop(
            lambda own: going(constants, own), lambda own: advance(constants, own), leaves
        )

    def regrouped(size: int, batched: list, constants: Any, leaves: list) -> tuple[list, list]:
        axes = jax.tree.map(lambda moving: 0 if moving else None, batched[0]), 0
        pairs = zip(leaves, batched[1], strict=True)
        leaves = [a if moving else jnp.broadcast_to(a, (size, *a.shape)) for a, moving in pairs]
        if size < LEAST_WIDTH:
            return jax.vmap(plain, axes)(constants, leaves), [True] * len(leaves)

        def together(carry: tuple[list, Array]) -> tuple[list, Array]:
            moved = jax.vmap(advance, axes)(constants, carry[0])
            leaves = jax.vmap(select)(carry[1], moved, carry[0])
            return leaves, jax.vmap(going, axes)(constants, leaves)

        few, start = max(size // _SHRINK, 1), (leaves, jax.vmap(going, axes)(constants, leaves))
        leaves, late = jax.lax.while_loop(lambda carry: carry[1].sum() > few, together, start)
        # The late members first. Any others among them are done, and stay as they are.
        index = jnp.argsort(~late)[:few]
        theirs = jax.tree.map(lambda a, moving: a[index] if moving else a, constants, batched[0])
        ends = jax.vmap(plain, axes)(theirs, [a[index] for a in leaves])
        pairs = zip(leaves, ends, strict=True)
        return [a.at[index].set(end) for a, end in pairs], [True] * len(leaves)

    loop = custom_vmap(plain)
    loop.def_vmap(regrouped)
    return tree.unflatten(loop([list(test.consts), list(body.consts)], leaves))
