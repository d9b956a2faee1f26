import jax
import numpy as np
import pytest
from scipy import linalg, optimize, sparse
from transport_cases import (
    assert_derivatives,
    euclidean,
    pot_distance,
    random_measure,
    random_normals,
)

import mixot as mx
from mixot.measure import assemble
from mixot.transport import align, barycenter, stack

KEY = jax.random.key(0)


def objective(B, batch, shares):
    return sum(share * pot_distance(B, batch[s], 2) ** 2 for s, share in enumerate(shares))


def best_for_atoms(atoms, batch, shares):
    """The least objective over all weights on these atoms, as one linear program."""
    count, m = batch.weights.shape
    k = len(atoms)
    costs = [share * euclidean(atoms, y) ** 2 for share, y in zip(shares, batch.atoms, strict=True)]
    columns = sparse.kron(sparse.eye(count), np.tile(np.eye(m), k))
    rows = sparse.kron(sparse.eye(count), np.kron(np.eye(k), np.ones(m)))
    system = sparse.bmat([[columns, None], [rows, -np.tile(np.eye(k), (count, 1))]])
    target = np.r_[np.ravel(batch.weights), np.zeros(count * k)]
    return optimize.linprog(np.r_[np.ravel(costs), np.zeros(k)], A_eq=system, b_eq=target).fun


def test_on_the_line_it_averages_the_quantile_functions(dtype):
    for unit in (1, 1e-8, 1e8):
        G = mx.MixingMeasure([0.3, 0.7], np.array([0, 10]) * unit)
        H = mx.MixingMeasure([0.4, 0.1, 0.5], np.array([20, 2, 2]) * unit)
        B = barycenter([G, H], 3, key=KEY, weights=[3, 1])
        close = {"rtol": 1e-4 if dtype is np.float32 else 1e-9}
        np.testing.assert_allclose(B.weights, [0.3, 0.3, 0.4], **close)
        np.testing.assert_allclose(B.atoms / unit, [0.5, 8, 12.5], **close)
    # Of copies of one measure, it is that measure, and spare slots add nothing.
    assert (
        pot_distance(barycenter([H, H], 3, key=KEY, weights=[3, 1]), H) < close["rtol"] * 20 * unit
    )


def test_in_the_plane_neither_the_weights_nor_the_atoms_can_improve(x64):
    shares = np.arange(1, 13) / 78
    for seed in range(3):
        batch = random_measure(seed, 4, 2, batch=(12,))
        B = barycenter(batch, 5, key=KEY, weights=shares, starts=2)
        value = objective(B, batch, shares)
        np.testing.assert_allclose(
            value, best_for_atoms(np.asarray(B.atoms), batch, shares), rtol=1e-7
        )
        for change in np.random.default_rng(0).normal(size=(3, 5, 2)):
            moved = mx.MixingMeasure(B.weights, B.atoms + 1e-3 * change)
            assert objective(moved, batch, shares) > value
        assert (np.diff(B.atoms[:, 0]) > 0).all()


def test_derivatives_agree_with_finite_differences(x64):
    init = mx.MixingMeasure([0.3, 0.3, 0.4], [1.0, 0.0, -1.0])

    def summary(batch):
        B = barycenter(batch, init=init)
        return np.array([1, 2, -3]) @ B.weights + np.array([2, -1, 1]) @ B.atoms

    assert_derivatives(summary, random_measure(0, 3, batch=(5,)), rtol=1e-4, step=1e-5)


@pytest.mark.slow
def test_angles_and_covariances_have_their_own_centres(x64):
    angles = mx.MixingMeasure([[1], [1]], [[0.1], [2 * np.pi - 0.3]], mx.domains.Angle())
    center = barycenter(angles, init=angles[0])
    np.testing.assert_allclose(center.atoms, [-0.1])
    assert center.domain == angles.domain

    normals = [random_normals(seed, 1, "full") for seed in range(3)]
    atoms = barycenter(normals, init=normals[0], cost="bures").atoms
    root = linalg.sqrtm(np.asarray(atoms["covariance"][0]))
    images = [linalg.sqrtm(root @ np.asarray(G.atoms["covariance"][0]) @ root) for G in normals]
    np.testing.assert_allclose(np.mean(images, 0), root @ root, rtol=1e-9)
    np.testing.assert_allclose(atoms["mean"], np.mean([G.atoms["mean"] for G in normals], 0))


