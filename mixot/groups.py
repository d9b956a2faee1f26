"""Rows in groups of any sizes."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mixot._arrays import as_numbers, is_concrete, replaced
from mixot.status import positive_integer


class Groups(eqx.Module):
    """Rows in groups, held flat and in the order given.

    Args:
        x: The rows, `(n,)` or `(n, d)`.
        labels: Each row's group: numbers, strings or dates. Groups follow their sorted order.
        count: The number of groups, if the labels are already 0 to `count - 1`. Some groups may
            then be empty. Traced labels need it.
        repeats: How many times each row occurs in its group. Zero is padding.

    Attributes:
        labels: Each row's group, from 0 to `count - 1`.
        columns: The names of x's columns, if it was a frame.
    """

    x: Float[Array, "n ..."]
    labels: Int[Array, " n"]
    repeats: Float[Array, " n"]
    count: int = eqx.field(static=True)
    columns: tuple[Any, ...] = eqx.field(static=True, repr=False)
    # None for 0, 1, 2 and so on, so that such data sets share a compilation.
    _names: tuple[Any, ...] | None = eqx.field(static=True, repr=False)

    def __init__(
        self, x: ArrayLike, labels: Any, count: int | None = None, repeats: ArrayLike | None = None
    ):
        self.x = rows = as_numbers(x, "x")
        self.columns = tuple(getattr(x, "columns", ()))
        if rows.ndim not in (1, 2) or not rows.size:
            raise ValueError(
                f"x must have shape (n,) or (n, d), with a row or more, not {rows.shape}. "
                "For groups of one size, use Groups.from_array."
            )
        if count is None and not is_concrete(labels):
            raise TypeError("Traced labels need count=, the number of groups.")
        count = None if count is None else positive_integer(count, "count")
        if count is not None and _are_numbered(labels, len(rows), count):
            codes, names = labels.astype(np.int32), None
        else:
            codes, names = read_labels(labels, len(rows))
        if count is not None and names is not None:
            codes, names = _as_numbered(codes, names, count), None
        self.labels, self.count = codes, len(names or ()) if count is None else count
        self._names = None if not names or names == tuple(range(self.count)) else names
        self.repeats = _read_repeats(repeats, rows)

    @classmethod
    def from_array(cls, x: ArrayLike) -> "Groups":
        """The m groups of N rows in an array of shape `(m, N)` or `(m, N, d)`."""
        table = as_numbers(x, "x")
        if table.ndim not in (2, 3) or not table.size:
            raise ValueError(
                f"x must be Groups, or m groups of N rows in shape (m, N) or (m, N, d), not "
                f"{table.shape}."
            )
        count, size = table.shape[:2]
        return cls(table.reshape(-1, *table.shape[2:]), np.arange(count).repeat(size), count)

    @classmethod
    def from_counts(cls, counts: Any) -> "Groups":
        """The documents of a document-term matrix, which may be dense or a SciPy sparse one.

        Each count above zero becomes one row: x is its column, and `repeats` is the count.
        """
        sparse = sys.modules.get("scipy.sparse")
        is_sparse = sparse is not None and sparse.issparse(counts)
        matrix: Any = counts if is_sparse else as_numbers(counts, "counts")
        if len(matrix.shape) != 2:
            raise ValueError(f"counts must have shape (documents, words), not {matrix.shape}.")
        if not is_concrete(matrix):
            documents, words = np.indices(matrix.shape).reshape(2, -1)
            return cls(words, documents, len(matrix), matrix.ravel())
        if is_sparse:
            entries = matrix.tocsr(copy=True)
            entries.sum_duplicates()
            entries.eliminate_zeros()
            entries = entries.tocoo()
            documents, words, values = entries.row, entries.col, as_numbers(entries.data, "counts")
        else:
            documents, words = np.nonzero(matrix)
            values = matrix[documents, words]
        if not len(values):
            raise ValueError("counts holds no word: all its entries are zero.")
        if not (sound := (values > 0) & (values < np.inf)).all():
            at = np.argmin(sound)
            raise ValueError(
                f"counts must be finite and not negative. Document {documents[at]} has "
                f"{values[at]} for word {words[at]}."
            )
        groups = cls(words, documents, matrix.shape[0], values)
        if hasattr(counts, "columns") and hasattr(counts, "index"):
            names = tuple(counts.index.tolist())
            return replaced(groups, _names=None if names == tuple(range(len(names))) else names)
        return groups

    @property
    def names(self) -> tuple[Any, ...]:
        """Each group's label as it was given, in the order of every result by group."""
        return tuple(range(self.count)) if self._names is None else self._names

    @property
    def sizes(self) -> Float[Array, " count"]:
        """The rows in each group, with their repeats."""
        if is_concrete(self.labels, self.repeats):
            sizes: Any = np.bincount(self.labels, self.repeats, self.count)
            return sizes
        return jax.ops.segment_sum(jnp.asarray(self.repeats), self.labels, self.count)

    @property
    def absent(self) -> Bool[Array, " n"]:
        """The rows of nothing but NaN, which are no rows."""
        return (self.x != self.x).reshape(len(self.x), -1).all(1)

    @property
    def valid(self) -> Bool[Array, ""] | bool:
        """Whether traced labels and repeats pass the checks that concrete ones have passed."""
        if is_concrete(self.labels, self.repeats):
            return True
        inside = (self.labels >= 0) & (self.labels < self.count)
        return jnp.all(
            (self.repeats == 0) | (inside & (self.repeats > 0) & (self.repeats < np.inf))
        )

    def unnamed(self) -> "Groups":
        """The groups without their names, which `jit` would otherwise compile for."""
        return replaced(self, _names=None, columns=())


