"""Seeded data, and a known mixture for every kernel.

Most tests use 129 to 256 rows, which `fit` pads to one length, so they share compilations.
"""

import copy

import jax
import jax.numpy as jnp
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


def _gumbel(x, atom):
    z = (x - atom["location"]) / atom["scale"]
    return -z - jnp.exp(-z) - jnp.log(atom["scale"])


def _draw_gumbel(key, atom):
    return atom["location"] + atom["scale"] * jax.random.gumbel(key, dtype=atom["scale"].dtype)


_PLACED = {"location": mx.domains.Real(), "scale": mx.domains.Scale()}
_APART = {"location": [-3.0, 3.0], "scale": [0.7, 1.2]}
_LINES = {"intercept": [-1.0, 2.0], "slopes": [[2.0, 0.5], [-1.0, 1.0]]}
_RATES = {"intercept": [0.5, 2.5], "slopes": [[0.6, 0.2], [-0.4, 0.3]]}
_TABLE = [[0.8, 0.2, 0], [0.7, 0.2, 0.1], [0.1, 0.2, 0.7], [0.85, 0.15, 0]]
_OTHER = [[0.2, 0.8, 0], [0.1, 0.3, 0.6], [0.6, 0.3, 0.1], [0.25, 0.75, 0]]
EVERY_MODEL = MODELS | {
    "gamma": (kernels.Gamma(), {"shape": [2.0, 20.0], "rate": [2.0, 3.0]}),
    "gamma of known shape": (kernels.Gamma(4.0), [0.8, 4.0]),
    "skew normal": (
        kernels.SkewNormal(),
        {"location": [-4.0, 4.0], "squared_scale": [2.0, 3.0], "shape": [3.0, -2.5]},
    ),
    "laplace": (kernels.LaplaceLocation(0.8), [-1.5, 1.5]),
    "laplace in the plane": (kernels.LaplaceLocation([1.0, 0.7]), _MEANS),
    "student": (kernels.StudentT(), _APART | {"df": [3.0, 4.0]}),
    "student of known df": (kernels.StudentT(5.0), _APART),
    "cauchy": (kernels.Cauchy(), _APART),
    "log-normal": (kernels.LogNormal(), {"log_mean": [0.0, 2.0], "log_variance": [0.3, 0.1]}),
    "weibull": (kernels.Weibull(), {"scale": [1.0, 5.0], "shape": [1.5, 4.0]}),
    "beta": (kernels.Beta(), {"alpha": [2.0, 12.0], "beta": [9.0, 4.0]}),
    "negative binomial": (kernels.NegativeBinomial(), {"mean": [3.0, 40.0], "size": [3.0, 10.0]}),
    "negative binomial of known size": (kernels.NegativeBinomial(8.0), [2.0, 12.0]),
    "ghs": (kernels.GHS(6.0), [-5.0, 4.0]),
    "von mises": (kernels.VonMises(), {"location": [0.6, 3.0], "concentration": [3.0, 8.0]}),
    "bernoulli": (kernels.Bernoulli(), [[0.1, 0.2, 0.8, 0.3, 0.15], [0.8, 0.9, 0.2, 0.7, 0.6]]),
    "categorical": (kernels.Categorical((2, 3, 3, 2)), [_OTHER, _TABLE]),
    "multinomial": (kernels.Multinomial(10), [[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]]),
    "independent": (
        kernels.Independent([kernels.Normal(), kernels.Poisson(), kernels.Gamma(4.0)]),
        [{"mean": [-2.0, 2.0], "variance": [0.5, 1.5]}, [2.0, 6.0], [2.0, 4.0]],
    ),
    "linear regression": (kernels.Regression(), _LINES | {"variance": [0.3, 0.6]}),
    "poisson regression": (kernels.Regression(kernels.Poisson()), _RATES),
    "binomial regression": (kernels.Regression(kernels.Binomial(10)), _LINES),
    "gamma regression": (kernels.Regression(kernels.Gamma()), _RATES | {"shape": [5.0, 9.0]}),
    "custom": (kernels.Custom(_PLACED, _gumbel), _APART),
    "simulator": (kernels.Custom(_PLACED, draw=_draw_gumbel), _APART),
}


def known_for(kernel, n, seed=0):
    """The known values that a kernel cannot do without."""
    if not isinstance(kernel, kernels.Regression):
        return None
    return {"covariates": np.random.default_rng([seed, 1]).normal(size=(n, 2))}


def quickly(values, *quick):
    """Parameters of which all but these wait for the slow run, since each compiles afresh."""
    return [
        value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values
    ]


def model(name):
    # A copy, since JAX remembers the dtype that an earlier test gave each array.
    kernel, atoms = copy.deepcopy(EVERY_MODEL[name])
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
