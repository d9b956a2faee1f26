"""Random and degenerate problems, and what POT and finite differences say of them."""

import jax
import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

import mixot as mx
from mixot.measure import assemble

# Relative to the value, and to the largest cost.
TOLERANCES = {np.float32: (1e-4, 1e-6), np.float64: (1e-9, 1e-14)}
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64], indirect=True)


def as_float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def normalised(weights):
    weights = np.asarray(weights, np.float64)
    return weights / weights.sum(-1, keepdims=True)


def random_measure(seed, k, *shape, batch=()):
    """Weights well inside the simplex, and atoms in general position."""
    rng = np.random.default_rng(seed)
    return mx.MixingMeasure(
        rng.dirichlet(np.full(k, 4), batch), rng.normal(size=(*batch, k, *shape))
    )


def awkward_weights(rng, count, k):
    kinds = [
        rng.dirichlet(np.ones(k), count),
        np.ones((count, k)),
        rng.integers(0, 4, (count, k)),
        rng.random((count, k)) * (rng.random((count, k)) < 0.5),
        np.where(rng.random((count, k)) < 0.4, 1e-8, 1),
        10 ** rng.uniform(-12, 0, (count, k)),
    ]
    weights = np.stack(kinds)[rng.integers(len(kinds), size=count), np.arange(count)]
    weights[weights.sum(1) == 0, 0] = 1
    return normalised(weights)


def awkward_measures(seed, count, n, m, d):
    """Two batches with ties, repeats, empty and light atoms, offsets and wild scales."""
    rng = np.random.default_rng(seed)
    shape = count, n + m, d
    kinds = [
        rng.normal(size=shape),
        rng.integers(0, 3, shape),
        rng.normal(size=shape) * 10 ** rng.uniform(-4, 4, (count, n + m, 1)),
        rng.normal(size=shape) + 1e4,
        rng.normal(size=shape) * 1e-8,
        rng.integers(0, 2, shape) * 100 + rng.normal(size=shape) * 1e-3,
    ]
    atoms = np.stack(kinds)[rng.integers(len(kinds), size=count), np.arange(count)]
    G = mx.MixingMeasure(awkward_weights(rng, count, n), atoms[:, :n])
    return G, mx.MixingMeasure(awkward_weights(rng, count, m), atoms[:, n:])


def members(*measures):
    """The weights and atoms of each member of the batches, in float64."""
    measures = as_float64(measures)
    return zip(*(part for G in measures for part in (normalised(G.weights), G.atoms)), strict=True)


def euclidean(x, y):
    return cdist(np.reshape(x, (len(x), -1)), np.reshape(y, (len(y), -1)))


def pot_cost(a, b, cost):
    """POT's optimum, on costs scaled to the range in which it is accurate."""
    cost = np.asarray(cost, np.float64)
    unit = abs(cost).max() or 1
    return unit * ot.emd2(normalised(a), normalised(b), cost / unit, numItermax=10**8)


def pot_distance(G, H, r=1, ground=euclidean):
    G, H = as_float64((G, H))
    return pot_cost(G.weights, H.weights, ground(G.atoms, H.atoms) ** r) ** (1 / r)


def assert_matches_pot(values, G, H, r, dtype):
    relative, absolute = TOLERANCES[dtype]
    assert values.dtype == dtype
    for value, (a, x, b, y) in zip(np.asarray(values), members(G, H), strict=True):
        cost = euclidean(x, y) ** r
        expected = pot_cost(a, b, cost)
        assert abs(value - expected) <= relative * expected + absolute * cost.max(), (a, x, b, y)


def direction(seed, measures):
    """A random change of the measures that keeps their mass, and covariances symmetric."""
    rng = np.random.default_rng(seed)

    def of_atoms(leaf, depth):
        change = rng.normal(size=leaf.shape)
        return (change + change.mT) / 2 if leaf.ndim == depth + 2 else change

    def of_measure(G):
        change = rng.normal(size=G.weights.shape) * np.asarray(G.weights)
        change -= change.sum(-1, keepdims=True) * np.asarray(G.weights)
        atoms = jax.tree.map(lambda leaf: of_atoms(leaf, G.weights.ndim), G.atoms)
        return assemble(change, atoms, G.domain)

    return tuple(map(of_measure, measures))


def assert_derivatives(function, *measures, second=False, rtol=1e-5, step=1e-6):
    """Reverse-mode derivatives, in weights and atoms at once, against central differences."""
    measures = as_float64(measures)

    def first_order(measures):
        return jax.value_and_grad(lambda measures: function(*measures))(measures)

    @jax.jit
    def evaluate(measures, change):
        if second:
            return jax.jvp(first_order, (measures,), (change,))
        return first_order(measures), None

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    for seed in range(3):
        change = direction(seed, measures)
        (_, gradient), curvature = evaluate(measures, change)
        ahead, behind = (
            evaluate(jax.tree.map(lambda x, dx, h=h: x + h * dx, measures, change), change)[0]
            for h in (step, -step)
        )
        slope = (ahead[0] - behind[0]) / (2 * step)
        assert abs(slope) > 0
        np.testing.assert_allclose(flat(gradient) @ flat(change), slope, rtol=rtol)
        if second:
            bend = (flat(ahead[1]) - flat(behind[1])) / (2 * step)
            assert abs(bend).max() > 1e-3
            np.testing.assert_allclose(flat(curvature[1]), bend, atol=rtol * abs(bend).max())


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def batch_of(*pairs):
    """Two batches from pairs of (weights, atoms), padded with empty atoms to three each."""

    def side(measures):
        weights, atoms = (
            [np.pad(part, (0, 3 - len(part))) for part in parts]
            for parts in zip(*measures, strict=True)
        )
        return mx.MixingMeasure(weights, atoms)

    return tuple(map(side, zip(*pairs, strict=True)))


def in_the_plane(G):
    """A measure on the line, laid along an axis so that the quantiles are of no use."""
    return assemble(G.weights, jax.numpy.stack([G.atoms, 0 * G.atoms], -1), None)


def random_normals(seed, k, storage, d=2):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(k, d, d + 3))
    matrices = factors @ factors.mT / (d + 3)
    covariance = {"diag": np.diagonal(matrices, 0, 1, 2), "spherical": matrices[:, 0, 0]}
    atoms = {"mean": rng.normal(size=(k, d)), "covariance": covariance.get(storage, matrices)}
    return mx.MixingMeasure(rng.dirichlet(np.full(k, 4)), atoms)
