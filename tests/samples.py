"""Seeded data, and a known mixture for every kernel.

Most tests use 129 to 256 rows, which `fit` pads to one length, so they share compilations.
"""

import jax
import numpy as np
import pytest
from oracles import components

import mixot as mx
from mixot import kernels

KEY = np.array([0, 0], np.uint32)

_MEANS = [[-2.0, 0.0], [2.0, 1.5]]
_FULL = [[[1.0, 0.5], [0.5, 1.5]], [[0.6, -0.3], [-0.3, 0.8]]]
MODELS = {
    "location": (kernels.NormalLocation(0.8), [-1.5, 1.5]),
    "location in the plane": (kernels.NormalLocation([1.0, 0.7]), _MEANS),
    "normal": (kernels.Normal(), {"mean": [-2.0, 2.0], "variance": [0.5, 1.5]}),
    "shared": (kernels.Normal(shared_variance=True), {"mean": [-2.0, 2.0], "variance": [0.8, 0.8]}),
    "full": (kernels.MultivariateNormal(), {"mean": _MEANS, "covariance": _FULL}),
    "tied": (kernels.MultivariateNormal("tied"), {"mean": _MEANS, "covariance": [_FULL[0]] * 2}),
    "diag": (
        kernels.MultivariateNormal("diag"),
        {"mean": _MEANS, "covariance": [[1, 2], [0.5, 1]]},
    ),
    "spherical": (
        kernels.MultivariateNormal("spherical"),
        {"mean": _MEANS, "covariance": [1, 0.5]},
    ),
    "poisson": (kernels.Poisson(), [2.0, 9.0]),
    "binomial": (kernels.Binomial(12), [0.2, 0.7]),
    "exponential": (kernels.Exponential(), [0.2, 3.0]),
}


def quickly(values, *quick):
    """Parameters of which all but these wait for the slow run, since each compiles afresh."""
    return [
        value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values
    ]


def model(name):
    kernel, atoms = MODELS[name]
    return kernel, mx.MixingMeasure([0.4, 0.6], atoms)


def draw(kernel, measure, n=240, seed=0, known=None):
    """Rows from SciPy's samplers."""
    rng, weights = np.random.default_rng(seed), np.asarray(measure.weights, float)
    rows = np.array(
        [law.rvs(n, random_state=rng) for law in components(kernel, measure.atoms, known)]
    )
    return rows[rng.choice(len(weights), n, p=weights / weights.sum()), np.arange(n)].astype(float)


def normals(*clusters, seed=0):
    """Clusters given as (count, mean, standard deviation)."""
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.normal(mean, sd, (n, *np.shape(mean))) for n, mean, sd in clusters])


def assert_close(found, expected, tolerance):
    """Two pytrees agree, relative to the largest entry of each array."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 0, tolerance * np.max(np.abs(b)), equal_nan=False)
