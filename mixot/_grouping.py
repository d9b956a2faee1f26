"""Which rows make up each group, laid out so that sums over groups are cheap.

A group's rows are dealt into strips of one width, and the rows are stored place by place: the
first of every strip, then the second. A sum over a strip is then a dense one, which vectorises,
and only the strips' sums are scattered. Groups of like sizes take one strip each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import frozen, is_concrete, replaced, safe_divide

# What it costs to scatter a strip's sum, in rows.
_SCATTER = 4
# Groups within this factor in size are of one class.
_RATIO = 4

T = TypeVar("T")


class Grouping(eqx.Module):
    """The layout of n = width × strips rows in m groups.

    Attributes:
        repeats: How often each row counts. Zero is padding.
        owners: Each strip's group, or None if each strip is one.
        picked: The groups in use, in their order, or None for all.
    """

    repeats: Float[Array, "width strips"]
    owners: Int[Array, " strips"] | None
    count: int = eqx.field(static=True)
    picked: Int[Array, " m"] | None = None

    @property
    def width(self) -> int:
        return self.repeats.shape[0]

    @property
    def sizes(self) -> Float[Array, " m"]:
        return self._pick(self._by_owner(self.repeats.sum(0)))

    def places(self, rows: Any) -> Any:
        """An array of rows with an axis for the place in a strip, and one for the strip."""
        return rows.reshape(*self.repeats.shape, *rows.shape[1:])

    def total(self, values: Float[Array, "... n"]) -> Float[Array, "... m"]:
        """Each group's sum, with repeats."""
        return self._pick(self._total(values))

    def moments(self, values: Float[Array, "... n"]) -> tuple[Array, Array]:
        """Each group's mean and variance, which are zero if it is empty."""
        sizes = self._by_owner(self.repeats.sum(0))
        mean = self._total(values) / jnp.where(sizes > 0, sizes, 1)
        variance = self._total((values - self.each(mean)) ** 2) / jnp.where(sizes > 0, sizes, 1)
        return self._pick(mean), self._pick(variance)

    def each(self, values: Any) -> Any:
        """From a value for every group, picked or not, to one for each of its rows."""
        own = values if is_concrete(self.owners) else jnp.asarray(values)
        own = own if self.owners is None else own[..., self.owners]
        return own.__array_namespace__().tile(own, (1,) * (own.ndim - 1) + (self.width,))

    def spread(self, weights: Float[Array, "... m"]) -> Float[Array, "... n"]:
        """Each row's weight, from its group's. It is the transpose of `total`."""
        return self.each(self.unpicked(weights)) * self.repeats.ravel()

    def unpicked(self, weights: Float[Array, "... m"]) -> Float[Array, "... count"]:
        return weights if self.picked is None else _scatter(weights, self.picked, self.count)

    def _total(self, values: Array) -> Array:
        cells = values.reshape(*values.shape[:-1], *self.repeats.shape)
        sums = (jnp.where(self.repeats != 0, cells, 0) * self.repeats).sum(-2)
        if self.owners is None:
            return sums
        # A scatter adds in sequence, so a long group keeps its digits only about its mean.
        counts = frozen(self.repeats.sum(0))
        sizes = self._by_owner(counts)
        mean = safe_divide(self._by_owner(frozen(sums)), sizes)
        mean = jnp.where(jnp.isfinite(mean), mean, 0)
        return mean * sizes + self._by_owner(sums - mean[..., self.owners] * counts)

    def _by_owner(self, values: Any) -> Any:
        if self.owners is None:
            return values
        if isinstance(values, np.ndarray) and values.ndim == 1 and is_concrete(self.owners):
            return np.bincount(self.owners, values, self.count).astype(values.dtype)
        return _scatter(values, self.owners, self.count)

    def _pick(self, values: Array) -> Array:
        return values if self.picked is None else values[..., self.picked]

    def take(self, index: Any) -> tuple["Grouping", Callable[[Any], Any]]:
        """Some of the groups, and the function that selects their rows."""
        if self.owners is None:
            return self.on_strips(lambda a: a[:, index], None, len(index))
        if not (isinstance(index, np.ndarray) and is_concrete(self)):
            return replaced(self, picked=self._pick(jnp.arange(self.count))[index]), lambda a: a
        index = index if self.picked is None else np.asarray(self.picked)[index]
        used = np.flatnonzero(np.any(self.repeats, 0))
        owners = np.asarray(self.owners)[used]
        lengths = np.bincount(owners, minlength=self.count)
        first, lengths = (lengths.cumsum() - lengths)[index], lengths[index]
        offsets = (first - lengths.cumsum() + lengths).repeat(lengths)
        strips = used[np.argsort(owners, kind="stable")][offsets + np.arange(lengths.sum())]
        owners = np.arange(len(index), dtype=np.int32).repeat(lengths)
        return self.on_strips(lambda a: a[:, strips], owners, len(index))

    def padded(self, count: int, strips: int) -> tuple["Grouping", Callable[[Any], Any]]:
        """Concrete groups, followed by empty ones and by empty strips up to these numbers."""
        padding = (0, strips - self.repeats.shape[1])
        index = np.pad(np.arange(self.repeats.shape[1]), padding)
        owners = None if self.owners is None else np.pad(self.owners, padding)
        grouping, select = self.on_strips(lambda a: a[:, index], owners, count)
        return replaced(grouping, repeats=np.pad(self.repeats, ((0, 0), padding))), select

    def on_strips(
        self, choose: Callable[[Any], Any], owners: Any, count: int
    ) -> tuple["Grouping", Callable[[Any], Any]]:
        """The grouping of what `choose` makes of an array of `places`, and that map on rows."""

        def select(rows: Any) -> Any:
            return choose(self.places(rows)).reshape(-1, *rows.shape[1:])

        return Grouping(choose(self.repeats), owners, count), select


