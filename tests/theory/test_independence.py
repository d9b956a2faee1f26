import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import EVERY_MODEL, known_for, model
from scipy import integrate, stats
from theory_cases import GAMMA, LOCATION, NORMAL, SKEW, USERS, apart, equal, pathological_gamma

import mixot as mx
from mixot import kernels
from mixot.theory import fisher_information, independence, least_repeats


def coefficients(relation):
    return {(term.atom, *term.derivative): value for term, value in relation.coefficients.items()}


@pytest.mark.parametrize(
    ("kernel", "atoms"),
    [(LOCATION, [-1.5, 0, 2]), (kernels.Poisson(), [0, 1, 4]), (kernels.Cauchy(1.0), [0, 1, 3])],
    ids=["normal", "poisson", "cauchy"],
)
def test_one_parameter_families_hold_at_order_two(kernel, atoms, dtype):
    found = independence(kernel, equal(atoms), 2)
    assert found.holds and found.resolved and found.relation is None and found.margin > 1e-4
    assert jax.config.read("jax_enable_x64") == (dtype == np.float64)


def test_a_thin_margin_is_resolved_in_float32_too(dtype):
    rates, x = np.arange(1.0, 6)[:, None], np.arange(120)
    f, score = stats.poisson.pmf(x, rates), x / rates - 1
    columns = np.vstack([f, f * score, f * (score**2 - x / rates**2)]) / np.sqrt(f.mean(0))
    expected = np.linalg.svd(columns.T / np.linalg.norm(columns, axis=1))[1][-1]
    found = independence(kernels.Poisson(), equal(rates[:, 0]), 2)
    assert found.holds and 1e-10 < found.margin < 1e-8
    assert found.margin == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("kernel", "atoms"), [(kernels.Poisson(), np.arange(1.0, 11)), (LOCATION, [0, 1e-3])]
)
def test_crowding_is_not_taken_for_a_relation(kernel, atoms):
    found = independence(kernel, equal(atoms), 2)
    assert found.holds and not found.resolved


def test_the_margin_of_orthogonal_functions_is_one():
    """The derivatives of one normal are Hermite's functions."""
    assert independence(LOCATION, equal([3.0]), 4).margin == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (0, 2.0**-27), (0, 2.0**27), (2.0**12, 1)])
def test_the_heat_equation_in_any_units(shift, unit):
    def at(shift, unit):
        return equal(mean=shift + unit * np.array([0, 1]), variance=unit**2 * np.array([1, 2]))

    first, second = (independence(NORMAL, at(shift, unit), order) for order in (1, 2))
    assert first.holds and not second.holds
    assert first.margin == pytest.approx(independence(NORMAL, at(0, 1)).margin, rel=1e-5)
    for atom, relation in enumerate(second.relations):
        expected = {(atom, "mean", "mean"): 1, (atom, "variance"): -2}
        assert coefficients(relation) == pytest.approx(expected)
    assert repr(second.relations[1]) == "∂²f(1)/∂mean² − 2 ∂f(1)/∂variance = 0"


def test_a_users_kernel_has_the_heat_equation_in_its_own_parameters():
    G = equal(centre=[-4e3, 2e3], width=[500, 800])
    assert independence(USERS, G, 1).holds
    expected = {(0, "centre", "centre"): 1, (0, "width"): -1 / 500}
    assert coefficients(independence(USERS, G, 2).relation) == pytest.approx(expected)


def test_a_shared_variance_obeys_it_across_the_atoms():
    kernel, atoms = kernels.Normal(True), {"mean": [0, 2], "variance": [1, 1]}
    G = mx.MixingMeasure([0.2, 0.8], atoms)
    expected = {(1, "mean", "mean"): 1, (0, "mean", "mean"): 1 / 4, (None, "variance"): -2 / 0.8}
    assert coefficients(independence(kernel, G, 2).relation) == pytest.approx(expected)


def test_the_free_scale_cauchy_is_harmonic():
    kernel, G = kernels.Cauchy(), equal(location=[0, 1], scale=[1, 2])
    assert independence(kernel, G, 1).holds
    expected = {(0, "scale", "scale"): 1, (0, "location", "location"): 1}
    assert coefficients(independence(kernel, G, 2).relation) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [2, 2.3, 1 / 3, 100])
@pytest.mark.parametrize("rate", [1.7, 1e-8])
def test_gamma_fails_at_equal_rates_and_shapes_one_apart(shape, rate, dtype):
    G = equal(shape=[7.5, shape, shape + 1], rate=[3 * rate, rate, rate])
    (relation,) = independence(GAMMA, G, 1).relations
    expected = {(1, "rate"): 1, (2,): shape / rate, (1,): -shape / rate}
    assert coefficients(relation) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("shape", "rate"), [(3.001, 1), (3, 1.001), (4, 1), (2, 2)])
def test_gamma_holds_elsewhere(shape, rate):
    found = independence(GAMMA, equal(shape=[2, shape], rate=[1, rate]), 1)
    assert found.holds and found.resolved


