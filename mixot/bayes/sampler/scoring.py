"""The general move: Metropolis-Hastings on each atom, with proposals by Fisher scoring.

A cluster's own scores give the metric, so there is nothing to tune and units do not matter. Where
its posterior is normal, a full step is an independent draw.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import select
from mixot.bayes._cells import Cells
from mixot.bayes._gaussian import Gaussian
from mixot.bayes._random import accepts
from mixot.bayes.atoms._base import States
from mixot.bayes.sampler.model import Model, finite, flatten, take

_STEPS = 2
# Past this many numbers in an atom, the metric is diagonal.
_DENSE = 16


class _Point(NamedTuple):
    """`drift` is the scoring step, in units of the model's ruler."""

    position: Float[Array, "k p"]
    row_logs: Float[Array, " n"]
    log_prior: Float[Array, " k"]
    drift: Float[Array, "k p"]
    metric: Gaussian


def update_atoms(key: PRNGKeyArray, model: Model, cells: Cells, states: States) -> States:
    """Move the atoms that have rows, draw the rest from the prior, then move what they share."""
    fresh, own_key, shared_key = jax.random.split(key, 3)
    law, shared = model.law, model.law.marked("shared")
    table, unflatten = flatten(states)

    def move(key: PRNGKeyArray, table: Array, free: np.ndarray, over: Cells, prior: Callable):
        def row_log(row: Array, x: Array, known: dict) -> Array:
            atom = take(law.to_atoms(unflatten(row[None])), 0)
            return model.kernel.log_likelihood(x, atom, known)

        def evaluate(position: Array) -> _Point:
            moved, ruler = table.at[:, free].set(position), model.ruler[free]
            over_rows = jax.vmap(jax.value_and_grad(row_log))
            logs, scores = over_rows(moved[cells.labels], model.rows.x, model.rows.known)
            scores = scores[:, free] * ruler
            log_prior, pull = jax.vjp(lambda t: prior(unflatten(t)), moved[: over.count])
            gradient = over.sum(scores) + pull(jnp.ones_like(log_prior))[0][:, free] * ruler
            identity = jnp.eye(len(free), dtype=table.dtype)
            squares = over.sum(scores**2)[:, None] * identity
            if 1 < len(free) <= _DENSE:
                squares = 1e-4 * squares + over.sum(scores[:, None] * scores[:, :, None])
            metric = Gaussian.centred(squares + identity)
            drift = metric.colour(metric.pull(gradient))
            return _Point(position, finite(logs), log_prior, drift, metric)

        def step(here: _Point, key: PRNGKeyArray) -> tuple[_Point, None]:
            length, jitter, decision = jax.random.split(key, 3)
            reach = jax.random.uniform(length, (over.count, 1), table.dtype, 0.03, 1) ** 2
            spread = jnp.sqrt(reach * (2 - reach))
            forth = here.metric.draw(jitter)
            jump = reach * here.drift + spread * forth
            there = evaluate(here.position + jump * model.ruler[free])
            back = -(jump + reach * there.drift) / spread
            log_ratio = over.sum(there.row_logs - here.row_logs) + there.log_prior - here.log_prior
            log_ratio += there.metric.log_density(back) - here.metric.log_density(forth)
            taken = accepts(decision, log_ratio)
            row_logs = jnp.where(over.by_row(taken), there.row_logs, here.row_logs)
            pair = (point._replace(row_logs=None) for point in (there, here))
            return jax.vmap(select)(taken, *pair)._replace(row_logs=row_logs), None

        start = evaluate(table[: over.count, free])
        end = jax.lax.scan(step, start, jax.random.split(key, _STEPS))[0]
        return table.at[:, free].set(end.position)

    if not shared.all():
        table = move(own_key, table, np.flatnonzero(~shared), cells, law.log_density)
        empty = cells.sum(jnp.ones_like(cells.weights))[:, None] == 0
        table = jnp.where(empty & ~shared, flatten(law.states(fresh, cells.count))[0], table)
    if shared.any():
        everything = Cells.single(cells.weights)
        table = move(shared_key, table, np.flatnonzero(shared), everything, law.log_shared_density)
    return unflatten(table)
