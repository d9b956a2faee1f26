"""Each group as a few repeated rows that have its sufficient statistics."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import safe_divide
from mixot._grouping import Grouping
from mixot.data import COVARIATES, GROUPING, Rows

# What a likelihood needs of the columns and any covariates: each includes those before it.
Sufficient = Literal["means", "variances", "covariances"]

# Past this many columns the covariances take longer to compile than they save.
_MOST_COLUMNS = 8


def condense(rows: Rows, sufficient: Sufficient) -> Rows | None:
    """None if the rows have other known values, or if it would not halve them."""
    grouping, d = rows.known[GROUPING], rows.columns + rows.covariates
    nodes = {"means": 1, "variances": 2, "covariances": 2 * d}[sufficient]
    plain = set(rows.known) <= {GROUPING, COVARIATES} and nodes <= 2 * _MOST_COLUMNS
    if not plain or len(rows.x) < 2 * nodes * rows.size:
        return None
    columns = rows.x.reshape(len(rows.x), -1).T
    if COVARIATES in rows.known:
        columns = jnp.vstack([rows.known[COVARIATES].T, columns])
    mean, variance = grouping.moments(columns)
    points = mean[None]
    if sufficient != "means":
        steps = jnp.sqrt(variance)[None]
        if sufficient == "covariances":
            steps = d**0.5 * _factors(grouping, columns - grouping.each(mean))
        points = jnp.concatenate([mean - steps, mean + steps])
    points = points.swapaxes(1, 2).reshape(-1, d)
    known = {GROUPING: Grouping(jnp.tile(grouping.sizes / nodes, (nodes, 1)), None, rows.size)}
    if COVARIATES in rows.known:
        known |= {COVARIATES: points[:, : rows.covariates]}
    return Rows(points[:, rows.covariates :].reshape(-1, *rows.x.shape[1:]), rows.weights, known)


def _factors(grouping: Grouping, centred: Float[Array, "d n"]) -> Float[Array, "d d m"]:
    """The Cholesky columns of each group's covariance.

    Gram and Schmidt's method keeps the digits of a small residual, which the covariance would lose.
    """
    factors = []
    for done in range(len(centred)):
        products = safe_divide(grouping.total(centred * centred[0]), grouping.sizes)
        square = jnp.maximum(products[0], 0)
        factors.append(jnp.pad(safe_divide(products, jnp.sqrt(square)), ((done, 0), (0, 0))))
        centred = centred[1:] - grouping.each(safe_divide(products[1:], square)) * centred[0]
    return jnp.stack(factors)
