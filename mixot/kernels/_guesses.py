"""An atom that roughly fits a set of rows, from which a descent can start."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import even_levels, matmul, weighted_quantile_rows
from mixot._spread import weighted_moments
from mixot.data import LOWER, UPPER, Known, Rows
from mixot.domains import Atom

if TYPE_CHECKING:
    from mixot.kernels._base import Kernel

_ROWS, _SWEEPS, _DRAWS = 40, 4, 32
_STEPS = np.array([0, 0.05, -0.05, 0.2, -0.2, 0.7, -0.7, 2, -2, 6, -6])


def set_moments(
    kernel: "Kernel", rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]
) -> tuple[Array, Float[Array, "m d d"]]:
    """The mean and covariance of each set's `feature`, widened where it would start as a needle."""
    features = kernel.feature(rows.x, rows.known).reshape(rows.size, -1).T
    mean, covariance = weighted_moments(features, weights)
    variances = jnp.diagonal(covariance, axis1=1, axis2=2)
    pooled = matmul(counts, variances) / counts.sum()
    widening = 1e-3 * variances + pooled / (1 + counts[:, None]) ** 2 + 1e-12
    if LOWER in rows.known:
        width = rows.known[UPPER] - rows.known[LOWER]
        _, slope = jax.jvp(lambda x: kernel.feature(x, rows.known), (rows.x,), (width,))
        widening += matmul(weights, jnp.where(jnp.isfinite(slope), slope**2 / 12, 0).ravel())[
            :, None
        ]
    covariance += widening[:, None] * jnp.eye(len(features), dtype=mean.dtype)
    return mean.reshape(-1, *rows.x.shape[1:]), covariance


def by_search(
    kernel: "Kernel", rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]
) -> Atom:
    """A search along each coordinate in turn, for a kernel that says nothing of its parameters.

    It tries small steps, and jumps to the rows' mean and spread in the forms that parameters
    usually take, so the data's units do not matter.
    """
    domain, d = kernel.domain(rows.x.shape[1:]), rows.columns
    # A part with one entry to a column is taken to describe that column.
    column = np.concatenate([np.arange(p.size) * (p.size == d) for p in domain.parts])

    def for_set(weights: Array, count: Array, mean: Array, covariance: Array) -> Atom:
        # A little of the other rows keeps a small set from becoming a needle.
        weights = count * weights + 0.5 * rows.weights
        index = weighted_quantile_rows(weights, even_levels(_ROWS, weights.dtype))
        chosen = rows.take(index, weights[index])

        def improve(free: Array, j: Array) -> tuple[Array, None]:
            own = jnp.asarray(column)[j]
            centre, spread = mean.ravel()[own], jnp.sqrt(covariance[own, own])
            logs = jnp.log(jnp.stack([abs(centre), spread, spread**2]))
            steps = _STEPS.astype(free.dtype)
            near = free[j] + jnp.concatenate([steps, spread * steps[3:9]])
            values = jnp.concatenate([near, centre[None], logs, -logs])
            trials = jnp.where(jnp.arange(len(free)) == j, values[:, None], free)
            scores = kernel.log_densities(
                jax.vmap(domain.atom_at)(trials), chosen.x, chosen.known
            ).mean(1)
            usable = (scores < jnp.inf) & jnp.isfinite(values)
            return trials[jnp.argmax(jnp.where(usable, scores, -jnp.inf))], None

        order = jnp.tile(np.arange(len(column)), _SWEEPS)
        return domain.atom_at(
            jax.lax.scan(improve, jnp.zeros(len(column), weights.dtype), order)[0]
        )

    return jax.vmap(for_set)(weights, counts, *set_moments(kernel, rows, weights, counts))


def synthetic_log_densities(
    kernel: "Kernel", atoms: Atom, x: Array, known: Known
) -> Float[Array, "k n"]:
    """Normal densities with the moments of a simulator's draws."""
    known = {name: known[name] for name in kernel.known_names if name in known}
    keys = jax.random.split(jax.random.key(0), _DRAWS)

    def of_row(x: Array, atom: Atom, known: Known) -> Array:
        draws = jax.vmap(kernel.draw, (0, None, None))(keys, atom, known)
        variance = draws.var(0)
        return -0.5 * jnp.sum((x - draws.mean(0)) ** 2 / variance + jnp.log(variance))

    return jax.vmap(jax.vmap(of_row, (0, None, 0)), (None, 0, None))(x, atoms, known)
