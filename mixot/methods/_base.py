"""What a method supplies to the solver."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import cast, diagonal
from mixot._intake import read_rows, read_truncation
from mixot._taylor import second_order
from mixot.data import Rows
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, conform

# A measure as the solver holds it: the weights, then a row for each coordinate of the atoms.
Table = Float[Array, "1+q k"]


def measure_of(table: Table, domain: Domain) -> MixingMeasure:
    return assemble(table[0], jax.vmap(domain.unflatten, 1)(table[1:]), domain)


class Derivatives(NamedTuple):
    """A loss and its derivatives in the entries of a flattened `Table`.

    `metric` is a diagonal curvature that is never negative. It gives the gradient its units.
    """

    value: Float[Array, ""]
    gradient: Float[Array, " p"]
    hessian: Float[Array, "p p"]
    metric: Float[Array, " p"]


class Method(eqx.Module):
    """A loss between a measure and the data, which adds up over blocks of rows."""

    # The loss is the negative log-likelihood, so EM descends it and needles can fool it.
    is_likelihood: ClassVar[bool] = False
    # Far rows barely move the loss, so the starts should not chase them.
    is_robust: ClassVar[bool] = False
    # `calibrated` has not kept all that the loss needs to know of the data.
    reads_rows: ClassVar[bool] = True
    # The default tolerance in float32 and in float64.
    tolerances: ClassVar[tuple[float, float]] = (2e-6, 1e-7)

    @abc.abstractmethod
    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        """The share of the loss that falls on these rows."""

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        """Check, with `require`, that the method applies."""
        return True

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        """The method with its defaults and statistics taken from the whole data."""
        return self

    def rescaled(self, shift: Array, scale: Array) -> Self:
        """The method for (x - shift) / scale."""
        return self

    def truncated(self, lower: Any, upper: Any) -> Self:
        """The method for rows that are seen only between these ends."""
        raise NotImplementedError(f"{type(self).__name__} cannot take truncation=. Use MLE().")

    def box(self, kernel: Kernel, rows: Rows) -> tuple[Any, Any]:
        """Bounds on the atoms' coordinates, without which the loss may have no minimum."""
        return -jnp.inf, jnp.inf

    def width(self, kernel: Kernel, rows: Rows, k: int) -> int:
        """About how many numbers the loss holds for each row."""
        return rows.width(k)

    def total_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        return self.over_rows(
            lambda b: self.block_loss(kernel, measure, b), kernel, rows, measure.k
        )

    def over_rows(self, function: Callable, kernel: Kernel, rows: Rows, copies: int) -> Any:
        """Add `function` over blocks of rows, when it works on this many atoms and tangents."""
        if not self.reads_rows:
            return function(rows.take(jnp.arange(1), jnp.ones(1, rows.weights.dtype)))
        return rows.sum_over_blocks(function, self.width(kernel, rows, copies))

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        """Differentiate the loss twice. A method that knows its structure can do so faster.

        The compiler drops the Hessian's work where only the gradient is used.
        """

        def on_block(block: Rows) -> tuple[Array, Array, Array]:
            def loss(entries: Array) -> Array:
                measure = measure_of(entries.reshape(table.shape), domain)
                return self.block_loss(kernel, measure, block)

            return second_order(loss, table.ravel())

        value, gradient, hessian = self.over_rows(on_block, kernel, rows, table.size)
        return Derivatives(value, gradient, hessian, abs(diagonal(hessian)))

    def loss(
        self,
        kernel: Kernel,
        measure: MixingMeasure,
        x: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        known: Any = None,
        truncation: tuple[Any, Any] | None = None,
    ) -> Float[Array, ""]:
        """The loss per unit of weight that `fit` minimises. Invalid traced input gives NaN."""
        method, ordered = self, True
        if truncation is not None:
            truncation, ordered = read_truncation(truncation)
            method = self.truncated(*truncation)
        rows, valid = read_rows(x, kernel, weights, known, truncation)
        measure, inside = conform(measure, kernel.domain(rows.x.shape[1:]), "the measure")
        if measure.batch_shape:
            raise ValueError("loss takes one measure. For a batch, use jax.vmap.")
        valid &= ordered & inside & self.validate(kernel, rows, measure.k)
        return _loss(method, kernel, measure, rows, jnp.asarray(valid))


@eqx.filter_jit
def _loss(
    method: Method, kernel: Kernel, measure: MixingMeasure, rows: Rows, valid: Array
) -> Array:
    dtype = jnp.result_type(rows.x, *jax.tree.leaves(measure))
    method, kernel, measure, rows = cast((method, kernel, measure, rows), dtype)
    rows = rows.normalised()
    value = method.calibrated(kernel, rows, measure.k).total_loss(kernel, measure, rows)
    return value * jnp.where(valid, 1, jnp.nan).astype(dtype)


def weighted_terms(
    weights: Float[Array, " k"],
    value: Float[Array, " k"],
    slope: Float[Array, "k q"],
    bend: Float[Array, "k q q"],
) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """The gradient and Hessian of Σ p_j g(θ_j) in a flattened `Table`, from those of g."""
    k, q = slope.shape
    top = jnp.pad(slope, ((0, 0), (1, 0)))[:, None]
    own = jnp.concatenate([slope[..., None], weights[:, None, None] * bend], axis=2)
    own = jnp.concatenate([top, own], axis=1).swapaxes(0, 1)
    hessian = jnp.where(np.eye(k, dtype=bool)[:, None], own[..., None], 0)
    gradient = jnp.concatenate([value, (weights * slope.T).ravel()])
    return gradient, hessian.reshape(k * (1 + q), -1)
