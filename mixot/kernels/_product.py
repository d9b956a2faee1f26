"""Kernels of whole groups, built on a kernel of single rows."""
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot._arrays import matmul, replaced, safe_divide
from mixot._grouping import Grouping
from mixot.data import GROUPING, Known, Rows, laid_out, ungrouped
from mixot.domains import Atom
from mixot.kernels._base import Kernel, Scalar, delegate
from mixot.kernels._sufficient import condense


class GroupKernel(Kernel):
    """What any model of groups shares with the kernel of their rows: all that concerns a row.

    Rows that carry no grouping are taken for groups of one.
    """

    kernel: Kernel

    takes_groups = True
    has_cdf = integrable = has_quadrature = has_conditionals = has_rkhs = False  # pyright: ignore
    known_names, known_conditions = delegate("known_names"), delegate("known_conditions")
    discrete, discrete_columns = delegate("discrete"), delegate("discrete_columns")
    marginalises, masks_freely = delegate("marginalises"), delegate("masks_freely")
    heavy_tailed, collapses, period = map(delegate, ("heavy_tailed", "collapses", "period"))
    columns, row_shape, check_labels = map(delegate, ("columns", "row_shape", "check_labels"))
    extent, support, validate = map(delegate, ("extent", "support", "validate"))
    feature, symmetry, noise_scale = map(delegate, ("feature", "symmetry", "noise_scale"))
    deviations, unseen_outcomes = delegate("deviations"), delegate("unseen_outcomes")

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel) or self.kernel.takes_groups:
            raise TypeError(
                f"The rows' kernel must be an instance such as Normal(), not {self.kernel!r}."
            )

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.kernel.name})"

    def arranged(self, rows: Rows, labels: Any, count: int) -> tuple[Rows, Grouping, Any]:
        """For rows weighted by their repeats: those to lay out, the layout, and its validity."""
        return *laid_out(rows, labels, count), True

    def sized_for_rows(self, x: Any, known: dict[str, Any]) -> Self:
        return replaced(self, kernel=self.kernel.sized_for_rows(x, ungrouped(known)))

    def check_design(self, rows: Rows) -> None:
        if self.kernel.overrides("check_design"):
            self.kernel.check_design(rows.pooled())

    def rescaled(self, scale: Array) -> Self:
        return replaced(self, kernel=self.kernel.rescaled(scale))

    def centred(self, rows: Rows, constrained: frozenset[tuple]) -> Self:
        return replaced(self, kernel=self.kernel.centred(rows.pooled(), constrained))


class Product(GroupKernel):
    """Groups whose rows are independent draws from one atom: Π f(x_j | θ).

    `x` is `Groups`, or an array of shape `(m, N)` or `(m, N, d)` in which a row of NaN is no row.
    `known=` has a value for each row. The unit of `weights=`, of n and of every result is the
    group. Atoms are those of `kernel`.
    """

    domain, columns_of, transform = map(delegate, ("domain", "columns_of", "transform"))
    has_density, has_em, recentre = map(delegate, ("has_density", "has_em", "recentre"))
    coordinate_units = delegate("coordinate_units")
    shares_atom = True

    def sized_for_atom(self, atom: Atom) -> Self:
        return replaced(self, kernel=self.kernel.sized_for_atom(atom))

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self.kernel.log_density(x, atom, known)

    def log_likelihood(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self.kernel.log_likelihood(x, atom, known)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k m"]:
        logs = self.kernel.log_densities(atoms, x, ungrouped(known))
        return known[GROUPING].total(logs) if GROUPING in known else logs

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        labels = known[GROUPING].each(labels) if GROUPING in known else labels
        return self.kernel.sample(key, atoms, labels, ungrouped(known))

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "p m"]:
        """Each group's mean, and its spread if atoms can differ in theirs."""
        mean, variance = _grouping(rows).moments(self.kernel.positions(rows.pooled(), ruler))
        return jnp.concatenate([mean, jnp.sqrt(variance)]) if self.collapses else mean

    def explicable(self, rows: Rows) -> Float[Array, " m"]:
        """Short groups stray furthest by chance, so they seed less often."""
        sizes = _grouping(rows).sizes
        return rows.weights * sizes / (sizes + matmul(sizes, rows.weights))

    def start(self, rows: Rows, weights: Float[Array, "s m"], counts: Float[Array, " s"]) -> Atom:
        weights = _grouping(rows).spread(weights)
        sizes = weights.sum(1)
        return self.kernel.start(rows.pooled(), safe_divide(weights.T, sizes).T, counts * sizes)

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k m"]) -> PyTree:
        weights = _grouping(rows).spread(weights)
        return self.kernel.em_statistics(atoms, rows.flat(), weights), weights.sum(1)

    def em_rows(self, statistics: PyTree) -> Float[Array, " k"]:
        return statistics[1]

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        sums, size = statistics
        return self.kernel.em_update(atom, jax.tree.map(lambda s: safe_divide(s, size), sums))

    def condensed(self, rows: Rows) -> Rows | None:
        sufficient = self.kernel.sufficient
        return None if sufficient is None else condense(rows, sufficient)


def _grouping(rows: Rows) -> Grouping:
    return rows.known[GROUPING]
