"""Many independent runs of one random experiment, in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mixot._arguments import as_count, check_key
from mixot._arrays import is_concrete
from mixot._platform import tracing_for
from mixot.batching import widths
from mixot.batching.chunks import batch_indices
from mixot.batching.cluster import Cluster
from mixot.batching.progress import progress_bar
from mixot.batching.runner import Runner
from mixot.batching.traced import Traced, trace

Result = TypeVar("Result")


def replicate(
    fn: Callable[[PRNGKeyArray], Result],
    key: PRNGKeyArray,
    count: int,
    *,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Result:
    """Stack `fn(jax.random.fold_in(key, i))` for i below `count`.

    Args:
        fn: A traceable function of one key. It may return any pytree.
        key: One typed or legacy key. `fn` receives keys of the same kind.
        count: The number of replicates, a Python integer.
        batch_size: How many replicates are vectorised together. By default one on a CPU, where
            the cores share the work instead, and as many as fit in memory on an accelerator.
        devices: Those that share a plain call. By default all, on every host.
        progress: Whether to show a bar. By default long work has one in a terminal or a notebook.

    Returns:
        The result of `fn` with a leading axis of length `count` on every number and array.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of one key, not {type(fn).__name__}.")
    check_key(key)
    count, cluster = as_count(count, "count"), Cluster.of(devices)
    width = None if batch_size is None else as_count(batch_size, "batch_size")
    with tracing_for(cluster.device):
        traced = trace(fn, key)
    # Inside `jit`, an operation on a concrete key is traced too.
    transformed = not is_concrete(jax.random.key_data(key), traced.constants)
    # Within a mesh the devices share each replicate's rows instead.
    if transformed or not jax.sharding.get_abstract_mesh().empty:
        budget = widths.memory_budget(cluster.device)
        width = width or widths.default_width(traced.replicates, count, budget)
        return traced.assemble(_run_traced(traced, key, count, width))
    with progress_bar(count, progress) as bar:
        results = Runner(traced, key, count, width, cluster).run(0, count, bar.update)
    return traced.assemble(jax.device_put(results))


def _run_traced(traced: Traced, key: PRNGKeyArray, count: int, width: int) -> list[Array]:
    # Reverse mode recomputes each batch, or it would keep every replicate's intermediates.
    @functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def run(start: Array) -> list[Array]:
        return traced.replicates(traced.constants, key, batch_indices(start, width, count))

    outputs = jax.lax.map(run, jnp.arange(0, count, width, dtype=np.uint32))
    return [jax.lax.collapse(output, 0, 2)[:count] for output in outputs]
