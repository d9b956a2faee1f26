import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats
from theory_cases import (
    GAMMA,
    LOCATION,
    NORMAL,
    SKEW,
    USERS,
    apart,
    equal,
    pathological_gamma,
    standard_normal,
)

import mixot as mx
from mixot import kernels, theory


def density(G, x):
    """Of a location mixture, or of a location-scale one."""
    atoms = G.atoms if isinstance(G.atoms, dict) else {"mean": G.atoms, "variance": 1}
    mean, variance = (np.asarray(atoms[name], float) for name in ("mean", "variance"))
    return stats.norm.pdf(np.asarray(x)[..., None], mean, np.sqrt(variance)) @ np.asarray(G.weights)


def hellinger(G, H):
    x = np.linspace(-14, 14, 2801)
    return math.sqrt(np.trapezoid((np.sqrt(density(G, x)) - np.sqrt(density(H, x))) ** 2, x) / 2)


@pytest.mark.parametrize(
    ("distance", "k", "constant"),
    [
        ("hellinger", 1, 1 / math.sqrt(8)),
        ("total_variation", 1, stats.norm.pdf(0)),
        ("kolmogorov_smirnov", 1, stats.norm.pdf(0)),
        ("hellinger", 2, 1 / 4),
        ("total_variation", 2, stats.norm.pdf(1)),
        ("kolmogorov_smirnov", 2, stats.norm.pdf(1) / 2),
        ("moments", 2, 1),
        (lambda atom: jnp.array([atom, 3 * atom**2]), 2, 3),
    ],
)
def test_the_constants_at_one_normal(distance, k, constant):
    """A shift ε moves the density by ε φ', and a split by ε² φ'' / 2."""
    found = theory.inverse_bound(LOCATION, equal([0.0]), k, distance=distance, starts=2)
    assert found.holds and found.r == k and found.exponent == pytest.approx(k, abs=0.01)
    assert found.constant == pytest.approx(constant, rel=5e-3)
    assert "evidence, not proof" in repr(found)


def test_the_worst_perturbation_of_an_exact_fit_is_that_of_brute_force(x64):
    found = theory.inverse_bound(LOCATION, apart())
    ratio = hellinger(found.worst, apart()) / mx.wasserstein(found.worst, apart())
    assert found.constant == pytest.approx(float(ratio), rel=1e-5)
    moves = np.random.default_rng(0).normal(size=(400_000, 3))
    information = theory.fisher_information(LOCATION, apart()).matrix
    h = np.sqrt(np.sum(moves @ information * moves, 1) / 8)
    assert found.constant == pytest.approx(np.min(h / (abs(moves) @ [3, 0.4, 0.6])), rel=5e-3)


def test_spare_atoms_need_the_second_order():
    found = theory.inverse_bound(LOCATION, equal([0.0]), 2, r=1, starts=2)
    assert not found.holds and found.exponent == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(
    ("k", "distance"),
    [(2, "hellinger"), (2, "moments"), pytest.param(3, "hellinger", marks=pytest.mark.slow)],
)
def test_the_uniform_bound_has_the_order_2k_minus_1(k, distance):
    found = theory.inverse_bound(
        LOCATION, equal([0.0]), k, distance=distance, uniform=True, starts=4
    )
    assert found.holds and found.exponent == pytest.approx(2 * k - 1, rel=0.06)


@pytest.mark.parametrize("unit", [1, pytest.param(1e3, marks=pytest.mark.slow)])
def test_an_overfitted_normal_needs_the_fourth_order_in_any_units(unit):
    found = theory.inverse_bound(NORMAL, equal(mean=[0.0], variance=[unit**2]), 2, starts=3)
    assert not found.holds and found.exponent == pytest.approx(4, abs=0.1)


