"""What a method supplies to the solver."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import cast, diagonal, matmul, replaced
from mixot._intake import read_rows, read_truncation
from mixot._taylor import second_order
from mixot.data import LOWER, OBSERVED, SEEDS, Intervals, Known, Rows
from mixot.domains import Atom, Domain
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, conform
from mixot.methods._frame import Frame

# A measure as the solver holds it: the weights, then a row for each coordinate of the atoms.
Table = Float[Array, "1+q k"]

_EXTRAS = {
    "groups": "groups of rows",
    "truncation": "truncation=",
    "intervals": "Intervals",
    "missing": "missing cells",
    "known": "known values, which give each row a law of its own",
}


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

    # Only rows between these ends could be seen.
    truncation: tuple[Array, Array] | None = eqx.field(default=None, init=False, repr=False)
    # A few rows far from all others may have an atom, as they should when k is being chosen.
    keeps_strays: bool = eqx.field(default=False, init=False, repr=False, static=True)

    # The loss is the negative log-likelihood, perhaps with a penalty.
    is_likelihood: ClassVar[bool] = False
    # Far rows barely move the loss, so the starts should not chase them.
    is_robust: ClassVar[bool] = False
    # `calibrated` has not kept all that the loss needs to know of the data.
    reads_rows: ClassVar[bool] = True
    # The solver may change the data's units.
    standardises: ClassVar[bool] = True
    # What it can take besides plain rows, of the names in `_EXTRAS`.
    takes: ClassVar[frozenset[str]] = frozenset({"known", "missing"})
    # An error may suggest it, as it needs no arguments.
    is_default: ClassVar[bool] = False
    # The error of the loss, in units of the rounding of one sum.
    roughness: ClassVar[float] = 1.0
    # The default tolerance in float32 and in float64.
    tolerances: ClassVar[tuple[float, float]] = (2e-6, 1e-7)
    # In float64 the tolerance is also at most this over n. A singular loss is so flat that a
    # gradient of 1e-7 can leave whole nats to gain.
    total_tolerance: ClassVar[float] = 1e-2

    @abc.abstractmethod
    def block_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        """The share of the loss that falls on these rows."""

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        """What the kernel lacks for this method, if anything."""
        return None

    def hindrance(self, kernel: Kernel, rows: Rows) -> str | None:
        """Why the method cannot fit this kernel to these rows, if it cannot."""
        present = {
            "groups": kernel.takes_groups,
            "truncation": self.truncation is not None,
            "intervals": LOWER in rows.known,
            "missing": OBSERVED in rows.known,
            "known": any(name in rows.known for name in kernel.known_names),
        }
        for extra, description in _EXTRAS.items():
            if present[extra] and extra not in self.takes:
                return f"it cannot take {description}"
        if (present["truncation"] or present["intervals"]) and not kernel.has_cdf:
            return f"{kernel.name} lacks a cdf, which truncation= and Intervals need"
        return self.obstacle(kernel, rows)

    def require_pair(self, kernel: Kernel, rows: Rows) -> None:
        if (hindrance := self.hindrance(kernel, rows)) is None:
            return
        others = (other.truncated(self.truncation) for other in default_methods())
        names = [f"{type(m).__name__}()" for m in others if m.hindrance(kernel, rows) is None]
        listed = " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
        remedy = f"Use {listed}." if names else "No other method does either."
        raise NotImplementedError(f"{type(self).__name__} does not apply: {hindrance}. {remedy}")

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        """Check, with `require`, the method's own parameters and its needs of the data."""
        return True

    def seeded(self, kernel: Kernel, rows: Rows, key: PRNGKeyArray | None) -> Rows:
        """The rows, with whatever random numbers the loss needs."""
        return rows

    def truncated(self, window: tuple[Any, Any] | None) -> Self:
        return replaced(self, truncation=window)

    def framed(self, frame: Frame) -> Self:
        """The method in the solver's units."""
        if self.truncation is None:
            return self
        lower, upper = ((end - frame.shift) / frame.scale for end in self.truncation)
        return self.truncated((lower, upper))

    def calibrated(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        """The method with its defaults and statistics taken from the whole data."""
        return self

    def coarse(self) -> Self:
        """The method for a summary of the rows."""
        return self

    def shortened(self, rows: Rows, k: int) -> Rows | None:
        """Shorter groups on which to search, if there are any that would save time."""
        return None

    def first_start(self, kernel: Kernel, k: int) -> tuple[Array, Atom] | None:
        """The weights and atoms of a direct estimate, if it has one."""
        return None

    @property
    def unit(self) -> Array | float:
        """The reported loss over the one that the solver sees, which is of order one."""
        return 1.0

    @property
    def is_supremum(self) -> bool:
        """Whether the loss is the largest of some gaps, and so has corners."""
        return False

    @property
    def is_plain_likelihood(self) -> bool:
        """Whether the loss is the mean of -log p_G and no more, so that EM descends it."""
        return False

    @property
    def is_penalised(self) -> bool:
        return False

    @property
    def admits_needles(self) -> bool:
        """Whether an atom that shrinks onto a few rows can lower the loss without bound."""
        return False

    def box(self, kernel: Kernel, rows: Rows) -> tuple[Any, Any]:
        """Bounds on the atoms' coordinates, without which the loss may have no minimum."""
        return -jnp.inf, jnp.inf

    def width(self, kernel: Kernel, rows: Rows, k: int) -> int:
        """About how many numbers the loss holds for each row."""
        return rows.width(k, kernel.masks_freely)

    def total_loss(self, kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Float[Array, ""]:
        return self.over_rows(
            lambda b: self.block_loss(kernel, measure, b), kernel, rows, measure.k
        )

    def penalty_of(self, measure: MixingMeasure) -> Any:
        """The part of the loss that is a penalty."""
        return 0.0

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
            return loss_derivatives(lambda G: self.block_loss(kernel, G, block), domain, table)

        value, gradient, hessian = self.over_rows(on_block, kernel, rows, table.size)
        return Derivatives(value, gradient, hessian, abs(diagonal(hessian)))

    def loss(
        self,
        kernel: Kernel,
        measure: MixingMeasure,
        x: ArrayLike | Intervals,
        *,
        weights: ArrayLike | None = None,
        known: Any = None,
        truncation: tuple[Any, Any] | None = None,
        key: PRNGKeyArray | None = None,
        n: ArrayLike | None = None,
    ) -> Float[Array, ""]:
        """The loss per unit of weight that `fit` minimises. Invalid traced input gives NaN.

        Args:
            key: Seeds a simulator's draws.
            n: The size of the data of which x is a minibatch, over which a penalty is spread.
        """
        window, ordered = read_truncation(truncation)
        method = self.truncated(window)
        if not isinstance(measure, MixingMeasure) or measure.batch_shape:
            raise ValueError("loss takes one MixingMeasure. For a batch, use jax.vmap.")
        kernel = kernel.sized_for_atom(jax.tree.map(lambda leaf: leaf[0], measure.atoms))
        rows, valid = read_rows(x, kernel, weights, known, window, masks=self.is_likelihood)
        measure, inside = conform(measure, kernel.domain(rows.x.shape[1:]), "the measure")
        method.require_pair(kernel, rows)
        valid &= ordered & inside & self.validate(kernel, rows, measure.k)
        count = rows.weights.sum() if n is None else jnp.asarray(n, rows.weights.dtype)
        return _loss(method, kernel, measure, rows, key, jnp.asarray(count), jnp.asarray(valid))


def default_methods() -> list[Method]:
    """The library's methods that need no arguments."""

    def below(parent: type[Method]) -> list[type[Method]]:
        return [kind for child in parent.__subclasses__() for kind in (child, *below(child))]

    kinds = (kind for kind in below(Method) if vars(kind).get("is_default"))
    return [kind() for kind in sorted(kinds, key=lambda f: (not f.reads_rows, f.__name__))]


@eqx.filter_jit
def _loss(
    method: Method,
    kernel: Kernel,
    measure: MixingMeasure,
    rows: Rows,
    key: PRNGKeyArray | None,
    count: Array,
    valid: Array,
) -> Array:
    dtype = jnp.result_type(rows.x, *jax.tree.leaves(measure))
    method, kernel, measure, rows, count = cast((method, kernel, measure, rows, count), dtype)
    rows, zero = method.seeded(kernel, rows.normalised(), key), jnp.zeros_like(rows.x[0])
    frame = Frame(kernel, zero, zero + 1, count, jnp.ones(measure.k, bool))
    method = method.framed(frame).calibrated(kernel, rows, measure.k)
    value = method.unit * method.total_loss(kernel, measure, rows)
    return value * jnp.where(valid, 1, jnp.nan).astype(dtype)


def sum_over_known(function: Callable[[Known], Array], kernel: Kernel, rows: Rows) -> Array:
    """The weighted sum of a function of each row's law, which is one call if they share it."""
    own = (*kernel.known_names, OBSERVED, SEEDS)
    if known := {name: value for name, value in rows.known.items() if name in own}:
        return matmul(jax.vmap(function)(known), rows.weights)
    return function({}) * rows.weights.sum()


def loss_derivatives(
    loss: Callable[[MixingMeasure], Array], domain: Domain, table: Table
) -> tuple[Array, Array, Array]:
    """The value, gradient and Hessian of a function of the measure, in a flattened `Table`."""
    return second_order(lambda e: loss(measure_of(e.reshape(table.shape), domain)), table.ravel())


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
