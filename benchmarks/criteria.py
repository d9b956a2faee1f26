"""How often each criterion of `select_order` finds the true order, by simulation."""

import jax
import numpy as np

import mixot as mx
from mixot import kernels, order

MAX_K, REPLICATES, SIZES = 5, 40, (200, 1000)
# The true order, and the distance between neighbouring atoms in standard deviations.
TRUTHS = [(1, 0), (3, 3), (3, 4)]
CRITERIA = {
    "BIC": order.BIC(),
    "AIC": order.AIC(),
    "ICL": order.ICL(),
    "Bootstrap": order.Bootstrap(),
    "Cross-validation": order.CrossValidation(),
    "Threshold": order.Threshold(),
    "Group-Sort-Fuse": order.GroupSortFuse(),
    "Dendrogram": order.Dendrogram(),
}


def on_the_line(rng, places):
    return places + rng.normal(size=len(places))


def counts(rng, places):
    # The square root of a count has a standard deviation near one half.
    return rng.poisson((2 + places / 2) ** 2).astype(float)


MODELS = {
    "Normal": (kernels.Normal(), on_the_line),
    "Poisson": (kernels.Poisson(), counts),
}


def success_rates(kernel, draw, criterion) -> list[float]:
    """For each truth and size. Every criterion meets the same data, padded to one length."""

    def choose(x, weights, key):
        return mx.select_order(x, kernel, MAX_K, key=key, weights=weights, criterion=criterion).k

    # A plain call makes counts a frequency table. A compiled one serves both sizes.
    choose = choose if kernel.discrete else jax.jit(choose)
    rng, rates = np.random.default_rng(11), []
    for k, distance in TRUTHS:
        for size in SIZES:
            weights, found = (np.arange(max(SIZES)) < size) * 1.0, []
            for replicate in range(REPLICATES):
                x = draw(rng, distance * rng.integers(k, size=len(weights)))
                found.append(choose(x, weights, jax.random.key(replicate)) == k)
            rates.append(100 * np.mean(found))
    return rates


@jax.enable_x64(False)
def report() -> None:
    """Percentages of the replicates, at each of the sizes."""
    truths = [f"k = {k}" + (f", {distance} apart" if distance else "") for k, distance in TRUTHS]
    print("| Kernel | Criterion |", " | ".join(truths), "| Mean |")
    print("|---" * (len(truths) + 3) + "|")
    for model, (kernel, draw) in MODELS.items():
        for name, criterion in CRITERIA.items():
            rates = np.reshape(success_rates(kernel, draw, criterion), (len(TRUTHS), -1))
            cells = [" / ".join(f"{rate:.0f}" for rate in by_size) for by_size in rates]
            print(
                f"| `{model}` | {name} |", " | ".join(cells), f"| {rates.mean():.0f} |", flush=True
            )
            jax.clear_caches()
