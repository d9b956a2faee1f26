import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import diagonal, matmul
from mixot._density import mix
from mixot._taylor import FEW, row_bends, row_slopes, second_order
from mixot.data import Known, Rows
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Method, Table, weighted_terms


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
        logs, _ = mix(measure.weights, kernel.log_densities(measure.atoms, rows.x, rows.known))
        if self.truncation is not None:
            seen = jax.vmap(self._log_seen, (None, None, 0), axis_size=rows.size)
            logs -= seen(kernel, measure, rows.known)
        return -matmul(logs, rows.weights)

    def _log_seen(self, kernel: Kernel, measure: MixingMeasure, known: Known) -> Float[Array, ""]:
        """The log of the mixture's mass between the ends of the truncation, both included."""
        assert self.truncation is not None
        lower, upper = self.truncation
        if kernel.discrete:
            lower = jnp.ceil(lower) - 1
        under, over_lower = kernel.extended_tails(measure.atoms, lower, known, log=True)
        under_upper, over = kernel.extended_tails(measure.atoms, upper, known, log=True)
        # A difference of whichever tails are smaller.
        left = under < over
        outer, inner = jnp.where(left, under_upper, over_lower), jnp.where(left, under, over)
        logs = outer + jnp.log(-jnp.expm1(jnp.clip(inner - outer, -80, -1e-12)))
        return mix(measure.weights, logs[:, None])[0][0]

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
            def logs(own: Float[Array, " q"]) -> Float[Array, " n"]:
                atom = jax.tree.map(lambda a: a[None], domain.unflatten(own))
                return kernel.log_densities(atom, block.x, block.known)[0]

            def bend(own: Array, ratio: Array, slope: Array, score: Array) -> Float[Array, "q q"]:
                """The mean of ∇²f / p_G, where ∇²f = f (∇log f ∇log fᵀ + ∇²log f)."""
                if q <= FEW:
                    terms = slope[:, None] * score + ratio * row_bends(logs, own)
                    # Far from a narrow atom the bend overflows, where the density is long gone.
                    terms = jnp.where(ratio > 0, terms, 0)
                    # Row by row: XLA would share one product among threads, at a loss.
                    return jnp.stack([matmul(row, block.weights) for row in terms])
                *_, own_bend = second_order(lambda a: matmul(logs(a), ratio * block.weights), own)
                return matmul(slope * block.weights, score.T) + own_bend

            values, scores = jax.vmap(lambda own: row_slopes(logs, own))(coordinates)
            log_density, ratios = mix(weights, values)
            slopes = ratios[:, None] * scores
            first = jnp.concatenate([ratios, slopes.swapaxes(0, 1).reshape(q * k, -1)])
            return (
                -matmul(log_density, block.weights),
                matmul(ratios, block.weights),
                matmul(slopes, block.weights),
                jax.vmap(bend)(coordinates, ratios, slopes, scores),
                matmul(first * block.weights, first.T),
            )

        value, *sums, outer = self.over_rows(on_block, kernel, rows, table.size)
        gradient, hessian = weighted_terms(weights, *sums)
        factor = jnp.concatenate([jnp.ones_like(weights), jnp.tile(weights, q)])
        outer *= factor * factor[:, None]
        hessian = outer - hessian
        metric = jnp.maximum(diagonal(outer), abs(diagonal(hessian)))
        return Derivatives(value, -gradient, hessian, metric)
