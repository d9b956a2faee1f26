"""The sliced Wasserstein distance: transport on the line, averaged over directions."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import as_numbers, frozen
from mixot.measure import MixingMeasure
from mixot.status import require
from mixot.transport._arguments import as_count, as_order, check_measures
from mixot.transport._batches import in_chunks
from mixot.transport._costs import Euclidean
from mixot.transport._ground import Scalar, lengths, power_mean
from mixot.transport._line import quantile_plan
from mixot.transport._pairs import Pair, compare
from mixot.transport._status import Code, TransportStatus, unless


def sliced_wasserstein(
    G: MixingMeasure,
    H: MixingMeasure,
    r: float = 2,
    *,
    key: PRNGKeyArray | None = None,
    directions: Any = 256,
    root: bool = True,
) -> Float[Array, "*batch"]:
    """The r-th root of the mean of W_r^r between projections of the measures onto lines.

    Args:
        key: Draws the directions, which are the same for every member of a batch.
        directions: How many to draw, or your own as rows, which are scaled to unit length.
        root: With False, return the mean itself.
    """
    check_measures(G=G, H=H)
    count = given = None
    if np.ndim(directions) == 0:
        count = as_count(directions, "directions")
        if not eqx.is_array(key):
            raise ValueError("Random directions need key=. Or pass an array of directions.")
    else:
        given = as_numbers(directions, "directions")
        size = abs(given).sum(-1)
        require((size > 0) & (size < np.inf), "Each direction must be finite and not zero.")
    r = as_order(r, finite=not root)
    return compare(_sliced, G, H, key, given, count=count, r=r, root=bool(root))


def _sliced(
    pair: Pair, key: PRNGKeyArray, given: Array | None, count: int, r: float, root: bool
) -> tuple[Scalar, Code]:
    if not Euclidean().is_flat(pair.domain):
        raise ValueError("Angles cannot be projected onto a line. Use wasserstein.")
    x, y = pair.coordinates()
    d = x.shape[1]
    directions = jax.random.normal(key, (count, d), np.float32) if given is None else given
    if directions.shape[1:] != (d,) or not len(directions):
        raise ValueError(f"directions must have shape (count, {d}), not {directions.shape}.")
    directions = directions.astype(x.dtype)
    directions /= lengths(directions)[:, None]
    # Projections of atoms far from the origin would round away their differences.
    origin = frozen(x[pair.weights[0].argmax()])

    def distance(index: Array) -> Scalar:
        ours, theirs = (jnp.sum((atoms - origin) * directions[index], 1) for atoms in (x, y))
        plan = quantile_plan(pair.weights, ours, theirs, pair.precision)
        gaps = jnp.sum((x[plan.rows] - y[plan.columns]) * directions[index], 1, keepdims=True)
        return power_mean(plan.mass, gaps, r, root=True)

    distances = in_chunks(distance, len(directions), x.size + y.size)
    shares = jnp.full_like(distances, 1 / len(distances))
    valid = unless(jnp.isfinite(directions).all(), TransportStatus.INVALID_COST)
    return power_mean(shares, distances[:, None], r, root), valid
