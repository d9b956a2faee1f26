"""The data and the model whose order is to be chosen."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mixot._arrays import cast, replaced, weighted_quantile_rows
from mixot._bootstrap import draws_within
from mixot._fit import fit
from mixot._intake import read_rows, read_truncation
from mixot.data import GROUPING, OBSERVED, Rows
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.methods import MLE, Method
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.solver.constraints import Constraints
from mixot.solver.options import read_constraints
from mixot.solver.summary import on_nodes, takes_nodes
from mixot.solver.units import choose_units

_LEAST_CELLS, _MOST_CELLS = 32, 128


class Task(eqx.Module):
    """The arguments of `fit`, but for the order. Every fit has `max_k` slots.

    Attributes:
        options: Those that `select_order` passes on.
        exhaustive: Whether every order gets the whole search.
        length: How many rows a simulated data set may have.
        levels: Ample room for its distinct values, if it can be made a frequency table.
    """

    x: Any
    weights: Float[Array, " n"]
    known: dict[str, Any]
    kernel: Kernel
    method: Method
    options: dict[str, Any]
    max_k: int = eqx.field(static=True)
    exhaustive: Bool[ArrayLike, ""]
    length: int = eqx.field(static=True, default=0)
    levels: int | None = eqx.field(static=True, default=None)

    @property
    def n(self) -> Float[Array, ""]:
        return jnp.sum(self.weights)

    @property
    def orders(self) -> Array:
        return jnp.arange(1, self.max_k + 1, dtype=jnp.int32)

    @property
    def rows(self) -> Rows:
        """The rows, with weights that sum to one."""
        data = self.x, self.kernel, self.weights, self.known
        rows, _ = read_rows(*data, None, self.options.get("background"), self.method.is_likelihood)
        return cast(rows, self.weights.dtype).normalised()

    def replace(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)

    def constraints(self, domain: Domain, k: int) -> Constraints:
        given = {
            name: self.options.get(name) for name in ("fixed", "bounds", "min_weight", "shared")
        }
        return read_constraints(domain, k, **given, background="background" in self.options)[0]

    def fit(self, k: ArrayLike, **search: Any) -> Fit:
        """A fit that uses the first k slots. k may be traced."""
        data = {"weights": self.weights, "known": self.known, "live": self.orders <= k}
        options = self.options | search
        method = replaced(self.method, keeps_strays=True)
        found = fit(self.x, self.kernel, self.max_k, method=method, **data, **options)
        # Only the chosen fit keeps the rows.
        return replaced(found, source=None)

    def summarised(self) -> "Task":
        """The task on a few nodes that stand for the rows, or itself if that would not serve."""
        rows, method = self.rows, self.method
        cells = max(min(math.isqrt(rows.size), _MOST_CELLS), 4 * self.max_k, _LEAST_CELLS)
        plain = (
            method.is_likelihood and not method.is_penalised and "background" not in self.options
        )
        smooth = takes_nodes(self.kernel, rows) and not self.kernel.discrete
        if not (plain and smooth and rows.size > 12 * cells):
            return self
        units = choose_units(self.kernel, rows)
        nodes = on_nodes(self.kernel, units.standardise(rows), cells, for_likelihood=True)
        # Rounding must not carry a node out of the support, or its weight below zero.
        seen = rows.x[jnp.where(rows.weights > 0, jnp.arange(rows.size), jnp.argmax(rows.weights))]
        x = jnp.clip(nodes.x * units.scale + units.shift, seen.min(), seen.max())
        return self.replace(x=x, weights=self.n * jnp.maximum(nodes.weights, 0))

    def rescored(self, fitted: Fit) -> Fit:
        """A fit to the summary, with the likelihood of these rows."""
        loss = self.loss(fitted)
        return replaced(fitted, objective=loss, log_likelihood=-self.n * loss, n=self.n)

    def loss(self, fitted: Fit) -> Float[Array, ""]:
        """The method's loss on these rows, per unit of weight."""
        joint, window = fitted.mixture.joint(), self.options.get("truncation")
        # A penalty is no part of how well these rows are predicted.
        method = MLE() if self.method.is_likelihood else self.method
        data = {"weights": self.weights, "known": self.known, "truncation": window}
        return method.loss(joint.kernel, joint.measure, self.x, **data, key=jax.random.key(0))

    def simulated(self, mixture: Mixture, key: PRNGKeyArray, length: int, n: ArrayLike) -> "Task":
        """The task on n draws from a mixture, padded to `length`, with known values like these.

        Groups keep their number and their sizes.
        """
        if GROUPING in self.known:
            design = {name: value for name, value in self.known.items() if name != OBSERVED}
            return self.replace(x=mixture.sample(key, len(self.weights), known=design))
        dtype, place = self.weights.dtype, jnp.arange(length)
        n = jnp.clip(jnp.round(n), 1, length)
        known = {}
        if self.known:
            index = weighted_quantile_rows(self.weights, ((place + 0.5) / n).astype(dtype))
            known = {name: jnp.asarray(value)[index] for name, value in self.known.items()}
        # Missing cells stay missing, whatever is drawn for them.
        given = {name: value for name, value in known.items() if name != OBSERVED}
        weights, (window, _) = (
            (place < n).astype(dtype),
            read_truncation(self.options.get("truncation")),
        )
        if window is None:
            x = mixture.sample(key, length, known=given)
        else:
            x = draws_within(key, mixture, window, Rows(weights, weights, {}), given)
        if self.levels is not None and self.levels < length:
            x, index = jnp.unique(x, return_inverse=True, size=self.levels, fill_value=x[0])
            weights = jax.ops.segment_sum(weights, index, self.levels)
        return self.replace(x=x, weights=weights, known=known)


def pick(batch: Any, index: ArrayLike | None) -> Any:
    """A member of a batch, by an index that may be traced. None makes a batch of one."""
    return jax.tree.map(lambda leaf: leaf[index], batch)
