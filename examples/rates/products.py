"""m groups of four draws from one atom: atoms and weights both converge as m^(-1/2)."""

import jax
from common import APART, LOCATION, Reproduction, first

import mixot as mx

KERNEL, SIZES = mx.kernels.Product(LOCATION), [100, 400, 1600, 6400]


def errors(key, m, size, weights=None):
    draw, start = jax.random.split(key)
    x = mx.Mixture(KERNEL, APART).sample(draw, m, sizes=size)
    fit = mx.fit(x, KERNEL, 2, key=start, weights=weights)
    return {
        "atoms": abs(fit.measure.atoms - APART.atoms).sum(),
        "weights": abs(fit.measure.weights - APART.weights).sum(),
        "converged": fit.converged,
    }


def experiment(key, m):
    return errors(key, SIZES[-1], 4, first(m, SIZES[-1]))


REPRODUCTION = Reproduction(
    "products", experiment, SIZES, (30, 300), {"atoms": -1 / 2, "weights": -1 / 2}, variable="m"
)

if __name__ == "__main__":
    REPRODUCTION.main()
