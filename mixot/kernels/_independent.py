# pyright: reportIncompatibleVariableOverride=false
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot._arrays import is_concrete, replaced, safe_divide
from mixot._spread import weighted_moments
from mixot.data import OBSERVED, Known, Rows
from mixot.domains import Atom, Columns
from mixot.kernels._base import Kernel, Scalar, Shape, Symmetry


class Independent(Kernel):
    """Columns of different families, which are independent given the atom.

    Atoms are a dict with each column's own atoms, under its name or its position. A known value
    has a finite entry for each cell, which the columns that do not take it ignore.

    Args:
        kernels: One kernel for each column of x, in their order: a list, or a dict by name.
    """

    kernels: tuple[Kernel, ...]
    names: tuple[Any, ...] = eqx.field(static=True)

    marginalises = masks_freely = True

    def __init__(self, kernels: Sequence[Kernel] | Mapping[str, Kernel]):
        named = dict(kernels if isinstance(kernels, Mapping) else enumerate(kernels))
        if not named or not all(isinstance(kernel, Kernel) for kernel in named.values()):
            raise TypeError(
                "Independent takes a kernel for each column, such as [Normal(), Poisson()]."
            )
        for name, kernel in named.items():
            if kernel.takes_groups:
                raise TypeError("For columns in groups, use Product(Independent(kernels)).")
            if kernel.columns != 1 or kernel.row_shape(1) or "covariates" in kernel.known_names:
                raise ValueError(
                    f"Column {name!r} needs a kernel of one column, not {kernel.name}."
                )
        self.names, self.kernels = tuple(named), tuple(named.values())

    def check_labels(self, labels: list[Any]) -> None:
        if set(labels) == set(self.names) and tuple(labels) != self.names:
            raise ValueError(
                f"The columns of x are {labels}, but the kernel's are {list(self.names)}. "
                "Put them in the same order."
            )

    @property
    def unseen_outcomes(self) -> int:
        return sum(kernel.unseen_outcomes for kernel in self.kernels)

    def _each(self, function: Callable[..., Any], *cells: Any, atoms: tuple = ()) -> list[Any]:
        """`function(kernel, *its cells, *its atoms)` for each column."""

        def own(value: Any, j: int, kernel: Kernel) -> Any:
            if isinstance(value, Rows):
                weights = value.cell_weights[:, j if OBSERVED in value.known else 0]
                return Rows(value.x[:, j], weights, own(value.known, j, kernel))
            if isinstance(value, dict):
                return {n: value[n][..., j] for n in kernel.known_names if n in value}
            return value[..., j] if np.ndim(value) else value

        return [
            function(kernel, *(own(a, j, kernel) for a in cells), *(a[name] for a in atoms))
            for j, (name, kernel) in enumerate(zip(self.names, self.kernels, strict=True))
        ]

    def _named(self, values: list[Any]) -> dict[Any, Any]:
        return dict(zip(self.names, values, strict=True))

    def _all(self, ability: str) -> bool:
        return all(getattr(kernel, ability) for kernel in self.kernels)

    discrete = property(lambda self: self._all("discrete"))  # pyright: ignore
    has_density = property(lambda self: self._all("has_density"))  # pyright: ignore
    collapses = property(lambda self: any(f.collapses for f in self.kernels))  # pyright: ignore
    heavy_tailed = property(lambda self: any(f.heavy_tailed for f in self.kernels))  # pyright: ignore
    has_rkhs = property(lambda self: self._all("has_rkhs"))  # pyright: ignore
    has_draws = property(lambda self: self._all("has_draws"))  # pyright: ignore
    integrable = interpolates = has_quadrature = False  # pyright: ignore

    @property
    def discrete_columns(self) -> tuple[bool, ...]:
        return tuple(kernel.discrete for kernel in self.kernels)

    @property
    def has_em(self) -> bool:
        # Pooling a shared value would have to weigh each atom's missing cells.
        shared = self.domain((self.columns,)).marked("shared").any()
        return self._all("has_em") and not shared

    @property
    def known_names(self) -> tuple[str, ...]:
        return tuple(sorted({name for kernel in self.kernels for name in kernel.known_names}))

    @property
    def columns(self) -> int:
        return len(self.kernels)

    def row_shape(self, columns: int) -> Shape:
        if columns != self.columns:
            raise ValueError(
                f"Independent has {self.columns} kernels, but x has {columns} columns."
            )
        return (columns,)

    def domain(self, shape: Shape) -> Columns:
        return Columns(self._named([kernel.domain(()) for kernel in self.kernels]))

    def sized_for_rows(self, x: Any, known: dict[str, Any]) -> Self:
        kernels = self._each(lambda kernel, *a: kernel.sized_for_rows(*a), x, known)
        return replaced(self, kernels=tuple(kernels))

    def sized_for_atom(self, atom: Atom) -> Self:
        if not isinstance(atom, dict) or set(atom) != set(self.names):
            raise ValueError(f"The kernel's atoms are a dict with the keys {list(self.names)}.")
        kernels = self._each(lambda kernel, a: kernel.sized_for_atom(a), atoms=(atom,))
        return replaced(self, kernels=tuple(kernels))

    def validate(self) -> Any:
        valid = True
        for kernel in self.kernels:
            valid &= kernel.validate()
        return valid

    def _in_cells(self, conditions: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            f"In column {name!r}, {description}": holds[..., None] | (np.arange(self.columns) != j)
            for j, (name, own) in enumerate(self._named(conditions).items())
            for description, holds in own.items()
            # One that holds by default has no axis for the rows.
            if np.ndim(holds) or not (is_concrete(holds) and holds)
        }

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        return self._in_cells(self._each(lambda kernel, *a: kernel.support(*a), x, known))

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        return self._in_cells(self._each(lambda kernel, a: kernel.known_conditions(a), known))

    def _add(self, terms: list[Array], known: Known) -> Array:
        if OBSERVED in known:
            terms = [jnp.where(known[OBSERVED][..., j], term, 0) for j, term in enumerate(terms)]
        return sum(terms[1:], terms[0])

    def _multiply(self, factors: list[Array], known: Known) -> Scalar:
        return jnp.prod(jnp.where(known.get(OBSERVED, True), jnp.stack(factors), 1))

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        terms = self._each(lambda f, x, s, a: f.log_density(x, a, s), x, known, atoms=(atom,))
        return self._add(terms, known)

    def conditionals(self, x: Array, atom: Atom, known: Known) -> tuple[Array, Array, Array]:
        def of_column(kernel: Kernel, x: Array, known: Known, atom: Atom) -> Array:
            return jnp.stack([kernel.log_density(x, atom, known), *kernel.tails(x, atom, known)])

        logs, below, above = jnp.stack(self._each(of_column, x, known, atoms=(atom,)), 1)
        return logs, below, above

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        terms = self._each(
            lambda f, x, s, a: f.smooth_log_density(x, a, s), x, known, atoms=(atom,)
        )
        return self._add(terms, known)

    def feature(self, x: Array, known: Known) -> Array:
        return jnp.stack(self._each(lambda kernel, *a: kernel.feature(*a), x, known), -1)

    @property
    def symmetry(self) -> tuple[Symmetry, ...]:
        return tuple(kernel.symmetry for kernel in self.kernels)  # pyright: ignore

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        return self._named(
            self._each(lambda f, b, s, a: f.transform(a, b, s), shift, scale, atoms=(atoms,))
        )

    def rescaled(self, scale: Array) -> Self:
        return replaced(self, kernels=tuple(self._each(lambda f, s: f.rescaled(s), scale)))

    def cluster_width(self, rows: Rows) -> Array:
        return jnp.stack(self._each(lambda kernel, own: kernel.cluster_width(own), rows))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        keys = iter(jax.random.split(key, self.columns))
        return jnp.stack(self._each(lambda f, s, a: f.draw(next(keys), a, s), known, atoms=(atom,)))

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        keys = iter(jax.random.split(key, self.columns))
        return jnp.stack(
            self._each(lambda f, s, a: f.sample(next(keys), a, labels, s), known, atoms=(atoms,)), 1
        )

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        moments = self._each(lambda f, s, a: f.mean_and_variance(a, s), known, atoms=(atom,))
        mean, variance = map(jnp.stack, zip(*moments, strict=True))
        return mean, variance

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        factors = self._each(lambda f, w, s, a: f.characteristic(w, a, s), w, known, atoms=(atom,))
        return self._multiply(factors, known)

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "m n"]:
        def of_column(kernel: Kernel, own: Rows, ruler: Array) -> Array:
            if kernel.symmetry == "affine":
                return kernel.positions(own, ruler)
            points = kernel.positions(own, jnp.ones_like(ruler))
            variance = jnp.trace(weighted_moments(points, own.weights[None])[1][0])
            return safe_divide(points, jnp.sqrt(variance))

        return jnp.concatenate(self._each(of_column, rows, ruler))

    def _seen(self, rows: Rows, weights: Float[Array, "m n"]) -> Float[Array, "m n d"]:
        return weights[..., None] * rows.known.get(OBSERVED, np.ones(self.columns, bool))

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        def of_column(kernel: Kernel, own: Rows, weights: Array) -> Atom:
            weights += 1e-6 * own.weights
            return kernel.start(own, weights / weights.sum(1, keepdims=True), counts)

        return self._named(self._each(of_column, rows, self._seen(rows, weights)))

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        def of_column(kernel: Kernel, own: Rows, weights: Array, atoms: Atom) -> PyTree:
            return kernel.em_statistics(atoms, own, weights), weights.sum(1)

        return self._named(self._each(of_column, rows, self._seen(rows, weights), atoms=(atoms,)))

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        def of_column(kernel: Kernel, atom: Atom, own: PyTree) -> Atom:
            sums, seen = own
            updated = kernel.em_update(atom, jax.tree.map(lambda a: a / seen, sums))
            return jax.tree.map(lambda new, old: jnp.where(seen > 1e-20, new, old), updated, atom)

        return self._named(self._each(of_column, atoms=(atom, statistics)))

    def coordinate_units(self, atom: Atom) -> Array:
        return jnp.concatenate(self._each(lambda f, a: f.coordinate_units(a), atoms=(atom,)))

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        factors = self._each(lambda kernel, *a: kernel.rkhs_points(*a), bandwidth, x, y, known)
        return self._multiply(factors, known)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        factors = self._each(
            lambda f, b, x, s, a: f.rkhs_mean(b, x, a, s), bandwidth, x, known, atoms=(atom,)
        )
        return self._multiply(factors, known)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        factors = self._each(
            lambda f, b, s, a, c: f.rkhs_product(b, a, c, s), bandwidth, known, atoms=(atom, other)
        )
        return self._multiply(factors, known)
