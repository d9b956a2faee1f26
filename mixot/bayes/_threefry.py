"""JAX's default generator, in a form that suits a sweep of many small draws on a CPU.

There JAX compiles each hash as a loop, which is slow. Unrolled, XLA would copy the whole chain of
hashes into every user of a draw, and compile ten times more. So each is unrolled behind a branch.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PRNGKeyArray, UInt32

Key = UInt32[Array, "2"]
Words = tuple[Array, Array]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def fast_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of this generator, from a key of any kind."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_UNROLLED)


def _hash(key: Key, counter: Array) -> Words:
    """Threefry-2x32 of (0, counter), with 20 rounds (Salmon and others, 2011)."""
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = keys[0], counter + keys[1]
    for block in range(5):
        for turn in _ROTATIONS[block % 2]:
            a += b
            b = a ^ ((b << turn) | (b >> (32 - turn)))
        a, b = a + keys[(block + 1) % 3], b + keys[(block + 2) % 3] + np.uint32(block + 1)
    return a, b


def _apart(function: Callable[[], Array]) -> Array:
    like, always = jax.eval_shape(function), jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(always, function, lambda: jnp.zeros(like.shape, like.dtype))


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _keys(key: Key, counter: Array) -> Array:
    # Both words come from one pass, where a stack would hash twice.
    a, b = _hash(key, jnp.repeat(counter[..., None], 2, -1))
    return jnp.where(np.array([True, False]), a, b)


def _bits(key: Key, width: int, shape: tuple[int, ...]) -> Array:
    a, b = _hash(key, _counters(shape))
    if width == 64:
        return (a.astype(jnp.uint64) << 32) | b.astype(jnp.uint64)
    return (a ^ b).astype(f"uint{width}")


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=lambda key, shape: _apart(lambda: _keys(key, _counters(shape))),
    fold_in=lambda key, number: _apart(lambda: _keys(key, jnp.asarray(number, jnp.uint32))),
    random_bits=lambda key, width, shape: _apart(lambda: _bits(key, width, shape)),
    name="unrolled_threefry",
    tag="ufry",
)
