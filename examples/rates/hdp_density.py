"""Theorem 2.1(ii) of the HDP paper: the density of a group of three converges as m^(-1/2)."""

import jax
import numpy as np
from common import APART, LOCATION, Reproduction, dirichlet_groups, first, hellinger

import mixot as mx

SIZES = [100, 400, 1600, 6400]
GRID = np.mgrid[-6:6:16j, -6:6:16j, -6:6:16j].reshape(3, -1).T


def experiment(key, m):
    draw, start = jax.random.split(key)
    x, weights = dirichlet_groups(draw, SIZES[-1], 3), first(m, SIZES[-1])
    fit = mx.grouped.fit(x, LOCATION, 2, key=start, alpha=1.0, weights=weights)
    logs = (mx.grouped.log_density(GRID, LOCATION, G, 1.0) for G in (fit.measure, APART))
    return {"h": hellinger(*logs, 0.8**3), "converged": fit.converged}


REPRODUCTION = Reproduction("hdp_density", experiment, SIZES, (2, 20), {"h": -1 / 2}, variable="m")

if __name__ == "__main__":
    REPRODUCTION.main()
