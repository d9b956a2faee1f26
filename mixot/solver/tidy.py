"""Changes to a converged point that are too small to matter to the loss."""

import jax.numpy as jnp

from mixot._arrays import eps, safe_divide
from mixot.solver.descent import Descent
from mixot.solver.problem import Problem
from mixot.solver.space import Parameters


def tidy(problem: Problem, descent: Descent) -> Parameters:
    """Take the last step, land on the bounds that hold, and merge atoms that coincide."""
    space, point = problem.space, descent.best
    rounding = eps(point.value)
    # The next trial costs nothing. If it is this close, its error is of second order.
    close = jnp.sum(point.metric * (descent.trial - point.parameters) ** 2) < rounding**0.7
    parameters = jnp.where(close, descent.trial, point.parameters)

    target = point.parameters - safe_divide(point.gradient, point.metric)
    lower = space.lower_at(parameters)
    weightless = space.layout.is_weight & ((parameters - lower) * problem.count < 1e-4)
    sinks = (target <= lower) | weightless
    if space.k > 1:
        sinks &= ~space.pivot(parameters)
    parameters = jnp.where(sinks & (point.gradient > 0), lower, parameters)
    parameters = jnp.where(target >= space.upper, space.upper, parameters)
    return space.normalise(_merge(problem, parameters, point.metric))


def _merge(problem: Problem, parameters: Parameters, metric: Parameters) -> Parameters:
    """Give the spare weight of coincident atoms to the first of them."""
    space, layout, k = problem.space, problem.space.layout, problem.space.k
    table, curvature = layout.table(parameters), layout.table(metric)[1:]
    weights, atoms = table[0], table[1:]
    squares = (atoms[..., None] - atoms[:, None]) ** 2
    distance = (squares * (curvature[..., None] + curvature[:, None])).sum(0)
    close = distance <= eps(weights) ** 0.7 * jnp.minimum(weights, weights[:, None]) ** 2
    host = jnp.argmax((close & (weights > 0)) | jnp.eye(k, dtype=bool), axis=1)
    least = space.lower[:k]
    merged = least + jnp.where(host == jnp.arange(k)[:, None], weights - least, 0).sum(1)
    return parameters.at[:k].set(merged)
