"""Independent computations in SciPy and float64, to check mixot against."""

import jax
import numpy as np
from scipy import special, stats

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
            return [stats.binom(known.get("trials", kernel.trials), a) for a in atoms]
        case kernels.Exponential():
            return [stats.expon(scale=1 / a) for a in atoms]
    raise TypeError(kernel)


def log_prob(kernel, measure, x, known=None):
    x, weights = np.asarray(x, np.float64), as_float64(measure.weights)
    laws = components(kernel, measure.atoms, known)
    logs = np.array([law.logpmf(x) if kernel.discrete else law.logpdf(x) for law in laws])
    logs = logs.reshape(len(laws), -1)[weights > 0]
    return special.logsumexp(logs, 0, b=weights[weights > 0, None] / weights.sum())


def log_likelihood(kernel, measure, x, weights=None, known=None):
    return np.sum(log_prob(kernel, measure, x, known) * (1 if weights is None else weights))
