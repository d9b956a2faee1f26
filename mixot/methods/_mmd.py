import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, diagonal, matmul
from mixot._spread import local_spread
from mixot._taylor import second_order, summed_second_order
from mixot.data import Known, Rows
from mixot.domains import Atom, Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Method, Table, measure_of, weighted_terms
from mixot.rkhs import Gaussian
from mixot.status import require


class MMD(Method):
    """Minimum maximum mean discrepancy, which gross outliers barely move.

    The loss is the survey's Σ p_i p_j K(θ_i, θ_j) - 2 Σ p_j J_n(θ_j): the squared MMD without
    its term in the data alone. With `known`, each row meets its own mixture.

    Args:
        bandwidth: γ in the data's units: one number, or one for each column. The default is √d
            times the width of the clusters in each column, or 2√d times a scale that the kernel
            fixes.
        rkhs: The reproducing kernel.
    """

    bandwidth: Array | None
    rkhs: Gaussian

    is_robust = True

    def __init__(self, bandwidth: ArrayLike | None = None, *, rkhs: Gaussian | None = None):
        self.bandwidth = None if bandwidth is None else as_numbers(bandwidth, "bandwidth")
        if self.bandwidth is not None and self.bandwidth.size == 1:
            self.bandwidth = self.bandwidth.reshape(())
        self.rkhs = Gaussian() if rkhs is None else rkhs
        self._validate_bandwidth()

    def _validate_bandwidth(self) -> Any:
        if self.bandwidth is None:
            return True
        holds = (self.bandwidth > 0) & (self.bandwidth < np.inf)
        return require(holds, "bandwidth must be positive and finite.")

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        if self.bandwidth is not None and self.bandwidth.shape not in ((), (rows.columns,)):
            raise ValueError(
                f"bandwidth has shape {self.bandwidth.shape}, but x has {rows.columns} column(s)."
            )
        return self._validate_bandwidth()

    def _with_bandwidth(self, bandwidth: Array) -> Self:
        return eqx.tree_at(lambda m: m.bandwidth, self, bandwidth, is_leaf=lambda a: a is None)

    def rescaled(self, shift: Array, scale: Array) -> Self:
        return self if self.bandwidth is None else self._with_bandwidth(self.bandwidth / scale)

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        if self.bandwidth is not None:
            return self
        noise = None if "scale" in rows.known else kernel.noise_scale()
        if noise is not None:
            width = 2 * noise
        else:
            columns = rows.x.reshape(rows.size, -1)
            weights = jnp.broadcast_to(rows.cell_weights, columns.shape)
            width = jax.vmap(local_spread, 1)(columns, weights).reshape(rows.x.shape[1:])
            # Counts are at least one apart, however many are tied.
            width = jnp.hypot(width, 1) if kernel.discrete else width
        return self._with_bandwidth(math.sqrt(rows.columns) * width)

    def width(self, kernel: Kernel, rows: Rows, k: int) -> int:
        return super().width(kernel, rows, k) * (32 if kernel.discrete else 1)

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        means = jax.vmap(lambda atom: self._means(kernel, atom, rows))(measure.atoms)
        with_data = matmul(measure.weights, matmul(means, rows.weights))
        return self._between_atoms(kernel, measure, rows) - 2 * with_data

    def _means(self, kernel: Kernel, atom: Atom, rows: Rows) -> Float[Array, " n"]:
        """J at each row."""
        rkhs, bandwidth = self.rkhs, self.bandwidth
        assert bandwidth is not None
        of_row = jax.vmap(lambda x, known: kernel.rkhs_mean(rkhs, bandwidth, x, atom, known))
        return of_row(rows.x, rows.known)

    def _between_atoms(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Array:
        """These rows' share of Σ p_i p_j K(θ_i, θ_j)."""
        rkhs, bandwidth, weights, atoms = self.rkhs, self.bandwidth, measure.weights, measure.atoms
        assert bandwidth is not None

        def given(known: Known) -> Float[Array, ""]:
            def product(atom: Atom, other: Atom) -> Array:
                return kernel.rkhs_product(rkhs, bandwidth, atom, other, known)

            products = jax.vmap(jax.vmap(product, (None, 0)), (0, None))(atoms, atoms)
            return jnp.sum(weights[:, None] * weights * products)

        if rows.known:
            return matmul(jax.vmap(given)(rows.known), rows.weights)
        return given({}) * rows.weights.sum()

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        """Only J meets the rows, and each of its terms involves one atom."""

        def on_block(block: Rows) -> tuple:
            def between_atoms(entries: Array) -> Array:
                measure = measure_of(entries.reshape(table.shape), domain)
                return self._between_atoms(kernel, measure, block)

            def means(own: Float[Array, " q"]) -> Float[Array, " n"]:
                return self._means(kernel, domain.unflatten(own), block)

            sums = jax.vmap(lambda own: summed_second_order(means, own, block.weights), 1)(
                table[1:]
            )
            return second_order(between_atoms, table.ravel()), sums

        own, sums = self.over_rows(on_block, kernel, rows, table.size)
        with_data = matmul(table[0], sums[0]), *weighted_terms(table[0], *sums)
        value, gradient, hessian = (a - 2 * b for a, b in zip(own, with_data, strict=True))
        return Derivatives(value, gradient, hessian, abs(diagonal(hessian)))
