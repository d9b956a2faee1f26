import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import matmul
from mixot._density import density_ratio, log_mixture
from mixot.data import Known, Rows
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Method, Table, measure_of, second_order


class MLE(Method):
    """Maximum likelihood. The loss is the mean of -log p_G(x)."""

    truncation: tuple[Array, Array] | None = eqx.field(default=None, kw_only=True)

    is_likelihood = True

    def truncated(self, lower: Any, upper: Any) -> Self:
        return dataclasses.replace(self, truncation=(lower, upper))

    def rescaled(self, shift: Array, scale: Array) -> Self:
        if self.truncation is None:
            return self
        return self.truncated(*((end - shift) / scale for end in self.truncation))

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        logs = log_mixture(measure.weights, kernel.log_densities(measure.atoms, rows.x, rows.known))
        if self.truncation is not None:
            seen = jax.vmap(self._seen, (None, None, 0), axis_size=rows.size)
            logs -= jnp.log(seen(kernel, measure, rows.known))
        return -jnp.sum(rows.weights * logs)

    def _seen(self, kernel: Kernel, measure: MixingMeasure, known: Known) -> Float[Array, ""]:
        """The mixture's mass between the ends of the truncation, both included."""
        assert self.truncation is not None
        lower, upper = self.truncation
        if kernel.discrete:
            lower = jnp.ceil(lower) - 1
        under, over_lower = kernel.extended_tails(measure.atoms, lower, known)
        under_upper, over = kernel.extended_tails(measure.atoms, upper, known)
        mass = jnp.where(under < 0.5, under_upper - under, over_lower - over)
        return matmul(measure.weights, mass)

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        """The Hessian from each component's scores, at the cost of one atom's derivatives.

        With p_G = Σ p_j f_j it is the mean of ∇p_G ∇p_Gᵀ / p_G² - ∇²p_G / p_G, and the second
        term couples an atom only to its own weight.
        """
        if self.truncation is not None:
            return super().derivatives(kernel, domain, table, rows)
        weights, coordinates = table[0], table[1:].T
        k, q = coordinates.shape

        def on_block(block: Rows) -> tuple[Array, ...]:
            atoms = measure_of(table, domain).atoms
            log_density = log_mixture(weights, kernel.log_densities(atoms, block.x, block.known))

            def ratio(own: Float[Array, " q"]) -> Float[Array, " n"]:
                atom = jax.tree.map(lambda a: a[None], domain.unflatten(own))
                return density_ratio(
                    kernel.log_densities(atom, block.x, block.known)[0], log_density
                )

            def of_atom(own: Float[Array, " q"]) -> tuple[Array, ...]:
                ratios, push = jax.linearize(ratio, own)
                slopes = jax.vmap(push)(jnp.eye(q, dtype=own.dtype))
                sums = second_order(lambda own: jnp.sum(block.weights * ratio(own)), own)
                return ratios, slopes, *sums

            ratios, slopes, *sums = jax.vmap(of_atom)(coordinates)
            slopes = slopes.swapaxes(0, 1) * weights[:, None]
            scores = jnp.concatenate([ratios, slopes.reshape(q * k, -1)])
            outer = matmul(scores * block.weights, scores.T)
            return -jnp.sum(block.weights * log_density), outer, *sums

        value, outer, mass, slope, bend = self.over_rows(on_block, kernel, rows, table.size)
        gradient = -jnp.concatenate([mass, (weights * slope.T).ravel()])
        own = jnp.block(
            [
                [jnp.zeros((k, 1, 1), table.dtype), slope[:, None]],
                [slope[..., None], weights[:, None, None] * bend],
            ]
        )
        same_atom = jnp.eye(k, dtype=bool)[:, None]
        hessian = outer - jnp.where(same_atom, own.swapaxes(0, 1)[..., None], 0).reshape(
            outer.shape
        )
        return Derivatives(
            value, gradient, hessian, jnp.maximum(jnp.diag(outer), abs(jnp.diag(hessian)))
        )
