"""Expectations and draws by quadrature, for a kernel that has no closed forms."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import _bumps
from mixot._arrays import eps, frozen, select
from mixot.data import Known
from mixot.domains import Atom

if TYPE_CHECKING:
    from mixot.kernels._base import Kernel

Scalar = Float[Array, ""]
_INTEGER_NODES = 256


def quadrature(kernel: "Kernel", atom: Atom, known: Known) -> tuple[Array, Array]:
    if not kernel.has_quadrature:
        kernel.lacks("a density on the line to integrate")
    if not kernel.discrete:
        z, mass = kernel.line(atom, known).quadrature()
        return kernel.chart().from_line(z), mass
    # Every integer near the mean, or every so many where the probabilities vary slowly.
    mean, variance = frozen(kernel.mean_and_variance(atom, known))
    lowest, highest = frozen(kernel.extent(known))
    first = jnp.maximum(jnp.floor(mean - 9 * jnp.sqrt(variance)), lowest)
    stride = jnp.ceil((mean + 16 * jnp.sqrt(variance) + 1 - first) / _INTEGER_NODES)
    x = first + stride * jnp.arange(_INTEGER_NODES, dtype=mean.dtype)
    logs = jax.vmap(kernel.smooth_log_density, (0, None, None))(
        jnp.minimum(x, highest), atom, known
    )
    mass = jnp.where(x <= highest, jnp.exp(logs), 0)
    return jnp.minimum(x, highest), mass / mass.sum()


def _bumps_at(gaps: Array, bandwidth: Array) -> Float[Array, " m"]:
    return jax.vmap(_bumps.of_point, (0, None))(gaps, bandwidth)


def rkhs_mean(kernel: "Kernel", bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
    if kernel.discrete:
        y, mass = kernel.quadrature(atom, known)
    else:
        # The nodes need cover only where the bump and the density overlap.
        chart, reach = kernel.chart(), 5.2 if x.dtype == jnp.float32 else 6.8
        ends = x + bandwidth * jnp.array([-reach, reach], x.dtype)
        open_ends = jnp.where(ends <= chart.lower, -jnp.inf, jnp.inf).astype(x.dtype)
        inside = (ends > chart.lower) & (ends < chart.upper)
        z, mass = kernel.line(atom, known).quadrature(
            jnp.where(inside, chart.to_line(ends), open_ends)
        )
        y = chart.from_line(z)
    return jnp.sum(mass * _bumps_at(y - x, bandwidth))


def rkhs_product(
    kernel: "Kernel", bandwidth: Array, atom: Atom, other: Atom, known: Known
) -> Scalar:
    def breadth(atom: Atom) -> Scalar:
        y, mass = kernel.quadrature(frozen(atom), known)
        z = y if kernel.discrete else kernel.chart().to_line(y)
        return jnp.sum(mass * abs(z - z[jnp.argmax(mass)]))

    # The wider atom's J is smooth across the narrower one's nodes, which are spaced on the chart.
    narrow, wide = select(breadth(atom) <= breadth(other), (atom, other), (other, atom))
    y, mass = kernel.quadrature(narrow, known)
    return jnp.sum(mass * jax.vmap(lambda y: kernel.rkhs_mean(bandwidth, y, wide, known))(y))


def sample_by_inversion(
    kernel: "Kernel", key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known
) -> Array:
    if not kernel.integrable:
        kernel.lacks("a sampler")
    dtype = jax.tree.leaves(atoms)[0].dtype
    levels = jax.random.uniform(key, labels.shape, dtype)
    levels += eps(levels) / 2

    def atom_of(label: Array) -> Atom:
        return jax.tree.map(lambda leaf: leaf[label], atoms)

    # Rows share their atom's table, unless they have known values or there are more atoms.
    k = len(jax.tree.leaves(atoms)[0])
    tables = bulks = None
    if not known and k <= min(len(labels), 4096):
        tables = jax.vmap(lambda atom: kernel.line(atom, {}).table())(atoms)
        bulks = jax.vmap(lambda atom: kernel.line(atom, {})[1:])(atoms)

    def invert(row: tuple[Array, Array, Known]) -> Scalar:
        label, level, known = row
        line = kernel.line(atom_of(label), known)
        if tables is None or bulks is None:
            return line.refine(jnp.interp(level, *line.table()), level)
        line = line._replace(centre=bulks[0][label], width=bulks[1][label])
        return line.refine(_look_up(level, label, *tables), level)

    z = jax.lax.map(invert, (labels, levels, known), batch_size=256)
    return kernel.chart().from_line(z)


def _look_up(level: Scalar, label: Array, cdf: Array, z: Array) -> Scalar:
    """`jnp.interp` in one row of the tables, without gathering the whole row."""
    index, step = jnp.zeros((), jnp.int32), cdf.shape[1] // 2
    while step:
        index += jnp.where(cdf[label, index + step] < level, step, 0)
        step //= 2
    pair = index + jnp.arange(2)
    return jnp.interp(level, cdf[label, pair], z[label, pair])
