import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transport_cases import (
    all_finite,
    assert_derivatives,
    assert_matches_pot,
    awkward_measures,
    batch_of,
    both_dtypes,
    in_the_plane,
    pot_distance,
    random_measure,
)

import mixot as mx
from mixot.measure import assemble

POINT = mx.MixingMeasure([1.0], [0.0])


@pytest.mark.parametrize(("n", "m", "d", "r"), [(5, 6, 1, 1), (7, 4, 1, 3), (6, 6, 2, 2)])
@both_dtypes
def test_agrees_with_pot(dtype, n, m, d, r):
    G, H = awkward_measures(n + d, 2000, n, m, d)
    assert_matches_pot(mx.wasserstein(G, H, r, root=False), G, H, r, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("r", [1, 1.5, 4])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 5), (3, 4), (10, 10), (2, 40), (18, 17)])
def test_agrees_with_pot_at_more_sizes(dtype, n, m, r):
    G, H = awkward_measures(n + m, 3000, n, m, 3)
    assert_matches_pot(mx.wasserstein(G, H, r, root=False), G, H, r, dtype)


@pytest.mark.parametrize("shape", [(), (2,)], ids=["line", "plane"])
def test_two_derivatives_agree_with_finite_differences(x64, shape):
    G, H = random_measure(0, 3, *shape), random_measure(1, 4, *shape)
    assert_derivatives(lambda G, H: mx.wasserstein(G, H, 3), G, H, second=True)


@pytest.mark.parametrize("lay", [lambda G: G, in_the_plane], ids=["line", "plane"])
def test_hard_cases(dtype, lay):
    thirds = ([0.1, 0.2, 0.7], [3.0, -1.0, 0.5])
    cases = [
        (([0.5, 0.2, 0.3], [2, 0, 1]), ([1], [0]), 1.3),
        (([1], [1]), ([1], [1.0001]), float(dtype(1.0001)) - 1),
        (([1], [10000]), ([1], [10001]), 1),
        (([1 - 1e-8, 1e-8], [0, 1e6]), ([1], [0]), 1e-2),
        (([1, 0], [0, 1e30]), ([1], [2]), 2),
        (([1], [1e-30]), ([1], [3e-30]), 2e-30),
        (([1], [1e30]), ([1], [3e30]), 2e30),
        (thirds, thirds, 0),
        (([0.1, 0.2, 0.7], [0, 0, 5]), ([0.7, 0.3], [5, 0]), 0),
    ]
    G, H = map(lay, batch_of(*(case[:2] for case in cases)))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(mx.wasserstein, (0, 1))))(G, H)
    np.testing.assert_allclose(values, [case[2] for case in cases], rtol=1e-6)
    assert all_finite(gradients)
    np.testing.assert_allclose(gradients[0].atoms[1:3, 0].reshape(2, -1)[:, 0], -1, rtol=1e-6)


@pytest.mark.parametrize("lay", [lambda G: G, in_the_plane], ids=["line", "plane"])
def test_a_high_order_neither_overflows_nor_magnifies_rounding(lay):
    G, H = batch_of(
        (([0.1, 0.2, 0.7], [0, 0, 5]), ([0.3, 0.7], [0, 5])),
        (([0.5, 0.5], [0, 1e4]), ([0.5, 0.5], [1e4 + 1, 1])),
        (([0.5, 0.5], [0, 1e4]), ([1], [0])),
    )
    expected = [0, 1, 1e4 * 0.5 ** (1 / 20)]
    np.testing.assert_allclose(mx.wasserstein(lay(G), lay(H), 20), expected, rtol=1e-6)


def test_rounded_weights_are_absorbed_and_missing_mass_is_not(x64):
    atoms = np.arange(5.0)
    rounded = mx.MixingMeasure(np.full(5, 0.2, np.float32), atoms)
    assert mx.wasserstein(rounded, mx.MixingMeasure(np.full(5, 0.2), atoms), 2) == 0
    with pytest.raises(ValueError, match="total mass"):
        mx.wasserstein(assemble(jnp.array([0.9]), jnp.zeros(1), None), POINT)


