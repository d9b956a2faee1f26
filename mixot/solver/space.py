"""The feasible set: bounds on each parameter, and sets of them that sum to one.

Fixed values and atoms that are not live have equal bounds.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixot._arrays import eps, safe_divide
from mixot.solver.layout import Layout, Parameters


class Space(eqx.Module):
    """
    Attributes:
        floor: The default limit of each scale, where it is tighter than the user's, else NaN.
        zero: Where the zero of each column lies in standard units.
        floored: Whether a weight or probability may have a lower bound above zero.
        capped: Whether one may have an upper bound, other than that of an atom that is not live.
        labelled: Whether the constraints tell the atoms apart.
    """

    layout: Layout
    lower: Parameters
    upper: Parameters
    floor: Parameters
    zero: Float[Array, " d"]
    floored: bool = eqx.field(static=True)
    capped: bool = eqx.field(static=True)
    labelled: bool = eqx.field(static=True)

    @property
    def k(self) -> int:
        return self.layout.k

    @property
    def live(self) -> Bool[Array, " k"]:
        """The atoms in use, of which a background is none."""
        return (self.upper[: self.k] > 0) & self.layout.is_atom

    def lower_at(self, parameters: Parameters) -> Parameters:
        """The lower bounds, with the floors that follow the other parameters."""
        layout, domain = self.layout, self.layout.domain
        if not layout.marked("is_variance").any():
            return self.lower
        records = [path[:-1] for path in domain.paths]

        def of_atom(coordinates: Array) -> Array:
            sections = domain.split(domain.sections(coordinates))
            fields = zip(
                domain.parts, sections, records, domain.over_columns(self.zero), strict=True
            )
            return jnp.concatenate(
                [p.relative_floor(a, sections[records.index(r)], zero) for p, a, r, zero in fields]
            )

        floors = jax.vmap(of_atom, 1, 1)(layout.table(parameters)[1:])
        floors = layout.gather(jnp.pad(floors, ((1, 0), (0, 0))))
        return jnp.clip(floors, self.lower, self.upper)

    def at_floor(self, parameters: Parameters, factor: float = 1.05) -> Bool[Array, " p"]:
        """The scales that are within this factor of a default limit."""
        lower = self.lower_at(parameters)
        floor = jnp.where(self.floor == self.lower, lower, self.floor)
        return (parameters <= factor * floor) & (floor <= factor * parameters)

    def project(self, parameters: Parameters) -> Parameters:
        """Undo the rounding by which a step leaves the feasible set."""
        inside = jnp.clip(parameters, self.lower, self.upper)
        inside = jnp.maximum(inside, self.lower_at(inside))
        return self._settle(inside) if self.capped else self.normalise(inside)

    def _settle(self, parameters: Parameters) -> Parameters:
        """Let the pivots take up what the sums lack, so that no other entry leaves its bound."""
        lack = 1 - self.layout.simplices.total(parameters)
        pivot = self.pivot(parameters, -lack)
        return jnp.clip(parameters + jnp.where(pivot, lack, 0), self.lower, self.upper)

    def normalise(self, parameters: Parameters) -> Parameters:
        """Scale each set towards its bounds, so that it sums to one."""
        simplices = self.layout.simplices
        anchor = self.lower
        if self.capped:
            anchor = jnp.where(simplices.total(parameters) < 1, jnp.minimum(self.upper, 1), anchor)
        anchor = jnp.where(simplices.inside, anchor, 0)
        excess = jnp.where(simplices.inside, parameters - anchor, 0)
        share = jnp.maximum(safe_divide(1 - simplices.total(anchor), simplices.total(excess)), 0)
        return jnp.where(simplices.inside, anchor + excess * share, parameters)

    def nearest(self, weights: Array, atoms: Any, heft: Array | None = None) -> Parameters:
        """The feasible parameters that EM would take for an unconstrained M-step's result.

        Args:
            heft: How much each atom counts towards a shared value, if not by its weight.
        """
        layout, domain = self.layout, self.layout.domain
        weights = jnp.where(self.upper[: self.k] > 0, weights, 0)
        weights /= weights.sum()
        heft = weights if heft is None else jnp.where(weights > 0, heft, 0)
        own = safe_divide(heft * layout.is_atom, heft[: self.k - layout.background].sum())

        def pool(part: Any, value: Array) -> Array:
            if not np.any(part.shared):
                return value
            shared = np.reshape(part.shared, part.shape if np.ndim(part.shared) else ())
            return jnp.where(shared, part.average(own, value), value)

        def clip(*columns: Array) -> Array:
            def of_part(part: Any, value: Array, *ends: Array) -> Array:
                return value if part.simplices else part.clip(value, *ends)

            return jnp.concatenate(
                domain.split(domain.map(of_part, *map(domain.sections, columns)))
            )

        tables = (
            layout.tabulate(weights, domain.map(pool, atoms)),
            layout.table(self.lower),
            layout.table(self.upper),
        )
        coordinates = jax.vmap(clip, 1, 1)(*(table[1:] for table in tables))
        parameters = self._fill(layout.gather(jnp.concatenate([weights[None], coordinates])))
        return jnp.maximum(parameters, self.lower_at(parameters))

    def start_at(self, weights: Array, atoms: Any) -> Parameters:
        """A given start, off the saddles that steps cannot leave: empty and identical atoms."""
        parameters = self.nearest(jnp.where(weights > 0, weights, 1e-3 / self.k), atoms)
        layout, table = self.layout, self.layout.table(parameters)
        twins = (table[1:, :, None] == table[1:, None]).all(0) & self.live
        order = np.arange(self.k)
        rank = (twins * np.sign(order[:, None] - order)).sum(1) / self.k
        nudge = 0.2 * layout.gather(jnp.where(layout.is_own, rank, 0)).astype(parameters.dtype)
        # Probabilities tilt, since moving them all alike would change nothing.
        tilt = layout.gather(
            np.broadcast_to(np.cos(2.4 * np.arange(len(table)))[:, None], table.shape)
        )
        step = jnp.where(layout.simplices.inside, parameters * tilt.astype(nudge.dtype), 1)
        nudged = parameters + nudge * jnp.where(layout.marked("is_scale"), parameters, step)
        return self.project(self.normalise(jnp.clip(nudged, self.lower, self.upper)))

    def _fill(self, parameters: Parameters) -> Parameters:
        """Each set within its bounds, and otherwise proportional to what it was."""
        if not (self.floored or self.capped):
            return parameters
        simplices = self.layout.simplices

        def scaled(log_factor: Array) -> Parameters:
            inside = jnp.clip((parameters + 1e-20) * jnp.exp(log_factor), self.lower, self.upper)
            return jnp.where(simplices.inside, inside, parameters)

        def halve(step: Array, log_factor: Array) -> Array:
            over = simplices.total(scaled(log_factor)) > 1
            return log_factor + jnp.where(over, -32, 32) * jnp.exp2(-step.astype(log_factor.dtype))

        steps = jnp.finfo(parameters.dtype).nmant + 5
        filled = scaled(jax.lax.fori_loop(0, steps, halve, jnp.zeros_like(parameters)))
        # The bisection has no derivative. Sharing out the last of the lack supplies it.
        free = jnp.where((filled > self.lower) & (filled < self.upper), filled, 0)
        lack = jnp.where(simplices.inside, 1 - simplices.total(filled), 0)
        return self._settle(filled + free * safe_divide(lack, simplices.total(free)))

    def pivot(
        self, parameters: Parameters, gradient: Parameters | None = None
    ) -> Bool[Array, " p"]:
        """In each set, the entry that takes up the others' changes: the furthest from its bounds.

        Where all rest on bounds it is the one at its upper bound that is keenest to fall.
        """
        room = parameters - self.lower
        if self.capped:
            keen = 0 if gradient is None else jnp.arctan(gradient)
            at_bound = jnp.where(
                room > 0, keen - 2, jnp.where(self.upper > self.lower, -6 - keen, -9)
            )
            room = jnp.minimum(room, self.upper - parameters)
            room = jnp.where(room > 4 * eps(room), room, at_bound)
        return self.layout.simplices.largest(room)

    def reduce(self, pivot: Bool[Array, " p"], slopes: Array) -> Array:
        """Derivatives on the last axis, along moves that trade each entry against its pivot."""
        return slopes - self.layout.simplices.total(jnp.where(pivot, slopes, 0))

    def traded(self, pivot: Bool[Array, " p"], metric: Parameters) -> Parameters:
        """A diagonal curvature along those moves."""
        return metric + self.layout.simplices.total(jnp.where(pivot, metric, 0))

    def balance(self, pivot: Bool[Array, " p"], move: Parameters) -> Parameters:
        """`move`, with each pivot's entry set so that its set keeps its sum."""
        return jnp.where(pivot, -self.layout.simplices.total(jnp.where(pivot, 0, move)), move)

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

    def lowest_next(self, parameters: Parameters, metric: Parameters) -> Parameters:
        """The lower bounds for one step, in which no scale or weight may fall tenfold.

        A weight that hit zero in one leap would freeze its atom wherever that then was. One
        that no longer matters to the loss may fall all the way, or it would hold up the rest.
        """
        lower = self.lower_at(parameters)
        size = parameters * jnp.where(self.layout.is_weight, 1, jnp.sqrt(metric))
        gradual = (self.layout.marked("is_scale") | self.layout.is_weight) & (size > 1e-3)
        # A positive parameter with no floor must never reach zero itself.
        positive = self.layout.marked("is_scale") & ~self.layout.marked("is_share")
        gradual |= positive & (lower == 0) & (size > 0)
        return jnp.where(gradual, jnp.maximum(lower, 0.1 * parameters), lower)

    def reach(
        self, parameters: Parameters, move: Parameters, metric: Parameters
    ) -> Float[Array, ""]:
        """The share of `move` that stays within the bounds for one step."""
        room = jnp.where(move < 0, self.lowest_next(parameters, metric), self.upper) - parameters
        # Just past the bound, so that `project` lands on it.
        share = jnp.where(move != 0, room / move * (1 + 4 * eps(move)), 1)
        return jnp.clip(share.min(), 0, 1)
