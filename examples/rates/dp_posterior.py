"""A Dirichlet process mixture's posterior density contracts as n^(-1/2), up to logarithms."""

import jax
from common import APART, LOCATION, Reproduction, density_error

import mixot as mx


def experiment(key, n):
    draw, chain = jax.random.split(key)
    x = mx.Mixture(LOCATION, APART).sample(draw, n)
    posterior = mx.bayes.dp(x, LOCATION, key=chain, chains=1, draws=50, warmup=200, thin=4)
    return {"h": density_error(posterior.measure).mean()}


REPRODUCTION = Reproduction("dp_posterior", experiment, [100, 1000, 10_000], (4, 30), {"h": -1 / 2})

if __name__ == "__main__":
    REPRODUCTION.main()
