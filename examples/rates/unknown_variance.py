"""Lindsay's estimator with an unknown common variance: the means converge as n^(-1/(4k))."""

from common import Reproduction, rounded_fit

import mixot as mx

KERNEL = mx.kernels.Normal(shared_variance=True)
TRUTH = mx.MixingMeasure([1.0], {"mean": [0.0], "variance": [1.0]})


def experiment(key, n):
    fit = rounded_fit(key, n, TRUTH, 2, mx.Moments(), KERNEL)
    error = fit.measure.weights @ abs(fit.measure.atoms["mean"])
    return {"W_1 of the means": error, "converged": fit.converged}


REPRODUCTION = Reproduction(
    "unknown_variance",
    experiment,
    sizes=[10**4, 10**5, 10**6, 10**7, 10**8],
    replicates=(40, 400),
    slopes={"W_1 of the means": -1 / 8},
)

if __name__ == "__main__":
    REPRODUCTION.main()
