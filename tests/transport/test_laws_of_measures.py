import itertools

import jax
import numpy as np
import pytest
from scipy import stats
from transport_cases import assert_derivatives, in_the_plane, pot_cost, pot_distance, random_measure

import mixot as mx
from mixot.measure import assemble
from mixot.transport import hierarchical_ipm, nested_wasserstein

KEY = jax.random.key(0)


def mean_measure(batch):
    weights, atoms = np.asarray(batch.weights), np.asarray(batch.atoms)
    return mx.MixingMeasure(weights.ravel() / len(weights), atoms.reshape(-1, *atoms.shape[2:]))


def by_pot(G, H, r=1, weights=(None, None)):
    G, H = ([side[i] for i in range(len(side.weights))] for side in (G, H))
    inner = np.array([[pot_distance(first, second, r) ** r for second in H] for first in G])
    a, b = (np.ones(len(side)) if w is None else w for side, w in zip((G, H), weights, strict=True))
    return pot_cost(a, b, inner) ** (1 / r)


def test_nested_agrees_with_pot_and_ignores_a_failed_fit_of_no_weight(dtype):
    G, H = random_measure(0, 3, batch=(18,)), random_measure(1, 4, batch=(16,))
    weights = np.arange(18), np.arange(16) % 3
    expected = by_pot(G, H, 2, weights)
    failed = assemble(G.weights.at[0].set(np.nan), G.atoms.at[0].set(np.nan), None)
    rtol = 1e-5 if dtype is np.float32 else 1e-12
    np.testing.assert_allclose(
        nested_wasserstein(failed, H, 2, weights=weights), expected, rtol=rtol
    )
    assert np.isnan(nested_wasserstein(failed, H, 2, weights=(weights[0] + 1, weights[1])))


@pytest.mark.parametrize(
    ("distance", "rtol"),
    # The IPM is a search, which may end on slightly different peaks.
    [(nested_wasserstein, 1e-12), (lambda G, H: hierarchical_ipm(G, H, key=KEY), 1e-2)],
    ids=["nested", "ipm"],
)
def test_metric_axioms_and_invariance_to_permuting_and_splitting_members(x64, distance, rtol):
    for seed in range(5):
        F, G, H = (random_measure(3 * seed + i, 5, batch=(6,)) for i in range(3))
        direct = distance(G, H)
        assert 0 < direct <= distance(G, F) + distance(F, H) and distance(G, G) == 0
        np.testing.assert_allclose(distance(H, G[::-1]), direct, rtol=rtol)
    np.testing.assert_allclose(distance(G[np.tile(range(6), 2)], H), direct, rtol=rtol)


@pytest.mark.parametrize("shape", [(), (2,)], ids=["line", "plane"])
def test_the_chain_from_mean_measures_through_the_ipm_to_nested_transport(x64, shape):
    for seed in range(6):
        G, H = (random_measure(2 * seed + i, 2, *shape, batch=(5,)) for i in range(2))
        low, high = pot_distance(mean_measure(G), mean_measure(H)), by_pot(G, H)
        ipm = hierarchical_ipm(G, H, key=KEY, starts=4)
        assert low - 1e-12 <= ipm <= high + 1e-12
    # Under a translation, all three are its length.
    moved = mx.MixingMeasure(G.weights, G.atoms + 0.7)
    expected = 0.7 * np.prod(shape) ** 0.5
    np.testing.assert_allclose(hierarchical_ipm(G, moved, key=KEY, starts=4), expected, rtol=1e-9)
    assert hierarchical_ipm(G, G[::-1], key=KEY, starts=4) < 1e-14


@pytest.mark.parametrize("lay", [lambda G: G, in_the_plane], ids=["line", "plane"])
def test_the_ipm_reaches_a_search_over_a_grid_of_slopes(x64, lay):
    rng = np.random.default_rng(0)
    support = np.array([0, 0.5, 1.7, 2.0, 3.0])
    slopes = np.array(list(itertools.product(np.linspace(-1, 1, 9), repeat=4)))
    f = np.c_[np.zeros(len(slopes)), np.cumsum(slopes * np.diff(support), 1)]
    for _ in range(10):
        p, q = rng.dirichlet(np.full(5, 0.3), (2, 6))
        best = abs(np.sort(f @ p.T) - np.sort(f @ q.T)).mean(1).max()
        G, H = (lay(mx.MixingMeasure(w, np.tile(support, (6, 1)))) for w in (p, q))
        assert best * (1 - 1e-3) <= hierarchical_ipm(G, H, key=KEY) <= best * 1.05


@pytest.mark.slow
def test_dirichlet_processes_that_share_sticks_are_as_far_apart_as_their_bases(x64):
    """Atoms are paired by the bases' optimal coupling, which makes the chain an equality."""
    rng = np.random.default_rng(0)
    sticks, levels = rng.dirichlet(np.full(8, 0.25), 30), rng.random((30, 8))
    G, H = (
        mx.MixingMeasure(sticks, base.ppf(levels))
        for base in (stats.uniform(), stats.uniform(1, 2))
    )
    between_means = pot_distance(mean_measure(G), mean_measure(H))
    np.testing.assert_allclose(nested_wasserstein(G, H), between_means, rtol=1e-12)
    np.testing.assert_allclose(hierarchical_ipm(G, H, key=KEY), between_means, rtol=1e-12)
    np.testing.assert_allclose(between_means, 1.5, atol=0.1)


@pytest.mark.parametrize(
    ("distance", "shape"),
    [
        (lambda G, H: nested_wasserstein(G, H, 2), ()),
        (lambda G, H: hierarchical_ipm(G, H, key=KEY, starts=2), ()),
        pytest.param(
            lambda G, H: hierarchical_ipm(G, H, key=KEY, starts=2), (2,), marks=pytest.mark.slow
        ),
    ],
    ids=["nested", "ipm on the line", "ipm in the plane"],
)
def test_gradients_agree_with_finite_differences(x64, distance, shape):
    G, H = (random_measure(seed, 2, *shape, batch=(count,)) for seed, count in [(0, 5), (1, 4)])
    assert_derivatives(distance, G, H)


def test_bad_laws_are_named():
    G = random_measure(0, 2, 2, batch=(3,))
    for weights, message in [
        (np.ones(3), "a pair"),
        ((None, [1, 1]), "each member"),
        ((None, [1, -1, 1]), "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            nested_wasserstein(G, G, weights=weights)
    with pytest.raises(ValueError, match="at most 4096"):
        hierarchical_ipm(G, random_measure(0, 2, 2, batch=(3000,)), key=KEY)
