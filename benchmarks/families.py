"""Batches of fits beyond the normal kernel, beside flexmix, mixtools, StepMix and SciPy."""

import warnings

import jax
import numpy as np
from scipy import optimize, special
from stepmix.stepmix import StepMix

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row, clock
from mixot import kernels

# The peers fit the first few data sets of the batch, and objectives are compared on those.
COUNT, PEER_COUNT, SIZE = 1024, 12, 1000
KEY = jax.random.key(0)

# Prints the seconds for all fits, then each log-likelihood, which is NaN where the peer failed.
R_LOOP = """
suppressMessages(library({package}))
x <- as.matrix(read.csv(data, header = FALSE)); z <- as.matrix(read.csv(covariates, header = FALSE))
set.seed(1); sink(nullfile())
one <- function(y) tryCatch(suppressWarnings({call}), error = function(e) NaN)
seconds <- system.time(values <- apply(x, 1, one))[["elapsed"]]
sink(); cat(seconds, values)
"""
FLEXMIX = 'flexmix({formula}, k = 3, model = FLXMRglm(family = "{family}"))@logLik'
COVARIATES = np.random.default_rng(0).normal(size=(SIZE, 2))
WEIGHTS = [0.3, 0.4, 0.3]
R_CASES = {
    "Poisson": (
        kernels.Poisson(),
        [2.0, 7.0, 16.0],
        {"flexmix": FLEXMIX.format(formula="y ~ 1", family="poisson")},
    ),
    "gamma": (
        kernels.Gamma(),
        {"shape": [2.0, 12.0, 40.0], "rate": [2.0, 2.5, 3.5]},
        {
            "flexmix": FLEXMIX.format(formula="y ~ 1", family="Gamma"),
            "mixtools": "gammamixEM(y, k = 3)$loglik",
        },
    ),
    "linear regression": (
        kernels.Regression(),
        {
            "intercept": [-2.0, 0.0, 2.0],
            "slopes": [[1.5, 0.0], [-1.0, 1.0], [0.5, -1.5]],
            "variance": [0.5, 1.0, 0.7],
        },
        {
            "flexmix": FLEXMIX.format(formula="y ~ z", family="gaussian"),
            "mixtools": "regmixEM(y, z, k = 3)$loglik",
        },
    ),
    "Poisson regression": (
        kernels.Regression(kernels.Poisson()),
        {"intercept": [0.5, 1.8, 2.8], "slopes": [[0.6, 0.0], [-0.4, 0.3], [0.2, -0.3]]},
        {
            "flexmix": FLEXMIX.format(formula="y ~ z", family="poisson"),
            "mixtools": "poisregmixEM(y, z, k = 3)$loglik",
        },
    ),
}


def fit_batch(kernel, atoms, known=None, method=mx.MLE()):  # noqa: B008
    """The peers' data, and the timings of `replicate`, which include drawing the data."""
    mixture = mx.Mixture(kernel, mx.MixingMeasure(WEIGHTS, atoms))

    def draw(key):
        return mixture.sample(key, SIZE, known)

    def timing(starts):
        def fit(key):
            options = {"known": known, "method": method, "starts": starts}
            found = mx.fit(draw(key), kernel, 3, key=jax.random.fold_in(key, 1), **options)
            return found.objective, found.measure

        return clock(lambda: mx.replicate(fit, KEY, COUNT), 1)

    x = np.asarray(mx.replicate(draw, KEY, PEER_COUNT))
    return x, {"default search": timing(None), "starts=1": timing(1)}


def compare(work, peer, timings, peer_seconds, peer_objectives, score=lambda result: result[0]):
    """Objectives are compared where the peer did not fail."""
    finished = np.isfinite(peer_objectives)
    for search, ours in timings.items():
        yield Row(
            work=f"{work}, {search}",
            peer=peer,
            seconds=ours.warm / COUNT,
            peer_seconds=peer_seconds / PEER_COUNT,
            compile_seconds=ours.compile,
            objective=float(np.mean(score(ours.result)[:PEER_COUNT][finished])),
            peer_objective=float(np.mean(np.asarray(peer_objectives)[finished])),
            target=10,
        )


def r_rows(name: str):
    kernel, atoms, peers = R_CASES[name]
    x, ours = fit_batch(kernel, atoms, {"covariates": COVARIATES} if "regression" in name else None)
    for package, call in peers.items():
        script = R_LOOP.format(package=package, call=call)
        seconds, *values = run_r(script, data=x, covariates=COVARIATES)
        yield from compare(name, package, ours, seconds, -np.array(values) / SIZE)


def latent_class_rows():
    atoms = np.random.default_rng(0).choice([0.2, 0.8], (3, 10))
    x, ours = fit_batch(kernels.Bernoulli(), atoms)

    def one(answers):
        model = StepMix(3, measurement="binary", random_state=0, verbose=0, progress_bar=0)
        return model.fit(answers)

    with warnings.catch_warnings(action="ignore"):
        peer = clock(lambda: [one(answers) for answers in x], 1)
    losses = [-model.score(answers) for model, answers in zip(peer.result, x, strict=True)]
    return compare("10 binary items", "StepMix", ours, peer.warm, losses)


def ks_distance(weights, means, ordered) -> float:
    cdf = special.ndtr(ordered[:, None] - means) @ weights
    steps = np.arange(SIZE + 1) / SIZE
    return max((steps[1:] - cdf).max(), (cdf - steps[:-1]).max())


def ks_rows():
    x, ours = fit_batch(kernels.NormalLocation(), [-3.0, 0.0, 3.0], method=mx.KS())
    x = np.sort(x)

    def one(ordered):
        """Nelder and Mead's method, once, from the data's quantiles."""

        def loss(free):
            return ks_distance(special.softmax(np.append(free[:2], 0)), free[2:], ordered)

        start = np.append([0.1, 0.1], np.quantile(ordered, [1 / 6, 1 / 2, 5 / 6]))
        return optimize.minimize(loss, start, method="Nelder-Mead").fun

    def score(result):
        G = jax.device_get(result[1])
        return np.array([ks_distance(G.weights[i], G.atoms[i], x[i]) for i in range(PEER_COUNT)])

    peer = clock(lambda: [one(ordered) for ordered in x], 1)
    return compare("KS of locations", "SciPy", ours, peer.warm, peer.result, score)


def rows():
    for name in R_CASES:
        yield from r_rows(name)
    yield from latent_class_rows()
    yield from ks_rows()
