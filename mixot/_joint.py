"""A mixture with a background, as a plain mixture with one more atom."""
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot._arrays import safe_divide, select
from mixot.background import Background
from mixot.data import LOWER, OBSERVED, UPPER, Known, Rows
from mixot.domains import Atom, Domain, Real, Record
from mixot.kernels._base import Kernel, Scalar, Shape, delegate
from mixot.kernels._masses import LOG_ZERO
from mixot.measure import MixingMeasure, assemble


def joint_domain(domain: Domain) -> Record:
    """The kernel's atom, and a flag that is one where the background takes its place."""
    return Record(atom=domain, background=Real())


def join(measure: MixingMeasure, weight: Array) -> MixingMeasure:
    """The background comes last, with a copy of the first atom that nothing reads."""
    axis, weight = (
        len(measure.batch_shape),
        jnp.broadcast_to(weight, measure.batch_shape)[..., None],
    )
    weights = jnp.concatenate([measure.weights * (1 - weight), weight], axis)
    index = jnp.arange(measure.k + 1) % measure.k
    atoms = jax.tree.map(lambda leaf: jnp.take(leaf, index, axis), measure.atoms)
    flags = jnp.zeros_like(weights).at[..., -1].set(1)
    domain = measure.domain and joint_domain(measure.domain)
    return assemble(weights, {"atom": atoms, "background": flags}, domain)


def separate(joint: MixingMeasure) -> tuple[MixingMeasure, Scalar]:
    """The inverse of `join`, for one measure. If the background has it all, G is arbitrary."""
    assert isinstance(joint.domain, Record)
    own = joint.weights[:-1]
    weights = jnp.where(own.sum() > 0, safe_divide(own, own.sum()), jnp.arange(len(own)) == 0)
    atoms = jax.tree.map(lambda leaf: leaf[:-1], joint.atoms["atom"])
    return assemble(weights, atoms, joint.domain.fields[0][1]), joint.weights[-1]


def _in_both(name: str) -> Any:
    return property(lambda self: getattr(self.kernel, name) and getattr(self.background, name))


class WithBackground(Kernel):
    """The kernel on `joint_domain`."""

    kernel: Kernel
    background: Background

    known_names, known_conditions = delegate("known_names"), delegate("known_conditions")
    discrete, period, feature = map(delegate, ("discrete", "period", "feature"))
    columns, row_shape, cluster_width = map(delegate, ("columns", "row_shape", "cluster_width"))
    has_density, has_em, collapses = map(delegate, ("has_density", "has_em", "collapses"))
    discrete_columns, check_labels = delegate("discrete_columns"), delegate("check_labels")
    has_background = heavy_tailed = True
    has_cdf, marginalises = map(_in_both, ("has_cdf", "marginalises"))
    # A background may have steps, which a summary would blur.
    integrable = has_quadrature = interpolates = False  # pyright: ignore

    @property
    def name(self) -> str:
        return f"{self.kernel.name} with a background"

    @property
    def masks_freely(self) -> bool:
        return self.kernel.masks_freely and self.background.marginalises

    def domain(self, shape: Shape) -> Record:
        return joint_domain(self.kernel.domain(shape))

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        covered = self.background.covers(x) | (x != x)
        if math.prod(self.background._shape) > 1:
            covered = (covered | ~known.get(OBSERVED, np.True_)).all(-1, keepdims=True)
        return {text: holds | covered for text, holds in self.kernel.support(x, known).items()}

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        return self.kernel.rkhs_points(bandwidth, x, y, known)

    def before(self, x: Array) -> Array | None:
        return self.background.before(x)

    def _is_ours(self, x: Array, known: Known) -> Array:
        """Whether the kernel could have produced this row."""
        ours = ~jnp.asarray(self.background.claims(x, known))
        for holds in self.kernel.support(x, known).values():
            ours &= (holds | ~known[OBSERVED] if OBSERVED in known else holds).all()
        return ours

    def _ours(self, rows: Rows) -> tuple[Rows, Array]:
        """The rows, with the others moved to where the kernel is finite and given no weight."""
        ours = jax.vmap(self._is_ours)(rows.x, rows.known)
        x = jax.vmap(jnp.where, (0, 0, None))(ours, rows.x, 0.0 if self.discrete else 0.5)
        return Rows(x, rows.weights * ours, rows.known), ours

    def explicable(self, rows: Rows) -> Float[Array, " n"]:
        return self._ours(rows)[0].weights

    def _either(self, method: str, x: Array, atom: Atom, known: Known, nothing: float) -> Scalar:
        ours = self._is_ours(x, known)
        safe = jnp.where(ours, x, 0.0 if self.discrete else 0.5)
        own = jnp.where(ours, getattr(self.kernel, method)(safe, atom["atom"], known), nothing)
        other = self.background.log_density(x, None, known)
        return jnp.where(atom["background"] > 0, jnp.where(other <= LOG_ZERO, nothing, other), own)

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self._either("log_density", x, atom, known, -jnp.inf)

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self._either("smooth_log_density", x, atom, known, LOG_ZERO)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        if LOWER in known:
            return super().log_densities(atoms, x, known)
        rows, ours = self._ours(Rows(x, jnp.ones(len(x), x.dtype), known))
        own = jnp.where(ours, self.kernel.log_densities(atoms["atom"], rows.x, known), LOG_ZERO)
        other = jax.vmap(self.background.log_density, (0, None, 0))(x, None, known)
        return jnp.where(atoms["background"][:, None] > 0, other, own)

    def _both(self, method: str, atom: Atom, known: Known, *points: Array) -> PyTree:
        own = getattr(self.kernel, method)(*points, atom["atom"], known)
        other = getattr(self.background, method)(*points, None, known)
        return select(atom["background"] > 0, other, own)

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        return self._both("tails", atom, known, x)

    def log_likelihood(self, x: Array, atom: Atom, known: Known) -> Scalar:
        exact = self.smooth_log_density(x, atom, known)
        if LOWER not in known:
            return exact
        wide = (known[LOWER] < known[UPPER]).all()
        lower, upper = jnp.where(wide, known[LOWER], 0), jnp.where(wide, known[UPPER], 1)
        return jnp.where(wide, self.log_mass(lower, upper, atom, known), exact)

    def log_mass(self, lower: Array, upper: Array, atom: Atom, known: Known) -> Scalar:
        return self._both("log_mass", atom, known, lower, upper)

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        first, second = jax.random.split(key)
        own = self.kernel.sample(first, atoms["atom"], labels, known)
        other = self.background.sample(second, None, labels, known).astype(own.dtype)
        return jax.vmap(jnp.where)(atoms["background"][labels] > 0, other, own)

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "m n"]:
        return self.kernel.positions(self._ours(rows)[0].normalised(), ruler)

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        rows, ours = self._ours(rows)
        weights = weights * ours + 1e-9 * rows.weights
        weights /= weights.sum(1, keepdims=True)
        atoms = self.kernel.start(rows.normalised(), weights, counts)
        return {"atom": atoms, "background": jnp.zeros_like(counts)}

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        return self.kernel.em_statistics(atoms["atom"], self._ours(rows)[0], weights)

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        updated = self.kernel.em_update(atom["atom"], statistics)
        return atom | {"atom": select(atom["background"] > 0, atom["atom"], updated)}

    def coordinate_units(self, atom: Atom) -> Array:
        return jnp.append(self.kernel.coordinate_units(atom["atom"]), 1)
