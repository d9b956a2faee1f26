"""Independent computations in SciPy and float64, to check mixot against."""

import jax
import laws
import numpy as np
from scipy import optimize, special, stats

from mixot import kernels


def as_float64(tree):
    return jax.tree.map(lambda a: np.asarray(a, np.float64), tree)


def full_covariances(atoms):
    covariance, d = atoms["covariance"], atoms["mean"].shape[1]
    if covariance.ndim == 3:
        return covariance
    return covariance.reshape(len(covariance), -1, 1) * np.eye(d)


def components(kernel, atoms, known=None):
    """A frozen SciPy distribution for each atom."""
    atoms, known = as_float64(atoms), known or {}
    match kernel:
        case kernels.NormalLocation() if atoms.ndim == 2:
            variances = np.ones(atoms.shape[1]) * np.asarray(kernel.scale) ** 2
            return [stats.multivariate_normal(a, np.diag(variances)) for a in atoms]
        case kernels.NormalLocation():
            return [stats.norm(a, known.get("scale", kernel.scale)) for a in atoms]
        case kernels.Normal():
            noise = np.asarray(known.get("scale", 0.0)) ** 2
            pairs = zip(atoms["mean"], atoms["variance"], strict=True)
            return [stats.norm(mean, np.sqrt(variance + noise)) for mean, variance in pairs]
        case kernels.MultivariateNormal():
            factors = np.linalg.cholesky(full_covariances(atoms))
            return [
                stats.multivariate_normal(mean, stats.Covariance.from_cholesky(factor))
                for mean, factor in zip(atoms["mean"], factors, strict=True)
            ]
        case kernels.Poisson():
            return [stats.poisson(a) for a in atoms]
        case kernels.Binomial():
            return [stats.binom(np.int64(known.get("trials", kernel.trials)), a) for a in atoms]
        case kernels.Exponential():
            return [stats.expon(scale=1 / a) for a in atoms]
    return laws.components(kernel, atoms, known, components)


def log_prob(kernel, measure, x, known=None):
    x, weights = np.asarray(x, np.float64), as_float64(measure.weights)
    logs = np.array([laws.log_density(law, x) for law in components(kernel, measure.atoms, known)])
    logs = logs.reshape(len(weights), -1)[weights > 0]
    return special.logsumexp(logs, 0, b=weights[weights > 0, None] / weights.sum())


def log_likelihood(kernel, measure, x, weights=None, known=None):
    return np.sum(log_prob(kernel, measure, x, known) * (1 if weights is None else weights))


def mmd_loss(kernel, measure, x, bandwidth):
    """Σ p_i p_j K - 2 Σ p_j J on the line, by summing the density over a fine grid."""
    if kernel.discrete:
        grid, cell = np.arange(80.0), 1.0
    elif isinstance(kernel, kernels.Exponential):
        nodes, cell = special.roots_legendre(1500)
        grid, cell = 60 * (nodes + 1), 60 * cell
    else:
        grid, cell = np.linspace(-15, 15, 601, retstep=True)
    mass = np.exp(log_prob(kernel, measure, grid)) * cell

    def smoothed(points):
        return np.exp(-0.5 * ((points[:, None] - grid) / bandwidth) ** 2) @ mass

    return mass @ smoothed(grid) - 2 * smoothed(x).mean()


def plain_em(x, weights, means, variances, steps):
    """Textbook EM for normals on the line."""
    for _ in range(steps):
        shares = weights * stats.norm.pdf(x[:, None], means, np.sqrt(variances))
        shares /= shares.sum(1, keepdims=True)
        weights, means = shares.mean(0), x @ shares / shares.sum(0)
        variances = ((x[:, None] - means) ** 2 * shares).sum(0) / shares.sum(0)
    return weights, {"mean": means, "variance": variances}


def polish(loss, start, bounds=None):
    """The least value that SciPy finds from a start."""
    options = {"xatol": 1e-9, "fatol": 1e-14, "maxfev": 4000, "adaptive": True}
    return optimize.minimize(loss, start, method="Nelder-Mead", bounds=bounds, options=options)


def assert_local_minimum(loss, measure, shared=(), step=1e-4):
    """Along random valid directions, the loss has a minimum at the measure to 1% of a step."""
    rng, measure = np.random.default_rng(0), as_float64(measure)

    def direction(path, leaf):
        move = rng.normal(size=leaf.shape)
        if path[0].name == "weights":
            return move - move.mean()
        if getattr(path[-1], "key", None) in shared:
            move = np.broadcast_to(move[0], move.shape)
        return move + move.mT if move.ndim == 3 else move

    for _ in range(6):
        move = jax.tree.map_with_path(direction, measure)
        behind, here, ahead = (
            loss(jax.tree.map(lambda a, b, t=t: a + t * b, measure, move)) for t in (-step, 0, step)
        )
        assert abs(ahead - behind) / 2 < 0.01 * (ahead - 2 * here + behind)
