import itertools
import math

import jax
import numpy as np
import ot
import pytest
from scipy import stats
from theory_cases import apart, equal

import mixot as mx
from mixot import theory


def cantor(depth):
    digits = np.array(list(itertools.product([0, 2], repeat=depth)))
    return digits @ 3.0 ** -np.arange(1, depth + 1)


def test_dirichlet_laws_are_as_far_apart_as_their_bases():
    G, H, alpha = apart(), mx.MixingMeasure([0.5, 0, 0.3, 0.2], [-1, 9, 1, 3]), 2
    Q, R = jax.tree.map(
        np.asarray, theory.coupled_dirichlet(G, H, alpha, jax.random.key(0), 4000, 2)
    )
    for weights, share in [(Q.weights[:, 0], 0.4), (R.weights[:, 2], 0.3)]:
        assert (
            stats.kstest(weights, stats.beta(alpha * share, alpha * (1 - share)).cdf).pvalue > 1e-3
        )
    costs = ot.wasserstein_1d(Q.atoms.T, R.atoms.T, Q.weights.T, R.weights.T, 2)
    expected = 0.4 * 0.5**2 + 0.1 * 2.5**2 + 0.3 * 0.5**2 + 0.2 * 1.5**2
    assert abs(costs.mean() - expected) < 4 * stats.sem(costs) and not R.weights[:, 1].any()


def test_covering_numbers():
    G = equal(cantor(6))
    assert [theory.covering_number(G, 0.501 * 3.0**-j) for j in range(5)] == [1, 2, 4, 8, 16]
    grid = np.array(list(itertools.product(cantor(3), repeat=2)))
    assert theory.covering_number(equal(grid), 0.11) == 16
    angles = mx.MixingMeasure([0.5, 0.5, 0], [-3.1, 3.1, 0], mx.domains.Angle())
    assert theory.covering_number(angles, 0.1) == 1


@pytest.mark.parametrize("unit", [1, 1e6])
def test_the_cantor_set_is_ordinary_sparse(unit):
    found = theory.sparsity(equal(unit * cantor(8)))
    assert found.kind == "ordinary"
    assert found.gamma == pytest.approx(2 * [math.log(2) / math.log(3)], abs=1e-3)
    np.testing.assert_array_equal(found.counts, 2 ** np.arange(1, 8))
    np.testing.assert_allclose(found.gauges, 1 / found.counts)
    np.testing.assert_allclose(found.separations, 2, 1e-3)


def test_a_geometric_sequence_is_supersparse():
    steps = np.arange(1, 41)
    found = theory.sparsity(mx.MixingMeasure(steps**-2.0 / np.sum(steps**-2.0), 0.5**steps))
    assert found.kind == "supersparse" and found.gamma == pytest.approx((1, 2), abs=0.1)
    assert theory.sparsity(apart()).kind == theory.sparsity(equal([1.0])).kind == "finite"
