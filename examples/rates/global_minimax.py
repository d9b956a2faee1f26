"""The worst case for k atoms: a truth that shrinks to one point as n^(-1/(4k - 2))."""

import numpy as np
from common import METHODS, Reproduction, rounded_fit

import mixot as mx


def slope(k, **_):
    return -1 / (4 * k - 2)


def shrinking(k, n):
    nodes, weights = np.polynomial.hermite_e.hermegauss(k)
    return mx.MixingMeasure(weights / weights.sum(), nodes * n ** slope(k))


def experiment(key, n, k, method):
    truth = shrinking(k, n)
    fit = rounded_fit(key, n, truth, k, method)
    return {
        "W_1": mx.wasserstein(fit.measure, truth),
        "W_2k-1": mx.wasserstein(fit.measure, truth, 2 * k - 1),
        "converged": fit.converged,
    }


REPRODUCTION = Reproduction(
    "global_minimax",
    experiment,
    sizes=[10**3, 10**4, 10**5, 10**6],
    replicates=(10, 100),
    slopes={"W_1": slope, "W_2k-1": slope},
    factors={"k": [2, 3], "method": {name: METHODS[name] for name in ("Moments", "MMD")}},
)

if __name__ == "__main__":
    REPRODUCTION.main()
