"""Clocks and the row that every benchmark reports."""

import dataclasses
import statistics
import time

import jax


@dataclasses.dataclass
class Timing:
    result: object
    first: float
    warm: float

    @property
    def compile(self):
        """What the first call costs beyond a warm one: tracing and compilation."""
        return max(self.first - self.warm, 0.0)


def clock(work, repeats=5):
    """Time a first call of `work`, then take the median of warm calls."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    return Timing(result, seconds[0], statistics.median(seconds[1:]))


@dataclasses.dataclass
class Row:
    """One comparison. Times are seconds per problem, and a lower objective is better."""

    work: str
    peer: str
    seconds: float
    peer_seconds: float
    compile_seconds: float
    objective: float
    peer_objective: float
    target: float
