"""The first default `fit` of a fresh process: tracing and compilation, without the imports."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import mixot as mx

CASES = {
    "NormalLocation, n = 2000": (mx.kernels.NormalLocation, (2000,)),
    "Normal, n = 250": (mx.kernels.Normal, (250,)),
    "Normal, n = 5000": (mx.kernels.Normal, (5000,)),
    "Poisson, n = 5000": (mx.kernels.Poisson, (5000,)),
    "MultivariateNormal, n = 350, d = 4": (mx.kernels.MultivariateNormal, (350, 4)),
    "MultivariateNormal, n = 20000, d = 4": (mx.kernels.MultivariateNormal, (20_000, 4)),
}


def two_calls(name: str) -> list[float]:
    family, shape = CASES[name]
    rng, kernel = np.random.default_rng(0), family()
    centres = rng.uniform(0, 15, (3, *shape[1:]))[rng.integers(3, size=shape[0])]
    x = rng.poisson(centres) if kernel.discrete else rng.normal(centres)
    key, seconds = jax.random.key(0), []
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(mx.fit(x, kernel, 3, key=key))
        seconds.append(time.perf_counter() - start)
    return seconds


def report() -> None:
    print("| Default fit, k = 3, float32 | First call | Second call |\n|---|---|---|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in CASES:
            first, second = map(
                statistics.median, zip(*pool.map(two_calls, [name] * 3), strict=True)
            )
            print(f"| {name} | {first:.1f} s | {1e3 * second:.1f} ms |", flush=True)