def test_batches_broadcast_and_nested_vmap_agrees(x64):
    G, H = random_measure(2, 3, 2, batch=(2,)), random_measure(3, 4, 2, batch=(3,))
    expected = [[pot_distance(G[i], H[j]) for j in range(3)] for i in range(2)]
    nested = jax.vmap(jax.vmap(mx.wasserstein, (None, 0)), (0, None))
    np.testing.assert_allclose(nested(G, H), expected, rtol=1e-12)
    G, H = random_measure(2, 3, batch=(2, 1)), random_measure(3, 4, batch=(3,))
    expected = [[pot_distance(G[i, 0], H[j]) for j in range(3)] for i in range(2)]
    np.testing.assert_allclose(mx.wasserstein(G, H), expected, rtol=1e-12)


@pytest.mark.parametrize("d", [1, 2])
def test_one_bad_member_spoils_only_itself(x64, d):
    n, m, r = (5, 6, 1) if d == 1 else (6, 6, 2)
    G, H = awkward_measures(0, 2000, n, m, d)
    expected = np.array(mx.wasserstein(G, H, r, root=False))
    expected[:2] = np.nan
    failed = assemble(G.weights.at[0].set(np.nan), G.atoms.at[:2].set(np.nan), None)
    np.testing.assert_array_equal(mx.wasserstein(failed, H, r, root=False), expected)
    with pytest.raises(ValueError, match=r"member \[3\]"):
        mx.wasserstein(assemble(G.weights.at[3, 0].set(-1), G.atoms, None), H, r, root=False)


def test_bad_input_under_a_transform_gives_nan_with_nan_gradients():
    def distance(weights, atoms):
        return mx.wasserstein(mx.MixingMeasure(weights, atoms), POINT)

    weights = jnp.array([[0.5, 0.5], [0.5, 0.4], [1.5, -0.5], [0.5, 0.5]])
    atoms = jnp.array([[1, 2], [1, 2], [1, 2], [1, np.inf]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(distance, 1)))(weights, atoms)
    np.testing.assert_array_equal(values, [1.5, np.nan, np.nan, np.nan])
    assert np.isnan(gradients[1:]).any(1).all()


def test_a_fit_is_measured_and_a_failed_one_is_nan():
    truth = mx.MixingMeasure([0.4, 0.6], [-3.0, 3.0])
    kernel = mx.kernels.NormalLocation()
    x = mx.Mixture(kernel, truth).sample(jax.random.key(0), 500)

    @jax.jit
    def error(x):
        measure = mx.fit(x, kernel, 2, init=truth).measure
        return measure, mx.wasserstein(measure, truth)

    measure, distance = error(x)
    np.testing.assert_allclose(distance, pot_distance(measure, truth), rtol=1e-4)
    failed, distance = error(x.at[0].set(np.inf))
    assert np.isnan(distance) and np.isnan(mx.wasserstein(truth, failed))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((POINT, [0.0]), {}, TypeError, "H must be a MixingMeasure"),
        ((POINT, POINT, 0.5), {}, ValueError, "at least 1"),
        ((POINT, POINT, np.nan), {}, ValueError, "at least 1"),
        ((POINT, POINT), {"cost": np.eye(1)}, ValueError, "transport.solve"),
        ((POINT, POINT), {"cost": "bures"}, ValueError, '"mean"'),
        ((POINT, random_measure(0, 2, 2)), {}, ValueError, "do not match"),
        ((POINT, mx.MixingMeasure([1], {"mean": [0]})), {}, ValueError, "do not match"),
        ([random_measure(0, 2, batch=(size,)) for size in (2, 3)], {}, ValueError, "broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        mx.wasserstein(*arguments, **options)


def test_a_traced_order_is_refused():
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda r: mx.wasserstein(POINT, POINT, r))(2.0)
