"""Rank-normalised split R-hat and bulk effective sample size, after Vehtari and others (2021).

Both take draws with last axes (chain, draw). Concrete ones go through NumPy, and compile nothing.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from jaxtyping import Array, Float

from mixot._arrays import is_concrete

Draws = Float[Array, "*batch chain draw"]


def r_hat(draws: Draws) -> Float[Array, "*batch"]:
    """The larger of R-hat for the draws and for their distance from the median. 1 if constant."""
    xp, halves = _halves(draws)
    folded = abs(halves - xp.median(halves, axis=(-2, -1), keepdims=True))
    within, pooled = _variances(_normal_scores(xp, xp.stack([halves, folded])))
    with np.errstate(divide="ignore", invalid="ignore"):
        return xp.where(pooled == 0, 1, xp.sqrt(pooled / within)).max(0)


def effective_size(draws: Draws) -> Float[Array, "*batch"]:
    """By Geyer's initial monotone sequence. It is the number of draws if they are constant."""
    xp, halves = _halves(draws)
    scores, (chains, length) = _normal_scores(xp, halves), halves.shape[-2:]
    within, pooled = (a[..., None] for a in _variances(scores))
    spectrum = xp.fft.rfft(scores - scores.mean(-1, keepdims=True), 2 * length)
    covariances = xp.fft.irfft(abs(spectrum) ** 2)[..., : length - length % 2].mean(-2) / length
    correlations = 1 - (within - covariances) / xp.where(pooled == 0, 1, pooled)
    correlations = xp.where(xp.arange(correlations.shape[-1]) == 0, 1, correlations)
    pairs = xp.minimum.accumulate(correlations[..., ::2] + correlations[..., 1::2], axis=-1)
    count = chains * length
    time = xp.maximum(2 * xp.maximum(pairs, 0).sum(-1) - 1, 1 / math.log10(count))
    return xp.where(pooled[..., 0] == 0, count, count / time)


def _halves(draws: Draws) -> tuple[Any, Array]:
    xp: Any = np if is_concrete(draws) else jnp
    draws = xp.asarray(draws, float)
    if draws.ndim < 2 or draws.shape[-1] < 4:
        raise ValueError(f"Diagnostics need (chain, draw) with 4 draws or more, not {draws.shape}.")
    half = draws.shape[-1] // 2
    return xp, xp.concatenate([draws[..., :half], draws[..., -half:]], -2)


def _normal_scores(xp: Any, draws: Array) -> Array:
    rank, quantile = stats.rankdata, special.ndtri
    if xp is np:
        from scipy.special import ndtri as quantile
        from scipy.stats import rankdata as rank
    flat = draws.reshape(*draws.shape[:-2], -1)
    scores = quantile((rank(flat, axis=-1) - 3 / 8) / (flat.shape[-1] + 1 / 4))
    return xp.where(xp.isnan(flat), np.nan, scores).reshape(draws.shape)


def _variances(scores: Array) -> tuple[Array, Array]:
    """Within chains, and over all of them."""
    within, length = scores.var(-1, ddof=1).mean(-1), scores.shape[-1]
    return within, within * (length - 1) / length + scores.mean(-1).var(-1, ddof=1)
