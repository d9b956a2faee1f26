"""One large multivariate fit from a given start, with every library run to one likelihood.

All work in float32, the only dtype that gmmx takes.
"""

import warnings

import gmmx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import mixot as mx
from benchmarks.timing import Row, clock

SIZE, COLUMNS, ORDER = 100_000, 8, 8
# A peer stops at the first step that brings its total log-likelihood this close to mixot's.
SLACK = 0.01


def draw() -> np.ndarray:
    rng = np.random.default_rng(0)
    means = 1.2 * rng.normal(size=(ORDER, COLUMNS))
    factors = np.eye(COLUMNS) + 0.25 * rng.normal(size=(ORDER, COLUMNS, COLUMNS))
    labels = rng.choice(ORDER, SIZE, p=rng.dirichlet(np.full(ORDER, 5.0)))
    noise = np.einsum("nij,nj->ni", factors[labels], rng.normal(size=(SIZE, COLUMNS)))
    return (means[labels] + noise).astype(np.float32)


def loss(x, weights, means, covariances) -> float:
    x, weights, means, covariances = (
        np.asarray(a, float) for a in (x, weights, means, covariances)
    )
    logs = [
        stats.multivariate_normal(*law).logpdf(x) for law in zip(means, covariances, strict=True)
    ]
    return -special.logsumexp(logs, 0, b=weights[:, None] / weights.sum()).mean()


def scikit_learn(x, start, steps):
    weights, means, covariances = start
    model = GaussianMixture(
        ORDER,
        tol=0,
        reg_covar=0,
        max_iter=steps,
        init_params="random_from_data",
        weights_init=weights,
        means_init=means,
        precisions_init=np.linalg.inv(covariances),
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(x)
    return model.weights_, model.means_, model.covariances_


def with_gmmx(x, start, steps):
    weights, means, covariances = map(jnp.asarray, start)
    model = gmmx.GaussianMixtureModelJax.from_squeezed(means, covariances, weights)
    model = gmmx.EMFitter(max_iter=steps, tol=0, reg_covar=0).fit(jnp.asarray(x), model).gmm
    return model.weights_numpy, model.means_numpy, model.covariances.values_numpy


def steps_to_reach(x, start, target: float) -> int:
    """How many EM steps a peer needs, which its own stopping rule could only overshoot."""
    steps, start = 0, (start[0] / start[0].sum(dtype=float), *(a.astype(float) for a in start[1:]))
    while steps < 2000 and loss(x, *start) > target + SLACK / SIZE:
        start, steps = scikit_learn(x.astype(float), start, 1), steps + 1
    return steps


@jax.enable_x64(False)
def rows() -> list[Row]:
    x = draw()
    # The start is scikit-learn's own: the moments of a k-means partition.
    with warnings.catch_warnings(action="ignore"):
        first = GaussianMixture(ORDER, max_iter=0, random_state=0).fit(x)
    start = first.weights_, first.means_, first.covariances_
    init = mx.MixingMeasure(start[0], {"mean": start[1], "covariance": start[2]})

    ours = clock(lambda: mx.fit(x, mx.kernels.MultivariateNormal(), ORDER, init=init).measure, 3)
    G = ours.result
    reached = loss(x, G.weights, G.atoms["mean"], G.atoms["covariance"])
    steps = steps_to_reach(x, start, reached)

    def compare(name: str, run) -> Row:
        peer = clock(lambda: run(x, start, steps), 2)
        return Row(
            work=f"One fit, n = {SIZE}, d = {COLUMNS}, k = {ORDER}, full covariance, same start",
            peer=f"{name}, {steps} EM steps",
            seconds=ours.warm,
            peer_seconds=peer.warm,
            compile_seconds=ours.compile,
            objective=reached,
            peer_objective=loss(x, *peer.result),
            target=2,
        )

    return [compare("gmmx", with_gmmx), compare("scikit-learn", scikit_learn)]
