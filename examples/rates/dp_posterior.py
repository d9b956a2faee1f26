"""A Dirichlet process mixture's posterior density contracts as n^(-1/2), up to logarithms."""

import jax
from common import APART, LOCATION, Reproduction, density_error, first

import mixot as mx

SIZES = [100, 800, 6400]


def experiment(key, n):
    draw, chain = jax.random.split(key)
    x = mx.Mixture(LOCATION, APART).sample(draw, SIZES[-1])
    posterior = mx.bayes.dp(
        x, LOCATION, key=chain, weights=first(n, SIZES[-1]), chains=1, draws=50, warmup=200, thin=4
    )
    return {"h": density_error(posterior.measure).mean()}


REPRODUCTION = Reproduction("dp_posterior", experiment, SIZES, (2, 20), {"h": -1 / 2})

if __name__ == "__main__":
    REPRODUCTION.main()
