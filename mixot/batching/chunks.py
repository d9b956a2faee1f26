"""The compiled program that returns a chunk of replicates from each of a host's devices."""

import functools
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, UInt32

from mixot._programs import KEPT_PROGRAMS
from mixot.batching.cluster import AXIS
from mixot.batching.traced import Replicates, size_in_bytes

KEPT_CHUNK_PROGRAMS = KEPT_PROGRAMS // 4
_CHUNK_REPLICATES, _CHUNK_BYTES = 2048, 2**22


def batch_indices(start: Array, width: int, stop: Array | int) -> UInt32[Array, " width"]:
    """A batch of replicates' numbers. One that would overrun repeats the last."""
    return jnp.minimum(start + jnp.arange(width, dtype=np.uint32), stop - 1)


def capacity(replicates: Replicates, width: int) -> int:
    """The most batches in a chunk."""
    size = width * sum(map(size_in_bytes, replicates.outputs))
    return max(1, min(_CHUNK_REPLICATES // width, _CHUNK_BYTES // max(size, 1)))


def _run_chunk(
    replicates: Replicates,
    width: int,
    constants: tuple,
    key: PRNGKeyArray,
    span: UInt32[Array, "1 2"],
) -> list[Array]:
    """A span of replicates, at the front of buffers whose size is fixed."""
    start, stop = span[0]

    def run(step: Array, buffers: list[Array]) -> list[Array]:
        outputs = replicates(constants, key, batch_indices(start + step * width, width, stop))
        return [
            jax.lax.dynamic_update_slice_in_dim(buffer, output, step * width, axis=0)
            for buffer, output in zip(buffers, outputs, strict=True)
        ]

    length = capacity(replicates, width) * width
    buffers = [jnp.zeros((length, *output.shape), output.dtype) for output in replicates.outputs]
    return jax.lax.fori_loop(np.uint32(0), (stop - start + width - 1) // width, run, buffers)


def placed(tree: tuple, mesh: Mesh) -> tuple:
    """A copy on each device."""
    everywhere = NamedSharding(mesh, PartitionSpec()) if mesh.size > 1 else mesh.devices[0]
    return jax.device_put(tree, everywhere)


def compile_chunks(
    replicates: Replicates, width: int, arguments: tuple, mesh: Mesh
) -> Future[jax.stages.Compiled]:
    """Lower the program now, and compile it in the background."""
    leaves, tree = jax.tree.flatten(arguments)
    shapes = tuple(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding, weak_type=x.aval.weak_type)
        for x in leaves
    )
    return _compile(replicates, width, tree, shapes, mesh, repr(jax.config.values))


@functools.lru_cache(KEPT_CHUNK_PROGRAMS)
def _compile(
    replicates: Replicates, width: int, tree: Hashable, shapes: tuple, mesh: Mesh, _: Hashable
) -> Future[jax.stages.Compiled]:
    """The last argument is JAX's settings, which may change how a program is lowered."""
    run, shared, own = (
        functools.partial(_run_chunk, replicates, width),
        PartitionSpec(),
        PartitionSpec(AXIS),
    )
    if mesh.size > 1:
        # Each device runs its own loops, and waits for no other until its chunk is done.
        specs = shared, shared, own
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)
    spans = jax.ShapeDtypeStruct((mesh.size, 2), np.uint32)
    lowered = jax.jit(run).lower(*jax.tree.unflatten(tree, shapes), spans)  # pyright: ignore
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lowered.compile)
    pool.shutdown(wait=False)
    return future
