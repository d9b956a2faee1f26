"""Many independent runs of one random experiment, in bounded memory."""

import dataclasses
import functools
import heapq
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PRNGKeyArray, UInt32

from mixot._arrays import is_concrete
from mixot._fingerprint import Program
from mixot._programs import KEPT_PROGRAMS

Result = TypeVar("Result")

MAX_COUNT = 2**31 - 1
# A chunk is what one call of the compiled program returns.
CHUNK_REPLICATES = 2048
CHUNK_BYTES = 2**22
# Several chunks for each core, so that one slow chunk does not leave the others idle.
CHUNKS_PER_CORE = 16
# A count below the batch size pays for a whole batch.
MAX_DEFAULT_BATCH = 4096


def replicate(
    fn: Callable[[PRNGKeyArray], Result],
    key: PRNGKeyArray,
    count: int,
    *,
    batch_size: int | None = None,
) -> Result:
    """Stack `fn(jax.random.fold_in(key, i))` for i below `count`.

    Args:
        fn: A traceable function of one key. It may return any pytree.
        key: One typed or legacy key. `fn` receives keys of the same kind.
        count: The number of replicates, a Python integer.
        batch_size: How many replicates are vectorised together. By default one on a CPU, where
            the cores share the work instead, and as many as fit in memory on an accelerator.

    Returns:
        The result of `fn` with a leading axis of length `count` on every number and array.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of one key, not {type(fn).__name__}.")
    _check_key(key)
    count = _as_count(count, "count")
    width = _default_width(fn, key) if batch_size is None else _as_count(batch_size, "batch_size")
    batch, constants, assemble = _trace_batch(fn, key, width)
    # Inside `jit`, an operation on a concrete key is traced too.
    run = _run_now if is_concrete(jax.random.key_data(key), constants) else _run_traced
    return assemble(run(batch, constants, key, count))


def _is_typed_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _check_key(key: Any) -> None:
    typed = _is_typed_key(key)
    if not typed and not (eqx.is_array(key) and key.dtype == np.uint32 and key.ndim > 0):
        raise TypeError(f"key must be a JAX random key, not {key!r}. Use jax.random.key(seed).")
    shape = (key if typed else jax.random.wrap_key_data(key)).shape
    if shape:
        raise ValueError(
            f"key must be one key, not an array of them with shape {shape}. "
            "replicate derives a key for each replicate itself."
        )


def _as_count(value: Any, name: str) -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not 1 <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be at least 1 and at most {MAX_COUNT}, not {value}.")
    return operator.index(value)


@dataclasses.dataclass(frozen=True)
class _Batch:
    """`width` replicates as a program. Two are equal if they compute the same thing."""

    program: Program
    outputs: list[jax.ShapeDtypeStruct] = dataclasses.field(compare=False)
    width: int

    def __call__(
        self, constants: list[Array], key: PRNGKeyArray, indices: UInt32[Array, " width"]
    ) -> list[Array]:
        return eval_jaxpr(self.program.jaxpr, constants, key, indices)

    @property
    def batches_per_chunk(self) -> int:
        size = sum(map(_bytes, self.outputs))
        return max(1, min(CHUNK_REPLICATES // self.width, CHUNK_BYTES // max(size, 1)))


def _trace_batch(
    fn: Callable[[PRNGKeyArray], Result], key: PRNGKeyArray, width: int
) -> tuple[_Batch, list[Array], Callable[[list[Array]], Result]]:
    """The program, the arrays that `fn` closes over, and a map from outputs to `fn`'s pytree.

    Every call traces afresh: a cache on `fn` itself would miss a change to a global it reads.
    """
    traced = {}

    def one(key: PRNGKeyArray, index: Array) -> list[Array]:
        traced["leaves"], traced["tree"] = jax.tree.flatten(fn(jax.random.fold_in(key, index)))
        return [_raw(leaf) for leaf in traced["leaves"] if eqx.is_array_like(leaf)]

    def batch(key: PRNGKeyArray, indices: Array) -> list[Array]:
        if width == 1:  # `vmap` would run both branches of every `cond`.
            return [output[None] for output in one(key, indices[0])]
        return jax.vmap(one, (None, 0))(key, indices)

    def restore(leaf: Any, outputs: Iterator[Array]) -> Any:
        if _is_typed_key(leaf):
            return jax.random.wrap_key_data(next(outputs), impl=jax.random.key_impl(leaf))
        return next(outputs) if eqx.is_array_like(leaf) else leaf

    def assemble(outputs: list[Array]) -> Result:
        remaining = iter(outputs)
        return traced["tree"].unflatten([restore(leaf, remaining) for leaf in traced["leaves"]])

    indices = jax.ShapeDtypeStruct((width,), np.uint32)
    closed, outputs = jax.make_jaxpr(batch, return_shape=True)(key, indices)
    return _Batch(Program(closed.jaxpr), outputs, width), list(closed.consts), assemble


def _raw(leaf: Any) -> Array:
    """A leaf as an array that NumPy can hold."""
    return jax.random.key_data(leaf) if _is_typed_key(leaf) else jnp.asarray(leaf)


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _accelerator_memory() -> int | None:
    """The bytes that JAX may use on its default device, or None on a CPU."""
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else None


def _default_width(fn: Callable[[PRNGKeyArray], Any], key: PRNGKeyArray) -> int:
    memory = _accelerator_memory()
    if memory is None:
        return 1  # On a CPU, `vmap` spills the cache and waits for its slowest member.
    # Fusion leaves few intermediate arrays alive at once.
    footprint = sum(heapq.nlargest(16, _array_sizes(_trace_batch(fn, key, 1)[0].program.jaxpr)))
    return max(1, min(MAX_DEFAULT_BATCH, memory // (2 * footprint)))


def _array_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        yield from (_bytes(v.aval) for v in equation.outvars if hasattr(v.aval, "dtype"))
        for inner in jaxprs_in_params(equation.params):
            yield from _array_sizes(inner)


def _indices(start: Array, width: int, stop: Array | int) -> UInt32[Array, " width"]:
    """A batch of replicates' numbers. One that would overrun repeats the last."""
    return jnp.minimum(start + jnp.arange(width, dtype=np.uint32), stop - 1)


