"""Small array helpers that every layer shares."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, PyTree

T = TypeVar("T")

# Wide enough for float32 sums and finite differences, too narrow for a forgotten atom.
MASS_TOLERANCE = 2e-4


def is_concrete(*trees: PyTree) -> bool:
    """Whether the values can be read now, so that bad ones can raise."""
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def as_numbers(value: Any, name: str) -> Any:
    """`value` as floats: a NumPy array of unrounded values, or a JAX array if it is traced.

    float32 stays float32. Integers, booleans and lists become float64, which `to_device`
    later lowers to JAX's default.
    """
    if type(value).__name__ == "Groups":
        raise TypeError(
            f"{name} is Groups, which need kernels.Product(kernel), or mixot.grouped. To pool "
            "their rows, pass groups.x."
        )
    if not is_concrete(value):
        array = jnp.asarray(value)
        if jnp.iscomplexobj(array):
            raise TypeError(f"{name} must be real, but it is complex.")
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.promote_types(array.dtype, jnp.float32) if floating else float)
    array = np.ma.filled(value.astype(float), np.nan) if np.ma.isMA(value) else np.asarray(value)
    if array.dtype.kind in "OUS":
        return _from_objects(array, value, name)
    if array.dtype.kind in "cmM":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    return array.astype(np.float32 if narrow else np.float64, copy=False)


def _from_objects(array: np.ndarray, source: Any, name: str) -> np.ndarray:
    """Numbers from a table of mixed types, with None and pandas' NA as NaN."""
    numbers = np.empty(array.shape)
    cells = np.asarray(source, dtype=object)
    for index, cell in np.ndenumerate(cells):
        if cell is None or type(cell).__name__ == "NAType":
            numbers[index] = np.nan
        elif hasattr(cell, "__float__") and not isinstance(cell, str | bytes):
            numbers[index] = float(cell)
        else:
            where = name
            if array.ndim == 2:
                labels = getattr(source, "columns", range(array.shape[1]))
                where = f"column {labels[index[1]]!r} of {name}"
            elif getattr(source, "name", None):
                where = f"column {source.name!r} of {name}"
            row = f" in row {index[0]}" if index else ""
            raise TypeError(f"{where} holds {cell!r}{row}, not a number. Drop it or convert it.")
    return numbers


def to_device(value: Any, name: str) -> Array:
    """`value` as a JAX array of floats, in the widest dtype that it and JAX both have."""
    return jnp.asarray(as_numbers(value, name))


def select(condition: Bool[ArrayLike, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def replaced(module: T, **fields: Any) -> T:
    """A copy of an equinox module with other fields, which does not call its constructor."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


def members(tree: T, batch_shape: tuple[int, ...], index: Any) -> T:
    """Index the leading axes that every leaf has, and no others."""
    chosen = np.arange(np.prod(batch_shape, dtype=int)).reshape(batch_shape)[index]
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(batch_shape) :])[chosen], tree)


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision, where NVIDIA cards would default to TF32."""
    return jnp.matmul(a, b, precision="highest")


def diagonal(matrix: Array) -> Array:
    """The diagonal of the last two axes, as a slice, which compiles to less than a gather."""
    return matrix.reshape(*matrix.shape[:-2], -1)[..., :: matrix.shape[-1] + 1]


def total(array: Array, short: int = 8) -> Array:
    """The sum over a leading axis. A short one is unrolled, which fuses with its neighbours."""
    return functools.reduce(jnp.add, array) if len(array) <= short else array.sum(0)


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero with zero derivatives where the denominator is zero."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def cast(tree: T, dtype: Any) -> T:
    """`tree` with every floating array in `dtype`."""
    return jax.tree.map(lambda a: jnp.asarray(a, dtype) if eqx.is_inexact_array(a) else a, tree)


def frozen(tree: T) -> T:
    """`tree` with no derivatives. Leaves that are not arrays pass through."""
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if eqx.is_array(a) else a, tree)


def without_derivatives(tree: T, message: str) -> T:
    """`tree`, such that differentiating through it raises `message`."""

    def refuse(*_: Any) -> Any:
        raise NotImplementedError(message)

    barrier = jax.custom_jvp(lambda value: value)
    barrier.defjvp(refuse)
    return jax.tree.map(lambda leaf: leaf if is_concrete(leaf) else barrier(leaf), tree)


def with_derivatives_of(value: Array, smooth: Array) -> Array:
    """`value`, differentiated as if it were `smooth`."""
    return frozen(value) + (smooth - frozen(smooth))


def push(function: Callable[[T], Any], point: T, tangent: T) -> Any:
    """The derivative of `function(point)` along a tangent with None for its zeros."""
    moving = jax.tree.map(lambda t: t is not None, tangent, is_leaf=lambda t: t is None)
    moved, held = eqx.partition(point, moving, is_leaf=lambda t: t is None)
    return jax.jvp(lambda part: function(eqx.combine(part, held)), (moved,), (tangent,))[1]


def principal(x: Array, period: float | None) -> Array:
    """x moved by whole periods to within half of one from zero. None is no period."""
    return x if period is None else x - period * jax.lax.stop_gradient(jnp.floor(x / period + 0.5))


def eps(array: Array) -> float:
    """The relative rounding error of the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


def even_levels(count: int, dtype: Any) -> Array:
    """One level in each of `count` equal strata, jittered against a period in the rows."""
    stratum = jnp.arange(count, dtype=dtype)
    return (stratum + (0.5 + stratum * 0.618034) % 1) / count


def weighted_quantile_rows(weights: Array, levels: Array) -> Array:
    """The index at which the cumulative weight passes each level in [0, 1).

    An index with zero weight is never returned, and repeating a row equals weighting it.
    """
    cumulative = jnp.cumsum(weights)
    targets = jnp.minimum(levels, 1 - eps(weights)) * cumulative[-1]
    few = min(weights.size, levels.size) <= 32
    return jnp.searchsorted(cumulative, targets, "right", method="compare_all" if few else "scan")
