"""`fixed=`, `bounds=`, `shared=`, `min_weight=` and `live=`, read and checked."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mixot._arrays import MASS_TOLERANCE, as_numbers, is_concrete
from mixot.domains import Domain, Real, Record, UnitInterval
from mixot.solver.constraints import Constraints
from mixot.status import require

_WEIGHTS, _BACKGROUND = ("weights",), ("background",)


def read_constraints(
    domain: Domain,
    k: int,
    fixed: Any = None,
    bounds: Any = None,
    min_weight: Any = None,
    live: Any = None,
    shared: Any = None,
    background: bool = False,
) -> tuple[Constraints, Any]:
    """Checked constraints, and whether traced ones passed."""
    extras = (_WEIGHTS, _BACKGROUND)[: 1 + background]
    options = {"fixed": fixed, "bounds": bounds, "shared": shared}
    fixed, bounds, shared = (_by_path(o, domain, label, extras) for label, o in options.items())
    parts, lowers, uppers, valid, labelled = [], [], [], True, False
    for path, part in zip(domain.paths, domain.parts, strict=True):
        part = _share(part, shared[path], _label(path)) if path in shared else part
        lower, upper, holds, by_atom = _read_limits(part, k, fixed, bounds, path)
        lowers.append(lower)
        uppers.append(upper)
        own = path in fixed or path in bounds
        parts.append(part.constrainable() if own else part)
        valid, labelled = valid & holds, labelled or by_atom

    if live is not None:
        live = _for_each_atom(live, k, "live") != 0
        valid &= require(live.any(), "live must keep at least one atom.")
    in_use = np.ones(k, bool) if live is None else live
    if shared.get(_WEIGHTS, False):
        if _WEIGHTS in fixed:
            raise ValueError("The weights cannot be both fixed and shared.")
        fixed[_WEIGHTS] = 1 / in_use.sum()
    least, most, holds, by_atom = _read_weights(k, fixed, bounds, min_weight, in_use, background)

    bounded = {*fixed, *bounds} - set(extras)
    domain = domain.with_parts(parts)
    limits = (domain.join(lowers), domain.join(uppers)) if bounded else None
    constrained = frozenset(bounded | set(shared) - set(extras))
    return Constraints(
        domain, k, background, limits, least, most, live, constrained, labelled or by_atom
    ), valid & holds


def _read_weights(
    k: int, fixed: dict, bounds: dict, min_weight: Any, live: Any, background: bool
) -> tuple[Any, Any, Any, bool]:
    """The bounds on the weights, a background's last, and whether they tell the atoms apart."""
    given = {*fixed, *bounds}
    if min_weight is None and not given & {_WEIGHTS, _BACKGROUND}:
        return None, None, True, False
    if background and _WEIGHTS in given:
        raise NotImplementedError(
            'Beside a background, only min_weight= and "background" constrain the weights.'
        )
    lower, upper, valid, labelled = _read_limits(UnitInterval(), k, fixed, bounds, _WEIGHTS)
    xp: Any = np if is_concrete(fixed, bounds, min_weight, live) else jnp
    if min_weight is not None:
        labelled |= np.ndim(min_weight) > 0
        min_weight = _for_each_atom(min_weight, k, "min_weight")
        valid &= require(
            (min_weight >= 0) & (min_weight <= upper),
            "min_weight must not be negative, nor above a weight's fixed value or bound.",
        )
        lower = xp.maximum(lower, min_weight)
    if background:
        *ends, holds, _ = _read_limits(UnitInterval(), 1, fixed, bounds, _BACKGROUND)
        lower, upper = xp.append(lower, ends[0]), xp.append(upper, ends[1])
        live, valid = xp.append(live, True), valid & holds
    lower = xp.maximum(lower, 0)
    message = "The weights cannot sum to one within their fixed values, bounds and min_weight."
    least, most = (xp.where(live, end, 0).sum() for end in (lower, upper))
    valid &= require((least <= 1 + MASS_TOLERANCE) & (most >= 1 - MASS_TOLERANCE), message)
    return lower, upper if given & {_WEIGHTS, _BACKGROUND} else None, valid, labelled