def _run_traced(
    batch: _Batch, constants: list[Array], key: PRNGKeyArray, count: int
) -> list[Array]:
    # Reverse mode recomputes each batch, or it would keep every replicate's intermediates.
    @functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def run(start: Array) -> list[Array]:
        return batch(constants, key, _indices(start, batch.width, count))

    outputs = jax.lax.map(run, jnp.arange(0, count, batch.width, dtype=np.uint32))
    return [jax.lax.collapse(output, 0, 2)[:count] for output in outputs]


def _run_chunk(
    batch: _Batch, constants: list[Array], key: PRNGKeyArray, start: Array, stop: Array
) -> list[Array]:
    """Replicates `start` to `stop`, at the front of buffers whose size is fixed."""

    def run(step: Array, buffers: list[Array]) -> list[Array]:
        offset = step * batch.width
        outputs = batch(constants, key, _indices(start + offset, batch.width, stop))
        return [
            jax.lax.dynamic_update_slice_in_dim(buffer, output, offset, axis=0)
            for buffer, output in zip(buffers, outputs, strict=True)
        ]

    length = batch.batches_per_chunk * batch.width
    buffers = [jnp.zeros((length, *output.shape[1:]), output.dtype) for output in batch.outputs]
    steps = (stop - start + batch.width - 1) // batch.width
    return jax.lax.fori_loop(np.uint32(0), steps, run, buffers)


@functools.lru_cache(KEPT_PROGRAMS // 4)
def _compile(batch: _Batch, arguments: tuple, settings: Hashable) -> jax.stages.Compiled:
    """The program for these constants and key. JAX's `settings` may change how it is lowered."""
    bound = jax.ShapeDtypeStruct((), np.uint32)
    return jax.jit(functools.partial(_run_chunk, batch)).lower(*arguments, bound, bound).compile()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run_now(batch: _Batch, constants: list[Array], key: PRNGKeyArray, count: int) -> list[Array]:
    # Contexts such as `jax.enable_x64` belong to this thread, so the workers get an executable.
    arguments = jax.device_put((tuple(constants), key))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=x.sharding, weak_type=jax.typeof(x).weak_type
        ),
        arguments,
    )
    executable = _compile(batch, shapes, repr(jax.config.values))

    workers = _cores() if _accelerator_memory() is None else 1
    share = math.ceil(count / (batch.width * workers * CHUNKS_PER_CORE))
    stride = batch.width * min(share, batch.batches_per_chunk)
    # Stacked on the host: joining chunks on the device would compile for every count.
    results = [np.empty((count, *output.shape[1:]), output.dtype) for output in batch.outputs]

    def fill(start: int) -> None:
        stop = min(start + stride, count)
        chunks = executable(*arguments, np.uint32(start), np.uint32(stop))
        for result, chunk in zip(results, chunks, strict=True):
            result[start:stop] = np.asarray(chunk)[: stop - start]

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(fill, range(0, count, stride)))
    return jax.device_put(results)
