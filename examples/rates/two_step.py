"""Choosing the order first, from at most four atoms, gives n^(-1/2) in W_1."""

import math

import jax
from common import APART, LOCATION, Reproduction, first

import mixot as mx

SIZES = [500, 4000, 32_000]


def threshold(n):
    """√(log n / n) is above MMD's noise, and in the end below any fixed signal."""
    return mx.order.Threshold(0.5 * math.sqrt(math.log(n) / n))


def experiment(key, n, criterion):
    draw, start = jax.random.split(key)
    x, weights = mx.Mixture(LOCATION, APART).sample(draw, SIZES[-1]), first(n, SIZES[-1])
    chosen = mx.select_order(x, LOCATION, 4, key=start, criterion=criterion(n), weights=weights)
    error = mx.wasserstein(chosen.measure, APART)
    return {"W_1": error, "converged": chosen.fit.converged}


REPRODUCTION = Reproduction(
    "two_step",
    experiment,
    sizes=SIZES,
    replicates=(6, 60),
    slopes={"W_1": -1 / 2},
    factors={"criterion": {"threshold": threshold, "GSF": lambda n: mx.order.GroupSortFuse()}},
)

if __name__ == "__main__":
    REPRODUCTION.main()
