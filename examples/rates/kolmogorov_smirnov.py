"""The exact, overfitted and minimax rates again, for the minimum KS distance.

KS sees every step of the cdf, so the grid is finer and n is smaller. It does not see a weight below
its own distance, however far away, so the atoms are bounded, as the theorems require.
"""

from common import APART, Reproduction, rounded_fit
from global_minimax import shrinking

import mixot as mx

# The number of atoms, the order of the distance, and the slope.
CASES = {
    "exact": (2, 1, -1 / 2),
    "overfit": (3, 2, -1 / 4),
    "minimax 2": (2, 1, -1 / 6),
    "minimax 3": (3, 1, -1 / 10),
}


def experiment(key, n, case):
    k = CASES[case][0]
    truth = shrinking(k, n) if "minimax" in case else APART
    fit = rounded_fit(key, n, truth, k, mx.KS(), count=3072, bounds=(-5, 5))
    errors = {f"W_{r}": mx.wasserstein(fit.measure, truth, r) for r in (1, 2)}
    return errors | {"converged": fit.converged}


def slope_in(r):
    return lambda case: CASES[case][2] if CASES[case][1] == r else None


REPRODUCTION = Reproduction(
    "kolmogorov_smirnov",
    experiment,
    sizes=[10**3, 10**4, 10**5],
    replicates=(2, 20),
    slopes={"W_1": slope_in(1), "W_2": slope_in(2)},
    factors={"case": list(CASES)},
)

if __name__ == "__main__":
    REPRODUCTION.main()
