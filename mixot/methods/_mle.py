from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import diagonal, matmul, replaced
from mixot._density import mix
from mixot._taylor import row_bends, row_slopes, second_order
from mixot.data import Known, Rows
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.methods._base import (
    Derivatives,
    Method,
    Table,
    loss_derivatives,
    sum_over_known,
    weighted_terms,
)
from mixot.methods._frame import Frame
from mixot.penalties import Penalty, as_penalties

# Up to this many coordinates, forward mode twice fuses into fewer passes than reverse mode.
_FEW = 6


class MLE(Method):
    """Maximum likelihood. The loss is the mean of -log p_G(x), plus any penalty over n.

    Args:
        penalty: One from `mixot.penalties`, a function of the measure, or a list of these. It
            is subtracted from the total log-likelihood.
    """

    penalty: tuple[Penalty, ...] = eqx.field(default=(), converter=as_penalties)
    frame: Frame | None = eqx.field(default=None, init=False, repr=False)

    is_likelihood = is_default = True
    takes = frozenset({"groups", "truncation", "intervals", "missing", "known"})

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        return None if kernel.has_density else f"{kernel.name} lacks a density"

    @property
    def is_plain_likelihood(self) -> bool:
        return self.truncation is None and not self.penalty

    @property
    def is_penalised(self) -> bool:
        return bool(self.penalty)

    @property
    def admits_needles(self) -> bool:
        return not any(penalty.bounds_variances for penalty in self.penalty)

    def framed(self, frame: Frame) -> Self:
        return replaced(super().framed(frame), frame=frame if self.penalty else None)

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        if (frame := self.frame) is None:
            return self
        rows = rows.pooled()
        unscaled = replaced(rows, x=rows.x * frame.scale)
        if "offset" in rows.known:
            unscaled = replaced(
                unscaled, known=rows.known | {"offset": rows.known["offset"] * frame.scale}
            )
        features = frame.kernel.deviations(unscaled).reshape(rows.size, -1)
        penalty = (p.calibrated(features, rows.cell_weights, frame.count) for p in self.penalty)
        return replaced(self, penalty=tuple(penalty))

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        logs, _ = mix(measure.weights, kernel.log_densities(measure.atoms, rows.x, rows.known))
        loss = -matmul(logs, rows.weights)
        return loss if self.is_plain_likelihood else loss + self._rest(kernel, measure, rows)

    def _rest(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Any:
        """These rows' share of the log of the mass within the truncation, and of the penalty."""

        def log_seen(known: Known) -> Float[Array, ""]:
            assert self.truncation is not None
            over_atoms = jax.vmap(kernel.log_mass, (None, None, 0, None))
            logs = over_atoms(*self.truncation, measure.atoms, known)
            return mix(measure.weights, logs[:, None])[0][0]

        rest = 0.0 if self.truncation is None else sum_over_known(log_seen, kernel, rows)
        return rest + self.penalty_of(measure) * rows.weights.sum()

    def penalty_of(self, measure: MixingMeasure) -> Any:
        """The penalty per unit of weight."""
        if (frame := self.frame) is None:
            return 0.0
        own, _ = frame.restore(measure)
        return sum(penalty(own, frame.live) for penalty in self.penalty) / frame.count

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        """The Hessian from each component's scores, at the cost of one atom's derivatives.

        With p_G = Σ p_j f_j it is the mean of ∇p_G ∇p_Gᵀ / p_G² - ∇²p_G / p_G, and the second
        term couples an atom only to its own weight.
        """
        weights, coordinates = table[0], table[1:].T
        k, q = coordinates.shape

        def on_block(block: Rows) -> tuple[Array, ...]:
            def logs(own: Float[Array, " q"]) -> Float[Array, " n"]:
                atom = jax.tree.map(lambda a: a[None], domain.unflatten(own))
                return kernel.log_densities(atom, block.x, block.known)[0]

            def bend(own: Array, ratio: Array, slope: Array, score: Array) -> Float[Array, "q q"]:
                """The mean of ∇²f / p_G, where ∇²f = f (∇log f ∇log fᵀ + ∇²log f)."""
                if q <= _FEW:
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
        gradient = -gradient
        if not self.is_plain_likelihood:

            def rest(block: Rows) -> tuple[Array, Array, Array]:
                return loss_derivatives(lambda G: self._rest(kernel, G, block), domain, table)

            others = self.over_rows(rest, kernel, rows, table.size)
            value, gradient, hessian = jax.tree.map(jnp.add, (value, gradient, hessian), others)
        metric = jnp.maximum(diagonal(outer), abs(diagonal(hessian)))
        return Derivatives(value, gradient, hessian, metric)