def as_groups(x: Any) -> Groups:
    """`Groups` as they are, or those of an array of shape `(m, N, ...)`."""
    return x if isinstance(x, Groups) else Groups.from_array(x)


def read_groups(x: Any, known: Any) -> tuple[Groups, Any]:
    """`as_groups`, and `known` with one leading axis where it had the array's two."""
    if isinstance(x, Groups):
        return x, known
    x = as_numbers(x, "x")
    return Groups.from_array(x), flat_known(known, x.shape[:2])


def without_repeats(groups: Groups, known: Any) -> tuple[Groups, Any]:
    """Each row as many times as it is repeated, with its known values, if that is not traced."""
    if not is_concrete(groups.repeats) or (groups.repeats == 1).all():
        return groups, known
    index = repeated_rows(groups.repeats)

    def take(value: Any) -> Any:
        value = as_numbers(value, "known")
        return value[index] if value.shape[:1] == groups.repeats.shape else value

    if isinstance(known, Mapping):
        known = {name: take(value) for name, value in known.items()}
    ones = np.ones(len(index), groups.x.dtype)
    return replaced(groups, x=groups.x[index], labels=groups.labels[index], repeats=ones), known


def repeated_rows(repeats: Any) -> Any:
    """The index that takes each row as many times as it counts."""
    if (repeats != np.round(repeats)).any():
        raise ValueError("The repeats and the weights of these groups must be whole numbers.")
    return np.arange(len(repeats)).repeat(np.asarray(repeats, int))


def flat_known(known: Any, shape: tuple[int, ...]) -> Any:
    """The known values of m groups of N rows, with one leading axis."""

    def flat(name: str, value: Any) -> Any:
        value = as_numbers(value, f"known[{name!r}]")
        if value.ndim and value.shape[:2] != shape:
            raise ValueError(
                f"known[{name!r}] has shape {value.shape}, but there are {shape[0]} groups of "
                f"{shape[1]} rows. Give one value for each row."
            )
        return value.reshape(-1, *value.shape[2:]) if value.ndim else value

    return {n: flat(n, v) for n, v in known.items()} if isinstance(known, Mapping) else known


