"""The mixture distribution p_G(x) = Σ p_j f(x | θ_j)."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from mixot._arrays import (
    as_numbers,
    cast,
    frozen,
    is_concrete,
    matmul,
    replaced,
    with_derivatives_of,
)
from mixot._density import mix
from mixot._grouping import Grouping, in_order
from mixot._joint import WithBackground, join
from mixot._known import point_within, read_known
from mixot._sampling import Law, sample
from mixot.background import Background
from mixot.data import GROUPING, LOWER, OBSERVED, UPPER, Intervals, Known, Rows, ungrouped
from mixot.groups import Groups, flat_known, read_groups, read_sizes
from mixot.kernels import Kernel
from mixot.kernels._masses import LOG_ZERO
from mixot.measure import MixingMeasure, conform
from mixot.status import require

RowFunction = Callable[[Kernel, MixingMeasure, Array, Known], PyTree[Array]]


class Mixture(eqx.Module):
    """A kernel mixed over a measure.

    Each method takes `known=`, as `fit` does. `x` may have any leading axes, and the batch axes
    of the measure come before them in the result. It may be `Intervals`, except for `cdf`.
    Under `Product` it is `Groups` or `(m, N, ...)`, and the results are by group.

    Args:
        requires: The known values that every call must give.
        background: A component of fixed density, from `mixot.background`.
        background_weight: Its share of the rows. The measure's weights divide the rest.
    """

    kernel: Kernel
    measure: MixingMeasure
    background: Background | None
    background_weight: Array | None
    requires: tuple[str, ...] = eqx.field(static=True)
    row_shape: tuple[int, ...] = eqx.field(static=True)
    # `vmap` and `replicate` stack the kernel's arrays too, and these tell the new axes apart.
    _kernel_ranks: tuple[int, ...] = eqx.field(static=True, repr=False)

    def __init__(
        self,
        kernel: Kernel,
        measure: MixingMeasure,
        requires: tuple[str, ...] = (),
        *,
        background: Background | None = None,
        background_weight: ArrayLike | None = None,
    ):
        if not isinstance(kernel, Kernel) or not isinstance(measure, MixingMeasure):
            raise TypeError(
                "Mixture takes a kernel such as kernels.Normal(), then a MixingMeasure."
            )
        depth = measure.weights.ndim
        atom = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[depth:], a.dtype), measure.atoms)
        kernel = kernel.sized_for_atom(atom)
        self.row_shape = kernel.row_shape(kernel.columns_of(atom))
        self.measure, _ = conform(measure, kernel.domain(self.row_shape), "the measure")
        self.kernel = kernel
        self.requires = requires
        self.background = self.background_weight = None
        if background is not None or background_weight is not None:
            if not isinstance(background, Background) or background_weight is None:
                raise TypeError(
                    "Give both background=, from mixot.background, and background_weight=."
                )
            weight = as_numbers(background_weight, "background_weight")
            require(~((weight < 0) | (weight > 1)), "background_weight must be between 0 and 1.")
            if kernel.takes_groups:
                raise NotImplementedError(f"{kernel.name} cannot take a background.")
            self.background = background.beside(kernel, self.row_shape)
            self.background_weight = jnp.broadcast_to(weight, measure.batch_shape).astype(
                measure.weights.dtype
            )
        arrays = filter(eqx.is_array, jax.tree.leaves((kernel, self.background)))
        self._kernel_ranks = tuple(a.ndim for a in arrays)

    def joint(self) -> "Mixture":
        """The same law as a plain mixture, whose last atom is the background if there is one."""
        if self.background is None or self.background_weight is None:
            return self
        kernel = WithBackground(self.kernel, self.background)
        measure = join(self.measure, self.background_weight)
        return replaced(
            self, kernel=kernel, measure=measure, background=None, background_weight=None
        )

    def member_kernels(self) -> Kernel:
        """The kernel, with the measure's batch axes in front of each of its arrays."""
        batch, ranks = self.measure.batch_shape, iter(self._kernel_ranks)

        def spread(leaf: Any) -> Any:
            if not eqx.is_array(leaf):
                return leaf
            stacked = leaf.ndim - next(ranks)
            leaf = jnp.expand_dims(leaf, range(stacked, len(batch)))
            return jnp.broadcast_to(leaf, batch + leaf.shape[len(batch) :])

        return jax.tree.map(spread, self.kernel)

    def log_prob(self, x: Any, known: Any = None) -> Array:
        """log p_G(x), which is -inf outside the support. Missing cells are marginalised."""
        return self.joint()._over_rows(_log_prob, x, known)

    def responsibilities(self, x: Any, known: Any = None) -> Array:
        """The probability that each row came from each atom, and last from any background."""
        return self.joint()._over_rows(_responsibilities, x, known)

    def posterior_mean(self, x: Any, known: Any = None) -> PyTree[Array]:
        """E[θ | x] for each row, in the structure of the atoms, given that it is no background."""
        return self._over_rows(_posterior_mean, x, known)

    def cdf(self, x: ArrayLike, known: Any = None) -> Array:
        """P(X ≤ x), on the line."""
        self._require_line("cdf")
        return self.joint()._over_rows(_cdf, x, known)

    def quantile(self, p: ArrayLike, known: Any = None) -> Array:
        """The least x whose cdf is at least p, on the line."""
        self._require_line("quantile")
        levels = as_numbers(p, "p")
        require((levels >= 0) & (levels <= 1), "p must be between 0 and 1.")
        return self.joint()._over_rows(_quantile, levels, known)

    def sample(self, key: PRNGKeyArray, n: int, known: Any = None, *, sizes: Any = None) -> Any:
        """n independent rows, as floats. Their derivatives average to those of expectations.

        Args:
            sizes: For `Product`, the rows in each of n groups. One number N gives an array of
                shape `(n, N, ...)`, and n numbers give `Groups`.
        """
        if (n := operator.index(n)) < 0:
            raise ValueError(f"n must not be negative, but it is {n}.")
        if self.kernel.takes_groups:
            return self._sample_groups(key, n, known, sizes)
        if sizes is not None:
            raise ValueError(f"sizes= is for kernels.Product, but this is {self.kernel.name}.")
        return _sample(self.joint(), key, n, self._read_known(known, (n,)))

    def _sample_groups(self, key: PRNGKeyArray, n: int, known: Any, sizes: Any) -> Any:
        def rows(grouping: Grouping, known: Any) -> Array:
            known = self._read_known(known, (grouping.repeats.size,))
            return _sample(self, key, n, known | {GROUPING: grouping})

        if isinstance(known, dict) and GROUPING in known:
            repeats = known[GROUPING].repeats
            once = require((repeats == 0) | (repeats == 1), "Repeated rows cannot be redrawn.")
            return jnp.where(once, rows(known[GROUPING], ungrouped(known)), jnp.nan)
        labels, batch = read_sizes(sizes, n), self.measure.batch_shape
        grouping = in_order(labels, np.ones(len(labels)), n)
        if np.ndim(sizes) == 0:
            x = rows(grouping, flat_known(known, (n, int(sizes))))
            return x.reshape(*batch, n, int(sizes), *self.row_shape)
        if batch:
            raise ValueError("Groups of unequal sizes are drawn from one measure. Use jax.vmap.")
        return Groups(rows(grouping, known), labels, n)

    def _require_line(self, name: str) -> None:
        if self.kernel.takes_groups:
            raise NotImplementedError(f"{name} is for single rows, not for {self.kernel.name}.")
        if math.prod(self.row_shape) != 1:
            raise ValueError(f"{name} needs one column, but this mixture has {self.row_shape[0]}.")

    def _read_known(self, known: Any, leading: tuple[int, ...]) -> Known:
        known = read_known(known, self.kernel, leading, self.row_shape)
        for name in self.requires:
            if name not in known:
                raise ValueError(f"This mixture was fitted with known[{name!r}], so pass it here.")
        self.kernel.sized_for_rows(None, known)
        for description, holds in self.kernel.known_conditions(known).items():
            require(holds, f"{description}.")
        return known

    def _over_rows(self, function: RowFunction, x: Any, known: Any) -> PyTree[Array]:
        if isinstance(x, Intervals) and function is not _cdf:
            self._require_line("Intervals")
        if not self.kernel.takes_groups:
            return _apply(function, self, *self._read_rows(x, known, function is not _cdf))
        if not self.kernel.shares_atom:
            self.kernel.lacks("one atom for each group")
        if isinstance(known, dict) and GROUPING in known:
            grouping = known[GROUPING]
            x, known, _ = self._read_rows(x, ungrouped(known))
        else:
            groups, known = read_groups(x, known)
            x, known, repeats = self.read_groups(groups, known)
            grouping = in_order(groups.labels, repeats, groups.count)
        return _apply(function, self, x, known | {GROUPING: grouping}, (grouping.count,))

    def read_groups(self, groups: Groups, known: Any) -> tuple[Array, Known, Array]:
        """The rows, their known values, and their repeats, which are zero for a row of NaN."""
        x, xp = groups.x, np if is_concrete(groups) else jnp
        if x.size != len(x) * (columns := math.prod(self.row_shape)):
            raise ValueError(f"Each row of x must have {columns} column(s), not {x.shape[1:]}.")
        self.kernel.check_labels(list(groups.columns))
        absent = groups.absent
        repeats: Any = xp.where(groups.valid, xp.where(absent, 0, groups.repeats), np.nan)
        x = xp.where(absent.reshape(-1, *(1,) * (x.ndim - 1)), xp.asarray(x)[xp.argmin(absent)], x)
        return *self._read_rows(x, known)[:2], repeats.astype(x.dtype)

    def _read_rows(
        self, x: Any, known: Any, censors: bool = True
    ) -> tuple[Array, Known, tuple[int, ...]]:
        """x and its known values with one leading axis, and the leading axes that they had."""
        self.kernel.check_labels(list(getattr(x, "columns", ())))
        intervals = x if isinstance(x, Intervals) and censors else None
        x = as_numbers(x, "x") if intervals is None else intervals.lower
        if math.prod(self.row_shape) == 1:
            leading = x.shape[:-1] if x.ndim == 2 and x.shape[1] == 1 else x.shape
        elif x.shape[-1:] == self.row_shape:
            leading = x.shape[:-1]
        else:
            raise ValueError(f"x must have {self.row_shape[0]} columns, not shape {x.shape}.")
        known = self._read_known(known, leading)
        known = jax.tree.map(
            lambda a: a.reshape(math.prod(leading), *a.shape[len(leading) :]), known
        )
        x = x.reshape(math.prod(leading), *self.row_shape)
        if intervals is not None:
            lower, upper = x, intervals.upper.reshape(x.shape)
            require(lower <= upper, "Intervals need lower <= upper.")
            x, _ = point_within(lower, upper, self.kernel, known)
            known |= {LOWER: lower, UPPER: upper}
        elif self.kernel.marginalises:
            masked = self.kernel.masks_freely or OBSERVED in known
            missing = known.get("scale", 0) == math.inf
            missing = missing | ~known.pop(OBSERVED) if OBSERVED in known else missing
            missing = missing | (x != x) if math.prod(self.row_shape) > 1 else missing
            # Traced rows take the shared factorisation, unless their errors rule it out anyway.
            needed = jnp.ndim(missing) and (missing.any() if is_concrete(missing) else masked)
            if "scale" in known or needed:
                x = jnp.where(missing, 0 if self.kernel.discrete else 0.5, x)
                known = {name: jnp.where(missing, 1, value) for name, value in known.items()}
                known[OBSERVED] = ~missing
        return x, known, leading


