"""Gamma atoms with equal rates and shapes one apart converge as n^(-1/6), even with the right k."""

import jax.numpy as jnp
from common import Reproduction, binned_fit

import mixot as mx


def experiment(key, n, shape):
    truth = mx.MixingMeasure([0.5, 0.5], {"shape": [2, shape], "rate": [1, 1]})
    fit = binned_fit(key, n, mx.kernels.Gamma(), truth, 2, jnp.linspace(0.2, 4.5, 31) ** 2)
    return {"W_1": mx.wasserstein(fit.measure, truth), "converged": fit.converged}


REPRODUCTION = Reproduction(
    "gamma",
    experiment,
    sizes=[10**6, 10**7, 10**8, 10**9],
    replicates=(5, 50),
    slopes={"W_1": lambda shape: -1 / 6 if shape == 3 else -1 / 2},
    factors={"shape": [3.0, 4.5]},
)

if __name__ == "__main__":
    REPRODUCTION.main()