def test_label_switching_cannot_disturb_the_summaries(dtype):
    rng = np.random.default_rng(0)
    first = 0.5 + 0.03 * rng.normal(size=200)
    weights, atoms = np.c_[first, 1 - first], np.array([-3, 3]) + 0.1 * rng.normal(size=(200, 2))
    order = rng.permuted(np.tile([0, 1], (200, 1)), axis=1)
    draws = mx.MixingMeasure(*(np.take_along_axis(x, order, 1) for x in (weights, atoms)))
    center = barycenter(draws, key=KEY, starts=2)
    np.testing.assert_allclose(center.weights, [0.5, 0.5], atol=0.01)
    np.testing.assert_allclose(center.atoms, [-3, 3], atol=0.2)
    aligned = align(draws, center)
    np.testing.assert_array_equal(aligned.atoms, atoms.astype(dtype))
    np.testing.assert_array_equal(aligned.weights, weights.astype(dtype))


def test_alignment_is_the_best_assignment(x64):
    batch, reference = random_measure(0, 5, 2, batch=(200,)), random_measure(1, 5, 2)
    failed = assemble(batch.weights.at[0].set(np.nan), batch.atoms, None)
    aligned = np.asarray(align(failed, reference).atoms)
    assert np.isnan(aligned[0]).all()
    for atoms, result in zip(np.asarray(batch.atoms)[1:], aligned[1:], strict=True):
        _, order = optimize.linear_sum_assignment(euclidean(reference.atoms, atoms) ** 2)
        np.testing.assert_array_equal(result, atoms[order])


def test_alignment_with_spare_missing_and_empty_atoms():
    reference = mx.MixingMeasure([0.5, 0.5], [0, 10])
    measures = [
        mx.MixingMeasure([0.01, 0.45, 0.5, 0.04], [0, 10.3, 0.4, 30]),
        mx.MixingMeasure([1], [9]),
        mx.MixingMeasure([0, 0.9, 0.1], [10, 1, -20]),
    ]
    aligned = align(measures, reference)
    expected = [[0.5, 0.45, 0.04, 0.01], [0, 1, 0, 0], [0.1, 0.9, 0, 0]]
    np.testing.assert_allclose(aligned.weights, expected)
    np.testing.assert_allclose(aligned.atoms[0], [0.4, 10.3, 30, 0])


@pytest.mark.parametrize("fields", [("mean", "variance"), ("shape", "rate")])
def test_alignment_does_not_depend_on_units(fields):
    rng = np.random.default_rng(0)
    weights, values = rng.dirichlet(np.ones(3), 51), rng.gamma(2, size=(2, 51, 3))

    def aligned_weights(unit):
        factors = (unit, unit**2) if fields[0] == "mean" else (1, 1 / unit)
        batch = mx.MixingMeasure(
            weights, {f: c * v for f, c, v in zip(fields, factors, values, strict=True)}
        )
        return align(batch[1:], batch[0]).weights

    assert not np.allclose(aligned_weights(1), weights[1:])
    for unit in (1e-8, 1e8):
        np.testing.assert_array_equal(aligned_weights(unit), aligned_weights(1))


def test_troubles_are_named():
    batch = stack([random_measure(seed, 2) for seed in range(3)])
    for options, error, message in [
        ({}, ValueError, "needs key="),
        ({"key": KEY, "k": 0}, ValueError, "k must be"),
        ({"init": batch[0], "k": 3}, ValueError, "init must be"),
        ({"key": KEY, "cost": lambda x, y: abs(x - y)}, ValueError, "centres are known"),
        ({"init": batch[0], "max_steps": 2}, RuntimeError, "did not settle"),
    ]:
        with pytest.raises(error, match=message):
            barycenter(batch, **options)
