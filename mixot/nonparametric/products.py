"""The NPMLE of a mixture of products, in which each group takes the place of a row."""

from typing import Any

import numpy as np
from jaxtyping import Array

from mixot._arrays import is_concrete
from mixot._intake import padded_groups
from mixot.data import GROUPING, OBSERVED, Known, Rows
from mixot.kernels import Kernel, Normal, NormalLocation, Product
from mixot.nonparametric.likelihood import Likelihood


class GroupLikelihood(Likelihood):
    """Tiles of whole groups, whose strips are padded to a few numbers."""

    def __init__(self, kernel: Kernel, rows: Rows):
        self._tiles: dict[tuple[int, int], tuple[Array, Known]] = {}
        super().__init__(kernel, rows)

    def _cells(self, index: Any) -> tuple[Array, Known]:
        every: Any = np.arange(self.rows.size)[index]
        # The last group fills the tile, but its copies are never read and may be long.
        count = 1 + np.flatnonzero(np.append(True, every[1:] != every[:-1]))[-1]
        own, span = every[:count], (int(every[0]), len(every))
        usual = (np.diff(own) == 1).all() and (count == len(every) or own[-1] == self.rows.size - 1)
        if usual and span in self._tiles:
            return self._tiles[span]
        tile = self.rows.take(own, self.rows.weights[own])
        tile = padded_groups(tile, len(every), lambda strips: max(2 ** strips.bit_length(), 1024))
        if usual:
            self._tiles[span] = tile.x, tile.known
        return tile.x, tile.known


def as_means(kernel: Kernel, rows: Rows) -> tuple[Kernel, Rows, float] | None:
    """Groups of normal noise as their means with known errors, and the log-likelihood left over.

    That problem is smaller, and on the line its gap is a rigorous bound.
    """
    if not isinstance(kernel, Product) or type(kernel.kernel) is not NormalLocation:
        return None
    if OBSERVED in rows.known:
        return None
    kept: Any = np.flatnonzero(rows.weights)
    rows = rows.take(kept, rows.weights[kept])
    grouping, x = rows.known[GROUPING], np.asarray(rows.x).T
    scale = np.broadcast_to(rows.known.get("scale", kernel.kernel.scale), rows.x.shape).T
    precision = np.asarray(grouping.total(scale**-2))
    mean = np.asarray(grouping.total(x / scale**2)) / precision
    logs = ((x - grouping.each(mean)) / scale) ** 2 + np.log(2 * np.pi * scale**2)
    rest = np.log(2 * np.pi / precision) - np.asarray(grouping.total(logs))
    means: Any = mean.T
    reduced = Rows(means, rows.weights, {"scale": precision.T**-0.5})
    return kernel.kernel, reduced, float(np.sum(rest * rows.weights)) / 2


def all_vary(kernel: Product, rows: Rows) -> bool:
    """Whether normal groups each hold two values, so that no atom can collapse onto one."""
    if type(kernel.kernel) is not Normal or "scale" in rows.known or not is_concrete(rows):
        return False
    grouping = rows.known[GROUPING]
    present = np.ravel(grouping.repeats) > 0
    labels, x = grouping.each(np.arange(rows.size))[present], np.asarray(rows.x)[present]
    member = np.zeros(rows.size)
    member[labels] = x
    return bool((np.bincount(labels, x != member[labels], rows.size) > 0)[rows.weights > 0].all())
