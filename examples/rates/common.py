"""What the reproductions share: the usual truth, a few ways to draw, and the command line."""

import argparse
import dataclasses
import itertools
import warnings
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp

import mixot as mx

# At n = 1e8 a singular model's signal is below float32's rounding.
jax.config.update("jax_enable_x64", True)

LOCATION = mx.kernels.NormalLocation()
APART = mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
METHODS = {"MLE": mx.MLE(), "Moments": mx.Moments(), "MMD": mx.MMD()}


@dataclasses.dataclass
class Reproduction:
    """A study, and the slopes that the theory gives its results.

    Attributes:
        slopes: By result. One that depends on the factors is a function of their labels, which
            gives None where the theory says nothing.
        replicates: In the quick setting and in the full one, which extends it.
        variable: What the sizes count.
        explain: Prints the evidence on a gap from the theory, given the study.
    """

    name: str
    experiment: Callable
    sizes: list[int]
    replicates: tuple[int, int]
    slopes: dict
    factors: dict = dataclasses.field(default_factory=dict)
    variable: str = "n"
    explain: Callable | None = None

    def run(self, full=False, checkpoint=None):
        with warnings.catch_warnings():
            # The report counts the failures.
            warnings.simplefilter("ignore", mx.ConvergenceWarning)
            return mx.study(
                self.experiment,
                sizes=self.sizes,
                replicates=self.replicates[full],
                key=jax.random.key(0),
                factors=self.factors,
                checkpoint=checkpoint and Path(checkpoint) / self.name,
            )

    def lines(self):
        """Each result with its labels, a description, and its slope in theory."""
        for result, slope in self.slopes.items():
            for chosen in itertools.product(*self.factors.values()):
                labels = dict(zip(self.factors, chosen, strict=True))
                words = [v if isinstance(v, str) else f"{k} = {v}" for k, v in labels.items()]
                theory = slope(**labels) if callable(slope) else slope
                if theory is not None:
                    yield result, labels, ", ".join([result, *words]), theory

    def report(self, study):
        """Fits that did not converge stay in the means, since they may be the hardest cases."""
        print(f"{self.name}: {self.variable} from {self.sizes[0]:g} to {self.sizes[-1]:g}")
        for result, labels, words, theory in self.lines():
            whole, last = (
                study.rate(result, keep_failed=True, n=sizes, **labels)
                for sizes in (self.sizes, self.sizes[-2:])
            )
            print(
                f"  {words:<34} theory {Fraction(theory).limit_denominator(20)!s:>5}"
                f"  measured {whole.slope:+.3f} ± {whole.upper - whole.slope:.3f}"
                f"  last step {last.slope:+.3f} ± {last.upper - last.slope:.3f}"
                f"  unconverged {whole.failed}"
            )
        if self.explain:
            self.explain(study)

    def main(self):
        self.report(self.run(**vars(parser().parse_args())))


def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--full", action="store_true", help="the setting of the manual's table")
    parser.add_argument("--checkpoint", help="a directory that keeps the finished replicates")
    return parser


def binned_fit(key, n, kernel, truth, k, edges, **options):
    """The MLE from counts in bins, whose cost does not grow with n."""
    draw, start = jax.random.split(key)
    bins, counts = mx.sample_binned(mx.Mixture(kernel, truth), draw, n, edges)
    return mx.fit(bins, kernel, k, key=start, weights=counts, **options)


def rounded_fit(key, n, truth, k, method, kernel=LOCATION, count=1024, **options):
    """A fit to counts on a grid so fine that any method can take them for exact rows."""
    draw, start = jax.random.split(key)
    edges = jnp.linspace(-7, 7, count)
    _, counts = mx.sample_binned(mx.Mixture(kernel, truth), draw, n, edges)
    x = (edges[1:] + edges[:-1]) / 2
    return mx.fit(x, kernel, k, key=start, method=method, weights=counts[1:-1], **options)


def first(n, total):
    """Weights that keep n of `total` rows, so that all sizes share one compilation."""
    return (jnp.arange(total) < n).astype(float)


def hellinger(log_p, log_q, cell):
    """From log densities on a fine grid, whose cells have this volume."""
    return jnp.sqrt(cell * jnp.sum((jnp.exp(log_p / 2) - jnp.exp(log_q / 2)) ** 2, -1) / 2)


def density_error(measure):
    """h between the mixture of unit normals and that of `APART`."""
    x = jnp.linspace(-9, 9, 91)
    return hellinger(*(mx.Mixture(LOCATION, G).log_prob(x) for G in (measure, APART)), 0.2)


def dirichlet_groups(key, m, size, alpha=1.0):
    """Groups from unit normals that are mixed by DP(alpha × `APART`), by Pólya's urn."""
    fresh, choices, noise = jax.random.split(key, 3)
    means = jax.random.choice(fresh, APART.atoms, (m, size), p=APART.weights)
    # Row j copies an earlier one with chance j / (j + alpha).
    sources = (jax.random.uniform(choices, (m, size)) * (jnp.arange(size) + alpha)).astype(int)
    for j in range(1, size):
        means = means.at[:, j].set(means[jnp.arange(m), jnp.minimum(sources[:, j], j)])
    return means + jax.random.normal(noise, (m, size))
