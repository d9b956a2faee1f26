"""A hundred thousand fits on the default device, in float32, checked against the CPU."""

import jax
import numpy as np

import mixot as mx
from benchmarks.study import experiment
from benchmarks.timing import clock

COUNT, SIZE, COMPARED = 100_000, 5000, 1000


def report():
    if jax.default_backend() == "cpu":
        print("Not measured: JAX found no accelerator.")
        return

    def run(count):
        return mx.replicate(lambda key: experiment(key, SIZE), jax.random.key(0), count)

    with jax.enable_x64(False):
        timing = clock(lambda: run(COUNT), 1)
        with jax.default_device("cpu"):
            reference = run(COMPARED)
    failed = COUNT - int(timing.result["converged"].sum())
    print(
        f"{COUNT} fits of three normals at n = {SIZE}, with their draws and W_1, on "
        f"{jax.device_count()} device(s): {timing.warm:.2f} s (target 10 s on an H100), after "
        f"{timing.compile:.0f} s of compilation. {failed} did not converge."
    )
    for name, values in reference.items():
        gaps = abs(np.asarray(timing.result[name], float)[:COMPARED] - np.asarray(values, float))
        print(
            f"{name}, against the CPU: median gap {np.median(gaps):.2g}, largest {gaps.max():.2g}."
        )
