"""With spare atoms in the plane, the penalised MLE's Voronoi loss falls as n^(-1/2)."""

import jax
import jax.numpy as jnp
import numpy as np
from common import Reproduction

import mixot as mx

KERNEL, PENALISED = mx.kernels.NormalLocation(0.1), mx.MLE(mx.penalties.Weights())
TRUTH = mx.MixingMeasure([0.5, 0.5], [[0, 0], [0.2, 0.2]])
# On a lattice this fine a normal density sums to one at any location, so the likelihood of counts
# on it is the usual one, with the same information.
LATTICE = np.mgrid[-0.6:0.8:24j, -0.6:0.8:24j].reshape(2, -1).T


def experiment(key, n, k):
    draw, start = jax.random.split(key)
    chances = jax.nn.softmax(mx.Mixture(KERNEL, TRUTH).log_prob(LATTICE))
    counts = jax.random.multinomial(draw, jnp.asarray(n, float), chances)
    fit = mx.fit(LATTICE, KERNEL, k, key=start, method=PENALISED, weights=counts)
    return {"Voronoi": mx.transport.voronoi_loss(fit.measure, TRUTH), "converged": fit.converged}


REPRODUCTION = Reproduction(
    "voronoi",
    experiment,
    sizes=[10**2, 10**3, 10**4, 10**5, 10**6],
    replicates=(6, 60),
    slopes={"Voronoi": -1 / 2},
    factors={"k": [3, 4]},
)

if __name__ == "__main__":
    REPRODUCTION.main()
