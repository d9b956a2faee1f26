"""Ground metrics, each as a displacement: a vector whose length is the distance of two atoms."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import select
from mixot.domains import Atom


def pairwise(function: Callable[[Atom, Atom], Array], x: PyTree, y: PyTree) -> Array:
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(x, y)


def user_displacement(cost: Callable[[Atom, Atom], Array], x: Atom, y: Atom) -> Float[Array, " 1"]:
    """The user's distance, or NaN if it is negative."""

    def distance(x: Atom, y: Atom) -> Array:
        value = jnp.asarray(cost(x, y), dtype=jax.tree.leaves(x)[0].dtype)
        if value.size != 1:
            raise ValueError(f"cost must return one number for two atoms, not shape {value.shape}.")
        return value.reshape(())

    fixed = jax.lax.stop_gradient((x, y))
    value = jax.lax.stop_gradient(distance(*fixed))
    # A norm's derivative at zero is NaN, and would spread to every atom.
    smooth = (value > 0) & (value < jnp.inf)
    value = jnp.where(smooth, distance(*select(smooth, (x, y), fixed)), value)
    return jnp.where(value >= 0, value, jnp.nan)[None]


def _over_components(combine: jnp.ufunc, vectors: Float[Array, "*rest d"]) -> Float[Array, "*rest"]:
    """A reduction of the last axis. Written out, a short one fuses with its neighbours."""
    if vectors.shape[-1] > 4:
        return combine.reduce(vectors, axis=-1)
    return functools.reduce(combine, [vectors[..., i] for i in range(vectors.shape[-1])])


def lengths(displacement: Float[Array, "*rest d"]) -> Float[Array, "*rest"]:
    """Euclidean lengths, free of overflow and underflow, and with no derivative."""
    size = abs(jax.lax.stop_gradient(displacement))
    unit = positive_or_one(_over_components(jnp.maximum, size))
    return unit * jnp.sqrt(_over_components(jnp.add, (size / unit[..., None]) ** 2))


def positive_or_one(scale: Array) -> Array:
    return jnp.where((scale > 0) & (scale < jnp.inf), scale, 1)


def powers(
    displacement: Float[Array, "*rest d"], scale: Float[Array, ""], r: float
) -> Float[Array, "*rest"]:
    """(length / scale)^r, with finite derivatives at zero.

    Powers that would overflow are capped. Callers scale by the distances that carry mass, so the
    cap only meets pairs that carry none.
    """
    largest = float(jnp.finfo(displacement.dtype).max)
    ratio = displacement / scale
    ratio = jnp.where(abs(ratio) < largest**0.25, ratio, largest**0.25)
    squared = jnp.minimum(_over_components(jnp.add, ratio**2), largest ** (1 / max(r, 2)))
    return squared if r == 2 else safe_power(squared, r / 2)


def safe_power(base: Array, exponent: float) -> Array:
    """A power that is zero, with zero derivatives, at zero."""
    safe = positive_or_one(base)
    return jnp.where(base > 0, jnp.sqrt(safe) if exponent == 0.5 else safe**exponent, 0)
