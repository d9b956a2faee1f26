import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from transport_cases import TOLERANCES, awkward_weights, normalised, pot_cost

from mixot.transport import TransportStatus, solve


def awkward_problems(seed, count, n, m):
    rng = np.random.default_rng(seed)
    shape = count, n, m
    kinds = [
        rng.normal(size=shape),
        rng.integers(0, 3, shape),
        np.ones(shape),
        10 ** rng.uniform(-9, 9, shape),
    ]
    costs = np.stack(kinds)[rng.integers(len(kinds), size=count), np.arange(count)]
    return awkward_weights(rng, count, n), awkward_weights(rng, count, m), costs


@pytest.mark.parametrize(("count", "n", "m"), [(2000, 5, 5), (300, 20, 17)])
def test_the_plan_and_the_duals_certify_the_value(dtype, count, n, m):
    a, b, cost = (part.astype(dtype) for part in awkward_problems(0, count, n, m))
    solution = solve(a, b, cost)
    value, plan, (u, v) = jax.tree.map(np.float64, (solution.value, solution.plan, solution.duals))
    relative, absolute = TOLERANCES[dtype]
    largest = abs(cost).max((1, 2))
    expected = np.array(list(map(pot_cost, a, b, cost)))
    allowed = relative * abs(expected) + absolute * largest
    assert (abs(value - expected) <= allowed).all()
    assert (abs((plan * cost).sum((1, 2)) - expected) <= allowed).all()
    assert (abs((a * u).sum(1) + (b * v).sum(1) - expected) <= 10 * allowed).all()
    assert ((u[:, :, None] + v[:, None] - cost).max((1, 2)) <= 10 * absolute * largest).all()
    assert (plan >= 0).all()
    np.testing.assert_allclose(plan.sum(2), normalised(a), atol=absolute)
    np.testing.assert_allclose(plan.sum(1), normalised(b), atol=absolute)


def test_agrees_with_linear_programming(x64):
    a, b, _ = awkward_problems(1, 2000, 5, 5)
    cost = np.random.default_rng(1).normal(size=(2000, 5, 5))
    values = solve(a, b, cost).value
    sums = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))])
    for i in range(100):
        program = linprog(cost[i].ravel(), A_eq=sums[:-1], b_eq=np.r_[a[i], b[i]][:-1])
        np.testing.assert_allclose(values[i], program.fun, atol=1e-6)


def test_duals_are_feasible_at_an_empty_atom():
    cost = np.array([[0, 4], [4, 0]])
    solution = solve([1, 0], [0.5, 0.5], cost)
    u, v = solution.duals
    assert solution.value == 2 and solution.converged
    assert (u[:, None] + v <= cost).all() and u[0] + v.mean() == 2


def test_the_cap_on_pivots_is_an_error_or_a_status():
    # Filling the cheapest cell first is not optimal here.
    problem = [0.5, 0.5], [0.5, 0.5], np.array([[0.0, 1], [1, 9]])
    with pytest.raises(RuntimeError, match="cap on pivots"):
        solve(*problem, max_pivots=0)
    capped = jax.jit(lambda cost: solve(*problem[:2], cost, max_pivots=0))(problem[2])
    assert capped.status == TransportStatus.MAX_PIVOTS and not capped.converged
    assert np.isnan(capped.value) and np.isnan(capped.plan).all()


@pytest.mark.parametrize(("n", "m"), [(3, 4), (18, 20)])
def test_value_plan_and_duals_have_derivatives(x64, n, m):
    rng = np.random.default_rng(2)
    problem = rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m)), rng.random((n, m))
    change = tuple(part - part.mean() for part in (rng.normal(size=p.shape) for p in problem))

    @jax.jit
    def with_slopes(*problem):
        def numbers(*problem):
            solution = solve(*problem)
            u, v = solution.duals
            return solution.value, solution.plan, u[:, None] + v

        return jax.jvp(numbers, problem, change)

    ahead, behind = (
        with_slopes(*(x + h * dx for x, dx in zip(problem, change, strict=True)))[0]
        for h in (1e-8, -1e-8)
    )
    for slope, high, low in zip(with_slopes(*problem)[1], ahead, behind, strict=True):
        np.testing.assert_allclose(slope, (high - low) / 2e-8, atol=1e-5)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (([0.5, 0.5], [1.0], np.zeros((3, 1))), "a row for each weight"),
        (([0.5, 0.6], [0.5, 0.5], np.zeros((2, 2))), "total mass"),
        (([0.5, 0.5], [0.5, 0.5], [[0, np.inf], [1, 0]]), "finite"),
    ],
)
def test_bad_problems_are_named(problem, message):
    with pytest.raises(ValueError, match=message):
        solve(*problem)
