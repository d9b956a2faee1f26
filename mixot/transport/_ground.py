"""Lengths of displacements and their powers, safe from overflow and smooth at zero."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import frozen
from mixot.domains import Atom

Scalar = Float[Array, ""]


def all_pairs(function: Callable[[Atom, Atom], Any], x: PyTree, y: PyTree) -> Any:
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(x, y)


def take(atoms: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], atoms)


def _over_components(combine: Any, vectors: Float[Array, "*rest d"]) -> Float[Array, "*rest"]:
    """A reduction of the last axis. Written out, a short one fuses with its neighbours."""
    if vectors.shape[-1] > 4:
        return combine.reduce(vectors, axis=-1)
    return functools.reduce(combine, [vectors[..., i] for i in range(vectors.shape[-1])])


def lengths(displacement: Float[Array, "*rest d"]) -> Float[Array, "*rest"]:
    """Euclidean lengths, free of overflow and underflow, with zero derivatives at zero."""
    if displacement.shape[-1] == 1:
        return displacement[..., 0] * jnp.sign(displacement[..., 0])
    unit = positive_or_one(_over_components(jnp.maximum, abs(frozen(displacement))))
    return unit * safe_power(_over_components(jnp.add, (displacement / unit[..., None]) ** 2), 0.5)


def positive_or_one(scale: Array) -> Array:
    return jnp.where((scale > 0) & (scale < jnp.inf), scale, 1)


def safe_power(base: Array, exponent: Any) -> Array:
    """A power that is zero, with zero derivatives, at zero."""
    safe = jnp.where(base == 0, 1, base)
    is_root = isinstance(exponent, float) and exponent == 0.5
    return jnp.where(base == 0, 0, jnp.sqrt(safe) if is_root else safe**exponent)


def powers(displacement: Float[Array, "*rest d"], scale: Scalar, r: float) -> Float[Array, "*rest"]:
    """(length / scale)^r, with finite derivatives at zero.

    Powers that would overflow are capped. Callers scale by the distances that carry mass, so the
    cap only meets pairs that carry none.
    """
    limit = float(jnp.finfo(displacement.dtype).max)
    ratio = displacement / scale
    ratio = jnp.where(abs(ratio) < limit**0.25, ratio, limit**0.25)
    if r == 1 and ratio.shape[-1] == 1:
        return lengths(ratio)
    squared = jnp.minimum(_over_components(jnp.add, ratio**2), limit ** (1 / max(r, 2)))
    return squared if r == 2 else safe_power(squared, r / 2)


def unscaled(value: Array, scale: Scalar, r: float, root: bool = False) -> Array:
    """From a sum of `powers` back to the atoms' units, as it is or as its r-th root."""
    if r == 1:
        return value * scale
    if root:
        return scale * safe_power(value, 1 / r)
    half = scale ** (r / 2)  # scale^r alone may overflow where the result does not.
    return value * half * half


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def smallest(values: Array, axis: int) -> Array:
    """`min`, whose own derivative is 0 / 0 if XLA recomputes the values with other rounding."""
    return values.min(axis)


@smallest.defjvp
def _smallest_jvp(axis, primals, tangents):
    (values,), (change,) = primals, tangents
    index = values.argmin(axis, keepdims=True)
    return smallest(values, axis), jnp.take_along_axis(change, index, axis).squeeze(axis)


def largest(values: Array) -> Scalar:
    return -smallest(-values.ravel(), 0)


def longest(mass: Float[Array, "*rest"], length: Float[Array, "*rest"]) -> Scalar:
    """The greatest length that carries mass."""
    return largest(jnp.where(mass > 0, length, 0))


def power_mean(
    mass: Float[Array, " n"], displacement: Float[Array, "n d"], r: float, root: bool
) -> Scalar:
    """Σ mass length^r, or its r-th root."""
    top = longest(mass, lengths(displacement))
    if r == math.inf:
        return top
    scale = positive_or_one(frozen(top))
    value = unscaled(jnp.sum(mass * powers(displacement, scale, r)), scale, r, root)
    return value + frozen(jnp.where(jnp.isfinite(top), 0, top))
