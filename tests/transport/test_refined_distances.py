"""What is particular to the sliced, Orlicz, generalised, Voronoi, product and moment distances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transport_cases import assert_derivatives, pot_cost, pot_distance, random_measure

import mixot as mx
from mixot import transport

POINT = mx.MixingMeasure([1], [0])
ANGLE = mx.MixingMeasure([1], [0], mx.domains.Angle())
PLANAR = random_measure(0, 2, 2)


def normals(weights, means, variances):
    return mx.MixingMeasure(weights, {"mean": means, "variance": variances})


def test_random_slices_of_a_translation_see_one_part_in_d():
    G = random_measure(0, 4, 3)
    H = mx.MixingMeasure(G.weights, G.atoms + np.array([1, 2, 2]))
    value = transport.sliced_wasserstein(G, H, key=jax.random.key(0), directions=20_000, root=False)
    np.testing.assert_allclose(value, 9 / 3, rtol=0.03)


def test_orlicz_with_a_power_is_wasserstein_and_between_points_is_a_multiple(x64):
    G, H = random_measure(0, 18, 2), random_measure(1, 16, 2)
    value = transport.orlicz_wasserstein(G, H, lambda t: t**3)
    np.testing.assert_allclose(value, pot_distance(G, H, 3), rtol=1e-12)
    value = transport.orlicz_wasserstein(
        POINT, mx.MixingMeasure([1], [3]), lambda t: jnp.expm1(t**2)
    )
    np.testing.assert_allclose(value, 3 / np.sqrt(np.log(2)), rtol=1e-12)
    assert_derivatives(
        transport.orlicz_wasserstein, random_measure(0, 3), random_measure(1, 2), second=True
    )


def test_generalized_transport_by_field(x64):
    G, H = normals([0.5, 0.5], [0.1, -0.1], [0.99, 0.98]), normals([1], [0], [1])
    value = transport.generalized_wasserstein(G, H, {"mean": 4, "variance": 2})
    np.testing.assert_allclose(value, (1e-4 + (1e-4 + 4e-4) / 2) ** 0.25)


def test_the_gaussian_voronoi_loss_raises_its_powers_with_the_size_of_the_cell(x64):
    truth = normals([0.2, 0.3, 0.5], [0, 10, 20], [1, 1, 1])
    weights = np.array([0.25, 0.1, 0.15, 0.1, 0.2, 0.2, 0])
    shifts, changes = np.array([[1, 2, -3, 4, 5, -6, 0], [2, 3, -1, 1, -4, 2, 0]]) / 10
    G = normals(weights, np.array([0, 10, 10, 20, 20, 20, 0]) + shifts, 1 + changes)
    paid = abs(shifts) ** [1, 4, 4, 6, 6, 6, 1] + abs(changes) ** [1, 2, 2, 3, 3, 3, 1]
    np.testing.assert_allclose(transport.voronoi_loss(G, truth), 0.1 + weights @ paid)
    paid = np.hypot(shifts, changes) ** [1, 2, 2, 2, 2, 2, 1]
    np.testing.assert_allclose(transport.voronoi_loss(G, truth, "strong"), 0.1 + weights @ paid)


def test_the_uniform_voronoi_loss(x64):
    reference = mx.MixingMeasure([0.5, 0.5, 0], [0, 10, 0.3])
    G = mx.MixingMeasure([0.2, 0.35, 0.45, 0], [-0.2, 0.3, 10.1, 10])
    H = mx.MixingMeasure([0.1, 0.4, 0.5], [-0.5, 0.1, 9.8])
    cost = [[0.3**3, 0.3**3, 1], [0.8**3, 0.2**3, 1], [1, 1, 0.3]]
    value = transport.uniform_voronoi_loss(G, H, reference)
    np.testing.assert_allclose(value, pot_cost(G.weights[:3], H.weights, cost))
    assert_derivatives(
        lambda G, H: transport.uniform_voronoi_loss(G, H, reference),
        random_measure(0, 3),
        random_measure(1, 2),
    )


def test_the_default_degree_is_2k_minus_1_for_the_atoms_that_are_there(x64):
    # Gauss-Hermite rules: both have the standard normal's moments up to the third.
    two = mx.MixingMeasure([0.5, 0.5, 0, 0], [-1, 1, 1e200, 5])
    three = mx.MixingMeasure([1 / 6, 2 / 3, 1 / 6], [-(3**0.5), 0, 3**0.5])
    assert transport.moment_distance(two, three, 3) < 1e-14
    np.testing.assert_allclose(transport.moment_distance(two, three), 2)
    np.testing.assert_allclose(transport.moment_distance(two, three, center=1), 10)


def test_weights_and_periods_by_field(x64):
    G, H = normals([1], [23], [1]), normals([1], [2], [5])
    weighted = transport.Weighted({"variance": 25})
    np.testing.assert_allclose(mx.wasserstein(G, H, cost=weighted), np.hypot(21, 20))
    np.testing.assert_allclose(mx.wasserstein(G, H, cost=transport.Circular({"mean": 24})), 5)


def test_an_infinite_cost_is_avoided_if_it_can_be(x64):
    G = mx.MixingMeasure([[0.5, 0.5], [0.6, 0.4]], [[0, 3], [0, 3]])
    H = mx.MixingMeasure([0.5, 0.5], [4, 2])

    def distances(G):
        return mx.wasserstein(
            G, H, cost=lambda x, y: jnp.where(abs(x - y) < 2.5, abs(x - y), np.inf)
        )

    values, pullback = jax.jit(lambda G: jax.vjp(distances, G))(G)
    np.testing.assert_allclose(values, [1.5, np.inf])
    np.testing.assert_allclose(pullback(jnp.array([1.0, 0]))[0].atoms[0], [-0.5, -0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transport.sliced_wasserstein(PLANAR, PLANAR), "need key="),
        (lambda: transport.sliced_wasserstein(PLANAR, PLANAR, directions=[[0, 0]]), "not zero"),
        (lambda: transport.sliced_wasserstein(PLANAR, PLANAR, directions=[[1]]), "shape"),
        (lambda: transport.sliced_wasserstein(ANGLE, POINT, directions=[[1]]), "Angles"),
        (lambda: transport.orlicz_wasserstein(POINT, POINT, jnp.exp), "phi must be"),
        (lambda: transport.orlicz_wasserstein(POINT, POINT, jnp.sqrt), "convex"),
        (lambda: transport.generalized_wasserstein(POINT, POINT, 0.5), "at least 1"),
        (lambda: transport.generalized_wasserstein(PLANAR, PLANAR, [1, 2, 3]), "each of 2"),
        (
            lambda: transport.generalized_wasserstein(*2 * [normals([1], [0], [1])], {"mean": 2}),
            "every field",
        ),
        (lambda: transport.voronoi_loss(POINT, POINT, "gaussian"), "a mean and"),
        (lambda: transport.product_distance(POINT, random_measure(0, 2), 4), "different numbers"),
        (lambda: transport.product_distance(POINT, POINT, 0), "N must be"),
        (lambda: transport.moment_distance(PLANAR, PLANAR, 1000), "lower degree"),
        (lambda: transport.moment_distance(ANGLE, POINT), "Angles"),
        (lambda: transport.Weighted([-1]), "not negative"),
        (lambda: transport.Circular(0), "positive"),
        (lambda: mx.wasserstein(POINT, POINT, cost=transport.Weighted({"mean": 1})), "no fields"),
        (lambda: mx.wasserstein(POINT, POINT, np.inf, root=False), "finite"),
        (lambda: transport.coupling(POINT, POINT, np.inf), "finite"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