def test_too_few_trials_leave_no_bound():
    found = theory.inverse_bound(kernels.Binomial(2), equal([0.3, 0.7]), starts=1)
    p, weights = np.asarray(found.worst.atoms, float), np.asarray(found.worst.weights, float)
    assert found.exponent == math.inf and abs(p - [0.3, 0.7]).max() > 1e-3
    np.testing.assert_allclose([weights @ p, weights @ p**2], [0.5, 0.29], atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "G", "k", "index", "r"),
    [
        (NORMAL, standard_normal, 2, {"mean": 4, "variance": 2}, 4),
        (NORMAL, standard_normal, 3, {"mean": 6, "variance": 3}, 6),
        (GAMMA, pathological_gamma, 2, {"weights": 3, "shape": 1, "rate": 3}, 1),
        pytest.param(
            USERS, lambda: equal(centre=[0, 9e3], width=[1e3, 2e3]), 3,
            {"weights": 1, "centre": 4, "width": 2}, 4, marks=pytest.mark.slow,
        ),
        pytest.param(
            SKEW, lambda: equal(location=[0], squared_scale=[2], shape=[0]), 1,
            {"location": 3, "squared_scale": 1.5, "shape": 3}, 3, marks=pytest.mark.slow,
        ),
    ],
)  # fmt: skip
def test_the_singularity_index(kernel, G, k, index, r):
    found = theory.singularity(kernel, G(), k, starts=4)
    assert found.index == index and found.measured == pytest.approx(index, abs=0.1)
    assert (found.level, found.r) == (max(index.values()) - 1, r)


def test_strong_identifiability_settles_the_level_without_a_search():
    exact, overfitted = (theory.singularity(LOCATION, apart(), k) for k in (2, 4))
    assert (exact.level, exact.r, exact.slope, exact.measured) == (0, 1, -1 / 2, None)
    assert (overfitted.level, overfitted.r, overfitted.slope) == (1, 2, -1 / 4)


