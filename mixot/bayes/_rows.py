"""From data as users hold it to rows that each have an atom of their own."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mixot._arrays import as_numbers, is_concrete
from mixot._intake import Valid, padded_length, read_rows
from mixot.data import Rows
from mixot.kernels import Kernel

# float32 counts no further.
MAX_ROWS = 2**24


def single_rows(
    x: Any, kernel: Kernel, repeats: Any, known: Any, name: str, pad: bool = True
) -> tuple[Rows, Any, Valid]:
    """Rows of weight one or zero, the row of x that each came from, and whether traced ones passed.

    A row that occurs three times may come from three atoms, so it is written out three times.
    """
    rows, valid = read_rows(x, kernel, repeats, known)
    counts = np.ones(rows.size) if repeats is None else as_numbers(repeats, name).ravel()
    if not is_concrete(counts):
        return rows, np.arange(rows.size), valid & jnp.all((counts == 0) | (counts == 1))
    if (fractional := counts != counts.round()).any():
        row = np.argmax(fractional)
        raise ValueError(f"A posterior needs whole {name}, but row {row} has {counts[row]}.")
    if counts.sum() > MAX_ROWS:
        raise ValueError(f"A posterior takes at most {MAX_ROWS} rows, not {counts.sum():.0f}.")
    index = np.repeat(np.arange(rows.size), counts.astype(int))
    count = len(index)
    if pad and is_concrete(rows):
        index = np.pad(index, (0, padded_length(count) - count), "edge")
    counted = (rows.weights[index] > 0) & (np.arange(len(index)) < count)
    return rows.take(index, counted.astype(rows.x.dtype)), index, valid  # pyright: ignore
