"""Two samples of m draws from DP(1, uniform) are m^(-1/2) apart in the hierarchical IPM."""

import jax
from common import Reproduction

import mixot as mx

PRIOR = mx.bayes.DirichletProcess(1.0, mx.bayes.Beta(1, 1))


def experiment(key, m):
    draw, search = jax.random.split(key)
    draws = jax.vmap(jax.vmap(lambda key: PRIOR.sample(key, 12).measure))
    G = draws(jax.random.split(draw, (2, m)))
    return {"IPM": mx.transport.hierarchical_ipm(G[0], G[1], key=search, starts=4)}


REPRODUCTION = Reproduction(
    "law_of_measures", experiment, [16, 64, 256], (3, 30), {"IPM": -1 / 2}, variable="m"
)

if __name__ == "__main__":
    REPRODUCTION.main()
