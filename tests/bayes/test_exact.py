"""Every sampler against the exact posterior of five rows.

A sixth row is held out: its predictive density is a ratio of two evidences, and checks the atoms
and weights. Tolerances are 4.5 standard errors of the chain, and a little for the oracle's sums.
"""

import enumeration
import jax
import numpy as np
import pytest
from enumeration import LEVELS
from samples import quickly
from scipy import stats

import mixot as mx
from mixot import bayes, kernels

LINE = np.array([-1.9, -1.2, 0.4, 2.2, 2.9, 1.0])
PLANE = np.column_stack([LINE, [0.5, -0.8, 1.1, 0.2, 1.9, 0.6]])
COUNTS = np.array([0.0, 1, 4, 7, 8, 2])
CODES = np.array([0.0, 0, 1, 2, 2, 0])
TABLE = np.array([[0.0, 0], [0, 1], [1, 2], [1, np.nan], [1, 2], [0, 2]])
ERRORS = np.array([0.3, 1, 0.5, 2, 0.2, 0.7])
LABELS = [0, 0, 1, 0, 1, 2]


def points(dimension, count=2**15):
    return stats.qmc.Sobol(dimension, seed=0).random(count).T


def normal(x, u, shared=False):
    """Means from N(0, 2²), and variances from the inverse gamma of mean 0.8 and strength 3."""
    variance = stats.invgamma(2.5, scale=1.2).ppf(LEVELS[10::20, None] if shared else u[1])
    return stats.norm.pdf(x[:, None, None], 2 * stats.norm.ppf(u[0]), np.sqrt(variance))


def noisy_normal():
    u = points(2)
    variance = stats.invgamma(2.5, scale=1.2).ppf(u[1]) + ERRORS[:, None] ** 2
    return stats.norm.pdf(LINE[:, None], 2 * stats.norm.ppf(u[0]), np.sqrt(variance))


def plane(structure):
    rng, tied = np.random.default_rng(0), structure == "tied"
    means = 2 * stats.norm.ppf(points(2, 2**11 if tied else 2**19)).T
    shape = (2000, 1) if tied else (len(means),)
    if structure in ("full", "tied"):
        covariance = stats.invwishart(6, 2.4 * np.eye(2)).rvs(shape[0], rng).reshape(*shape, 2, 2)
    else:
        size = (*shape, 1, 2 if structure == "diag" else 1)
        covariance = stats.invgamma(2.5, scale=1.2).rvs(size, rng) * np.eye(2)
    (a, b), (_, c) = np.moveaxis(covariance, (-2, -1), (0, 1))
    u, v = (PLANE[:, j, None, None] - means[:, j] for j in (0, 1))
    determinant = a * c - b * b
    squares = (c * u * u - 2 * b * u * v + a * v * v) / determinant
    return np.exp(-squares / 2) / (2 * np.pi * np.sqrt(determinant))


def categorical(codes, levels, seed=0):
    atoms = np.random.default_rng(seed).dirichlet(np.full(levels, 0.5), 2**19).T
    return np.where(np.isnan(codes)[:, None], 1, atoms[np.nan_to_num(codes).astype(int)])


def gamma_kernel():
    shape, rate = np.array([[3], [1]]) * np.exp(0.7 * stats.norm.ppf(points(2)))
    return stats.gamma.pdf(COUNTS[:, None] + 0.5, shape, scale=1 / rate)


def von_mises():
    u = points(2)
    return stats.vonmises.pdf(LINE[:, None], 3 * np.exp(stats.norm.ppf(u[1]) / 2), 2 * np.pi * u[0])


def shared_log_normal():
    deviation = np.sqrt(0.8 * np.exp(0.7 * stats.norm.ppf(LEVELS[10::20, None])))
    return stats.norm.pdf(LINE[:, None, None], MEANS, deviation)


