"""Ground costs. Each gives a displacement: a vector whose length is the distance of two atoms."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot._arrays import frozen, select
from mixot.domains import Atom, Domain, Real, Record
from mixot.transport._arguments import as_fields, require_fields
from mixot.transport._ground import all_pairs, safe_power
from mixot.transport._traced import TracedFunction

Vector = Float[Array, " d"]
Plan = Float[Array, "n m"]


class Cost(eqx.Module):
    """A ground distance ρ between atoms. Transport of order r pays ρ^r."""

    @abc.abstractmethod
    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Vector:
        """A vector of length ρ(x, y). Its square is smooth at zero, where ρ itself is not."""

    def displacements(self, domain: Domain, x: PyTree, y: PyTree) -> Float[Array, "n m d"]:
        return all_pairs(functools.partial(self.displacement, domain), x, y)

    def is_flat(self, domain: Domain) -> bool:
        """Whether the displacement is linear in the difference of the atoms."""
        return False

    def centres(self, domain: Domain, x: PyTree, y: PyTree, plan: Plan) -> PyTree:
        """Atoms that make Σ plan_ij ρ²(x_i, y_j) no larger than `x` does, and least if repeated."""
        raise ValueError(
            "A barycentre needs a cost whose centres are known: the default, Weighted, Circular "
            'or "bures".'
        )


class Euclidean(Cost):
    """The domain's metric: Euclidean over an atom's parameters, with arc length for angles."""

    def periods(self, domain: Domain) -> list[Any]:
        """The period of each field, or None."""
        return [part.period for part in domain.parts]

    def differences(self, domain: Domain, x: Atom, y: Atom) -> list[Vector]:
        """x − y field by field, the short way round."""
        fields = zip(domain.parts, domain.split(x), domain.split(y), strict=True)
        gaps = [part.embed(ours) - part.embed(theirs) for part, ours, theirs in fields]
        return list(map(_wrapped, gaps, self.periods(domain)))

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Vector:
        return jnp.concatenate(self.differences(domain, x, y))

    def is_flat(self, domain: Domain) -> bool:
        return all(period is None for period in self.periods(domain))

    def centres(self, domain: Domain, x: PyTree, y: PyTree, plan: Plan) -> PyTree:
        def centre(part: Real, ours: Array, theirs: Array, period: Any) -> Array:
            gaps = all_pairs(lambda a, b: _wrapped((b - a).ravel(), period), ours, theirs)
            return ours + mean_by_row(plan, gaps, part).reshape(ours.shape)

        fields = domain.parts, domain.split(x), domain.split(y), self.periods(domain)
        return domain.join(list(map(centre, *fields)))


class Weighted(Euclidean):
    """ρ² = Σ w_i (θ_i − θ'_i)².

    Args:
        weights: A number or one for each coordinate, or a dict of these by field. A field that is
            left out has weight one. A covariance has d × d coordinates however it is stored.
    """

    weights: PyTree

    def __init__(self, weights: Any):
        self.weights = as_fields(weights, "weights")
        message = "The weights of a cost must be finite and not negative."
        require_fields(self.weights, lambda w: (w >= 0) & (w < np.inf), message)

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Vector:
        gaps = self.differences(domain, x, y)
        weights = by_coordinate(self.weights, domain, gaps, "weights", default=1.0)
        return safe_power(weights, 0.5) * jnp.concatenate(gaps)


class Circular(Euclidean):
    """Arc length, for atoms whose domain does not say that they are angles.

    Args:
        period: A number or one for each coordinate, or a dict of these by field. A field that is
            left out keeps its own metric, and a coordinate with an infinite period is a line.
    """

    period: PyTree

    def __init__(self, period: Any = 2 * math.pi):
        self.period = as_fields(period, "period")
        require_fields(self.period, lambda p: p > 0, "period must be positive.")

    def periods(self, domain: Domain) -> list[Any]:
        given = by_field(self.period, domain, "period")
        own = super().periods(domain)
        return [ours if theirs is None else theirs for ours, theirs in zip(own, given, strict=True)]


class Custom(Cost):
    """The user's function of two atoms. A negative distance is invalid."""

    function: TracedFunction

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Float[Array, " 1"]:
        value = frozen(self.function(*frozen((x, y))))
        # A norm's derivative at zero is NaN, and would spread to every atom.
        smooth = (value > 0) & (value < jnp.inf)
        live = self, x, y
        cost, x, y = select(smooth, live, frozen(live))
        value = jnp.where(smooth, cost.function(x, y), value)
        return jnp.where(value >= 0, value, jnp.nan)[None]


def mean_by_row(plan: Plan, values: Float[Array, "n m d"], part: Real) -> Float[Array, "n d"]:
    """Means weighted by the plan: zero for an empty row, and one for all if `part` is shared."""
    axes = (0, 1) if part.shared else 1
    mass = plan[..., None].sum(axes, keepdims=True)
    mean = jnp.sum(plan[..., None] / jnp.where(mass > 0, mass, 1) * values, axes)
    return jnp.broadcast_to(mean, (len(plan), values.shape[2]))


def by_field(values: Any, domain: Domain, name: str) -> list[Any]:
    """A value, or None, for each part of the domain."""
    if not isinstance(values, Mapping):
        return [values] * len(domain.parts)
    names = domain.names if isinstance(domain, Record) else ()
    if not set(values) <= set(names):
        have = f"the fields {list(names)}" if names else "no fields"
        raise ValueError(f"{name} has the fields {list(values)}, but the atoms have {have}.")
    return [values.get(path[0]) for path in domain.paths]


def by_coordinate(
    values: Any, domain: Domain, fields: list[Vector], name: str, default: float | None = None
) -> Vector:
    """A value for each coordinate of the `fields`."""
    given = [default if value is None else value for value in by_field(values, domain, name)]
    if any(value is None for value in given):
        raise ValueError(f"{name} must have an entry for every field of the atoms.")
    return jnp.concatenate([_spread(*pair, name) for pair in zip(given, fields, strict=True)])


def _spread(value: Any, field: Vector, name: str) -> Vector:
    value = jnp.asarray(value, field.dtype).ravel()
    if value.size not in (1, field.size):
        raise ValueError(
            f"{name} must have one entry, or one for each of {field.size} coordinates, "
            f"not {value.size}."
        )
    return jnp.broadcast_to(value, field.shape)


def _wrapped(gap: Vector, period: Any) -> Vector:
    if period is None:
        return gap
    period = _spread(period, gap, "period")
    turns = jax.lax.stop_gradient(jnp.round(gap / period))
    return jnp.where(period > 0, gap - jnp.where(turns == 0, 0, turns * period), jnp.nan)
