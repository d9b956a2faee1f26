"""`fixed=`, `bounds=`, `min_weight=` and `live=`: from the atoms' units to a `Space`."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixot._arrays import as_numbers, is_concrete
from mixot.domains import Atom, Domain, Real, Record
from mixot.solver.space import Layout, Space
from mixot.solver.units import Units
from mixot.status import require


class Constraints(eqx.Module):
    """What the user asked of the measure. A fixed value is a pair of equal bounds.

    Attributes:
        limits: The lower and the upper bounds, each shaped like the atoms, if any were given.
        by_atom: Whether atoms have constraints of their own, and so must keep their order.
    """

    layout: Layout
    limits: tuple[Atom, Atom] | None
    min_weight: Float[Array, " k"] | None
    live: Bool[Array, " k"] | None
    by_atom: bool = eqx.field(static=True)

    def transformed(self, transform: Callable[[Atom], Atom]) -> "Constraints":
        limits = self.limits and (transform(self.limits[0]), transform(self.limits[1]))
        return Constraints(self.layout, limits, self.min_weight, self.live, self.by_atom)

    def restore(self, atoms: Atom) -> Atom:
        """Put back exactly the bounds and fixed values that a change of units rounded."""
        if self.limits is None:
            return atoms

        def hold(value: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(value <= lower, lower, jnp.where(value >= upper, upper, value))

        return jax.tree.map(hold, atoms, *self.limits)

    def _own_bounds(self, dtype: Any) -> tuple[Array, Array]:
        layout, k = self.layout, self.layout.k
        live = jnp.ones(k, bool) if self.live is None else self.live
        least = jnp.zeros(k, dtype) if self.min_weight is None else self.min_weight
        weights = jnp.where(live, least, 0), jnp.where(live, jnp.inf, 0).astype(dtype)
        if self.limits is None:
            rest = jnp.full(layout.size - k, jnp.inf, dtype)
            return jnp.concatenate([weights[0], -rest]), jnp.concatenate([weights[1], rest])

        def bounds(weights: Array, atoms: Atom, unbounded: float) -> Array:
            def encode(part: Real, value: Array) -> Array:
                if part != part.constrainable():
                    return jnp.full((part.size, k), unbounded, dtype)
                return jax.vmap(part.encode, out_axes=1)(value)

            coordinates = layout.domain.split(layout.domain.map(encode, atoms))
            return layout.gather(jnp.concatenate([weights[None], *coordinates]))

        return bounds(weights[0], self.limits[0], -np.inf), bounds(
            weights[1], self.limits[1], np.inf
        )

    def parameter_count(self, dtype: Any) -> Array:
        """The parameters that are neither fixed nor those of an atom that is not live."""
        layout = self.layout
        lower, upper = self._own_bounds(dtype)
        live = jnp.broadcast_to(upper[: layout.k] > 0, layout.position.shape)
        used = layout.add_up(live.ravel().astype(dtype)) > 0
        return jnp.sum(used & (lower < upper)) - 1

    def space(self, units: Units, box: tuple[Any, Any]) -> Space:
        """The feasible set, where the user's bounds override the domain's floors and `box`."""
        layout, resolution, dtype = self.layout, units.resolution, units.scale.dtype
        own_lower, own_upper = self._own_bounds(dtype)

        def defaults(side: int, weights: float) -> Array:
            ends = [
                jnp.full(p.size, p.limits(resolution)[side], dtype) for p in layout.domain.parts
            ]
            tighter = jnp.minimum if side else jnp.maximum
            column = jnp.append(weights, tighter(jnp.concatenate(ends), box[side])).astype(dtype)
            return layout.gather(jnp.broadcast_to(column[:, None], layout.position.shape))

        default_lower, default_upper = defaults(0, 0.0), defaults(1, np.inf)
        lower = jnp.clip(default_lower, own_lower, own_upper)
        upper = jnp.clip(default_upper, own_lower, own_upper)
        floor = jnp.where(default_lower > 0, default_lower, default_upper)
        binding = layout.marked("is_scale") & (own_lower < floor) & (floor < own_upper)
        floor = jnp.where(binding, floor, jnp.nan)
        return Space(layout, lower, upper, floor, units.zero.ravel(), self.min_weight is not None)


def read_constraints(
    domain: Domain, k: int, fixed: Any, bounds: Any, min_weight: Any, live: Any
) -> tuple[Constraints, Any]:
    """Checked constraints, and whether traced ones passed."""
    names = domain.names if isinstance(domain, Record) else (None,)
    fixed, bounds = _by_field(fixed, names, "fixed"), _by_field(_pair_up(bounds), names, "bounds")
    parts, lowers, uppers, valid, by_atom = [], [], [], True, False
    for name, part in zip(names, domain.parts, strict=True):
        label = "" if name is None else f"[{name!r}]"
        ends = bounds.get(name, (None, None))
        if not isinstance(ends, tuple | list) or len(ends) != 2:
            raise ValueError(
                f"bounds{label} must be a pair (lower, upper), with None for no bound."
            )
        lower = _read_field(ends[0], part, k, f"bounds{label}", -np.inf)
        upper = _read_field(ends[1], part, k, f"bounds{label}", np.inf)
        value = _read_field(fixed.get(name), part, k, f"fixed{label}", np.nan)
        by_atom |= any(len(a) > 1 for a in (lower, upper, value))
        lower, upper, holds = _combine(part, lower, upper, value, label)
        shape = (k, *part.shape)
        lowers.append(lower.__array_namespace__().broadcast_to(lower, shape))
        uppers.append(upper.__array_namespace__().broadcast_to(upper, shape))
        parts.append(part.constrainable() if name in fixed or name in bounds else part)
        valid &= holds

    if live is not None:
        live = _for_each_atom(live, k, "live") != 0
        valid &= require(live.any(), "live must keep at least one atom.")
        by_atom = True
    if min_weight is not None:
        by_atom |= np.ndim(min_weight) > 0
        min_weight = _for_each_atom(min_weight, k, "min_weight")
        total = (min_weight if live is None else min_weight * live).sum()
        message = "min_weight must not be negative, and k times it must not exceed one."
        valid &= require((min_weight >= 0) & (total <= 1 + 1e-6), message)

    domain = parts[0] if names == (None,) else Record(**domain.join(parts))
    limits = (domain.join(lowers), domain.join(uppers)) if fixed or bounds else None
    return Constraints(Layout(domain, k), limits, min_weight, live, by_atom), valid


def _pair_up(bounds: Any) -> Any:
    """A pair of dicts as a dict of pairs."""
    if not isinstance(bounds, tuple | list) or not any(isinstance(b, Mapping) for b in bounds):
        return bounds
    sides = [side or {} for side in bounds]
    return {name: [side.get(name) for side in sides] for side in sides for name in side}


def _by_field(option: Any, names: tuple[str | None, ...], label: str) -> dict[Any, Any]:
    if option is None:
        return {}
    if names == (None,):
        if isinstance(option, Mapping):
            raise ValueError(f"This kernel's atoms are one array, so {label} cannot be a dict.")
        return {None: option}
    if not isinstance(option, Mapping) or not set(option) <= set(names):
        given = list(option) if isinstance(option, Mapping) else type(option).__name__
        raise ValueError(f"{label} must be a dict with keys among {list(names)}, not {given}.")
    return {name: value for name, value in option.items() if value is not None}


def _read_field(value: Any, part: Real, k: int, label: str, absent: float) -> Any:
    """A value for all atoms or for each, with an axis of 1 or k. NaN and None become `absent`."""
    value = as_numbers(np.nan if value is None else value, label)
    value = value.__array_namespace__().where(value != value, absent, value)
    if value.shape == ():
        return part.spread_bound(value, absent)[None]
    if value.shape == (k, *part.shape) or (value.size == k and part.size == 1):
        value = value.reshape(k, *part.shape)
        if part.shared:
            same = (value == value[0]) | ((value != value) & (value[0] != value[0]))
            require(same, f"{label} must be the same for every atom, since they share it.")
        return value
    if value.shape == part.shape:
        return value[None]
    raise ValueError(
        f"{label} has shape {value.shape}. Give one number, one atom's shape {part.shape}, or "
        f"all k atoms' shape {(k, *part.shape)}, with NaN for entries that are free."
    )


def _combine(part: Real, lower: Any, upper: Any, value: Any, label: str) -> tuple[Any, Any, Any]:
    xp: Any = np if is_concrete(lower, upper, value) else jnp
    free = value != value
    partly_free = free.any(tuple(range(1, free.ndim)), keepdims=True)
    # A matrix can be judged only whole, and any other entry alone.
    unjudged = partly_free if len(part.shape) == 2 else free
    valid = require(part.contains(value) | unjudged, f"fixed{label} must be {part.requirement}.")
    valid &= require(lower <= upper, f"bounds{label} has a lower bound above its upper bound.")
    valid &= require(
        free | ((lower <= value) & (value <= upper)), f"fixed{label} lies outside bounds{label}."
    )
    if len(part.shape) < 2:
        nearest = xp.clip(0.5, lower, upper)
        message = f"bounds{label} leaves no value that is {part.requirement}."
        valid &= require(part.contains(nearest), message)
    return xp.where(free, lower, value), xp.where(free, upper, value), valid


def _for_each_atom(value: Any, k: int, label: str) -> Any:
    value = as_numbers(value, label)
    if value.shape not in ((), (k,)):
        raise ValueError(f"{label} must be one value or k = {k} values, not shape {value.shape}.")
    return value * np.ones(k, value.dtype)
