"""Run spans of replicates on every core, device and host, and stack the results in NumPy."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mixot._fingerprint import digest_of
from mixot._platform import tracing_for
from mixot.batching import chunks, widths
from mixot.batching.cluster import Cluster
from mixot.batching.traced import Traced

# Told how many more replicates are done.
Advance = Callable[[int], object]

# A chunk is long beside a call's overhead, and short enough for an interrupt and a progress bar.
_CHUNK_SECONDS = 0.2
# Rounds lengthen with the run, from the first of these to the second.
ROUND_SECONDS = 2, 60
_GROWTH = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner:
    """One traced experiment and its key, on a cluster. `count` only guides the batch size."""

    def __init__(
        self, traced: Traced, key: PRNGKeyArray, count: int, width: int | None, cluster: Cluster
    ):
        self.traced, self.key, self.cluster = traced.with_numbers_as_inputs(), key, cluster
        self._replicates, devices = self.traced.replicates, cluster.mesh.size
        budget = widths.memory_budget(cluster.device)
        share = -(-count // (devices * cluster.hosts))
        self.width = width or widths.default_width(self._replicates, share, budget)
        self._budget = None if width else budget
        self._workers = max(cores() // devices, 1) if budget is None else 1
        self._batches_per_chunk = 1
        self._prepared: tuple[tuple, Future] | None = None
        if cluster.hosts > 1:
            cluster.require_agreement(f"{self.digest} {digest_of(key)} {count}")

    @property
    def digest(self) -> str:
        """Names the experiment, with all that it closes over."""
        return self._replicates.program.digest + digest_of(*jax.tree.leaves(self.traced.constants))

    def prepare(self) -> tuple[tuple, Future]:
        """Start to compile, without waiting."""
        if self._prepared is None:
            mesh = self.cluster.mesh
            arguments = chunks.placed((self.traced.constants, self.key), mesh)
            with tracing_for(self.cluster.device):
                future = chunks.compile_chunks(self._replicates, self.width, arguments, mesh)
            self._prepared = arguments, future
        return self._prepared

    def release(self) -> None:
        self._prepared = None

    def rounds(self, start: int, stop: int, advance: Advance) -> Iterator[tuple[int, list]]:
        """The first replicate and the results of each of a series of timed spans."""
        self._compiled()
        length, spent = self.width * self.cluster.mesh.size * self._workers * self.cluster.hosts, 0
        least = length
        while start < stop:
            began = time.perf_counter()
            # Every host follows the first one's clock.
            length = int(self.cluster.gather(b"%d" % length)[0])
            end = min(start + length, stop)
            yield start, self.run(start, end, advance)
            seconds = time.perf_counter() - began
            start, spent = end, spent + seconds
            stretch = min(np.clip(spent / 20, *ROUND_SECONDS) / seconds, _GROWTH**2)
            length = least * max(int(stretch * length / least), 1)

    def run(self, start: int, stop: int, advance: Advance) -> list[np.ndarray]:
        """Each host takes an equal share, and all get the whole."""
        host, hosts = self.cluster.host, self.cluster.hosts
        ends = [start + (stop - start) * i // hosts for i in range(hosts + 1)]
        results = self._run_here(ends[host], ends[host + 1], advance)
        if hosts == 1:
            return results
        advance(stop - start - (ends[host + 1] - ends[host]))
        return [
            np.frombuffer(b"".join(self.cluster.gather(own.tobytes())), own.dtype).reshape(
                stop - start, *own.shape[1:]
            )
            for own in results
        ]

    def _compiled(self) -> tuple[tuple, jax.stages.Compiled]:
        """The program, narrowed if the compiler finds that it would not fit."""
        arguments, future = self.prepare()
        executable = future.result()
        if self._budget is not None and self.width > 1:
            needed = executable.memory_analysis().temp_size_in_bytes
            if needed > 1.5 * self._budget:
                self.width = max(self.width * self._budget // needed, 1)
                self.release()
                return self._compiled()
        return arguments, executable

    def _run_here(self, start: int, stop: int, advance: Advance) -> list[np.ndarray]:
        # Contexts such as `jax.enable_x64` belong to this thread, so the workers get an executable.
        arguments, executable = self._compiled()
        devices, outputs = self.cluster.mesh.size, self._replicates.outputs
        most, stride = chunks.capacity(self._replicates, self.width), self.width * devices
        # Stacked on the host: joining chunks on the device would compile for every count.
        results = [np.empty((stop - start, *output.shape), output.dtype) for output in outputs]
        lock, cursor = threading.Lock(), start

        def claim() -> np.ndarray:
            """Each device's span. They shrink near the end, so that all workers finish together."""
            nonlocal cursor
            with lock:
                fair = (stop - cursor) // (stride * (2 * self._workers - 1))
                length = self.width * max(min(self._batches_per_chunk, most, fair), 1)
                ends = np.minimum(cursor + length * np.arange(devices + 1), stop)
                cursor = int(ends[-1])
            return np.column_stack([ends[:-1], ends[1:]])

        def work() -> None:
            while (spans := claim())[0, 0] < stop:
                began = time.perf_counter()
                buffers = executable(*arguments, spans.astype(np.uint32))
                for result, buffer in zip(results, buffers, strict=True):
                    parts = np.asarray(buffer).reshape(
                        devices, most * self.width, *buffer.shape[1:]
                    )
                    for part, (first, last) in zip(parts, spans, strict=True):
                        result[first - start : last - start] = part[: last - first]
                done, seconds = int(spans[-1, 1] - spans[0, 0]), time.perf_counter() - began
                with lock:
                    paced = int(done / stride * _CHUNK_SECONDS / seconds)
                    self._batches_per_chunk = min(max(paced, 1), _GROWTH * self._batches_per_chunk)
                    advance(done)

        with ThreadPoolExecutor(self._workers) as pool:
            try:
                for worker in as_completed([pool.submit(work) for _ in range(self._workers)]):
                    worker.result()
            finally:
                with lock:  # After an error or an interrupt, nothing more is begun.
                    cursor = stop
        return results