def _label(path: tuple) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _by_path(option: Any, domain: Domain, label: str, extras: tuple = ()) -> dict[tuple, Any]:
    """An option's value for each field that it names."""
    if option is None:
        return {}
    if label == "shared" and isinstance(option, str):
        option = [option]
    if isinstance(option, tuple | list | set):
        if label == "shared" and all(isinstance(name, str) for name in option):
            option = dict.fromkeys(option, True)
        elif label == "bounds" and any(isinstance(side, Mapping) for side in option):
            sides = [side or {} for side in option]
            option = {name: [side.get(name) for side in sides] for side in sides for name in side}
    if not isinstance(domain, Record) and not isinstance(option, Mapping):
        return {(): option}
    fields = dict(domain.fields) if isinstance(domain, Record) else {"atoms": domain}
    names = [*fields, *(name for (name,) in extras)]
    if not isinstance(option, Mapping) or not set(option) <= set(names):
        given = list(option) if isinstance(option, Mapping) else type(option).__name__
        raise ValueError(f"{label} must be a dict with keys among {names}, not {given}.")
    values = {}
    for name, value in option.items():
        prefix = (name,) if isinstance(domain, Record) or name != "atoms" else ()
        own = _by_path(value, fields.get(name, Real()), label)
        values |= {prefix + path: entry for path, entry in own.items()}
    return values


def _share(part: Real, entries: Any, label: str) -> Real:
    entries = np.asarray(entries)
    if entries.dtype != bool or entries.shape not in ((), part.shape):
        raise ValueError(f"shared{label} must be True, or a mask of shape {part.shape}.")
    if entries.all() or not entries.any():
        return dataclasses.replace(part, shared=bool(entries.all()) or part.shared)
    if part.entangled:
        raise ValueError(
            f"shared{label} cannot share only some entries, which constrain each other."
        )
    return dataclasses.replace(part, shared=tuple(entries.ravel().tolist()))


def _read_limits(
    part: Real, k: int, fixed: dict, bounds: dict, path: tuple
) -> tuple[Any, Any, Any, bool]:
    """A field's bounds for every atom, whether traced ones passed, and whether atoms differ."""
    label, ends = _label(path), bounds.get(path, (None, None))
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise ValueError(f"bounds{label} must be a pair (lower, upper), with None for no bound.")
    lower = _read_field(ends[0], part, k, f"bounds{label}", -np.inf)
    upper = _read_field(ends[1], part, k, f"bounds{label}", np.inf)
    value = _read_field(fixed.get(path), part, k, f"fixed{label}", np.nan)
    by_atom = any(len(a) > 1 for a in (lower, upper, value))
    *ends, valid = _combine(part, lower, upper, value, label)
    lower, upper = (a.__array_namespace__().broadcast_to(a, (k, *part.shape)) for a in ends)
    return lower, upper, valid, by_atom


def _read_field(value: Any, part: Real, k: int, label: str, absent: float) -> Any:
    """A value for all atoms or for each, with an axis of 1 or k. NaN and None become `absent`."""
    value = as_numbers(np.nan if value is None else value, label)
    value = value.__array_namespace__().where(value != value, absent, value)
    if value.shape == ():
        return part.spread_bound(value, absent)[None]
    if value.shape == (k, *part.shape) or (value.size == k and part.size == 1):
        value = value.reshape(k, *part.shape)
        same = (value == value[0]) | ((value != value) & (value[0] != value[0]))
        own = ~np.reshape(part.shared, part.shape if np.ndim(part.shared) else ())
        require(same | own, f"{label} must be the same for every atom, since they share it.")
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
    unjudged = free.any(tuple(range(1, free.ndim)), keepdims=True) if part.entangled else free
    valid = require(part.contains(value) | unjudged, f"fixed{label} must be {part.requirement}.")
    valid &= require(lower <= upper, f"bounds{label} has a lower bound above its upper bound.")
    valid &= require(
        free | ((lower <= value) & (value <= upper)), f"fixed{label} lies outside bounds{label}."
    )
    lower, upper = xp.where(free, lower, value), xp.where(free, upper, value)
    message = (
        f"The constraints on {label or 'the atoms'} leave no value that is {part.requirement}."
    )
    return lower, upper, valid & require(part.admits(lower, upper), message)


def _for_each_atom(value: Any, k: int, label: str) -> Any:
    value = as_numbers(value, label)
    if value.shape not in ((), (k,)):
        raise ValueError(f"{label} must be one value or k = {k} values, not shape {value.shape}.")
    return value * np.ones(k, value.dtype)
