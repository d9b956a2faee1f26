import jax
import numpy as np
import ot
import pytest
import transport_oracles as oracles
from transport_cases import (
    all_finite,
    assert_derivatives,
    awkward_measures,
    batch_of,
    euclidean,
    members,
    pot_cost,
    random_measure,
)

import mixot as mx
from mixot.measure import assemble
from mixot.transport import Circular, entropic_transport, sinkhorn_divergence


def pot_entropic(a, x, b, y, epsilon):
    cost = euclidean(x, y) ** 2
    plan = ot.sinkhorn(a, b, cost, epsilon, "sinkhorn_log", numItermax=20_000, stopThr=1e-9)
    return np.sum(plan * (cost + epsilon * np.log(plan / np.outer(a, b))))


def pot_divergence(a, x, b, y, epsilon):
    within = pot_entropic(a, x, a, x, epsilon) + pot_entropic(b, y, b, y, epsilon)
    return pot_entropic(a, x, b, y, epsilon) - within / 2


def test_against_pot_and_between_its_limits(dtype):
    G, H = random_measure(0, 4, 2, batch=(150,)), random_measure(1, 4, 2, batch=(150,))
    expected = [pot_divergence(*pair, 3.0) for pair in members(G[:5], H[:5])]
    np.testing.assert_allclose(sinkhorn_divergence(G, H, 2, 3.0)[:5], expected, rtol=1e-5)

    exact = [pot_cost(a, b, euclidean(x, y) ** 2) for a, x, b, y in members(G, H)]
    np.testing.assert_allclose(sinkhorn_divergence(G, H, 2, 1e-4), exact, atol=2e-4)
    mean_gaps = [np.sum((a @ x - b @ y) ** 2) for a, x, b, y in members(G, H)]
    np.testing.assert_allclose(sinkhorn_divergence(G, H, 2, 1e8), mean_gaps, atol=1e-5)

    # Symmetric, and blind to the order of atoms and to splitting one into an empty slot.
    weights, atoms = np.array(G.weights), np.array(G.atoms)
    padded = mx.MixingMeasure(np.c_[weights[:, :2], weights[:, 2:].sum(1), np.zeros(150)], atoms)
    split = mx.MixingMeasure(weights[:, ::-1], atoms[:, [2, 2, 1, 0]])
    np.testing.assert_allclose(
        sinkhorn_divergence(padded, H), sinkhorn_divergence(H, split), rtol=1e-4
    )

    # The entropy of four atoms is at most log 4, so the divergence stays near the exact value.
    G, H = awkward_measures(2, 150, 4, 4, 2)
    values = np.asarray(sinkhorn_divergence(G, H))
    for value, (a, x, b, y) in zip(values, members(G, H), strict=True):
        cost = euclidean(x, y) ** 2
        assert value >= 0
        assert abs(value - pot_cost(a, b, cost)) <= 0.05 * (a @ cost @ b) * np.log(4)

    failed = assemble(G.weights.at[0].set(np.nan), G.atoms, None)
    np.testing.assert_array_equal(sinkhorn_divergence(failed, H), np.r_[np.nan, values[1:]])


def test_hard_cases(dtype):
    same = ([0.1, 0.2, 0.7], [3.0, -1.0, 0.5])
    cases = [
        (([0.5, 0.5], [0, 1]), ([1], [0]), 1, 0.310057),
        (([1, 0], [0, 1]), ([0, 1], [0, 1]), 1e-4, 1),
        (([1], [10000]), ([1], [10001]), 1, 1),
        (([1], [1]), ([1], [1.0001]), 1, (float(dtype(1.0001)) - 1) ** 2),
        (([1 - 1e-8, 1e-8], [0, 1e4]), ([1], [0]), 1e-2, 1),
        (same, same, 0.1, 0),
    ]
    G, H = batch_of(*(case[:2] for case in cases))
    divergence = jax.value_and_grad(lambda G, H, e: sinkhorn_divergence(G, H, 2, e), (0, 1, 2))
    values, gradients = jax.jit(jax.vmap(divergence))(G, H, np.array([case[2] for case in cases]))
    np.testing.assert_allclose(values, [case[3] for case in cases], rtol=1e-5)
    assert all_finite(gradients)
    np.testing.assert_allclose(gradients[0].atoms[2, 0], -2, rtol=1e-5)


def test_two_derivatives_pass_through_the_default_epsilon(x64):
    assert_derivatives(sinkhorn_divergence, random_measure(0, 3), random_measure(1, 3), second=True)


def test_a_solve_that_did_not_converge_says_so():
    G, H = random_measure(0, 4, 2), random_measure(1, 4, 2)
    with pytest.raises(RuntimeError, match="did not converge"):
        sinkhorn_divergence(G, H, 2, 1e-4, max_steps=0)


@pytest.mark.parametrize("epsilon", [0, -1, np.inf, np.nan, [1, 2]])
def test_a_bad_epsilon_is_refused(epsilon):
    point = mx.MixingMeasure([1], [0])
    with pytest.raises(ValueError, match="epsilon must be"):
        sinkhorn_divergence(point, point, epsilon=epsilon)


def test_the_entropic_plan_and_duals_for_another_cost(x64):
    G, H = random_measure(0, 3), random_measure(1, 4)
    G = mx.MixingMeasure(np.r_[G.weights, 0], np.r_[G.atoms, 0.3])
    ((a, x, b, y),) = members(G[None], H[None])
    cost = oracles.arc_length(x, y, period=2)
    solution = entropic_transport(G, H, 1, cost=Circular(2))
    epsilon, (u, v) = 0.05 * a @ cost @ b, solution.duals
    plan = ot.sinkhorn(a[:3], b, cost[:3], epsilon, numItermax=10**5, stopThr=1e-13)
    assert solution.converged
    np.testing.assert_allclose(solution.epsilon, epsilon)
    np.testing.assert_allclose(solution.plan, np.vstack([plan, 0 * b]), atol=1e-10)
    gibbs = np.outer(a, b) * np.exp((u[:, None] + v - cost) / epsilon)
    np.testing.assert_allclose(gibbs, solution.plan, atol=1e-12)
    value = np.sum(plan * (cost[:3] + epsilon * np.log(plan / np.outer(a[:3], b))))
    np.testing.assert_allclose([solution.value, a @ u + b @ v], value)


def test_the_entropic_cost_between_two_empty_atoms_and_two_full_ones():
    G, H = mx.MixingMeasure([1, 0], [0, 1]), mx.MixingMeasure([0, 1], [0, 1])
    solution = entropic_transport(G, H, epsilon=1e-4)
    np.testing.assert_allclose(solution.value, 1, rtol=1e-6)
    np.testing.assert_allclose(solution.plan, [[0, 1], [0, 0]], atol=1e-6)