def read_sizes(sizes: Any, count: int) -> Int[np.ndarray, " n"]:
    """The labels of `count` groups with these numbers of rows."""
    given = np.asarray(sizes if is_concrete(sizes) else None)
    if given.dtype.kind not in "iuf" or given.shape not in ((), (count,)):
        raise ValueError(
            f"To draw groups, give sizes=: one number of rows or {count} of them, not traced."
        )
    if not ((given >= 0) & (given < np.inf) & (given == given.round())).all():
        raise ValueError("sizes must be whole numbers, and not negative.")
    return np.arange(count, dtype=np.int32).repeat(given.astype(int))


def read_labels(
    labels: Any, rows: int, name: str = "labels"
) -> tuple[Int[Array, " rows"], tuple[Any, ...] | None]:
    """Each row's group as a number, and the labels that those numbers stand for.

    The labels are sorted, or in order of appearance if they cannot be. Traced labels must be
    integers, and come back as they are, without names.
    """
    concrete = is_concrete(labels)
    given: Any = _as_cells(labels) if concrete else jnp.asarray(labels)
    if given.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {given.shape}, but there are {rows} rows.")
    given = given.reshape(rows)
    if not concrete:
        if not jnp.issubdtype(given.dtype, jnp.integer):
            raise TypeError(f"Traced {name} must be integers, not {given.dtype}.")
        return given, None
    if given.dtype == object:
        codes, names = _number_objects(given.tolist())
        absent = np.array([_is_missing(label) for label in names])[codes]
    else:
        distinct, codes = np.unique(given, return_inverse=True)
        if given.dtype.kind in "mM" and np.datetime_data(given.dtype)[0] == "ns":
            # Python has no nanoseconds, so `tolist` would give integers.
            distinct = distinct.astype(f"{given.dtype.kind}8[us]")
        names = distinct.tolist()
        absent = given != given
    if absent.any():
        raise ValueError(f"{name} has no label in row {np.argmax(absent)}. Drop or label the row.")
    numbers: Any = codes.astype(np.int32)
    return numbers, tuple(names)


def _as_cells(labels: Any) -> np.ndarray:
    if np.ma.isMA(labels):
        return np.where(np.ma.getmaskarray(labels), np.array(None), labels.data.astype(object))
    if isinstance(labels, list | tuple):
        # NumPy would read 1 and "1" as one string, NaN as a word, and pairs as two columns.
        return np.fromiter(labels, object, len(labels))
    return np.asarray(labels)


def _number_objects(labels: list[Any]) -> tuple[np.ndarray, list[Any]]:
    labels = [
        label.item() if isinstance(label, np.number | np.str_ | Array) else label
        for label in labels
    ]
    names = list(dict.fromkeys(labels))
    with contextlib.suppress(TypeError):
        names = sorted(names)
    numbers = {label: number for number, label in enumerate(names)}
    return np.array([numbers[label] for label in labels]), names


def _is_missing(label: Any) -> bool:
    return label is None or type(label).__name__ == "NAType" or bool(label != label)


def _are_numbered(labels: Any, rows: int, count: int) -> bool:
    plain = type(labels) is np.ndarray and labels.dtype.kind in "iu" and labels.shape == (rows,)
    return plain and labels.min() >= 0 and labels.max() < count


def _as_numbered(codes: Any, names: tuple[Any, ...], count: int) -> Any:
    """Labels that are their groups' numbers already."""
    for code, label in enumerate(names):
        if not (isinstance(label, int | float) and 0 <= label < count and label == int(label)):
            raise ValueError(
                f"With count={count}, labels must be whole numbers from 0 to {count - 1}. Row "
                f"{np.argmax(codes == code)} has {label!r}. Leave count out to use any labels."
            )
    return np.array(names, np.int32)[codes]


def _read_repeats(repeats: ArrayLike | None, x: Any) -> Any:
    if repeats is None:
        return np.ones(len(x), x.dtype)
    values = as_numbers(repeats, "repeats")
    if values.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"repeats has shape {values.shape}, but x has {len(x)} rows.")
    values = values.reshape(len(x))
    if is_concrete(values) and not (sound := (values >= 0) & (values < np.inf)).all():
        row = np.argmin(sound)
        raise ValueError(f"repeats must be finite and not negative. Row {row} is {values[row]}.")
    return values
