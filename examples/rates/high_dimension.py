"""Moments in d columns, at a truth as close as (d / n)^(1/4), with a spare atom.

The bound (d / n)^(1/4) + n^(-1/(4k - 2)) is the worst case over truths, and this one attains its
first term only. `dimension.py` varies d.
"""

import jax
import numpy as np
from common import LOCATION, Reproduction, first

import mixot as mx

SIZES = [250, 1000, 4000, 16_000]


def error(key, n, d, k, weights=None):
    truth = mx.MixingMeasure([0.5, 0.5], np.outer([-1, 1], np.eye(d)[0]) * (d / n) ** 0.25)
    draw, start = jax.random.split(key)
    x = mx.Mixture(LOCATION, truth).sample(draw, n if weights is None else len(weights))
    fit = mx.fit(x, LOCATION, k, key=start, method=mx.Moments(), weights=weights)
    return {"W_1": mx.wasserstein(fit.measure, truth), "converged": fit.converged}


def experiment(key, n):
    return error(key, n, 10, 3, first(n, SIZES[-1]))


REPRODUCTION = Reproduction("high_dimension", experiment, SIZES, (2, 20), {"W_1": -1 / 4})

if __name__ == "__main__":
    REPRODUCTION.main()