def _scatter(values: Any, index: Array, count: int) -> Array:
    return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(values, -1, 0), index, count), 0, -1)


def in_order(labels: Any, repeats: Any, count: int) -> Grouping:
    """The layout that leaves the rows as they are: each is a strip."""
    return Grouping(repeats[None], labels, count)


def lay_out(
    labels: Any, repeats: Any, count: int, width: int | None = None
) -> tuple[Grouping, Int[Array, " cells"] | None]:
    """A layout, and the row that each of its cells takes, unless they keep their order.

    Args:
        width: That of the strips. A group takes as few as will hold it, evenly filled. By
            default it is the cheapest.
    """
    if width is None and not is_concrete(labels):
        return in_order(labels, repeats, count), None
    xp: Any = np if is_concrete(labels) else jnp
    rows: Any = np.flatnonzero(repeats) if is_concrete(labels, repeats) else xp.arange(len(labels))
    if xp is jnp:
        # Padding goes last, so that it takes no place among the rows.
        rows = jnp.lexsort((repeats == 0, labels))
        sizes = jax.ops.segment_sum((repeats != 0).astype(labels.dtype), labels, count)
        held = jnp.bincount(labels, length=count)
    else:
        rows = rows[np.argsort(labels[rows], kind="stable")]
        sizes = held = np.bincount(labels[rows], minlength=count)
    width = _cheapest_width(sizes) if width is None else width
    width = max(min(width, int(sizes.max()) if xp is np else len(labels)), 1)
    lengths = xp.maximum(-(-sizes // width), 1)
    if xp is np:
        owners: Any = np.arange(count, dtype=np.int32).repeat(lengths)
    else:
        most = count + (len(labels) - 1) // width
        owners = jnp.repeat(jnp.arange(count, dtype=jnp.int32), lengths, total_repeat_length=most)
    rank = xp.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
    place = rank + lengths[owners] * xp.arange(width)[:, None]
    filled = (place < sizes[owners]) & (rank < lengths[owners])
    cells = rows[xp.where(filled, (held.cumsum() - held)[owners] + place, 0)]
    xp = xp if is_concrete(repeats) else jnp
    own = xp.where(filled, xp.asarray(repeats)[cells], 0)
    return Grouping(own, None if len(owners) == count else owners, count), cells.ravel()


def _cheapest_width(sizes: Any) -> int:
    def cost(width: int) -> int:
        strips = int(np.maximum(-(-sizes // width), 1).sum())
        return padded_count(strips) * (width + _SCATTER * (strips > len(sizes)))

    return min([max(int(sizes.max()), 1), *(2**power for power in range(9))], key=cost)


def padded_count(count: int) -> int:
    """One of a few numbers of groups or strips, so that nearby sizes share a compilation."""
    return count + -count % max((1 << count.bit_length()) // 16, 32)


class SizeClass(NamedTuple):
    """Groups of like sizes, padded to one, for work that needs each group whole."""

    members: Int[Array, " c"]
    cells: Int[Array, "width c"]
    filled: Bool[Array, "width c"]


def size_classes(labels: Any, count: int) -> list[SizeClass]:
    """So that one long group does not set the cost of all."""
    sizes, order = np.bincount(labels, minlength=count), np.argsort(labels, kind="stable")
    levels = np.log(sizes.max() / np.maximum(sizes, min(_RATIO, sizes.max()))) // np.log(_RATIO)
    classes = []
    for level in np.unique(levels):
        members: Any = np.flatnonzero(levels == level)
        place = np.arange(max(sizes[members].max(), 1))[:, None]
        filled = place < sizes[members]
        cells: Any = order[np.where(filled, (sizes.cumsum() - sizes)[members] + place, 0)]
        classes.append(SizeClass(members, cells, filled))
    return classes


def in_group_order(classes: list[SizeClass], results: list[T]) -> T:
    """The results for the members of each class, as one for all groups."""
    order = jnp.argsort(jnp.concatenate([own.members for own in classes]))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *results)
