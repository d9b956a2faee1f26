"""A loss on free parameters: all that the solver's steps see."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import eps, matmul, replaced, safe_divide, select
from mixot._density import mix
from mixot.data import LOWER, Rows
from mixot.kernels import Kernel
from mixot.methods._base import Derivatives, Method
from mixot.solver.layout import Parameters
from mixot.solver.space import Space


class Problem(eqx.Module):
    """A calibrated method on standardised rows.

    Attributes:
        count: How many observations the rows stand for.
        ruler: The length, in each column, by which starts measure distances between rows.
        sampled: Whether the rows are a sample of the observations.
    """

    method: Method
    kernel: Kernel
    rows: Rows
    space: Space
    count: Float[Array, ""]
    ruler: Array
    sampled: bool = eqx.field(static=True, default=False)

    def on(self, rows: Rows, sampled: bool = False) -> "Problem":
        return replaced(self, rows=rows, sampled=sampled)

    def in_single_atoms(self) -> "Problem":
        """The problem on observations that each come from one atom, as starts take them to."""
        if self.rows.grouping is None or self.kernel.shares_atom:
            return self
        count = self.count * self.rows.flat().weights.sum()
        return replaced(self, rows=self.rows.pooled(), count=count)

    def tallies(self, rows: Rows) -> Float[Array, " n"]:
        """How many observations each row vouches for. A sampled row vouches only for itself."""
        tallies = self.count * rows.weights
        return jnp.minimum(tallies, 1) if self.sampled else tallies

    @property
    def evidence(self) -> Float[Array, ""]:
        """How many observations the loss rests on."""
        return jnp.minimum(self.count, self.rows.size) if self.sampled else self.count

    @property
    def expects_outliers(self) -> bool:
        return self.method.is_robust or self.kernel.heavy_tailed

    @property
    def positions(self) -> Float[Array, "d n"]:
        return self.kernel.positions(self.rows, self.ruler)

    def rounding(self, value: Float[Array, ""]) -> Float[Array, ""]:
        """The error in a value of the loss."""
        return self.method.roughness * eps(value) * (1 + abs(value))

    def loss(self, parameters: Parameters) -> Float[Array, ""]:
        return self.method.total_loss(self.kernel, self.space.layout.measure(parameters), self.rows)

    @eqx.filter_jit  # Traced once, however many steps use it.
    def derivatives(self, parameters: Parameters) -> Derivatives:
        layout = self.space.layout
        table = layout.table(parameters)
        return layout.pull_back(
            self.method.derivatives(self.kernel, layout.domain, table, self.rows)
        )

    @property
    def has_em(self) -> bool:
        exact = LOWER not in self.rows.known
        return self.method.is_plain_likelihood and exact and self.kernel.has_em

    def em_sums(self, parameters: Parameters) -> tuple[Float[Array, ""], Array, PyTree]:
        """The loss, each atom's mean of f_j / p_G, and the statistics of its M-step."""
        kernel, measure = self.kernel, self.space.layout.measure(parameters)

        def on_block(block: Rows) -> tuple:
            logs = kernel.log_densities(measure.atoms, block.x, block.known)
            log_density, ratios = mix(measure.weights, logs)
            # Responsibilities without the atom's weight, so that a dying atom keeps its digits.
            statistics = kernel.em_statistics(measure.atoms, block, ratios * block.weights)
            return -matmul(log_density, block.weights), matmul(ratios, block.weights), statistics

        return self.method.over_rows(on_block, kernel, self.rows, measure.k)

    def em_update(self, parameters: Parameters, mass: Array, statistics: PyTree) -> Parameters:
        kernel, measure = self.kernel, self.space.layout.measure(parameters)

        def update(atom: Array, mass: Array, statistics: tuple) -> Array:
            # The derivative divides by the square of the mass.
            holds = mass > 1e-15
            means = jax.tree.map(lambda s: safe_divide(s, jnp.where(holds, mass, 0)), statistics)
            return select(holds, kernel.em_update(atom, means), atom)

        # An atom that is not live stays put. It would collapse onto an outlier, and overflow.
        usable = jnp.where(self.space.upper[: measure.k] > 0, mass, 0)
        atoms = jax.vmap(update)(measure.atoms, usable, statistics)
        rows = kernel.em_rows(statistics)
        heft = None if rows is None else measure.weights * rows
        return self.space.nearest(measure.weights * mass, atoms, heft)
