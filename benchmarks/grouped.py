"""Plain calls on grouped data, beside flexmix and beside loops over SciPy, scikit-learn and POT."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
from scipy import optimize
from sklearn.cluster import KMeans

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row, clock
from mixot import grouped, kernels
from mixot.groups import Groups

KEY = jax.random.key(0)
WEIGHTS = [0.3, 0.3, 0.4]

# Prints the seconds for all fits, then each log-likelihood.
FLEXMIX = """
suppressMessages(library(flexmix))
x <- as.matrix(read.csv(data, header = FALSE)); design <- read.csv(design, header = FALSE)
g <- factor(design[[1]]); z <- design[[2]]; set.seed(1)
one <- function(y) flexmix({formula} | g, data = data.frame(y, z, g), k = 3,
                           model = FLXMRglm(family = "{family}"))@logLik
seconds <- system.time(values <- apply(x, 1, one))[["elapsed"]]
cat(seconds, values)
"""
NORMALS = kernels.Normal(), {"mean": [-0.7, 0.0, 0.7], "variance": [1.0, 1.5, 0.8]}
LINES = {"intercept": [-0.5, 0.0, 0.5], "slopes": [[0.5], [-0.3], [0.2]], "variance": [1.0] * 3}
# The groups, the data sets, the model, and flexmix's formula and family.
PRODUCTS = {
    "normal": (200, 10, *NORMALS, "y ~ 1", "gaussian"),
    "Poisson": (200, 10, kernels.Poisson(), [2.0, 3.0, 4.5], "y ~ 1", "poisson"),
    "regression": (200, 10, kernels.Regression(), LINES, "y ~ z", "gaussian"),
}


def product_rows(name: str):
    count, sets, kernel, atoms, formula, family = PRODUCTS[name]
    rng, kernel = np.random.default_rng(0), kernels.Product(kernel)
    sizes = rng.integers(1, 40, count)
    labels, z = np.repeat(np.arange(count), sizes), rng.normal(size=sizes.sum())
    known = {"covariates": z} if "z" in formula else None
    truth = mx.Mixture(kernel, mx.MixingMeasure(WEIGHTS, atoms))
    x = [truth.sample(key, count, known, sizes=sizes).x for key in jax.random.split(KEY, sets)]
    script = FLEXMIX.format(formula=formula, family=family)
    seconds, *values = run_r(script, data=x, design=np.c_[labels, z])

    def fit_all(starts):
        options = {"key": KEY, "known": known, "starts": starts}
        return [mx.fit(Groups(y, labels), kernel, 3, **options).log_likelihood for y in x]

    for search, starts in {"default search": None, "starts=1": 1}.items():
        ours = clock(lambda starts=starts: fit_all(starts), 3)
        work = f"Product, {name}, {count} groups, {search}"
        objectives = -np.mean(ours.result) / count, -np.mean(values) / count
        yield Row(work, "flexmix", ours.warm / sets, seconds / sets, ours.compile, *objectives, 10)


def base_measure_rows():
    """The peer is a user's own loop: L-BFGS-B from the quantiles, on the compiled density."""
    rng, kernel = np.random.default_rng(0), kernels.NormalLocation()
    shares = rng.dirichlet(WEIGHTS, 200).cumsum(1)[:, None, :2]
    x = 4.0 * (rng.random((200, 20, 1)) > shares).sum(2) - 4 + rng.normal(size=(200, 20))

    def loss(G, alpha):
        return -grouped.log_density(x, kernel, G, alpha).mean()

    @jax.jit
    @jax.value_and_grad
    def of_free(free):
        return loss(mx.MixingMeasure(jax.nn.softmax(free[:3]), free[3:6]), jnp.exp(free[6]))

    def descend():
        start = np.r_[np.zeros(3), np.quantile(x, [1 / 6, 1 / 2, 5 / 6]), 0]
        both = lambda free: [np.asarray(a, float) for a in of_free(free)]  # noqa: E731
        return optimize.minimize(both, start, jac=True, method="L-BFGS-B").fun

    peer = clock(descend, 3)
    cases = {
        "likelihood": {},
        "likelihood, starts=1": {"starts": 1},
        "MMD": {"method": mx.MMD()},
        "moments": {"method": mx.Moments()},
    }
    for name, options in cases.items():
        ours = clock(lambda options=options: grouped.fit(x, kernel, 3, key=KEY, **options), 3)
        objectives = float(loss(ours.result.measure, ours.result.alpha)), float(peer.result)
        yield Row(
            f"G and alpha, {name}", "SciPy", ours.warm, peer.warm, ours.compile, *objectives, 1
        )


def multilevel_by_pot(x, k, clusters):
    """The published cycle, with k-means starts and POT's barycentres of fixed weights."""
    m, uniform = len(x), np.full(x.shape[1], 1 / x.shape[1])

    def quantised(points, mass):
        model = KMeans(k, n_init=8, random_state=0).fit(points, sample_weight=mass)
        return np.bincount(model.labels_, mass, k) / mass.sum(), model.cluster_centers_

    def squared(G, H):
        return ot.emd2(G[0], H[0], ot.dist(G[1], H[1]))

    def moved(G, members, shares=None):
        weights, atoms = map(list, zip(*members, strict=True))
        return G[0], ot.lp.free_support_barycenter(atoms, weights, G[1], G[0], shares)

    def within(own, cluster):
        return [G for G, label in zip(local, own, strict=True) if label == cluster]

    local = [quantised(rows, uniform) for rows in x]
    means = [weights @ atoms for weights, atoms in local]
    own = KMeans(clusters, n_init=16, random_state=0).fit_predict(means)
    pools = (map(np.concatenate, zip(*within(own, u), strict=True)) for u in range(clusters))
    centres, before = [quantised(atoms, mass) for mass, atoms in pools], np.inf
    while True:
        distances = np.array([[squared(G, H) for H in centres] for G in local])
        own, pulled = distances.argmin(1), distances.min(1).mean()
        value = sum(squared(G, (uniform, rows)) for G, rows in zip(local, x, strict=True)) + pulled
        if before - value < 1e-4 * pulled + 1e-6 * value:
            return value
        shares, before = np.array([m, 1]) / (m + 1), value
        local = [moved(local[j], [(uniform, x[j]), centres[own[j]]], shares) for j in range(m)]
        centres = [moved(H, within(own, u) or [H]) for u, H in enumerate(centres)]


def multilevel_rows():
    rng = np.random.default_rng(0)
    atoms, weights = 4 * rng.normal(size=(5, 5, 2)), rng.dirichlet(np.full(5, 5), 5)
    cluster = rng.integers(5, size=(500, 1))
    labels = (rng.random((500, 50, 1)) > weights[cluster].cumsum(2)[..., :-1]).sum(2)
    x = atoms[cluster, labels] + rng.normal(size=(500, 50, 2))
    ours = clock(lambda: grouped.multilevel_means(x, 5, 5, key=KEY).objective, 3)
    peer = clock(lambda: multilevel_by_pot(x, 5, 5), 1)
    times = ours.warm, peer.warm, ours.compile
    yield Row("Multilevel means", "POT", *times, float(ours.result), float(peer.result), 10)


def rows():
    for name in PRODUCTS:
        yield from product_rows(name)
    yield from base_measure_rows()
    yield from multilevel_rows()
