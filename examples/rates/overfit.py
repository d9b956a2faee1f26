"""With a spare atom W_2 falls as n^(-1/4). Merging it on the dendrogram restores n^(-1/2)."""

from common import APART, METHODS, Reproduction, rounded_fit

import mixot as mx


def experiment(key, n, method):
    fit = rounded_fit(key, n, APART, 3, method)
    tree = mx.order.dendrogram(fit.measure)
    return {
        "W_2": mx.wasserstein(fit.measure, APART, 2),
        "merged W_1": mx.wasserstein(tree.cut(2), APART),
        "spare height": tree.heights[2],
        "converged": fit.converged,
    }


REPRODUCTION = Reproduction(
    "overfit",
    experiment,
    sizes=[10**3, 10**4, 10**5, 10**6],
    replicates=(10, 100),
    slopes={"W_2": -1 / 4, "merged W_1": -1 / 2, "spare height": -1 / 2},
    factors={"method": METHODS},
)

if __name__ == "__main__":
    REPRODUCTION.main()
