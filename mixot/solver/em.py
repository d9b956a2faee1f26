"""EM with Anderson acceleration, for models whose Hessian would cost too much."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import eps, matmul, safe_divide
from mixot._linalg import solve_definite
from mixot.solver.descent import Point, Stepper
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem

_MEMORY = 10


def information(problem: Problem, parameters: Parameters, ease: Array | float = 1) -> Parameters:
    """The diagonal of the complete data's information, with each weight's divided by `ease`."""
    measure = problem.space.layout.measure(parameters)
    weights = measure.weights
    units = jax.vmap(problem.kernel.coordinate_units, out_axes=1)(measure.atoms)
    own = safe_divide(jnp.ones_like(weights), weights * ease)
    return problem.space.layout.add_up(jnp.concatenate([own[None], weights / units**2]).ravel())


class _History(NamedTuple):
    """Recent changes in EM's image and in its step, and how far to trust them."""

    images: Float[Array, "memory p"]
    steps: Float[Array, "memory p"]
    previous: tuple[Parameters, Parameters]
    radius: Float[Array, ""]
    plain: Bool[Array, ""]


class AcceleratedEM(Stepper):
    """Extrapolates EM's map from its recent steps, and takes a plain step after a failure.

    EM's step is the natural gradient in the complete data's information, so its length in that
    metric measures stationarity as the projected gradient would.
    """

    patience = 30

    def sums(self, parameters: Parameters, steps: Int[Array, ""]) -> tuple:
        return self.problem.em_sums(parameters)

    def point(self, parameters: Parameters, sums: tuple) -> Point:
        problem, space, layout = self.problem, self.problem.space, self.problem.space.layout
        value, mass, statistics = sums
        image = problem.em_update(parameters, mass, statistics)
        # A light atom that wants to grow is far from stationary, however small its step is.
        weights = parameters[: space.k]
        growing = (mass > 1.01) & (image[: space.k] > weights)
        metric = information(problem, parameters, jnp.where(growing, weights + 1e-10, 1))
        step = image - parameters
        if (is_share := layout.marked("is_share")).any():
            # So is a probability that is leaving its bound.
            before, after = (
                jnp.minimum(p - space.lower, space.upper - p) for p in (parameters, image)
            )
            leaving = is_share & (after > 1.01 * before + 2 * eps(step) * image) & (before < 1e-3)
            metric /= jnp.where(leaving, after + 1e-10, 1)
        stationarity = space.stationarity(parameters, step, metric)
        return Point(parameters, value, -metric * step, metric, stationarity, image)

    def init(self, parameters: Parameters) -> _History:
        blank = jnp.zeros((_MEMORY, len(parameters)), parameters.dtype)
        unknown = jnp.full_like(parameters, jnp.nan)
        return _History(
            blank, blank, (unknown, unknown), jnp.ones_like(blank[0, 0]), jnp.array(True)
        )

    def trusts(self, state: _History) -> Bool[Array, ""]:
        return state.plain

    def update(
        self,
        gradient: Parameters,
        state: _History,
        parameters: Parameters,
        *,
        point: Point,
        best: Point,
        accepted: Bool[Array, ""],
    ) -> tuple[Parameters, _History]:
        latest = point.model, point.model - parameters
        images, steps = (
            jnp.concatenate([jnp.nan_to_num(new - old)[None], past[:-1]])
            for new, old, past in zip(latest, state.previous, state[:2], strict=True)
        )
        image, unit = best.model, jnp.sqrt(best.metric)
        step = (image - best.parameters) * unit
        scaled = steps * unit
        lengths = jnp.linalg.norm(scaled, axis=1)
        scaled = safe_divide(scaled, lengths[:, None])
        gram = matmul(scaled, scaled.T) + 100 * eps(step) * jnp.eye(_MEMORY, dtype=step.dtype)
        mix, _ = solve_definite(gram, matmul(scaled, step))
        extra = jnp.nan_to_num(-matmul(safe_divide(mix, lengths), images))
        # A secant model is drawn to saddles too. Where it points uphill, go the other way.
        extra *= jnp.where(matmul(step + extra * unit, step) < 0, -1, 1)

        radius = jnp.where(accepted, state.radius * jnp.where(state.plain, 1, 2), state.radius / 4)
        stretch = safe_divide(jnp.linalg.norm(extra * unit), jnp.linalg.norm(step))
        radius = jnp.clip(radius, 1, 2 * stretch + 2)
        space = self.problem.space
        free = (image > space.lower_at(image)) & (image < space.upper)
        extra = jnp.where(accepted & free, extra * jnp.fmin(radius / stretch, 1), 0)
        # EM cannot revive a weight of zero, so no extrapolation may reach one.
        shares = space.layout.is_weight | space.layout.marked("is_share")
        within = jnp.clip(extra, 0.8 * (space.lower - image), 0.8 * (space.upper - image))
        extra = jnp.where(shares, within, extra)
        move = image - parameters + extra * space.reach(image, extra, best.metric)
        return move, _History(images, steps, latest, radius, ~accepted)
