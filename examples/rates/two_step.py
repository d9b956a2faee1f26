"""Choosing the order first, from at most four atoms, gives n^(-1/2) in W_1."""

import math

import jax
from common import APART, LOCATION, Reproduction, rounded_rows

import mixot as mx


def threshold(n):
    """√(log n / n) is above MMD's noise, and in the end below any fixed signal."""
    return mx.order.Threshold(0.5 * math.sqrt(math.log(n) / n))


def experiment(key, n, criterion):
    draw, start = jax.random.split(key)
    x, counts = rounded_rows(draw, n, LOCATION, APART, count=512)
    chosen = mx.select_order(x, LOCATION, 4, key=start, criterion=criterion(n), weights=counts)
    error = mx.wasserstein(chosen.measure, APART)
    return {"W_1": error, "right": chosen.k == 2, "converged": chosen.fit.converged}


REPRODUCTION = Reproduction(
    "two_step",
    experiment,
    sizes=[10**3, 10**4, 10**5],
    replicates=(20, 200),
    slopes={"W_1": -1 / 2},
    factors={"criterion": {"threshold": threshold, "GSF": lambda n: mx.order.GroupSortFuse()}},
)

if __name__ == "__main__":
    REPRODUCTION.main()