def test_the_polynomial_system_is_the_surveys():
    a, b, c = np.random.default_rng(0).normal(size=(3, 4))
    expected = [
        sum(
            c**2 @ (a ** (alpha - 2 * n) * b**n) / math.factorial(alpha - 2 * n) / math.factorial(n)
            for n in range(alpha // 2 + 1)
        )
        for alpha in range(1, 8)
    ]
    np.testing.assert_allclose(theory.polynomial_system(a, b, c, 7), expected)


@pytest.mark.parametrize(("spare", "order"), [(1, 4), (2, 6), (3, 8), (4, 10)])
def test_r_bar_is_the_order_at_which_the_density_moves(spare, order, x64):
    assert theory.r_bar(spare) == order
    a, b, c = theory.polynomial_solution(spare, order - 1)

    def distance(size):
        G = mx.MixingMeasure(c**2, {"mean": size * a, "variance": 1 + 2 * size**2 * b})
        return hellinger(G, standard_normal())

    assert math.log2(distance(0.2) / distance(0.1)) == pytest.approx(order, abs=0.05)


@pytest.mark.parametrize(("atoms", "k"), [([2.0], 1), ([2.0], 2), ([2.0], 4), ([-3.0, 2.0], 4)])
def test_a_matching_pair_shares_just_its_moments(atoms, k, x64):
    pair = theory.matching_pair(equal(atoms), k, 0.5, atom=len(atoms) - 1)
    degrees = np.arange(2 * (k - len(atoms)) + 2)[:, None]
    first, second = ((np.asarray(G.atoms) - 2) ** degrees @ np.asarray(G.weights) for G in pair)
    np.testing.assert_allclose(first[:-1], second[:-1], atol=1e-12)
    assert abs(first[-1] - second[-1]) > 1e-4 and [int(G.order) for G in pair] == [k, k]


def test_le_cams_bound_for_two_normals():
    gap, n = 0.1, 50
    found = theory.le_cam(LOCATION, equal([0.0]), equal([gap]), n)
    assert found.hellinger**2 == pytest.approx(-math.expm1(-(gap**2) / 8))
    assert found.risk == pytest.approx(gap / 2 * (1 - math.sqrt(-math.expm1(-n * gap**2 / 4))))
    # The exact overlap of the two laws gives a bound that this one cannot pass.
    assert found.risk < gap * stats.norm.cdf(-gap * math.sqrt(n) / 2)


def test_the_best_two_point_bound_for_a_normal_mean():
    best = optimize.minimize_scalar(
        lambda t: -t / 2 * (1 - math.sqrt(-math.expm1(-(t**2) / 4))), bounds=(0, 3)
    )
    found = theory.minimax_bound(LOCATION, equal([0.0]), 1e4)
    assert found.risk == pytest.approx(-best.fun / 100, rel=1e-3)


@pytest.mark.parametrize(("atoms", "k"), [([0.0], 2), ([0.0], 3), ([-2.0, 2.0], 3)])
def test_the_minimax_bound_has_the_local_rate(atoms, k):
    small, large = (theory.minimax_bound(LOCATION, equal(atoms), n, k).risk for n in (1e10, 1e14))
    slope = math.log10(large / small) / 4
    assert slope == pytest.approx(-1 / (4 * (k - len(atoms)) + 2), abs=0.005)


def logistic(x, location):
    return -2 * jnp.logaddexp((x - location) / 2, (location - x) / 2)


@pytest.mark.parametrize(
    ("kernel", "kind", "beta"),
    [
        (kernels.NormalLocation(1e-4), "supersmooth", 2),
        (kernels.Cauchy(3.0), "supersmooth", 1),
        (kernels.LaplaceLocation(50.0), "ordinary", 2.5),
        (kernels.Custom(mx.domains.Real(), logistic), "supersmooth", 1),
    ],
)
def test_the_smoothness_class(kernel, kind, beta):
    found = theory.smoothness(kernel)
    assert (found.kind, found.vanishes) == (kind, False)
    assert found.beta == pytest.approx(beta, abs=0.03)
    expected = 1e-9 ** (2 / 9) if kind == "ordinary" else math.log(1e9) ** (-1 / beta)
    assert found.modulus(1e-9) == pytest.approx(expected, rel=0.1)


def test_gamma_noise_decays_by_its_shape():
    assert theory.smoothness(GAMMA, {"shape": 3, "rate": 2}).decay == pytest.approx(3, abs=0.03)


@pytest.mark.slow
def test_triangular_noise_has_zeros():
    kernel = kernels.Custom(mx.domains.Real(), lambda x, a: jnp.log(jnp.maximum(1 - abs(x - a), 0)))
    found = theory.smoothness(kernel)
    assert found.vanishes and found.kind == "ordinary" and found.decay == pytest.approx(2, abs=0.2)


def test_the_group_bounds_of_normals_are_the_corrected_lemmas():
    G, H, n = apart(), mx.MixingMeasure([0.4, 0.6], [-1.4, 1.7]), 3
    found, x = (
        theory.group_bounds(LOCATION, G, H, n),
        np.array([0.4, 0.6]) @ -np.expm1(-np.array([0.01, 0.04]) / 8),
    )
    assert found.kullback_leibler == pytest.approx(n * (0.4 * 0.01 + 0.6 * 0.04) / 2)
    assert found.squared_hellinger == pytest.approx(1 - (1 - x) ** n)
    assert found.total_variation == pytest.approx(math.sqrt(1 - (1 - x) ** (2 * n)))
    assert found.chi == pytest.approx(math.exp(n * 3.2**2), rel=1e-4)
    # The printed exponent n gives 0.0354 here, which is under the true distance.
    single = theory.group_bounds(LOCATION, equal([0.0]), equal([0.1]), 1).total_variation
    assert single > 2 * stats.norm.cdf(0.05) - 1 > 0.0354
    assert (
        theory.group_bounds(NORMAL, equal(mean=[0], variance=[3]), standard_normal(), 1).chi
        == math.inf
    )


@pytest.mark.parametrize("alpha", [0.1, 5])
def test_the_group_bounds_hold_for_pairs_of_rows(alpha):
    G, H, x = apart(), mx.MixingMeasure([0.5, 0.3, 0.2], [-1.2, 1.4, 2]), np.linspace(-9, 10, 381)

    def pairs(G):
        f, weights = stats.norm.pdf(x[:, None], np.asarray(G.atoms, float)), np.asarray(G.weights)
        return f @ (np.diag(weights) + alpha * np.outer(weights, weights)) @ f.T / (1 + alpha)

    p, q, found = pairs(G), pairs(H), theory.group_bounds(LOCATION, G, H, 2)
    terms = p * np.log(p / q), (p**0.5 - q**0.5) ** 2 / 2, abs(p - q) / 2, p**2 / q
    truths = integrate.trapezoid(integrate.trapezoid(terms, x), x)
    bounds = found.kullback_leibler, found.squared_hellinger, found.total_variation, found.chi
    assert (truths < bounds).all() and found.total_variation < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.inverse_bound(LOCATION, apart(), 1), "at least that"),
        (lambda: theory.inverse_bound(LOCATION, apart(), 500), "limit is 200"),
        (lambda: theory.inverse_bound(LOCATION, apart(), distance="kl"), "distance must be"),
        (lambda: theory.inverse_bound(LOCATION, apart(), 3, min_weight=0.3), "under 0.2"),
        (lambda: theory.r_bar(0), "spare must"),
        (lambda: theory.r_bar(50), "limit is 6"),
        (lambda: theory.matching_pair(apart(), 3, 0.1, along="mean"), "along must"),
        (lambda: theory.le_cam(LOCATION, apart(), apart(), 0), "n must"),
        (lambda: theory.smoothness(kernels.Poisson()), "not a continuous density"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
