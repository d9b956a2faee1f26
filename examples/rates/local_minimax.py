"""Two of three atoms close in on one point as n^(-1/6), which is then the rate of W_3.

The noise has a scale of 0.1. The published gap is n^(-1/6) itself, which is several scales at
every n here. The narrow gap is a tenth of that.
"""

import itertools

import jax.numpy as jnp
from common import Reproduction, binned_fit

import mixot as mx

KERNEL, PENALISED = mx.kernels.NormalLocation(0.1), mx.MLE(mx.penalties.Weights())


def experiment(key, n, gap):
    gap = gap * n ** (-1 / 6)
    truth = mx.MixingMeasure([1 / 3] * 3, [0, 0.2 + gap, 0.2 - 1.5 * gap])
    fit = binned_fit(key, n, KERNEL, truth, 3, jnp.linspace(-1, 1.2, 127), method=PENALISED)
    return {"W_3": mx.wasserstein(fit.measure, truth, 3), "converged": fit.converged}


def explain(study):
    for gap in study.factors["gap"]:
        steps = itertools.pairwise(study.sizes)
        slopes = (study.rate("W_3", keep_failed=True, gap=gap, n=sizes).slope for sizes in steps)
        print(f"  {gap}, step by step:", ", ".join(f"{slope:+.2f}" for slope in slopes))


REPRODUCTION = Reproduction(
    "local_minimax",
    experiment,
    sizes=[10**2, 10**3, 10**4, 10**5, 10**6, 10**7],
    replicates=(20, 200),
    slopes={"W_3": -1 / 6},
    factors={"gap": {"published": 1.0, "narrow": 0.1}},
    explain=explain,
)

if __name__ == "__main__":
    REPRODUCTION.main()
