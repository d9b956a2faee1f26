import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import as_numbers, diagonal, is_concrete, matmul, replaced
from mixot._taylor import summed_second_order
from mixot.data import SEEDS, Known, Rows
from mixot.domains import Atom, Domain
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
from mixot.rkhs import Gaussian, ReproducingKernel
from mixot.status import require_positive

Scalar = Float[Array, ""]


class MMD(Method):
    """Minimum maximum mean discrepancy, which gross outliers barely move.

    The loss is the survey's Σ p_i p_j K(θ_i, θ_j) - 2 Σ p_j J_n(θ_j): the squared MMD without
    its term in the data alone. With `known`, each row meets its own mixture. For a
    kernel that can only be simulated, each row has a few fixed draws from every atom.

    Args:
        bandwidth: γ in the data's units: one number, or one for each column. The default is √d
            times the width of the clusters in each column, or 2√d times a scale that the kernel
            fixes.
        rkhs: The reproducing kernel, from `mixot.rkhs`. The default is Gaussian.
    """

    bandwidth: Array | None
    rkhs: ReproducingKernel

    is_robust = is_default = True
    total_tolerance = 1e-5

    def __init__(
        self, bandwidth: ArrayLike | None = None, *, rkhs: ReproducingKernel | None = None
    ):
        self.bandwidth = None if bandwidth is None else as_numbers(bandwidth, "bandwidth")
        if self.bandwidth is not None and self.bandwidth.size == 1:
            self.bandwidth = self.bandwidth.reshape(())
        self.rkhs = Gaussian() if rkhs is None else rkhs
        if not isinstance(self.rkhs, ReproducingKernel):
            raise TypeError(f"rkhs must be one such as rkhs.Laplace(), not {rkhs!r}.")
        self._validate_bandwidth()

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        if kernel.has_rkhs or kernel.has_draws:
            return None
        return f"{kernel.name} lacks a density on the line, and draws that move smoothly"

    def _validate_bandwidth(self) -> Any:
        if self.bandwidth is None:
            return True
        return require_positive(self.bandwidth, "bandwidth")

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        if self.bandwidth is not None and self.bandwidth.shape not in ((), (rows.columns,)):
            raise ValueError(
                f"bandwidth has shape {self.bandwidth.shape}, but x has {rows.columns} column(s)."
            )
        if not kernel.has_rkhs and is_concrete(kernel, rows):
            _require_moving_draws(kernel, rows)
        return self._validate_bandwidth()

    def seeded(self, kernel: Kernel, rows: Rows, key: PRNGKeyArray | None) -> Rows:
        if kernel.has_rkhs:
            return rows
        # A few rows need more draws each, to keep their noise below the data's own.
        draws = 2 * min(max(2048 // rows.size, 8), 32)
        key = jax.random.key(0) if key is None else jax.random.fold_in(key, 1)
        seeds = jax.random.bits(key, (rows.size, draws, 2), jnp.uint32)
        return Rows(rows.x, rows.weights, rows.known | {SEEDS: seeds})

    def framed(self, frame: Frame) -> Self:
        if self.bandwidth is None:
            return self
        return replaced(self, bandwidth=self.bandwidth / frame.scale)

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        if self.bandwidth is not None:
            return self
        return replaced(self, bandwidth=math.sqrt(rows.columns) * kernel.cluster_width(rows))

    def width(self, kernel: Kernel, rows: Rows, k: int) -> int:
        closed = kernel.overrides("rkhs_mean") and not (kernel.discrete or kernel.heavy_tailed)
        return super().width(kernel, rows, k) * self.rkhs.terms * (1 if closed else 32)

    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Scalar:
        means = jax.vmap(lambda atom: self.means(kernel, atom, rows))(measure.atoms)
        with_data = matmul(measure.weights, matmul(means, rows.weights))
        return self._between_atoms(kernel, measure, rows) - 2 * with_data

    def _mixed(self, expectation: Callable[..., Scalar], *arguments: Any) -> Scalar:
        assert self.bandwidth is not None
        return self.rkhs.mix(lambda width: expectation(width, *arguments), self.bandwidth)

    def _between_draws(self, kernel: Kernel, first: Array, second: Array, known: Known) -> Scalar:
        def ker(x: Array, y: Array) -> Scalar:
            return self._mixed(kernel.rkhs_points, x, y, known)

        return jax.vmap(jax.vmap(ker, (None, 0)), (0, None))(first, second).mean()

    def means(self, kernel: Kernel, atom: Atom, rows: Rows) -> Float[Array, " n"]:
        """J at each row."""

        def of_row(x: Array, known: Known) -> Scalar:
            if SEEDS in known:
                return self._between_draws(kernel, x[None], _draws(kernel, atom, known), known)
            return self._mixed(kernel.rkhs_mean, x, atom, known)

        return jax.vmap(of_row)(rows.x, rows.known)

    def products(self, kernel: Kernel, atoms: Atom, known: Known) -> Float[Array, "k k"]:
        """K for each pair of atoms."""

        def product(atom: Atom, other: Atom) -> Scalar:
            if SEEDS not in known:
                return self._mixed(kernel.rkhs_product, atom, other, known)
            # Opposite halves of the draws, which are independent even for the same atom.
            first, second = (jnp.split(_draws(kernel, a, known), 2) for a in (atom, other))
            return self._between_draws(kernel, first[0], second[1], known)

        return jax.vmap(jax.vmap(product, (None, 0)), (0, None))(atoms, atoms)

    def _between_atoms(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Array:
        """These rows' share of Σ p_i p_j K(θ_i, θ_j)."""

        def given(known: Known) -> Scalar:
            weights = measure.weights
            return jnp.sum(weights[:, None] * weights * self.products(kernel, measure.atoms, known))

        return sum_over_known(given, kernel, rows)

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        """Only J meets the rows, and each of its terms involves one atom."""

        def on_block(block: Rows) -> tuple:
            def means(own: Float[Array, " q"]) -> Float[Array, " n"]:
                return self.means(kernel, domain.unflatten(own), block)

            sums = jax.vmap(lambda own: summed_second_order(means, own, block.weights), 1)(
                table[1:]
            )
            return loss_derivatives(
                lambda G: self._between_atoms(kernel, G, block), domain, table
            ), sums

        own, sums = self.over_rows(on_block, kernel, rows, table.size)
        with_data = matmul(table[0], sums[0]), *weighted_terms(table[0], *sums)
        value, gradient, hessian = (a - 2 * b for a, b in zip(own, with_data, strict=True))
        return Derivatives(value, gradient, hessian, abs(diagonal(hessian)))


def _draws(kernel: Kernel, atom: Atom, known: Known) -> Array:
    """A row's own draws. They never change, so the loss is an ordinary function of the atom."""
    keys = jax.random.wrap_key_data(known[SEEDS], impl="threefry2x32")
    return jax.vmap(kernel.draw, (0, None, None))(keys, atom, known)


def _require_moving_draws(kernel: Kernel, rows: Rows) -> None:
    """A parameter with no derivative would stay where it started, and seem to have converged."""
    domain, dtype = kernel.domain(rows.x.shape[1:]), rows.x.dtype
    known = rows.take(np.argmax(rows.weights), rows.weights).known  # pyright: ignore
    known[SEEDS] = np.arange(128, dtype=np.uint32).reshape(-1, 2)  # pyright: ignore

    def draws(free: Array) -> Array:
        return _draws(kernel, domain.atom_at(free), known).ravel()

    free = np.linspace(0.1, 0.9, len(domain.marked("shared")), dtype=dtype)
    with jax.ensure_compile_time_eval():
        still = np.asarray(jax.jit(jax.jacfwd(draws))(free) == 0).all(0)
    if still.any():
        raise ValueError(
            f"The draws of {kernel.name} have no derivative in coordinate {np.argmax(still)} of "
            "an atom, so MMD cannot move it. Write them as a smooth function of the atom and noise."
        )
