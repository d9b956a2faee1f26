"""With the right k, W_1 falls as n^(-1/2). W_2 falls as n^(-1/4), because of the weights."""

from common import APART, METHODS, Reproduction, density_error, rounded_fit

import mixot as mx


def experiment(key, n, method):
    fit = rounded_fit(key, n, APART, 2, method)
    errors = {f"W_{r}": mx.wasserstein(fit.measure, APART, r) for r in (1, 2)}
    return errors | {"h": density_error(fit.measure), "converged": fit.converged}


REPRODUCTION = Reproduction(
    "exact_fit",
    experiment,
    sizes=[10**3, 10**4, 10**5, 10**6],
    replicates=(10, 100),
    slopes={"W_1": -1 / 2, "W_2": -1 / 4, "h": -1 / 2},
    factors={"method": METHODS},
)

if __name__ == "__main__":
    REPRODUCTION.main()
