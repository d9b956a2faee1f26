import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from transport_cases import (
    all_finite,
    assert_derivatives,
    euclidean,
    pot_distance,
    random_measure,
    random_normals,
)

import mixot as mx
from mixot.transport._status import _compiled


def full(atoms):
    covariance, d = np.asarray(atoms["covariance"]), atoms["mean"].shape[1]
    if covariance.ndim == 3:
        return covariance
    return covariance.reshape(len(covariance), -1, 1) * np.eye(d)


def frobenius(x, y):
    return np.hypot(euclidean(x["mean"], y["mean"]), euclidean(full(x), full(y)))


def bures(x, y):
    def squared(A, B):
        return np.trace(A + B - 2 * sqrtm(sqrtm(A) @ B @ sqrtm(A)).real)

    spreads = [[squared(A, B) for B in full(y)] for A in full(x)]
    return np.sqrt(euclidean(x["mean"], y["mean"]) ** 2 + spreads)


@pytest.mark.parametrize(
    ("fitted", "plain"),
    [("full", "diag"), ("tied", "full"), ("diag", "spherical"), ("spherical", "full")],
)
def test_covariances_are_compared_in_full_however_they_are_stored(x64, fitted, plain):
    G = random_normals(0, 1, fitted)
    H = random_normals(1, 3, plain)
    G = mx.Mixture(mx.kernels.MultivariateNormal(fitted), G).measure
    expected = pot_distance(G, H, 2, frobenius)
    np.testing.assert_allclose(mx.wasserstein(G, H, 2), expected, rtol=1e-12)
    if fitted == "spherical":
        np.testing.assert_allclose(mx.wasserstein(H, G, 2), expected, rtol=1e-12)


@pytest.mark.parametrize("storage", ["full", "diag"])
def test_bures_agrees_with_the_trace_formula(x64, storage):
    G, H = random_normals(0, 3, storage), random_normals(1, 2, "spherical")
    G = mx.Mixture(mx.kernels.MultivariateNormal(storage), G).measure
    expected = pot_distance(G, H, 2, bures)
    np.testing.assert_allclose(mx.wasserstein(G, H, 2, cost="bures"), expected, rtol=1e-10)


def test_bures_derivatives(x64):
    G, H = random_normals(0, 1, "full"), random_normals(1, 2, "full")
    assert_derivatives(lambda G, H: mx.wasserstein(G, H, 2, cost="bures"), G, H, second=True)


def test_bures_at_identity_and_nearly_singular_covariances(dtype):
    eye, flat = np.eye(2), np.array([[1, 1], [1, 1 + 1e-7]])
    pairs = [(eye, eye), (eye, 4 * eye), (flat, flat), (flat, eye), (0 * eye, eye), (-eye, eye)]
    G, H = (
        mx.MixingMeasure(
            np.ones((6, 1)), {"mean": np.zeros((6, 1, 2)), "covariance": side[:, None]}
        )
        for side in np.swapaxes(pairs, 0, 1)
    )
    distance = jax.value_and_grad(lambda G, H: mx.wasserstein(G, H, 2, cost="bures"), (0, 1))
    values, gradients = jax.jit(jax.vmap(distance))(G, H)
    expected = [0, 2**0.5, 0, np.hypot(2**0.5 - 1, 1), 2**0.5, np.nan]
    np.testing.assert_allclose(values, expected, rtol=1e-3)
    assert all_finite(jax.tree.map(lambda leaf: leaf[:5], gradients))
    # W² = Σ (√a − √b)², whose slope in a at (1, 4) is −1.
    np.testing.assert_allclose(gradients[0].atoms["covariance"][1, 0], -eye / 8**0.5, atol=1e-6)


def test_the_users_cost_is_read_afresh_and_checked(x64):
    G, H = random_measure(0, 3, 2), random_measure(1, 4, 2)
    expected = pot_distance(G, H, 2, lambda x, y: cdist(x, y, "cityblock"))
    factor = [jnp.array(1.0)]

    def cost(x, y):
        return factor[0] * abs(x - y).sum()

    np.testing.assert_allclose(mx.wasserstein(G, H, 2, cost=cost), expected, rtol=1e-12)
    programs = _compiled._cache_size()
    np.testing.assert_allclose(mx.wasserstein(G, H, 2, cost=lambda *atoms: cost(*atoms)), expected)
    assert _compiled._cache_size() == programs
    factor[0] = jnp.array(3.0)
    np.testing.assert_allclose(mx.wasserstein(G, H, 2, cost=cost), 3 * expected, rtol=1e-12)
    factor[0] = jnp.array(-1.0)
    with pytest.raises(ValueError, match="must not be negative"):
        mx.wasserstein(G, H, 2, cost=cost)
    with pytest.raises(ValueError, match="one number"):
        mx.wasserstein(G, H, cost=jnp.subtract)


def test_the_users_cost_has_gradients_in_its_parameters_and_at_shared_atoms(x64):
    H = mx.MixingMeasure([0.5, 0.5], [[0, 0], [3, 4]])

    def distance(factor, atom):
        G = mx.MixingMeasure([1.0], atom[None])
        return mx.wasserstein(G, H, cost=lambda x, y: factor * jnp.linalg.norm(x - y))

    by_factor, by_atom = jax.jit(jax.grad(distance, (0, 1)))(2.0, jnp.zeros(2))
    np.testing.assert_allclose(by_factor, 2.5)
    np.testing.assert_allclose(by_atom, [-0.6, -0.8])
