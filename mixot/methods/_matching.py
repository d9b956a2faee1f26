"""Losses that compare G φ = Σ p_j φ(θ_j) with estimates from the data, for some functions φ."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import diagonal, matmul, replaced
from mixot._taylor import row_slopes, summed_second_order
from mixot.data import Rows
from mixot.domains import Atom, Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Method, Table, weighted_terms

Scalar = Float[Array, ""]
Expected = Float[Array, " m"]


class Matching(Method):
    """The survey's minimum Φ-distance. The data enter once, so no step reads the rows.

    Attributes:
        targets: The data's `statistics`.
        smooth: Whether a supremum is replaced by its `discrepancy`, to guide a descent.
    """

    targets: PyTree = eqx.field(default=None, init=False, repr=False)
    smooth: bool = eqx.field(default=False, init=False, repr=False, static=True)

    reads_rows = False
    takes = frozenset()

    @abc.abstractmethod
    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        """The method with its functions φ chosen. A sample of the rows is enough for that."""

    @abc.abstractmethod
    def statistics(self, kernel: Kernel, rows: Rows) -> PyTree:
        """Weighted sums over the rows."""

    @abc.abstractmethod
    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        """φ(θ)."""

    @abc.abstractmethod
    def discrepancy(self, expected: Expected) -> Scalar:
        """A smooth loss between G φ and the targets."""

    def gaps(self, expected: Expected) -> Float[Array, " r"]:
        """For a supremum, the signed differences of which the loss is the largest."""
        raise NotImplementedError

    @property
    def streams(self) -> bool:
        """Whether a design from a sample, with the statistics of all rows, is the same method."""
        return True

    def aimed(self, targets: PyTree) -> Self:
        return replaced(self, targets=targets)

    def smoothed(self) -> Self:
        return replaced(self, smooth=True)

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        method = self.designed(kernel, rows, k)
        return method.aimed(method.statistics(kernel, rows))

    def expected(self, kernel: Kernel, measure: MixingMeasure) -> Expected:
        return matmul(measure.weights, jax.vmap(lambda a: self.features(kernel, a))(measure.atoms))

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Scalar:
        expected = self.expected(kernel, measure)
        return self.gaps(expected).max() if self.is_supremum else self.discrepancy(expected)

    def jacobian(
        self, kernel: Kernel, domain: Domain, table: Table
    ) -> tuple[Expected, Float[Array, "p m"]]:
        """G φ and its derivatives in a flattened `Table`, each from one atom alone."""

        def of_atom(own: Array) -> tuple[Array, Array]:
            return row_slopes(lambda own: self.features(kernel, domain.unflatten(own)), own)

        values, slopes = jax.vmap(of_atom, 1, (0, 1))(table[1:])
        slopes = (table[0][:, None] * slopes).reshape(-1, values.shape[1])
        return matmul(table[0], values), jnp.concatenate([values, slopes])

    def curvature(
        self, kernel: Kernel, domain: Domain, table: Table, pull: Expected
    ) -> Float[Array, "p p"]:
        """The Hessian of pull · G φ."""

        def of_atom(own: Array) -> tuple[Array, Array, Array]:
            return summed_second_order(
                lambda a: self.features(kernel, domain.unflatten(a)), own, pull
            )

        return weighted_terms(table[0], *jax.vmap(of_atom, 1)(table[1:]))[1]

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        expected, jacobian = self.jacobian(kernel, domain, table)
        (value, pull), push = jax.linearize(jax.value_and_grad(self.discrepancy), expected)
        # Weights only trade against each other, so what their features share is no curvature.
        k = table.shape[1]
        jacobian = jnp.concatenate([jacobian[:k] - expected, jacobian[k:]])
        outer = matmul(jax.vmap(push)(jacobian)[1], jacobian.T)
        hessian = outer + self.curvature(kernel, domain, table, pull)
        metric = jnp.maximum(diagonal(outer), abs(diagonal(hessian)))
        return Derivatives(value, matmul(jacobian, pull), hessian, metric)
