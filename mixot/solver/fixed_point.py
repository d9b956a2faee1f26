"""Derivatives through the fixed point of EM, for models whose Hessian would cost too much.

With θ = M(θ) for EM's map M, a change dM moves the optimum by (I - ∂M)⁻¹ dM. That matrix is the
Hessian over the complete data's information, so its eigenvalues lie in (0, 1] and a Krylov
solver needs few products. Bounds and floors are part of M.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot._arrays import eps, frozen, push
from mixot.solver.em import information
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem

Operator = Callable[[Parameters], Parameters]
_ROUNDS, _STEPS = 12, 40


def em_tangent(
    problem: Problem,
    tangent: Problem,
    parameters: Parameters,
    damping: Array | None,
    margin: Float[Array, ""],
) -> Parameters:
    """The move of the optimum. Undamped, it is NaN if an eigenvalue is under `margin`."""
    layout = problem.space.layout
    present = frozen(parameters[: layout.k]) > 0
    metric = frozen(information(problem, parameters))
    used = layout.used(present) & (metric > 0) & (metric < jnp.inf)
    root = jnp.sqrt(jnp.where(used, metric, 1))

    def image(problem: Problem, parameters: Parameters) -> Parameters:
        _, mass, statistics = problem.em_sums(parameters)
        updated = problem.em_update(parameters, jnp.where(present, mass, 0), statistics)
        return jnp.where(used, root * updated, 0)

    force = push(lambda problem: image(problem, parameters), problem, tangent)
    _, contraction = jax.linearize(lambda p: image(problem, p), parameters)

    def operator(move: Parameters) -> Parameters:
        own = move if damping is None else (1 + damping) * move
        return own - contraction(jnp.where(used, move / root, 0))

    def backward(operator: Operator, target: Parameters) -> Parameters:
        solution, solved = _solve(operator, target)
        if damping is not None:
            return solution
        return jnp.where(solved & (margin * _size(solution) <= _size(target)), solution, jnp.nan)

    def forward(operator: Operator, target: Parameters) -> Parameters:
        if damping is not None:
            return backward(operator, target)
        # A change in the data may miss a direction that they do not identify. Noise will not.
        noise = jax.random.normal(jax.random.key(0), target.shape, target.dtype)
        move, probe = jax.vmap(lambda own: backward(operator, own))(jnp.stack([target, noise]))
        return jnp.where(jnp.isnan(probe), jnp.nan, move)

    move = jax.lax.custom_linear_solve(operator, force, forward, backward)
    return jnp.where(used, move / root, 0)


def _size(vector: Parameters) -> Float[Array, ""]:
    return abs(vector).max()


def _solve(operator: Operator, target: Parameters) -> tuple[Parameters, Bool[Array, ""]]:
    """The best solution found, and whether it is accurate."""
    import lineax as lx

    tolerance = eps(target) ** 0.6
    goal = tolerance * _size(target)
    system = lx.FunctionLinearOperator(operator, jax.ShapeDtypeStruct(target.shape, target.dtype))

    # In float32 lineax's BiCGStab takes a negative inner product for a breakdown, so restart it.
    def refine(state: tuple) -> tuple:
        solution, residual, best, least, rounds = state
        size = _size(residual)
        solver = lx.BiCGStab(0.0, tolerance, max_steps=_STEPS)
        step = lx.linear_solve(system, residual / size, solver, throw=False).value
        # An exact first step breaks it down too, and then a plain step of EM is right.
        solution += jnp.where(jnp.isfinite(step).all(), size * step, residual)
        residual = target - operator(solution)
        better = _size(residual) < least
        best, least = jnp.where(better, solution, best), jnp.where(better, _size(residual), least)
        return solution, residual, best, least, rounds + 1

    def accurate(state: tuple) -> Bool[Array, ""]:
        return state[3] <= goal + 30 * eps(target) * _size(state[2])

    zero = jnp.zeros_like(target)
    state = jax.lax.while_loop(
        lambda state: ~accurate(state) & (state[4] < _ROUNDS),
        refine,
        (zero, target, zero, _size(target), 0),
    )
    return state[2], accurate(state)
