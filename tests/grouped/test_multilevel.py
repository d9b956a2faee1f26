import jax
import numpy as np
import ot
import pytest
from scipy import optimize

from mixot import grouped
from mixot.groups import Groups

KEY = jax.random.key(0)


def planted(sizes, d=2, seed=0):
    """Two clusters of groups on the same three places, which differ only in their weights."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    cluster = np.arange(len(sizes)) % 3 == 0
    shares = np.where(cluster[labels, None], [0.1, 0.2], [0.7, 0.9])
    places = np.array([[0.0, 0.0], [6.0, 1.0], [12.0, -4.0]])[:, :d]
    x = places[(rng.random((len(labels), 1)) > shares).sum(1)] + rng.normal(size=(len(labels), d))
    return Groups(x[:, 0] if d == 1 else x, labels), cluster


def plain(G):
    weights = np.asarray(G.weights, float)
    return weights / weights.sum(), np.asarray(G.atoms, float).reshape(G.k, -1)


def squared(G, H):
    return ot.emd2(G[0], H[0], ot.dist(G[1], H[1]))


def law(groups, j):
    x = groups.x[groups.labels == j]
    return np.full(len(x), 1 / len(x)), x.reshape(len(x), -1)


def least_through(atoms, P, H, pull):
    """min over weights on these atoms of W₂²(G, P) + pull W₂²(G, H), as one linear programme."""
    k, n, places = len(atoms), len(P[0]), len(H[0])
    costs = np.r_[ot.dist(atoms, P[1]).ravel(), pull * ot.dist(atoms, H[1]).ravel()]
    rows = [
        np.c_[np.tile(np.eye(n), k), np.zeros((n, k * places))],
        np.c_[np.zeros((places, k * n)), np.tile(np.eye(places), k)],
        np.c_[np.kron(np.eye(k), np.ones(n)), -np.kron(np.eye(k), np.ones(places))],
    ]
    return optimize.linprog(costs, A_eq=np.vstack(rows), b_eq=np.r_[P[0], H[0], np.zeros(k)]).fun


def check(found, groups, truth, pull):
    """The objective is as stated, the clusters are the planted ones, and no block can gain."""
    local, centres = (
        [plain(G[j]) for j in range(len(G.weights))] for G in (found.groups, found.centres)
    )
    distances = np.array([[squared(G, H) for H in centres] for G in local])
    costs = [squared(G, law(groups, j)) for j, G in enumerate(local)] + pull * distances.min(1)
    assert found.converged
    np.testing.assert_allclose(found.objective, costs.sum(), rtol=1e-5)
    assert found.clusters.tolist() == distances.argmin(1).tolist() == truth.tolist()

    for j, G in enumerate(local):
        least = least_through(G[1], law(groups, j), centres[found.clusters[j]], pull)
        np.testing.assert_allclose(costs[j], least, rtol=1e-5)
    for cluster, H in enumerate(centres):
        members = [G for G, own in zip(local, truth, strict=True) if own == cluster]
        weights, atoms = zip(*members, strict=True)
        moved = ot.lp.free_support_barycenter(list(atoms), list(weights), H[1], H[0])
        reached = sum(squared(G, (H[0], moved)) for G in members)
        assert distances[truth == cluster, cluster].sum() < 1.002 * reached


@pytest.mark.slow
def test_groups_on_the_line_are_clustered_by_their_weights():
    groups, truth = planted([30, 40] * 6, d=1)
    check(grouped.multilevel_means(groups, 3, 2, key=KEY), groups, truth, 1 / 12)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("shared", [False, True])
def test_ragged_groups_in_the_plane_with_a_strong_pull(shared):
    groups, truth = planted([25, 40, 60, 400] * 6)
    found = grouped.multilevel_means(groups, 3, 2, key=KEY, shared=shared, pull=0.5)
    check(found, groups, truth, 0.5)
    atoms = np.asarray(found.groups.atoms)
    assert (atoms == atoms[0]).all() == shared


@pytest.mark.slow
@pytest.mark.unoptimised
def test_single_atoms_have_a_closed_form_in_any_units_and_under_a_transform():
    """Each atom is its group's mean, drawn towards the mean of those by pull / (1 + pull)."""
    x = np.random.default_rng(0).normal(size=(6, 4, 2))
    means = x.mean(1)
    expected = (means + 2 * means.mean(0)) / 3
    batch = np.stack([x, 1e-8 * x, 1e8 * x, x + np.inf])
    found = jax.vmap(lambda x: grouped.multilevel_means(x, 1, 1, key=KEY, pull=2.0))(batch)
    assert found.converged.tolist() == [True, True, True, False]
    assert np.isnan(found.objective[3])
    for atoms, unit in zip(found.groups.atoms, [1, 1e-8, 1e8], strict=False):
        np.testing.assert_allclose(atoms[:, 0] / unit, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (np.ones((1, 5)), {}, "too few for 2 clusters"),
        (Groups([1, 2], [0, 2], count=3), {}, "Every group needs a row"),
        ([[1, 2], [3, np.inf]], {}, "Row 3 is inf"),
        ([[[1, 2]], [[3, np.nan]]], {}, "cells missing"),
        (np.ones((3, 5)), {"pull": 0}, "pull must be positive"),
    ],
)
def test_bad_input_is_named(groups, options, message):
    with pytest.raises(ValueError, match=message):
        grouped.multilevel_means(groups, 2, 2, key=KEY, **options)
