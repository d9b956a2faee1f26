"""How many replicates to vectorise together."""

import heapq
from typing import Any

from mixot._fingerprint import equations
from mixot.batching.traced import Replicates, size_in_bytes

MAX_WIDTH = 2**15
# Fusion leaves about this many intermediate arrays alive at once.
_LIVE_ARRAYS = 16


def memory_budget(device: Any) -> int | None:
    """The bytes that one batch may take on an accelerator, or None on a CPU."""
    statistics = device.memory_stats()
    return statistics["bytes_limit"] // 2 if statistics else None


def default_width(replicates: Replicates, count: int, budget: int | None) -> int:
    """A width that fits the budget, and leaves little of the last batch of `count` idle."""
    if budget is None:
        return 1  # On a CPU, `vmap` spills the cache and waits for its slowest member.
    sizes = (
        size_in_bytes(variable.aval)
        for equation in equations(replicates.program.jaxpr)
        for variable in equation.outvars
        if hasattr(variable.aval, "dtype")
    )
    footprint = sum(heapq.nlargest(_LIVE_ARRAYS, sizes)) + 1
    widest = max(1, min(MAX_WIDTH, budget // footprint))
    even = -(-count // -(-count // widest))
    # Nearby counts share a width, and so a compilation.
    return min(widest, even + -even % (1 << max(even.bit_length() - 3, 0)))
