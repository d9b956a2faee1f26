"""Concentrations, each a fixed number or a `Gamma` prior under which it is learned."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import as_numbers
from mixot.bayes._random import choose
from mixot.bayes.atoms import Gamma
from mixot.status import require_positive

Scalar = Float[Array, ""]
Concentration = Gamma | Scalar

_POINTS = 8


def read_concentration(value: Any, name: str) -> Concentration:
    if not isinstance(value, Gamma):
        value = as_numbers(value, name)
    if any(leaf.ndim for leaf in jax.tree.leaves(value)):
        raise ValueError(f"{name} must be one number, or bayes.Gamma(shape, rate) to learn it.")
    validate_concentration(value, name)
    return value


def validate_concentration(value: Concentration, name: str) -> Any:
    return value.validate() if isinstance(value, Gamma) else require_positive(value, name)


def draw_concentration(key: PRNGKeyArray, prior: Concentration) -> Scalar:
    return prior.sample(key, 1)[0] if isinstance(prior, Gamma) else jnp.asarray(prior)


def first_concentration(prior: Concentration) -> Scalar:
    return jnp.minimum(prior.typical(), 1) if isinstance(prior, Gamma) else prior


def update_concentration(
    key: PRNGKeyArray,
    prior: Concentration,
    value: Scalar,
    log_likelihood: Callable[[Scalar], Scalar],
    information: Scalar,
) -> Scalar:
    """A Gibbs draw from a grid of logarithms, in which `value` has a random place.

    Args:
        information: Roughly the likelihood's curvature in the logarithm, whatever `value` is.
    """
    if not isinstance(prior, Gamma):
        return value
    laying, choice = jax.random.split(key)
    spacing, place = jax.random.uniform(laying, (2,), value.dtype)
    offsets = jnp.arange(_POINTS, dtype=value.dtype) - jnp.floor(place * _POINTS)
    steps = (
        offsets
        * (0.5 + 1.5 * spacing)
        * jax.lax.rsqrt(jnp.maximum(prior.shape + information, 0.25))
    )
    grid = value * jnp.exp(steps)
    logs = jax.vmap(log_likelihood)(grid) + prior.shape * steps - prior.rate * grid
    return grid[choose(choice, jnp.where(grid > 1e-20, logs, -jnp.inf))]


def update_from_tables(
    key: PRNGKeyArray,
    prior: Concentration,
    value: Scalar,
    tables: Scalar,
    customers: Float[Array, " restaurants"],
) -> Scalar:
    """The concentration of Chinese restaurants that have this many tables in all."""

    def log_likelihood(value: Scalar) -> Scalar:
        logs = betaln(value, jnp.maximum(customers, 1))
        return tables * jnp.log(value) + jnp.sum(logs, where=customers > 0)

    information = jnp.minimum(tables - jnp.sum(customers > 0), customers.sum() - tables)
    return update_concentration(key, prior, value, log_likelihood, information)
