"""Rough clusters of the rows, from which chains start and default priors take their scale."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixot._arrays import matmul
from mixot.bayes._random import choose
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.solver.units import choose_units


def nearest_seeds(
    kernel: Kernel, rows: Rows, count: int | Array, key: PRNGKeyArray | None = None
) -> Int[Array, " n"]:
    """Each row's nearest of `count` seeds: by k-means++, or without a key the farthest rows."""
    rows = rows.normalised()
    units = choose_units(kernel, rows)
    points = kernel.rescaled(units.scale).positions(units.standardise(rows), units.spread)

    def distances(point: Array) -> Float[Array, " n"]:
        return jnp.sum((points - point[:, None]) ** 2, 0)

    def add(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        labels, nearest = carry
        logs = jnp.where(rows.weights > 0, jnp.log(nearest), -jnp.inf)
        seed = logs.argmax() if key is None else choose(jax.random.fold_in(key, number), logs)
        own = distances(points[:, seed])
        closer = (own < nearest) | (number == 0)
        return jnp.where(closer, number.astype(jnp.int32), labels), jnp.where(closer, own, nearest)

    start = jnp.zeros(rows.size, jnp.int32), distances(matmul(points, rows.weights))
    return jax.lax.fori_loop(0, count, add, start)[0]


def rough_atoms(kernel: Kernel, rows: Rows, sets: Float[Array, "m n"]) -> Atom:
    """An atom for each set of weighted rows. An empty set gets one for all the rows."""
    counts, rows = sets.sum(1), rows.normalised()
    units = choose_units(kernel, rows)
    # A little of all the rows keeps a small set from becoming a needle.
    blended = sets + rows.weights * (2 / (2 + counts[:, None])) ** 4
    shares = blended / blended.sum(1, keepdims=True)
    atoms = kernel.rescaled(units.scale).start(units.standardise(rows), shares, counts)
    return kernel.transform(atoms, units.zero, 1 / units.scale)
