"""Rows in groups of any sizes."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mixot._arrays import as_numbers, is_concrete


class Groups(eqx.Module):
    """Rows in groups, held flat and in the order given.

    Attributes:
        labels: Each row's group, from 0 to `count - 1`.
        repeats: How many times each row occurs in its group. Zero is padding.
    """

    x: Float[Array, "n ..."]
    labels: Int[Array, " n"]
    repeats: Float[Array, " n"]
    count: int = eqx.field(static=True)

    def __init__(
        self, x: ArrayLike, labels: Any, count: int | None = None, repeats: ArrayLike | None = None
    ):
        self.x = as_numbers(x, "x")
        if count is None:
            if not is_concrete(labels):
                raise TypeError("Traced labels need count=, the number of groups.")
            names, labels = np.unique(np.asarray(labels), return_inverse=True)
            count = len(names)
        self.labels, self.count = labels, count
        self.repeats = as_numbers(np.ones(len(self.x)) if repeats is None else repeats, "repeats")
