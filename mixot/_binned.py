"""Draw a sample's histogram without its rows, at a cost that does not grow with n."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mixot._arguments import MAX_COUNT, as_size, check_key
from mixot._arrays import as_numbers, frozen, is_concrete
from mixot._multinomial import multinomial
from mixot.data import Intervals
from mixot.mixture import Mixture
from mixot.status import require


def sample_binned(
    mixture: Mixture, key: PRNGKeyArray, n: Any, edges: Any
) -> tuple[Intervals, Int[Array, " bins"]]:
    """The bins and their counts for n draws, to fit as `fit(bins, ..., weights=counts)`.

    Args:
        mixture: One mixture on the line.
        key: Seeds the counts.
        n: The sample size, up to 2³¹ - 1. It may be traced.
        edges: Finite and increasing. The bins are (a, b] between them, and one for each tail.
            For a discrete kernel they are whole numbers.
    """
    if not isinstance(mixture, Mixture) or mixture.measure.batch_shape:
        raise TypeError("sample_binned takes one Mixture. For a batch, use jax.vmap.")
    check_key(key)
    if is_concrete(n):
        n = as_size(n, "n")
    elif n.ndim or not jnp.issubdtype(n.dtype, jnp.integer):
        raise TypeError(f"A traced n must be one integer, not {n!r}.")
    edges = as_numbers(edges, "edges")
    if edges.ndim != 1 or not edges.size:
        raise ValueError(f"edges must be a list of numbers, but has shape {edges.shape}.")
    xp: Any = np if is_concrete(edges) else jnp
    dtype = jnp.result_type(*jax.tree.leaves(mixture.measure))
    edges = edges.astype(dtype)
    valid = (n >= 1) & (n <= MAX_COUNT)
    valid &= require(xp.isfinite(edges), "edges must be finite. The two tails are added for you.")
    valid &= require(xp.diff(edges) > 0, f"edges must increase, and stay distinct in {dtype}.")
    if discrete := mixture.kernel.discrete:
        valid &= require(edges % 1 == 0, "The edges for a discrete kernel must be whole numbers.")
    far = xp.full(1, np.inf, dtype)
    bins = Intervals(xp.append(-far, edges + int(discrete)), xp.append(edges, far))
    counts = _counts(
        key, jnp.asarray(n, np.int32), frozen(mixture.log_prob(bins)), xp.asarray(valid)
    )
    return bins, counts


@eqx.filter_jit
def _counts(key: PRNGKeyArray, n: Array, logs: Array, valid: Array) -> Int[Array, " bins"]:
    """Traced input that is invalid gets negative counts, which `fit` reports in its status."""
    masses = jnp.exp(logs)
    valid &= jnp.isfinite(masses).all()
    return jnp.where(valid, multinomial(key, n, jnp.where(valid, masses, 1)), -1)