def mean_log_prob(kernel: Kernel, measure: MixingMeasure, rows: Rows) -> Array:
    """The weighted mean of log p_G, which is -inf if a row is impossible."""

    def on_block(block: Rows) -> tuple[Array, Array]:
        if block.grouping is None:
            logs = jax.vmap(_log_prob, (None, None, 0, 0))(kernel, measure, block.x, block.known)
        else:
            logs = _over_groups(_log_prob, kernel, measure, block.x, block.known)
        impossible = logs == -jnp.inf
        lost = block.weights.sum(where=impossible)
        return matmul(jnp.where(impossible, 0, logs), block.weights), lost

    mean, lost = rows.sum_over_blocks(on_block, rows.width(measure.k))
    return jnp.where(lost > 0, -jnp.inf, mean)


@eqx.filter_jit
def _apply(
    function: RowFunction, mixture: Mixture, x: Array, known: Known, leading: tuple[int, ...]
) -> PyTree[Array]:
    dtype = jnp.result_type(x, *jax.tree.leaves(mixture.measure))
    mixture, x, known = cast((mixture, x, known), dtype)

    def for_one(kernel: Kernel, measure: MixingMeasure) -> PyTree[Array]:
        if GROUPING in known:
            return _over_groups(function, kernel, measure, x, known)
        batch = max(2**22 // (measure.k * math.prod(x.shape[1:])), 1)
        on_row = jax.checkpoint(lambda row: function(kernel, measure, *row))  # pyright: ignore
        result = jax.lax.map(on_row, (x, known), batch_size=batch)
        return jax.tree.map(lambda a: a.reshape(leading + a.shape[1:]), result)

    for _ in mixture.measure.batch_shape:
        for_one = eqx.filter_vmap(for_one)
    return for_one(mixture.member_kernels(), mixture.measure)


@eqx.filter_jit
def _sample(mixture: Mixture, key: PRNGKeyArray, n: int, known: Known) -> Array:
    dtype = jnp.result_type(*jax.tree.leaves(mixture.measure.atoms))
    mixture, known = cast((mixture, known), dtype)

    def for_one(key: PRNGKeyArray, kernel: Kernel, measure: MixingMeasure) -> Array:
        return sample(Law(kernel, measure, known), key, n)

    batch = mixture.measure.batch_shape
    for _ in batch:
        for_one = eqx.filter_vmap(for_one)
    keys = jax.random.split(key, batch) if batch else key
    return for_one(keys, mixture.member_kernels(), mixture.measure)


def _component_logs(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> Array:
    if LOWER in known:
        logs = jax.vmap(kernel.log_likelihood, (None, 0, None))(x, measure.atoms, known)
        return jnp.where(logs < LOG_ZERO / 2, -jnp.inf, logs)
    logs = jax.vmap(kernel.log_density, (None, 0, None))(x, measure.atoms, known)
    outside = jnp.isinf(x).any()
    for holds in kernel.support(x, known).values():
        outside |= ~(holds | (x != x) | ~jnp.asarray(known.get(OBSERVED, True))).all()
    return jnp.where(outside, -jnp.inf, logs)


class _Logs(NamedTuple):
    """An observation's log density under each atom, and a form with derivatives on the edge."""

    exact: Array
    smooth: Array | None


def _logs(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> _Logs:
    smooth = None
    if kernel.overrides("smooth_log_density") and LOWER not in known:
        smooth = jax.vmap(kernel.smooth_log_density, (None, 0, None))(x, measure.atoms, known)
    return _Logs(_component_logs(kernel, measure, x, known), smooth)


def component_logs(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> Array:
    """A row's log density under each atom, with no NaN in its derivatives where it is -inf."""
    exact, smooth = _logs(kernel, measure, x, known)
    return exact if smooth is None else with_derivatives_of(exact, smooth)


@dataclasses.dataclass(frozen=True)
class _OfLogs:
    """A function of a row that needs only its `_Logs`, and so serves for a group too."""

    function: Callable[[MixingMeasure, _Logs], PyTree[Array]]

    def __call__(self, kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> PyTree:
        return self.function(measure, _logs(kernel, measure, x, known))


def _over_groups(of: Any, product: Any, measure: MixingMeasure, x: Array, known: Known) -> PyTree:
    logs = jax.vmap(_logs, (None, None, 0, 0), 1)(product.kernel, measure, x, ungrouped(known))
    return jax.vmap(of.function, (None, 1))(measure, jax.tree.map(known[GROUPING].total, logs))


@_OfLogs
def _log_prob(measure: MixingMeasure, logs: _Logs) -> Array:
    impossible = ((logs.exact == -jnp.inf) | (measure.weights == 0)).all()
    value = mix(measure.weights, jnp.where(impossible, 0, logs.exact)[:, None])[0][0]
    if logs.smooth is not None:
        value = with_derivatives_of(value, mix(measure.weights, logs.smooth[:, None])[0][0])
    return jnp.where(impossible, -jnp.inf, value)


@_OfLogs
def _responsibilities(measure: MixingMeasure, logs: _Logs) -> Array:
    return measure.weights * mix(measure.weights, logs.exact[:, None])[1][:, 0]


@_OfLogs
def _posterior_mean(measure: MixingMeasure, logs: _Logs) -> PyTree:
    shares = _responsibilities.function(measure, logs)
    assert measure.domain is not None
    return measure.domain.map(lambda part, a: part.average(shares, a), measure.atoms)


def _tails(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> tuple[Array, Array]:
    below, above = jax.vmap(kernel.extended_tails, (None, 0, None))(x, measure.atoms, known)
    return matmul(measure.weights, below), matmul(measure.weights, above)


def _cdf(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> Array:
    return jnp.minimum(_tails(kernel, measure, x, known)[0], 1)


def _quantile(kernel: Kernel, measure: MixingMeasure, p: Array, known: Known) -> Array:
    shape, p = p.shape, p.reshape(())

    def excess(x: Array) -> Array:
        below, above = _tails(kernel, measure, x.reshape(shape), known)
        return jnp.where(p <= 0.5, below - p, 1 - p - above)

    if kernel.discrete:
        # A level that equals a step of the cdf must not miss it by rounding.
        slack = 4 * jnp.finfo(p.dtype).eps * p
        root = frozen(_least_float(lambda x: excess(x) >= -slack, p.dtype))
    else:
        root = jax.lax.custom_root(
            excess,
            p,
            lambda function, _: _least_float(lambda x: function(x) >= 0, p.dtype),
            lambda linear, y: y / linear(jnp.ones_like(y)),
        )
    lowest, highest = kernel.extent(known)
    root = jnp.where(p == 0, lowest, jnp.where(p == 1, highest, root))
    return jnp.where((p >= 0) & (p <= 1) & jnp.isfinite(measure.weights.sum()), root, jnp.nan)


def _least_float(holds: Callable[[Array], Array], dtype: Any) -> Array:
    """The least float at which an increasing condition holds, by bisecting its bits."""
    bits = jnp.finfo(dtype).bits
    integer = jnp.dtype(f"int{bits}")

    def decode(rank: Array) -> Array:
        return jnp.sign(rank) * jax.lax.bitcast_convert_type(abs(rank), dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        above = holds(decode(middle))
        return jnp.where(above, low, middle), jnp.where(above, middle, high)

    largest = jax.lax.bitcast_convert_type(jnp.asarray(jnp.finfo(dtype).max ** 0.5, dtype), integer)
    return decode(jax.lax.fori_loop(0, bits, halve, (-largest, largest))[1])
