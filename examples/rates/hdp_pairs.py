"""Pairs of rows from a hierarchical Dirichlet process give its base and α at m^(-1/2)."""

import jax
from common import APART, LOCATION, Reproduction, dirichlet_groups, first

import mixot as mx

SIZES = [1000, 4000, 16_000, 64_000]


def experiment(key, m):
    draw, start = jax.random.split(key)
    x, weights = dirichlet_groups(draw, SIZES[-1], 2), first(m, SIZES[-1])
    fit = mx.grouped.fit(x, LOCATION, 2, key=start, method=mx.Moments(), weights=weights)
    error = mx.wasserstein(fit.measure, APART)
    return {"W_1": error, "α": abs(fit.alpha - 1), "converged": fit.converged}


REPRODUCTION = Reproduction(
    "hdp_pairs", experiment, SIZES, (10, 100), {"W_1": -1 / 2, "α": -1 / 2}, variable="m"
)

if __name__ == "__main__":
    REPRODUCTION.main()