def test_gamma_shapes_two_apart_fail_at_order_two():
    G = equal(shape=[2, 4], rate=[1, 1])
    expected = {(0, "rate", "rate"): 1, (0, "rate"): -4, (1,): -6, (0,): 6}
    assert coefficients(independence(GAMMA, G, 2).relation) == pytest.approx(expected)


def test_the_skew_normal_identities():
    v, m = 3, 2

    def at(shape, order):
        return independence(SKEW, equal(location=[1], squared_scale=[v], shape=[shape]), order)

    assert at(m, 1).holds and at(0.01, 1).holds
    symmetric = {(0, "shape"): 1, (0, "location"): -math.sqrt(2 * v / math.pi)}
    assert coefficients(at(0, 1).relation) == pytest.approx(symmetric)
    first, second = map(coefficients, at(m, 2).relations)
    assert first == pytest.approx(
        {(0, "location", "location"): 1, (0, "squared_scale"): -2, (0, "shape"): (m**3 + m) / v}
    )
    ratio = 2 * m / (m**2 + 1)
    assert second == pytest.approx(
        {(0, "shape", "shape"): 1, (0, "shape"): ratio, (0, "squared_scale", "shape"): v * ratio}
    )


@pytest.mark.parametrize(
    ("gap", "factor", "holds"), [(0, 1, False), (0.01, 1, True), (0, 1.01, True)]
)
def test_skew_normals_fail_where_they_share_location_and_width(gap, factor, holds, dtype):
    shapes = np.array([0.7, -2.1])
    scales = (1 + shapes**2) / 3 * np.array([1, factor])
    G = equal(location=[1, 1 + gap], squared_scale=scales, shape=shapes)
    assert independence(SKEW, G, 1).holds == holds


@pytest.mark.parametrize("k", [1, 2, 3, 6, 12])
def test_a_binomial_needs_2k_minus_1_trials(k):
    G = equal(np.linspace(0.1, 0.7, k))
    for trials in range(max(2 * k - 3, 1), 2 * k + 2):
        assert independence(kernels.Binomial(trials), G, 1).holds == (trials >= 2 * k - 1)
    for trials in (3 * k - 2, 3 * k - 1):
        assert independence(kernels.Binomial(trials), G, 2).holds == (trials == 3 * k - 1)


def test_known_values_and_groups_stand_for_trials():
    G, bernoulli = equal([0.2, 0.5, 0.7]), kernels.Binomial(1)
    for trials, holds in [(4, False), (5, True), ([2, 4, 5], True)]:
        assert independence(bernoulli, G, known={"trials": trials}).holds == holds
        assert independence(kernels.Product(bernoulli), G, sizes=trials).holds == holds


def test_kinks_and_moving_supports_are_not_taken_for_relations():
    shifted = kernels.Custom(mx.domains.Real(), lambda x, a: jnp.where(x > a, a - x, -jnp.inf))
    assert independence(kernels.LaplaceLocation(), apart(), 1).holds
    for kernel, order in [(shifted, 1), (kernels.LaplaceLocation(), 2)]:
        found = independence(kernel, apart(), order)
        assert not (found.holds or found.differentiable or found.relations)


def test_empty_and_repeated_atoms_are_no_atoms():
    G = mx.MixingMeasure([0.1, 0, 0.6, 0.3], [-1.5, 1.5, 1.5, -1.5])
    assert independence(LOCATION, G, 2).margin == independence(LOCATION, apart(), 2).margin


def test_three_latent_classes_of_four_answers_are_singular():
    """They have fewer parameters than the table has cells, so counting would not show it."""
    atoms = np.random.default_rng(0).uniform(0.1, 0.9, (3, 5))
    assert not independence(kernels.Bernoulli(), equal(atoms[:, :4])).holds
    assert independence(kernels.Bernoulli(), equal(atoms)).holds


def test_the_information_is_the_variance_of_the_score():
    def product(x):
        f = stats.norm.pdf(x, [-1.5, 1.5])
        slopes = np.r_[f[0] - f[1], [0.4, 0.6] * f * (x - np.array([-1.5, 1.5]))]
        return np.outer(slopes, slopes) / (f @ [0.4, 0.6])

    found = fisher_information(LOCATION, apart())
    np.testing.assert_allclose(found.matrix, integrate.quad_vec(product, -14, 14)[0], atol=1e-9)
    assert found.names == [("weights", 0), ("θ", 0), ("θ", 1)]
    assert not found.singular and not found.sampled
    scaled = found.directions @ found.matrix @ found.directions.T
    np.testing.assert_allclose(scaled, np.diag(found.eigenvalues), atol=1e-12)


@pytest.mark.parametrize(
    ("kernel", "G", "expected"),
    [
        (kernels.Cauchy(), {"location": [5], "scale": [2]}, np.eye(2) / 8),
        (USERS, {"centre": [5], "width": [2]}, np.diag([1 / 4, 1 / 2])),
        (kernels.Poisson(), [1e7], [[1e-7]]),
    ],
)
def test_the_information_of_one_atom(kernel, G, expected):
    found = fisher_information(kernel, mx.MixingMeasure([1], G)).matrix
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.max(expected))