MEANS, RATES = 2 * stats.norm.ppf(LEVELS), stats.gamma(2, scale=2).ppf(LEVELS)
SPREAD = bayes.MeanAndVariance(0, 2, 0.8, 3)
# The kernel, the prior of an atom, the rows, and their densities under atoms from that prior.
MODELS = {
    "location": (
        kernels.NormalLocation(),
        bayes.Normal(0, 2),
        LINE,
        lambda: stats.norm.pdf(LINE[:, None], MEANS),
    ),
    "normal": (kernels.Normal(), SPREAD, LINE, lambda: normal(LINE, points(2))),
    "shared": (kernels.Normal(True), SPREAD, LINE, lambda: normal(LINE, [LEVELS], True)),
    **{
        s: (kernels.MultivariateNormal(s), SPREAD, PLANE, lambda s=s: plane(s))
        for s in ("full", "tied", "diag", "spherical")
    },
    "poisson": (
        kernels.Poisson(),
        bayes.Gamma(2, 0.5),
        COUNTS,
        lambda: stats.poisson.pmf(COUNTS[:, None], RATES),
    ),
    "known shape": (
        kernels.Gamma(2.0),
        bayes.Gamma(2, 0.5),
        (COUNTS + 0.2) / 4,
        lambda: stats.gamma.pdf((COUNTS[:, None] + 0.2) / 4, 2, scale=1 / RATES),
    ),
    "binomial": (
        kernels.Binomial(9),
        bayes.Beta(1, 2),
        COUNTS,
        lambda: stats.binom.pmf(COUNTS[:, None], 9, stats.beta(1, 2).ppf(LEVELS)),
    ),
    "words": (kernels.Categorical(3), bayes.Dirichlet(0.5), CODES, lambda: categorical(CODES, 3)),
    "classes": (
        kernels.Categorical((2, 3)),
        bayes.Dirichlet(0.5),
        TABLE,
        lambda: categorical(TABLE[:, 0], 2) * categorical(TABLE[:, 1], 3, 1),
    ),
    "columns": (
        kernels.Independent([kernels.Normal(), kernels.Poisson()]),
        bayes.Columns([SPREAD, bayes.Gamma(2, 0.5)]),
        np.column_stack([LINE, COUNTS]),
        lambda: (
            normal(LINE, u := points(3))[:, 0]
            * stats.poisson.pmf(COUNTS[:, None], stats.gamma(2, scale=2).ppf(u[2]))
        ),
    ),
    "laplace": (
        kernels.LaplaceLocation(),
        bayes.Normal(0, 2),
        LINE,
        lambda: stats.laplace.pdf(LINE[:, None], MEANS),
    ),
    "known errors": (kernels.Normal(), SPREAD, LINE, noisy_normal),
    "gamma": (
        kernels.Gamma(),
        bayes.Transformed({"shape": 3, "rate": 1}, 0.7),
        COUNTS + 0.5,
        gamma_kernel,
    ),
    "von mises": (
        kernels.VonMises(),
        bayes.Transformed({"location": 0, "concentration": 3}, 0.5),
        LINE,
        von_mises,
    ),
    "shared, general": (
        kernels.Normal(True),
        bayes.Transformed({"mean": 0, "variance": 0.8}, {"mean": 2, "variance": 0.7}),
        LINE,
        shared_log_normal,
    ),
}
GEOMETRIC = {k: 0.4 * 0.6 ** (k - 1) for k in range(1, 33)}
PRIORS = {
    "dp": (bayes.DirichletProcess, enumeration.restaurant),
    "finite": (lambda *a: bayes.FiniteDirichlet(3, *a), enumeration.finite({3: 1})),
    "mfm": (lambda *a: bayes.MixtureOfFiniteMixtures(2.5, *a), enumeration.finite(GEOMETRIC)),
}
CASES = [f"dp of {name}" for name in MODELS] + [
    "finite of location",
    "mfm of normal",
    "product of normal",
    "hierarchical dp of location",
    "hierarchical dp of words",
    "hierarchical dp of gamma",
    "hierarchical finite of words",
    "hierarchical mfm of poisson",
]


def assert_mean(draws, exact, slack):
    draws = np.asarray(draws, float)
    # Batch means, which lean on none of the library's diagnostics.
    batches = draws.reshape(50, -1).mean(1)
    assert abs(draws.mean() - exact) < 4.5 * batches.std(ddof=1) / 50**0.5 + slack


@pytest.mark.parametrize("case", quickly(CASES, "hierarchical dp of words"))
def test_five_rows_against_enumeration(case, request):
    design, name = case.split(" of ")
    kernel, atoms, x, densities = MODELS[name]
    tied, alpha = design == "product", (3, 2) if "hierarchical" in design else None
    make, law = PRIORS["dp" if tied else design.split()[-1]]
    prior, data, known = make(bayes.Gamma(2, 2), atoms), x[:5], None
    if alpha or tied:
        data = mx.Groups(data, LABELS[:5])
        prior = bayes.Hierarchy(prior, bayes.Gamma(*alpha)) if alpha else prior
    if name == "known errors":
        known = {"scale": ERRORS[:5]}
    draws = 5000 if request.node.get_closest_marker("slow") else 1500
    found = bayes.sample(
        data,
        kernels.Product(kernel) if tied else kernel,
        prior,
        key=jax.random.key(0),
        known=known,
        chains=2,
        draws=draws,
        thin=1,
    )

    marginal = enumeration.by_averaging(densities())
    evidence, shares, mean_concentration, mean_alpha = enumeration.posterior(
        marginal, LABELS[:5], law, (2, 2), alpha, tied
    )
    for count, share in enumerate(shares, 1):
        assert_mean(found.clusters == count, share, 0.002)
    assert_mean(found.concentration, mean_concentration, 0.002)
    if alpha:
        assert_mean(found.alpha, mean_alpha, 0.002)
    predictive = enumeration.posterior(marginal, LABELS, law, (2, 2), alpha, tied)[0] / evidence
    logs = mx.Mixture(kernel, found.measure).log_prob(x[5:], known and {"scale": ERRORS[5:]})
    assert_mean(np.exp(logs), predictive, 0.005 * predictive)
