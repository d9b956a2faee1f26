"""The free parameters of a fit: one vector within bounds, and its map to a measure.

The first k entries are the weights themselves, which sum to one. Fixed values and atoms that
are not live have equal bounds. A shared coordinate appears once.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps, matmul, safe_divide
from mixot.domains import Domain
from mixot.measure import MixingMeasure
from mixot.methods._base import Derivatives, Table, measure_of

Parameters = Float[Array, " p"]


class Layout(eqx.Module):
    """Where each entry of a `Table` sits among the parameters."""

    domain: Domain = eqx.field(static=True)
    k: int = eqx.field(static=True)

    @property
    def shared(self) -> Bool[np.ndarray, " q"]:
        return np.concatenate([np.full(part.size, part.shared) for part in self.domain.parts])

    @property
    def is_own(self) -> Bool[np.ndarray, "1+q 1"]:
        """The rows of a table that hold a coordinate of each atom's own."""
        return ~np.append(True, self.shared)[:, None]

    @property
    def position(self) -> Int[np.ndarray, "1+q k"]:
        own = ~np.append(False, self.shared)[:, None] | (np.arange(self.k) == 0)
        return own.cumsum().reshape(own.shape) - 1

    @property
    def size(self) -> int:
        return int(self.position.max()) + 1

    @property
    def is_weight(self) -> Bool[np.ndarray, " p"]:
        return np.arange(self.size) < self.k

    def marked(self, quality: str) -> Bool[np.ndarray, " p"]:
        """The parameters that their domains mark with this quality."""
        marks = np.concatenate([[False], *(getattr(part, quality) for part in self.domain.parts)])
        return self.gather(np.broadcast_to(marks[:, None], self.position.shape))

    def table(self, parameters: Any) -> Any:
        return parameters[self.position] if self.shared.any() else parameters.reshape(-1, self.k)

    def gather(self, table: Any) -> Any:
        """The parameters of a table, with shared ones read from the first atom."""
        if not self.shared.any():
            return table.ravel()
        return table.ravel()[np.unique(self.position, return_index=True)[1]]

    def add_up(self, entries: Array) -> Array:
        """Sum the leading axis, of a flattened table, over the atoms that share a parameter."""
        if not self.shared.any():
            return entries
        return jax.ops.segment_sum(entries, self.position.ravel(), self.size)

    def pull_back(self, derivatives: Derivatives) -> Derivatives:
        value, gradient, hessian, metric = derivatives
        hessian = self.add_up(self.add_up(hessian).T)
        return Derivatives(value, self.add_up(gradient), hessian, self.add_up(metric))

    def tabulate(self, weights: Array, atoms: Any) -> Table:
        return jnp.concatenate([weights[None], jax.vmap(self.domain.flatten, out_axes=1)(atoms)])

    def measure(self, parameters: Parameters) -> MixingMeasure:
        return measure_of(self.table(parameters), self.domain)


