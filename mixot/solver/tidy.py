"""Changes to a converged point that are too small to matter to the loss."""

import jax.numpy as jnp

from mixot._arrays import eps, safe_divide
from mixot.solver.descent import Descent
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem


def tidy(problem: Problem, descent: Descent) -> Parameters:
    """Take the last step, land on the bounds that hold, and merge atoms that coincide."""
    space, point = problem.space, descent.best
    rounding = eps(point.value)
    # The next trial costs nothing. If it is this close, its error is of second order.
    close = jnp.sum(point.metric * (descent.trial - point.parameters) ** 2) < rounding**0.7
    parameters = jnp.where(close, descent.trial, point.parameters)

    target = point.parameters - safe_divide(point.gradient, point.metric)
    lower = space.lower_at(parameters)
    # A share this close to its bound stands for no part of a row.
    shares = space.layout.is_weight | space.layout.marked("is_share")
    near = jnp.where(space.layout.is_weight, 0, 20 * rounding) + 1e-4 / problem.count
    inert = ~space.layout.is_weight & (point.gradient == 0)
    falls = (target <= lower) | (shares & (parameters - lower < near))
    rises = (target >= space.upper) | (shares & (space.upper - parameters < near))
    free = ~space.pivot(parameters, point.gradient)
    parameters = jnp.where(free & falls & ((point.gradient > 0) | inert), lower, parameters)
    parameters = jnp.where(free & rises & ((point.gradient < 0) | inert), space.upper, parameters)
    # A cap or a penalty on the weights may be why an atom is split in two.
    if space.capped or problem.method.is_penalised:
        return space.project(parameters)
    return space.normalise(_merge(problem, parameters, point.metric))


def _merge(problem: Problem, parameters: Parameters, metric: Parameters) -> Parameters:
    """Give the spare weight of coincident atoms to the first of them."""
    space, layout, k = problem.space, problem.space.layout, problem.space.k
    table, curvature = layout.table(parameters), layout.table(metric)[1:]
    weights, atoms = table[0], table[1:]
    squares = (atoms[..., None] - atoms[:, None]) ** 2
    distance = (squares * (curvature[..., None] + curvature[:, None])).sum(0)
    close = distance <= eps(weights) ** 0.7 * jnp.minimum(weights, weights[:, None]) ** 2
    close &= layout.is_atom & layout.is_atom[:, None]
    host = jnp.argmax((close & (weights > 0)) | jnp.eye(k, dtype=bool), axis=1)
    least = space.lower[:k]
    merged = least + jnp.where(host == jnp.arange(k)[:, None], weights - least, 0).sum(1)
    return parameters.at[:k].set(merged)