def test_a_group_of_trials_has_the_information_of_a_binomial():
    G = equal([0.2, 0.7])
    found = fisher_information(kernels.Product(kernels.Binomial(1)), G, sizes=6)
    expected = fisher_information(kernels.Binomial(6), G).matrix
    assert found.sampled
    np.testing.assert_allclose(found.matrix, expected, atol=0.03 * expected.max())


def test_the_degenerate_directions():
    (move,) = fisher_information(GAMMA, pathological_gamma()).degenerate
    assert move == pytest.approx({("weights", 0): 1, ("rate", 0): -1})
    repeated = fisher_information(LOCATION, mx.MixingMeasure([0.1, 0.4, 0.5], [0, 0, 2]))
    assert repeated.degenerate == [
        pytest.approx({("weights", 0): 1, ("weights", 1): -1}),
        pytest.approx({("θ", 0): 1, ("θ", 1): -1 / 4}),
    ]
    assert fisher_information(LOCATION, mx.MixingMeasure([1, 0], [0, 2])).degenerate == [
        {("θ", 1): 1}
    ]


@pytest.mark.parametrize(("trials", "k"), [(1, 2), (1, 3), (1, 8), (2, 4), (3, 2)])
def test_binomial_repeats_add_up_to_2k_minus_1_trials(trials, k):
    found = least_repeats(kernels.Binomial(trials), equal(np.linspace(0.05, 0.6, k)))
    assert found.least == math.ceil((2 * k - 1) / trials)
    assert (found.identifying, found.determining) == (
        (3, 4) if k <= trials + 1 else (2 * k - 1, 2 * k)
    )


def test_pairs_cure_the_gamma_but_nothing_cures_a_singular_kernel():
    assert least_repeats(GAMMA, pathological_gamma()).least == 2
    assert least_repeats(LOCATION, apart()).least == 1
    G = equal(location=[0, 3], squared_scale=[1, 1], shape=[0, 2])
    assert least_repeats(SKEW, G).least is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: independence(LOCATION, apart(), -1), ValueError, "order must"),
        (lambda: independence(LOCATION, apart(), 40), ValueError, "limit is 6"),
        (lambda: independence(LOCATION, equal(np.arange(500))), ValueError, "limit is 128"),
        (lambda: independence(LOCATION, [0, 1]), TypeError, "MixingMeasure"),
        (lambda: independence(NORMAL, apart()), ValueError, "dict of"),
        (lambda: independence(kernels.Poisson(), apart()), ValueError, "zero or more"),
        (lambda: independence(LOCATION, mx.MixingMeasure([[1]], [[0]])), ValueError, "batch"),
        (lambda: jax.jit(lambda G: independence(LOCATION, G))(apart()), TypeError, "traced"),
        (lambda: independence(*model("simulator")), NotImplementedError, "lacks a density"),
        (lambda: independence(*model("linear regression")), ValueError, "covariates"),
        (lambda: independence(kernels.Product(LOCATION), apart()), ValueError, "sizes="),
        (lambda: independence(LOCATION, apart(), sizes=2), ValueError, "Product"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("name", [name for name in EVERY_MODEL if name != "simulator"])
def test_every_kernel_is_regular_at_its_example(name):
    kernel, G = model(name)
    assert independence(kernel, G, 1, known=known_for(kernel, 50)).margin > 1e-3


@pytest.mark.slow
@pytest.mark.unoptimised
def test_the_heat_equation_of_a_full_covariance_has_a_factor_of_one_off_the_diagonal():
    relations = list(map(coefficients, independence(*model("full"), 2).relations))
    assert relations[:2] == [
        pytest.approx({(0, "mean[0]", "mean[0]"): 1, (0, "covariance[0,0]"): -2}),
        pytest.approx({(0, "mean[0]", "mean[1]"): 1, (0, "covariance[0,1]"): -1}),
    ]


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_users_density_in_the_plane_needs_no_sampler():
    def spherical(x, atom):
        return -jnp.sum((x - atom["mean"]) ** 2) / (2 * atom["v"]) - jnp.log(atom["v"])

    domain = {"mean": mx.domains.Real((2,)), "v": mx.domains.Variance()}
    kernel, G = kernels.Custom(domain, spherical, columns=2), equal(mean=[[1e3, -5]], v=[0.01])
    laplacian = {(0, "mean[1]", "mean[1]"): 1, (0, "mean[0]", "mean[0]"): 1, (0, "v"): -2}
    assert coefficients(independence(kernel, G, 2).relation) == pytest.approx(laplacian)
    np.testing.assert_allclose(np.diag(fisher_information(kernel, G).matrix), [1e2, 1e2, 1e4], 0.05)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_logistic_regression_needs_enough_distinct_covariates():
    kernel = kernels.Regression(kernels.Binomial(1))
    G = equal(intercept=[-1, 1], slopes=[[2.0], [0.5]])
    for points, holds in [(4, False), (5, True), (40, True)]:
        known = {"covariates": np.tile(np.linspace(-2, 3, points), 3)}
        assert independence(kernel, G, known=known).holds == holds