class Space(eqx.Module):
    """The feasible set.

    Attributes:
        floor: The default limit of each scale, where it is tighter than the user's, else NaN.
        zero: Where the zero of each column lies in standard units.
        has_min_weight: Whether a weight's lower bound may be above zero.
    """

    layout: Layout
    lower: Parameters
    upper: Parameters
    floor: Parameters
    zero: Float[Array, " d"]
    has_min_weight: bool = eqx.field(static=True)

    @property
    def k(self) -> int:
        return self.layout.k

    @property
    def live(self) -> Bool[Array, " k"]:
        return self.upper[: self.k] > 0

    def lower_at(self, parameters: Parameters) -> Parameters:
        """The lower bounds, with the floors that follow the other parameters."""
        layout, domain = self.layout, self.layout.domain
        if not layout.marked("is_variance").any():
            return self.lower

        def of_atom(coordinates: Array) -> Array:
            sections = domain.split(domain.sections(coordinates))
            pairs = zip(domain.parts, sections, strict=True)
            return jnp.concatenate([p.relative_floor(a, sections[0] - self.zero) for p, a in pairs])

        floors = jax.vmap(of_atom, 1, 1)(layout.table(parameters)[1:])
        floors = layout.gather(jnp.pad(floors, ((1, 0), (0, 0))))
        return jnp.clip(floors, self.lower, self.upper)

    def at_floor(self, parameters: Parameters) -> Bool[Array, " p"]:
        """The scales that rest on a default limit."""
        lower = self.lower_at(parameters)
        floor = jnp.where(self.floor == self.lower, lower, self.floor)
        return abs(parameters - floor) <= 0.05 * floor

    def project(self, parameters: Parameters) -> Parameters:
        """Undo the rounding by which a step leaves the feasible set."""
        inside = jnp.clip(parameters, self.lower, self.upper)
        return self.normalise(jnp.maximum(inside, self.lower_at(inside)))

    def normalise(self, parameters: Parameters) -> Parameters:
        """Scale what the weights have above their minima, so that they sum to one."""
        is_weight = self.layout.is_weight
        least = jnp.where(is_weight, self.lower, 0)
        excess = jnp.where(is_weight, parameters - least, 0)
        share = safe_divide(jnp.maximum(1 - least.sum(), 0), excess.sum())
        return jnp.where(is_weight, least + excess * share, parameters)

    def nearest(self, weights: Array, atoms: Any) -> Parameters:
        """The feasible parameters that EM would take for an unconstrained M-step's result."""
        layout, domain = self.layout, self.layout.domain
        weights = jnp.where(self.live, weights, 0)
        weights /= weights.sum()

        def pool(part: Any, value: Array) -> Array:
            if not part.shared:
                return value
            return jnp.broadcast_to(
                jnp.tensordot(weights, value, 1, precision="highest"), value.shape
            )

        def clip(*columns: Array) -> Array:
            clipped = domain.map(lambda p, *a: p.clip(*a), *map(domain.sections, columns))
            return jnp.concatenate(domain.split(clipped))

        tables = (
            layout.tabulate(weights, domain.map(pool, atoms)),
            layout.table(self.lower),
            layout.table(self.upper),
        )
        coordinates = jax.vmap(clip, 1, 1)(*(table[1:] for table in tables))
        parameters = layout.gather(jnp.concatenate([self._fill(weights)[None], coordinates]))
        return jnp.maximum(parameters, self.lower_at(parameters))

    def start_at(self, weights: Array, atoms: Any) -> Parameters:
        """A user's start, off the saddles that steps cannot leave: empty and identical atoms."""
        parameters = self.nearest(jnp.where(weights > 0, weights, 1e-3 / self.k), atoms)
        layout, table = self.layout, self.layout.table(parameters)
        twins = (table[1:, :, None] == table[1:, None]).all(0) & self.live
        order = np.arange(self.k)
        rank = (twins * np.sign(order[:, None] - order)).sum(1) / self.k
        nudge = 0.2 * layout.gather(jnp.where(layout.is_own, rank, 0)).astype(parameters.dtype)
        nudged = parameters + nudge * jnp.where(layout.marked("is_scale"), parameters, 1)
        return self.project(nudged)

    def _fill(self, shares: Array) -> Array:
        """The weights above their minima that are otherwise proportional to `shares`."""
        if not self.has_min_weight:
            return shares
        least = self.lower[: self.k]

        def refill(_: int, weights: Array) -> Array:
            held = weights <= least
            rest = safe_divide(1 - matmul(least, held.astype(least.dtype)), (shares * ~held).sum())
            return jnp.where(held, least, shares * rest)

        return jnp.maximum(jax.lax.fori_loop(0, self.k, refill, shares), least)

    def pivot(self, parameters: Parameters) -> Bool[Array, " p"]:
        """The weight that takes up the others' changes: the one furthest from its bound."""
        return jnp.arange(len(parameters)) == jnp.argmax((parameters - self.lower)[: self.k])

    def reduce(self, pivot: Bool[Array, " p"], slopes: Array) -> Array:
        """Derivatives on the last axis, along moves that trade each weight against the pivot."""
        own = jnp.where(pivot, slopes, 0).sum(-1, keepdims=True)
        return slopes - jnp.where(self.layout.is_weight, own, 0)

    def balance(self, pivot: Bool[Array, " p"], move: Parameters) -> Parameters:
        """`move`, with the pivot's entry set so that the weights keep their sum."""
        return jnp.where(pivot, -jnp.where(self.layout.is_weight & ~pivot, move, 0).sum(), move)

    def kkt_step(self, parameters: Parameters, gradient: Parameters, metric: Parameters) -> Array:
        """The projected gradient step, which is zero exactly where the KKT conditions hold."""
        step = -gradient / (metric + jnp.finfo(metric.dtype).tiny)
        return jnp.clip(step, self.lower_at(parameters) - parameters, self.upper - parameters)

    def stationarity(self, parameters: Parameters, step: Parameters, metric: Parameters) -> Array:
        """The length of `step` in the metric, leaving out what rounding would swallow."""
        visible = jnp.where(abs(step) <= eps(step) * abs(parameters), 0, step)
        return jnp.sqrt(jnp.sum((metric + jnp.finfo(metric.dtype).tiny) * visible * visible))

    def share_out(self, parameters: Parameters, move: Parameters) -> Parameters:
        """`move`, with each atom's own step spread over the weight that it is about to gain.

        A linear model sees only weight times step, so it would throw a light atom far away.
        """
        weights, gain = parameters[: self.k], move[: self.k]
        share = jnp.where(gain > 0, weights / (weights + gain), 1)
        return move * self.layout.gather(jnp.where(self.layout.is_own, share, 1))

    def reach(
        self, parameters: Parameters, move: Parameters, metric: Parameters
    ) -> Float[Array, ""]:
        """The share of `move` that stays feasible, and lets no scale or weight fall tenfold.

        A weight that hit zero in one leap would freeze its atom wherever that then was. One
        that no longer matters to the loss may fall all the way, or it would hold up the rest.
        """
        lower = self.lower_at(parameters)
        size = parameters * jnp.where(self.layout.is_weight, 1, jnp.sqrt(metric))
        gradual = (self.layout.marked("is_scale") | self.layout.is_weight) & (size > 1e-3)
        lower = jnp.where(gradual, jnp.maximum(lower, 0.1 * parameters), lower)
        room = jnp.where(move < 0, lower, self.upper) - parameters
        # Just past the bound, so that `project` lands on it.
        share = jnp.where(move != 0, room / move * (1 + 4 * eps(move)), 1)
        return jnp.clip(share.min(), 0, 1)
