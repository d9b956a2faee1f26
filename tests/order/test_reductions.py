"""The dendrogram and Merge-Truncate-Merge, on measures whose answers are known."""

import itertools

import jax
import numpy as np
import ot
import pytest

import mixot as mx
from mixot import kernels
from mixot.order import dendrogram, merge_truncate_merge

KEY = jax.random.key(0)


def test_each_height_is_the_least_squared_distance_to_a_merged_measure(x64):
    rng = np.random.default_rng(0)
    tree = dendrogram(mx.MixingMeasure(rng.dirichlet(np.ones(6)), rng.normal(size=(6, 2))))
    for k in range(2, 7):
        (p, a), (q, b) = (
            (np.array(G.weights), np.array(G.atoms)) for G in map(tree.cut, (k, k - 1))
        )
        pairs = itertools.combinations(range(k), 2)
        least = min(p[i] * p[j] / (p[i] + p[j]) * np.sum((a[i] - a[j]) ** 2) for i, j in pairs)
        np.testing.assert_allclose([least, ot.emd2(p, q, ot.dist(a, b))], tree.heights[k - 1], 1e-9)


@pytest.mark.parametrize("structure", ["full", "tied"])
def test_normal_atoms_merge_by_their_moments(structure, x64):
    rng = np.random.default_rng(1)
    weights, means = rng.dirichlet(np.ones(4)), rng.normal(size=(4, 2))
    sizes = rng.uniform(1, 2, 4) if structure == "full" else np.ones(4)
    atoms = {"mean": means, "covariance": sizes[:, None, None] * np.eye(2)}
    mixture = mx.Mixture(kernels.MultivariateNormal(structure), mx.MixingMeasure(weights, atoms))
    root = dendrogram(mixture.measure).cut(1).atoms
    covariance = np.cov(means.T, aweights=weights, ddof=0) + weights @ sizes * np.eye(2)
    np.testing.assert_allclose(root["mean"][0], weights @ means)
    np.testing.assert_allclose(root["covariance"][0], covariance)


def test_empty_atoms_take_no_part_and_a_batch_is_its_members():
    weights = [[0.5, 0.0, 0.25, 0.25], [0.25] * 4]
    tree = dendrogram(mx.MixingMeasure(weights, [[0.0, 0.1, 10, 12], [0, 1, 2, 30]]))
    np.testing.assert_allclose(tree.heights[0], [0, 0.25 * 11**2, 0.125 * 2**2, 0], 1e-6)
    np.testing.assert_allclose(tree.cut(2).atoms, [[0, 11], [1, 30]], 1e-6)


def test_close_atoms_merge_and_light_ones_go_to_the_nearest():
    draw = mx.MixingMeasure([0.3, 0.25, 0.01, 0.44, 0.0], [0.0, 0.1, 3.5, 5.0, 9.0])
    reduced = merge_truncate_merge(draw, key=KEY, radius=0.5)
    np.testing.assert_allclose(reduced.weights, [0.55, 0.45, 0, 0, 0], 1e-6)
    assert reduced.atoms[0] in draw.atoms[:2] and reduced.atoms[1] == 5


def test_an_atom_survives_in_proportion_to_its_weight():
    draws = mx.MixingMeasure(np.tile([0.7, 0.3], (4000, 1)), np.tile([0.0, 0.1], (4000, 1)))
    reduced = merge_truncate_merge(draws, key=KEY, n=1000)
    assert (reduced.order == 1).all() and abs(np.mean(reduced.atoms[:, 0] == 0) - 0.7) < 0.03


def test_an_atom_that_is_cheap_to_move_goes_and_the_last_one_stays():
    # 0.15 is over (c ω)² = 0.0625, but 0.15 × 0.6² is not, unless distances are in finer units.
    draw = mx.MixingMeasure([0.85, 0.15], [0.0, 0.6])
    assert merge_truncate_merge(draw, key=KEY, radius=0.5).order == 1
    assert merge_truncate_merge(draw, key=KEY, radius=0.5, scale=0.5).order == 2
    np.testing.assert_allclose(merge_truncate_merge(draw, key=KEY, radius=0.5, c=9).weights, [1, 0])
    with pytest.raises(TypeError, match="either n"):
        merge_truncate_merge(draw, key=KEY)
    with pytest.raises(ValueError, match="radius must be"):
        merge_truncate_merge(draw, key=KEY, radius=-1)
