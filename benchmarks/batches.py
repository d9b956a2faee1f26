"""Batches of one-dimensional fits, as a simulation study runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import mixot as mx
from benchmarks.timing import Row, clock

COUNT, SIZE = 256, 5000
# `replicate` traces at every call, so it is timed on a study of a more usual length.
REPLICATES = 4096
WEIGHTS, MEANS, VARIANCES = [0.3, 0.4, 0.3], [-2.5, 0.0, 3.0], [0.64, 1.0, 1.69]
BANDWIDTH = 2.0


def sample(key, variances=VARIANCES):
    truth = mx.MixingMeasure(WEIGHTS, {"mean": MEANS, "variance": variances})
    return mx.Mixture(mx.kernels.Normal(), truth).sample(key, SIZE)


def draw(variances) -> np.ndarray:
    return np.asarray(mx.replicate(lambda key: sample(key, variances), jax.random.key(0), COUNT))


def batched(function, x: np.ndarray):
    """`function(row, key)` over the rows of x, as a call without arguments."""
    compiled = jax.jit(jax.vmap(function))
    arguments = jnp.asarray(x), jax.random.split(jax.random.key(0), len(x))
    return lambda: compiled(*arguments)


def normal_loss(x, weights, means, variances) -> float:
    """The mean of -log p over a batch, computed outside both libraries."""
    weights, means, variances = (np.reshape(a, (len(x), 3, 1)) for a in (weights, means, variances))
    logs = stats.norm.logpdf(x[:, None], means, np.sqrt(variances))
    return -special.logsumexp(logs, 1, b=weights).mean()


def likelihood_rows() -> list[Row]:
    x = draw(VARIANCES)
    peer = clock(lambda: [GaussianMixture(3, random_state=0).fit(row[:, None]) for row in x], 1)
    fields = ("weights_", "means_", "covariances_")
    peer_loss = normal_loss(x, *([getattr(m, name) for m in peer.result] for name in fields))

    def compare(starts: int | None, route: str) -> Row:
        def fit(row, key):
            return mx.fit(row, mx.kernels.Normal(), 3, key=key, starts=starts).measure

        def experiment(key):
            return fit(sample(key), jax.random.fold_in(key, 1))

        if route == "vmap":
            count, ours = COUNT, clock(batched(fit, x))
        else:
            count = REPLICATES
            ours = clock(lambda: mx.replicate(experiment, jax.random.key(0), count), 3)
        G = ours.result[:COUNT]
        search = "one start" if starts else "default search"
        return Row(
            work=f"Batch of MLE fits, 3 normals, n = {SIZE}, {search}, by {route}",
            peer="scikit-learn's default",
            seconds=ours.warm / count,
            peer_seconds=peer.warm / COUNT,
            compile_seconds=ours.compile,
            objective=normal_loss(x, G.weights, G.atoms["mean"], G.atoms["variance"]),
            peer_objective=peer_loss,
            target=20 if starts else 5,
        )

    return [compare(starts, route) for starts in (None, 1) for route in ("replicate", "vmap")]


def mmd_loss(weights, atoms, x):
    """The closed form for unit normals under a Gaussian reproducing kernel."""

    def smoothed(gap, variance):
        total = BANDWIDTH**2 + variance
        return BANDWIDTH / total**0.5 * jnp.exp(-0.5 * gap**2 / total)

    within = weights @ smoothed(atoms[:, None] - atoms, 2.0) @ weights
    return within - 2 * weights @ smoothed(atoms[:, None] - x, 1.0).mean(1)


def lbfgs_fit(x, _):
    """L-BFGS from an even spread of atoms, to the stationarity at which mixot stops."""
    solver = optax.lbfgs()

    def loss(free):
        return mmd_loss(jax.nn.softmax(free[0]), free[1], x)

    def step(carry):
        free, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(free, state=state)
        updates, state = solver.update(
            gradient, state, free, value=value, grad=gradient, value_fn=loss
        )
        return free + updates, state

    def unfinished(carry):
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 200) & (jnp.linalg.norm(gradient) > 1e-7))

    start = jnp.stack([jnp.zeros(3), x.mean() + x.std() * jnp.array([-1.0, 0.0, 1.0])])
    free, _ = jax.lax.while_loop(unfinished, step, (start, solver.init(start)))
    return jax.nn.softmax(free[0]), free[1]


def mmd_row() -> Row:
    x = draw(np.ones(3))

    def fit(row, key):
        kernel, method = mx.kernels.NormalLocation(), mx.MMD(BANDWIDTH)
        G = mx.fit(row, kernel, 3, key=key, method=method, starts=1).measure
        return G.weights, G.atoms

    ours, peer = clock(batched(fit, x)), clock(batched(lbfgs_fit, x), 2)
    return Row(
        work=f"Batch of MMD fits, 3 locations, n = {SIZE}, one start",
        peer="vmap of optax.lbfgs",
        seconds=ours.warm / COUNT,
        peer_seconds=peer.warm / COUNT,
        compile_seconds=ours.compile,
        objective=float(jax.vmap(mmd_loss)(*ours.result, x).mean()),
        peer_objective=float(jax.vmap(mmd_loss)(*peer.result, x).mean()),
        target=10,
    )


def rows() -> list[Row]:
    return [*likelihood_rows(), mmd_row()]
