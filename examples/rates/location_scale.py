"""One normal fitted by two with free variances: the heat equation slows the means to n^(-1/8)."""

import jax.numpy as jnp
import numpy as np
from common import Reproduction, binned_fit

import mixot as mx

TRUTH = mx.MixingMeasure([1.0], {"mean": [0.0], "variance": [1.0]})


def experiment(key, n):
    edges = jnp.linspace(-5, 5, 63)
    fit = binned_fit(key, n, mx.kernels.Normal(), TRUTH, 2, edges, min_weight=0.1)
    weights, atoms = fit.measure.weights, fit.measure.atoms
    return {
        "means": weights @ abs(atoms["mean"]),
        "variances": weights @ abs(atoms["variance"] - 1),
        "W_4": mx.wasserstein(fit.measure, TRUTH, 4),
        "merged W_1": mx.wasserstein(mx.order.dendrogram(fit.measure).cut(1), TRUTH),
        "converged": fit.converged,
    }


def explain(study):
    """Some fits part their means, and the rest only their variances."""
    frame = study.to_frame()
    for parted, own in frame.groupby(frame["means"] ** 2 > frame["variances"] / 4):
        means = own.groupby("n")[["means", "W_4"]].mean()
        slopes = np.polyfit(np.log(means.index), np.log(means), 1)[0]
        words = f"{len(own) / len(frame):.0%} part their {'means' if parted else 'variances'}"
        print(f"  {words}: slopes {slopes[0]:+.3f} of the means, and {slopes[1]:+.3f} of W_4")


REPRODUCTION = Reproduction(
    "location_scale",
    experiment,
    sizes=[10**4, 10**5, 10**6, 10**7, 10**8],
    replicates=(20, 200),
    slopes={"means": -1 / 8, "variances": -1 / 4, "W_4": -1 / 8, "merged W_1": -1 / 2},
    explain=explain,
)

if __name__ == "__main__":
    REPRODUCTION.main()
