"""The bootstrap beside mclust's, and implicit derivatives beside unrolled steps and the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row, clock

KEY, REFITS = jax.random.key(0), 1000
WEIGHTS = [0.3, 0.4, 0.3]
LINE = mx.MixingMeasure(WEIGHTS, {"mean": [-4.0, 0.0, 4.0], "variance": [1.0, 0.7, 1.3]})

# Prints the seconds, and the mean standard error of the means.
MCLUST = """
suppressMessages(library(mclust))
x <- as.matrix(read.csv(data, header = FALSE)); set.seed(1)
fit <- Mclust(x, G = 3, modelNames = if (ncol(x) == 1) "V" else "VVV", verbose = FALSE)
time <- system.time(refits <- MclustBootstrap(fit, nboot = {refits}, verbose = FALSE))
cat(time[["elapsed"]], mean(summary(refits, what = "se")$mean))
"""


def in_space(d: int, k: int = 3) -> mx.MixingMeasure:
    rng = np.random.default_rng(0)
    means, factors = rng.normal(0, 4 / np.sqrt(d), (k, d)), rng.normal(size=(k, d, 2 * d))
    covariances = factors @ factors.mT / (2 * d)
    return mx.MixingMeasure(np.ones(k) / k, {"mean": means, "covariance": covariances})


def bootstrap_row(kernel, truth, n: int) -> Row:
    """The objectives are the mean standard errors of the means, which should agree."""
    x = np.asarray(mx.Mixture(kernel, truth).sample(KEY, n))
    fit = mx.fit(x, kernel, 3, key=KEY)
    ours = clock(lambda: mx.bootstrap(fit, KEY, REFITS).standard_errors, 3)
    seconds, errors = run_r(MCLUST.format(refits=REFITS), data=x)
    work = f"{REFITS} bootstrap refits, n = {n}, d = {x[0].size}"
    own = float(ours.result.atoms["mean"].mean())
    return Row(work, "MclustBootstrap", ours.warm, seconds, ours.compile, own, errors, 10)


def unrolled_row(n: int = 2000, accuracy: float = 1e-4) -> Row:
    """The gradient of one mean in the data. The objectives are errors against a tight fit's."""
    kernel = mx.kernels.Normal()
    x = mx.Mixture(kernel, LINE).sample(KEY, n)
    start = mx.MixingMeasure(np.ones(3) / 3, {"mean": [-3.0, 0.5, 3.0], "variance": np.ones(3)})

    def implicit(x, tolerance=None):
        return mx.fit(x, kernel, 3, init=start, tolerance=tolerance).measure.atoms["mean"][1]

    def unrolled(x, steps, rate):
        def loss(free):
            logs = norm.logpdf(x, free[1, :, None], jnp.exp(free[2, :, None]))
            return -jax.nn.logsumexp(logs + jax.nn.log_softmax(free[0])[:, None], 0).mean()

        def step(carry, _):
            update, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
            return (carry[0] + update, state), None

        adam = optax.adam(rate, eps_root=1e-12)
        free = jnp.stack([jnp.zeros(3), start.atoms["mean"], jnp.zeros(3)])
        return jax.lax.scan(step, (free, adam.init(free)), length=steps)[0][0][1, 1]

    exact = jax.jit(jax.grad(implicit))(x, 1e-13)

    def error(gradient):
        return float(jnp.linalg.norm(gradient - exact) / jnp.linalg.norm(exact))

    # Adam gets the best of several rates, and no more steps than it needs.
    through_adam = jax.jit(jax.grad(unrolled), static_argnums=1)
    for steps in (100, 150, 200, 250, 300, 400, 600, 1000, 2000):
        least, rate = min((error(through_adam(x, steps, r)), r) for r in (0.01, 0.03, 0.1, 0.3))
        if least < accuracy:
            break
    gradient = jax.jit(jax.grad(implicit))
    ours, peer = clock(lambda: gradient(x)), clock(lambda: through_adam(x, steps, rate))
    work, name = f"Fit and gradient, n = {n}", f"{steps} Adam steps, unrolled"
    return Row(work, name, ours.warm, peer.warm, ours.compile, error(ours.result), least, 10)


def backward_row(kernel, truth, n: int) -> Row:
    """The backward pass alone, beside the default fit."""
    x = mx.Mixture(kernel, truth).sample(KEY, n)

    def mean(x, **options):
        return mx.fit(x, kernel, truth.k, **options).measure.atoms["mean"].ravel()[1]

    searched = jax.jit(lambda x: mean(x, key=KEY))
    warm = jax.jit(lambda x: mean(x, init=truth))
    both = jax.jit(jax.value_and_grad(lambda x: mean(x, init=truth)))
    fit, forward, whole = (clock(lambda f=f: f(x), 9) for f in (searched, warm, both))
    work = f"Backward pass, n = {n}, d = {x[0].size}, k = {truth.k}"
    peer = f"The default fit ({1e3 * forward.warm:.3g} ms from the truth)"
    return Row(work, peer, whole.warm - forward.warm, fit.warm, whole.compile, np.nan, np.nan, 1)


def rows():
    normal, full = mx.kernels.Normal(), mx.kernels.MultivariateNormal()
    yield bootstrap_row(normal, LINE, 1000)
    yield bootstrap_row(full, in_space(4), 1000)
    yield unrolled_row()
    yield backward_row(normal, LINE, 5000)
    yield backward_row(full, in_space(16, 10), 20_000)
