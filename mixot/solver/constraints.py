"""What the user asked of the measure, and the `Space` that it makes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixot._arrays import principal, replaced
from mixot._joint import joint_domain
from mixot.domains import Atom, Domain, Real
from mixot.solver.layout import Layout
from mixot.solver.space import Space
from mixot.solver.units import Units


class Constraints(eqx.Module):
    """A fixed value is a pair of equal bounds.

    Attributes:
        domain: The kernel's, with what the atoms share.
        limits: The lower and the upper bounds, each shaped like the atoms, if any were given.
        least: The lower bounds on the weights, a background's last, if any were given.
        most: Likewise the upper bounds.
        constrained: The paths of the fields that are fixed, bounded or shared.
        labelled: Whether atoms have constraints of their own.
    """

    domain: Domain = eqx.field(static=True)
    k: int = eqx.field(static=True)
    background: bool = eqx.field(static=True)
    limits: tuple[Atom, Atom] | None
    least: Float[Array, " k"] | None
    most: Float[Array, " k"] | None
    live: Bool[Array, " k"] | None
    constrained: frozenset[tuple] = eqx.field(static=True)
    labelled: bool = eqx.field(static=True)

    @property
    def layout(self) -> Layout:
        domain = joint_domain(self.domain) if self.background else self.domain
        return Layout(domain, self.k + self.background, self.background)

    @property
    def in_use(self) -> Bool[Array, " k"]:
        return jnp.ones(self.k, bool) if self.live is None else self.live

    @property
    def keeps_order(self) -> bool:
        return self.labelled or self.live is not None

    def transformed(self, transform: Callable[[Atom], Atom]) -> "Constraints":
        return replaced(self, limits=self.limits and tuple(map(transform, self.limits)))

    def restore(self, atoms: Atom) -> Atom:
        """Put back the bounds that a change of units rounded, and free angles in one turn."""

        def hold(part: Real, value: Array, *ends: Array) -> Array:
            if not ends:
                return principal(value, part.period)
            lower, upper = ends
            value = jnp.where(
                jnp.isinf(lower) & jnp.isinf(upper), principal(value, part.period), value
            )
            return jnp.where(value <= lower, lower, jnp.where(value >= upper, upper, value))

        return self.domain.map(hold, atoms, *(self.limits or ()))

    def _own_bounds(self, dtype: Any) -> tuple[Array, Array]:
        live = jnp.append(self.in_use, np.ones(int(self.background), bool))

        def side(weights: Any, atoms: Atom | None, unbounded: float) -> Array:
            def encode(part: Real, *value: Array) -> Array:
                if not value or part != part.constrainable():
                    return jnp.full((part.size, self.k), unbounded, dtype)
                return jax.vmap(part.encode, out_axes=1)(*value)

            given = () if atoms is None else (atoms,)
            table = jnp.concatenate(self.domain.split(self.domain.map(encode, *given)))
            if self.background:
                flags = ~self.layout.is_atom
                table = jnp.vstack([table[:, np.arange(self.k + 1) % self.k], flags])
            weights = jnp.where(live, max(unbounded, 0) if weights is None else weights, 0)
            return self.layout.gather(jnp.vstack([weights, table]).astype(dtype))

        lower, upper = self.limits or (None, None)
        return side(self.least, lower, -np.inf), side(self.most, upper, np.inf)

    def parameter_count(self, dtype: Any) -> Array:
        """The parameters that are neither fixed nor those of an atom that is not live."""
        layout = self.layout
        lower, upper = self._own_bounds(dtype)
        free = layout.used(upper[: layout.k] > 0) & (lower < upper)
        # In a set that sums to one, one free entry follows from the rest.
        return jnp.sum(free & ~layout.simplices.largest(free.astype(dtype)))

    def space(self, units: Units, box: tuple[Any, Any]) -> Space:
        """The feasible set, where the user's bounds override the domain's floors and `box`."""
        layout, dtype = self.layout, units.scale.dtype
        own_lower, own_upper = self._own_bounds(dtype)
        fields = layout.domain.parts, layout.domain.over_columns(units.resolution)
        limits = [(part.size, part.limits(own)) for part, own in zip(*fields, strict=True)]

        def defaults(side: int, weights: float) -> Array:
            ends = jnp.concatenate([jnp.full(size, ends[side], dtype) for size, ends in limits])
            tighter = jnp.minimum if side else jnp.maximum
            column = jnp.append(weights, tighter(ends, box[side])).astype(dtype)
            return layout.gather(jnp.broadcast_to(column[:, None], layout.position.shape))

        default_lower, default_upper = defaults(0, 0.0), defaults(1, np.inf)
        lower = jnp.clip(default_lower, own_lower, own_upper)
        upper = jnp.clip(default_upper, own_lower, own_upper)
        floor = jnp.where(default_lower > 0, default_lower, default_upper)
        binding = layout.marked("has_floor") & (own_lower < floor) & (floor < own_upper)
        fields = zip(self.domain.paths, self.domain.parts, strict=True)
        tables = self.limits is not None and any(
            p.simplices and path in self.constrained for path, p in fields
        )
        return Space(
            layout,
            lower,
            upper,
            jnp.where(binding, floor, jnp.nan),
            units.zero.ravel(),
            floored=tables or self.least is not None,
            capped=tables or self.most is not None,
            labelled=self.labelled,
        )
