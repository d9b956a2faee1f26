"""SciPy's view of an NPMLE: its likelihood, its gradient function, and rivals on a grid."""

import numpy as np
from scipy import optimize, special


def log_density(law, fit, x):
    """`law(x, atoms)` broadcasts a column of atoms against the rows."""
    weights, atoms = np.asarray(fit.measure.weights, float), np.asarray(fit.measure.atoms, float)
    return special.logsumexp(law(x, atoms[:, None]), 0, b=weights[:, None] / weights.sum())


def highest_gradient(law, x, logs, grid, weights=None):
    """The maximum of D on a grid, with its best local peaks refined."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)

    def gradient(atoms):
        return np.exp(law(x, np.reshape(atoms, (-1, 1))) - logs) @ weights / weights.sum()

    grid = np.unique(grid)
    heights = np.concatenate([gradient(part) for part in np.array_split(grid, 20)])
    refined = [
        optimize.minimize_scalar(
            lambda t, i=i: -gradient(grid[i - 1] + t * (grid[i + 1] - grid[i - 1]))[0],
            bounds=(0, 1),
            method="bounded",
        ).fun
        for i in 1 + np.argsort(heights[1:-1])[-20:]
    ]
    return max(heights.max(), -min(refined))


def assert_optimal(law, fit, x, grid, weights=None):
    """The likelihood is SciPy's, and the gap is small and no less than brute force finds."""
    logs, counts = log_density(law, fit, x), np.ones(len(x)) if weights is None else weights
    np.testing.assert_allclose(fit.log_likelihood, counts @ logs, 1e-9)
    found = counts.sum() * np.log(highest_gradient(law, x, logs, grid, weights))
    assert fit.converged and found - 1e-8 <= fit.gap < 0.01
