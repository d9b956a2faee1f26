"""The solvers that work on the host, and collections of measures."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
import transport_oracles as oracles
from scipy import stats
from scipy.sparse import csgraph, csr_array
from transport_cases import (
    assert_derivatives,
    assert_matches_pot,
    awkward_measures,
    both_dtypes,
    euclidean,
    members,
    pot_distance,
    random_measure,
)

import mixot as mx
from mixot import transport
from mixot.transport import _batches


@pytest.mark.parametrize(("n", "m", "d", "r"), [(20, 25, 2, 2), (60, 50, 1, 1)])
@both_dtypes
def test_agrees_with_pot(dtype, n, m, d, r):
    G, H = awkward_measures(n, 300, n, m, d)
    assert_matches_pot(mx.wasserstein(G, H, r, root=False), G, H, r, dtype)


def test_a_long_line_agrees_with_scipy(dtype):
    G, H = random_measure(0, 100_000), random_measure(1, 30_000)
    ((a, x, b, y),) = members(G[None], H[None])
    expected = stats.wasserstein_distance(x, y, a, b)
    np.testing.assert_allclose(
        mx.wasserstein(G, H), expected, rtol=1e-4 if dtype is np.float32 else 1e-9
    )


def test_atoms_that_differ_in_their_last_bits_are_sorted(x64):
    rng = np.random.default_rng(0)
    x, y = (-1 + rng.permutation(100) * 2.0**-53 for _ in range(2))
    G, H = (mx.MixingMeasure(np.full(100, 0.01), atoms) for atoms in (x, y))
    assert mx.wasserstein(G, H, np.inf) == 0


def test_empty_atoms_at_both_ends_of_a_long_line(x64):
    weights = np.r_[0, 0, np.full(96, 1 / 96), 0, 0]
    G, H = (mx.MixingMeasure(weights, np.arange(100) + shift) for shift in (0, 0.5))
    assert mx.wasserstein(G, H, np.inf) == 0.5


@pytest.mark.parametrize("shape", [(), (2,)], ids=["line", "plane"])
def test_a_high_order_sees_short_moves_beside_long_distances(x64, shape):
    G = random_measure(0, 40, *shape)
    shifted = mx.MixingMeasure(G.weights[::-1], G.atoms[::-1] + 1e-6)
    np.testing.assert_allclose(
        mx.wasserstein(G, shifted, 8), 1e-6 * np.prod(shape) ** 0.5, rtol=1e-8
    )


@pytest.mark.parametrize("shape", [(), (2,)], ids=["line", "plane"])
def test_two_derivatives_agree_with_finite_differences(x64, shape):
    G, H = random_measure(0, 40, *shape), random_measure(1, 30, *shape)
    assert_derivatives(lambda G, H: mx.wasserstein(G, H, 2), G, H, second=True, step=1e-7)


@pytest.mark.parametrize(("n", "m", "d"), [(4, 5, 1), (40, 50, 1), (4, 5, 2), (18, 20, 2)])
def test_the_coupling_and_the_duals_certify_the_distance(x64, n, m, d):
    G, H = awkward_measures(0, 200, n, m, d)
    solution = transport.coupling(G, H, 2)
    assert_matches_pot(solution.value, G, H, 2, np.float64)
    parts = map(np.asarray, (solution.value, solution.plan, *solution.duals))
    for (a, x, b, y), value, plan, u, v in zip(members(G, H), *parts, strict=True):
        cost = euclidean(x, y) ** 2
        slack = 1e-9 * value + 1e-13 * cost.max()
        assert plan.min() >= 0 and abs(np.r_[plan.sum(1) - a, plan.sum(0) - b]).max() < 1e-14
        assert abs(np.sum(plan * cost) - value) <= slack and abs(a @ u + b @ v - value) <= slack
        assert (u[:, None] + v - cost).max() <= slack


def test_the_bottleneck_of_a_large_assignment(x64):
    x, y = np.random.default_rng(0).normal(size=(2, 60, 2))
    length = mx.wasserstein(*(mx.MixingMeasure(np.full(60, 1 / 60), z) for z in (x, y)), np.inf)

    def has_matching(limit):
        return csgraph.maximum_bipartite_matching(csr_array(euclidean(x, y) <= limit)).min() >= 0

    assert has_matching(length + 1e-12) and not has_matching(length - 1e-12)


def test_the_host_reports_its_cap_on_pivots():
    cost = np.random.default_rng(0).random((30, 30))
    with pytest.raises(RuntimeError, match="cap on pivots"):
        transport.solve(np.full(30, 1 / 30), np.full(30, 1 / 30), cost, max_pivots=3)


def test_too_many_pairs_are_refused():
    G = random_measure(0, 20_000, 2)
    for distance in (mx.wasserstein, transport.sinkhorn_divergence):
        with pytest.raises(ValueError, match="at most"):
            distance(G, G)


@pytest.mark.parametrize(("n", "d"), [(21, 2), (37, 1)])
def test_the_paths_that_an_accelerator_takes(monkeypatch, n, d):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    G, H = awkward_measures(0, 33, n, n, d)
    assert_matches_pot(mx.wasserstein(G, H), G, H, 1, np.float32)


def test_the_host_serves_replicates_on_other_threads(x64):
    H = random_measure(0, 20, 2)

    def draw(key):
        return mx.MixingMeasure(H.weights, jax.random.normal(key, (20, 2)))

    G, distances = mx.replicate(
        lambda key: (draw(key), mx.wasserstein(draw(key), H)), jax.random.key(0), 3
    )
    np.testing.assert_allclose(distances, [pot_distance(G[i], H) for i in range(3)], rtol=1e-12)


def test_pairwise_distances_of_measures_of_unequal_sizes(x64, monkeypatch):
    monkeypatch.setattr(_batches, "CHUNK_SIZE", 70)
    measures = [random_measure(k, k) for k in (1, 4, 2, 3, 2)]
    expected = [[pot_distance(G, H, 2) for H in measures] for G in measures]
    np.testing.assert_allclose(transport.pairwise_wasserstein(measures, r=2), expected, atol=1e-12)
    batch = random_measure(9, 3, batch=(2, 3))
    matrix = transport.pairwise_wasserstein(measures[1], batch)
    assert matrix.shape == (2, 3)
    np.testing.assert_allclose(matrix[1, 2], pot_distance(measures[1], batch[1, 2]))
    assert_derivatives(
        lambda G, H: transport.pairwise_wasserstein(G, H, 2).sum(),
        batch,
        random_measure(8, 3, batch=(5,)),
    )


def test_pairwise_memory_is_bounded():
    def workspace(count):
        G = random_measure(0, 20, 2, batch=(count,))
        compiled = jax.jit(transport.pairwise_wasserstein).lower(G).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # All the costs at once would take 1.6 GB.
    assert workspace(1000) < 100e6


def test_stack_pads_and_keeps_the_domain():
    angles = mx.MixingMeasure([0.5, 0.5], [0.1, 6.2], mx.domains.Angle())
    batch = transport.stack([mx.MixingMeasure([1], [2.0]), angles])
    np.testing.assert_array_equal(batch.weights, [[1, 0], [0.5, 0.5]])
    np.testing.assert_allclose(batch.atoms, [[2, 2], [0.1, 6.2]])
    assert batch.domain == angles.domain
    with pytest.raises(ValueError, match="must match"):
        transport.stack([angles, random_measure(0, 2, 2)])
    with pytest.raises(TypeError, match="Member 1"):
        transport.stack([angles, jnp.ones(2)])


def test_angles_agree_with_pots_solver_for_the_circle(x64):
    rng = np.random.default_rng(0)
    (a, b), (x, y) = rng.dirichlet(np.ones(30), 2), rng.random((2, 30))
    G = mx.MixingMeasure(a, 2 * np.pi * x, mx.domains.Angle())
    H = mx.MixingMeasure(b, 2 * np.pi * (y - 3))
    expected = 2 * np.pi * ot.wasserstein_circle(x, y, a, b, p=2)[0] ** 0.5
    np.testing.assert_allclose(mx.wasserstein(H, G, 2), expected, rtol=1e-5)
    expected = pot_distance(G, H, 2, oracles.arc_length)
    plain = mx.MixingMeasure(a, G.atoms)
    np.testing.assert_allclose(mx.wasserstein(plain, H, 2, cost="circular"), expected, rtol=1e-12)
