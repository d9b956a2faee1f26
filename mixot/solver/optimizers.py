"""A user's optax optimizer as a stepper.

The optimizer descends in unconstrained coordinates. They reach a bound at a finite point, by
squares and squared sines, so an optimum on a bound is an ordinary minimum to it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import safe_divide
from mixot.methods._base import Derivatives
from mixot.solver.descent import Point, Stepper
from mixot.solver.layout import Parameters
from mixot.solver.newton import newton_point
from mixot.solver.space import Space


class _State(NamedTuple):
    """The optimizer sees `position`, in units from an origin, and the loss over `curvature`."""

    origin: Parameters
    position: Parameters
    unit: Parameters
    curvature: Float[Array, ""]
    inner: Any


class Optimizer(Stepper):
    optimizer: optax.GradientTransformation

    patience = 1000

    def sums(self, parameters: Parameters, steps: Int[Array, ""]) -> Derivatives:
        return self.problem.derivatives(parameters)

    def point(self, parameters: Parameters, sums: Derivatives) -> Point:
        return newton_point(self.problem.space, parameters, sums)._replace(model=None)

    def init(self, parameters: Parameters) -> _State:
        space = self.problem.space
        free = _release(space, parameters)
        metric = self.evaluate(_confine(space, free), jnp.zeros((), jnp.int32)).metric
        slope = jax.jvp(lambda z: _entrywise(space, z), (free,), (jnp.ones_like(free),))[1]
        # Units in which each coordinate has the same curvature, so one learning rate suits all.
        is_weight, own = space.layout.is_weight, metric * slope**2
        curvature = jnp.where(is_weight, own, 0).sum() / (8 * space.k)
        curvature = jnp.where(curvature > 0, curvature, 1)
        unit = jnp.minimum(jnp.sqrt(curvature / own), 3 * jnp.maximum(abs(free), 1))
        unit = jnp.where(space.layout.simplices.inside, 0.5, unit)
        position = jnp.zeros_like(free)
        return _State(free, position, unit, curvature, self.optimizer.init(position))

    def update(
        self,
        gradient: Parameters,
        state: _State,
        parameters: Parameters,
        *,
        point: Point,
        best: Point,
        accepted: Bool[Array, ""],
    ) -> tuple[Parameters, _State]:
        origin, position, unit, curvature, inner = state

        def locate(position: Parameters) -> Parameters:
            return _confine(self.problem.space, origin + unit * position)

        (slope,) = jax.vjp(locate, position)[1](gradient / curvature)
        updates, inner = optax.with_extra_args_support(self.optimizer).update(
            slope,
            inner,
            position,
            value=point.value / curvature,
            grad=slope,
            value_fn=lambda position: self.problem.loss(locate(position)) / curvature,
        )
        position += jnp.asarray(updates)
        return locate(position) - parameters, state._replace(position=position, inner=inner)


def _ends(space: Space) -> tuple[Array, Array, Array, Array]:
    below, above = jnp.isfinite(space.lower), jnp.isfinite(space.upper)
    return below, above, jnp.where(below, space.lower, 0), jnp.where(above, space.upper, 0)


def _entrywise(space: Space, free: Parameters) -> Parameters:
    below, above, lower, upper = _ends(space)
    one_sided = jnp.where(below, lower + free**2, jnp.where(above, upper - free**2, free))
    return jnp.where(below & above, lower + (upper - lower) * jnp.sin(free) ** 2, one_sided)


def _confine(space: Space, free: Parameters) -> Parameters:
    return space.normalise(_entrywise(space, free))


def _release(space: Space, parameters: Parameters) -> Parameters:
    """The inverse of `_confine`, but just off a bound, where the gradient would vanish."""
    below, above, lower, upper = _ends(space)
    room = jnp.where(below, parameters - lower, upper - parameters)
    angle = jnp.arcsin(jnp.sqrt(jnp.clip(safe_divide(room, upper - lower), 0, 1)))
    free = jnp.where(below & above, jnp.minimum(angle, jnp.pi / 2 - 1e-3), jnp.sqrt(room))
    return jnp.where(below | above, jnp.where(free > 0, free, 1e-3), parameters)
