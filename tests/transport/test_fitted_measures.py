"""Distances and summaries on measures as fits and replicates produce them."""

import jax
import numpy as np
import pytest
from scipy import stats

import mixot as mx
from mixot import kernels, transport


def test_a_stacked_mixture_keeps_each_members_kernel():
    point, scales = mx.MixingMeasure([1], [0]), np.array([1.0, 2.0, 3.0])
    batch = jax.vmap(lambda scale: mx.Mixture(kernels.NormalLocation(scale), point))(scales)
    np.testing.assert_allclose(batch.log_prob(0.5), stats.norm(0, scales).logpdf(0.5), rtol=1e-5)
    np.testing.assert_allclose(batch.sample(jax.random.key(0), 5000).std(1), scales, rtol=0.05)
    found = transport.kullback_leibler(batch, mx.Mixture(kernels.NormalLocation(), point)).value
    np.testing.assert_allclose(found, (scales**2 - 1) / 2 - np.log(scales), atol=1e-5)


def test_a_barycentre_keeps_a_shared_variance_shared():
    rng = np.random.default_rng(0)
    variances = rng.gamma(20, 1 / 20, (20, 1))
    atoms = {"mean": rng.normal([-4, 4], 0.2, (20, 2)), "variance": np.tile(variances, 2)}
    members = mx.MixingMeasure(rng.dirichlet([30, 30], 20), atoms)
    members = mx.Mixture(kernels.Normal(shared_variance=True), members).measure
    found = transport.barycenter(members, key=jax.random.key(0))
    np.testing.assert_allclose(found.atoms["variance"], variances.mean(), rtol=1e-5)


@pytest.mark.parametrize("unit", [1, 1000])
def test_aligning_normals_does_not_depend_on_one_columns_unit(unit):
    def normals(means):
        covariance = np.diag([1.0, unit**2])
        atoms = {"mean": np.multiply(means, [1, unit]), "covariance": [covariance] * 2}
        return mx.MixingMeasure([0.5, 0.5], atoms)

    aligned = transport.align([normals([[6, 0], [0, 0.2]])], normals([[0, 0], [6, 0.2]]))
    np.testing.assert_array_equal(aligned.atoms["mean"][0, :, 0], [0, 6])


def test_sinkhorn_converges_with_a_far_atom_of_almost_no_weight():
    a = [0.9989, 7.6724e-9, 0.0010971, 6.3407e-10, 1.3994e-11]
    b = [2.5384e-8, 0.17494, 0.0054698, 0.8196, 1.5591e-10]
    x, y = (
        [-0.098575, -0.66727, 0.32936, 2.8399, 4.1854],
        [-0.031666, 2.1523, -0.62462, -0.78761, 16.555],
    )
    found = transport.sinkhorn_divergence(mx.MixingMeasure(a, x), mx.MixingMeasure(b, y))
    # Against nearly a point, little but the mean squared distance is left.
    assert found == pytest.approx(a @ np.subtract.outer(x, y) ** 2 @ b, abs=0.03)


def test_moments_that_overflow_are_an_error():
    G = mx.MixingMeasure([0.5, 0.5], [1e15, 2e15])
    with pytest.raises(ValueError, match="overflow"):
        transport.moment_distance(G, G)
