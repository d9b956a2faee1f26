import jax
import numpy as np
import pytest
from oracles import log_prob
from scipy import stats
from transport_cases import assert_derivatives, pot_cost, random_measure, random_normals
from transport_oracles import of_log_densities

import mixot as mx
from mixot import kernels, transport

NAMES = "hellinger", "total_variation", "kullback_leibler"
KEY = jax.random.key(0)
every_divergence = pytest.mark.parametrize("name", NAMES)


def mixture(kernel, weights, atoms):
    return mx.Mixture(kernel, mx.MixingMeasure(weights, atoms))


def on_grid(name, p, q, grid, weights):
    return of_log_densities(name, *(log_prob(m.kernel, m.measure, grid) for m in (p, q)), weights)


def cells(edges):
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges)


def narrow_beside_wide():
    p = mixture(kernels.Normal(), [0.3, 0.7], {"mean": [0.5, -1], "variance": [1e-6, 4]})
    q = mixture(kernels.Normal(), [0.5, 0.5], {"mean": [-2, 3], "variance": [0.01, 0.04]})
    return (
        p,
        q,
        *cells(np.unique(np.r_[np.linspace(-30, 30, 600_001), np.linspace(0.49, 0.51, 20_001)])),
    )


def exponentials():
    p, q = (mixture(kernels.Exponential(), [0.4, 0.6], rates) for rates in ([1e-2, 50], [0.03, 2]))
    return p, q, *cells(np.r_[0, np.geomspace(1e-8, 1e4, 500_000)])


def counts():
    p = mixture(kernels.Poisson(), [0.2, 0.3, 0.5], [0, 3, 40_000])
    q = mixture(kernels.Poisson(), [0.5, 0.1, 0.4], [0.5, 39_000, 40_100])
    return p, q, np.arange(50_000), 1


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, marks=() if i == j else pytest.mark.slow)
        for i, case in enumerate([counts, exponentials, narrow_beside_wide])
        for j, name in enumerate(NAMES)
    ],
)
def test_quadrature_on_the_line(dtype, case, name):
    p, q, *grid = case()
    value, error = getattr(transport, name)(p, q)
    assert value.dtype == dtype and error == 0
    rtol = 1e-4 if dtype is np.float32 else 1e-7
    np.testing.assert_allclose(value, on_grid(name, p, q, *grid), rtol=rtol)


def test_kullback_leibler_is_infinite_outside_the_support():
    p = mixture(kernels.NormalLocation(), [1], [3])
    assert transport.kullback_leibler(p, mixture(kernels.Exponential(), [1], [1])).value == np.inf


@pytest.mark.slow
def test_kullback_leibler_between_two_kinds_of_count(x64):
    p = mixture(kernels.Binomial(5), [[1], [1]], [[0.3], [0.3]])
    q = mixture(kernels.Poisson(), [[1], [1]], [[2], [0]])
    expected = stats.entropy(stats.binom(5, 0.3).pmf(range(60)), stats.poisson(2).pmf(range(60)))
    np.testing.assert_allclose(
        transport.kullback_leibler(p, q).value, [expected, np.inf], rtol=1e-12
    )


def planar_pair():
    kernel = kernels.MultivariateNormal()
    p, q = (mx.Mixture(kernel, random_normals(seed, k, "full")) for seed, k in [(0, 2), (1, 1)])
    line, width = cells(np.linspace(-9, 9, 1001))
    return p, q, np.stack(np.meshgrid(line, line), -1).reshape(-1, 2), width[0] ** 2


@pytest.mark.parametrize(
    "name", [NAMES[1], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[::2])]
)
def test_quadrature_in_the_plane(x64, name):
    p, q, *grid = planar_pair()
    np.testing.assert_allclose(
        getattr(transport, name)(p, q).value, on_grid(name, p, q, *grid), rtol=1e-5
    )


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[1:])]
)
def test_monte_carlo_is_unbiased_and_knows_its_error(x64, name):
    p, q, *grid = planar_pair()
    estimate = jax.vmap(lambda key: getattr(transport, name)(p, q, key=key, samples=1000))
    values, errors = map(np.asarray, estimate(jax.random.split(KEY, 400)))
    np.testing.assert_allclose(errors.mean(), values.std(), rtol=0.15)
    assert abs(values.mean() - on_grid(name, p, q, *grid)) < 4 * values.std() / 20


@pytest.mark.slow
def test_monte_carlo_gradients_reach_weights_and_atoms(x64):
    def gradient(**options):
        def distance(G):
            p, q = (
                mx.Mixture(kernels.NormalLocation(), side) for side in (G, random_measure(1, 2))
            )
            return (
                transport.mmd(p, q, 1.0, **options).value
                + transport.hellinger(p, q, **options).value
            )

        return jax.tree.leaves(jax.jit(jax.value_and_grad(distance))(random_measure(4, 2)))

    for sampled, exact in zip(gradient(key=KEY, samples=400_000), gradient(), strict=True):
        np.testing.assert_allclose(sampled, exact, atol=0.02)


@every_divergence
def test_two_normals(dtype, name):
    """Each pair differs along one direction only, so it has the divergence of its projection."""
    shifts, variances = np.array(
        [(1, 1), (0.1, 1), (1e-4, 1), (0, 3), (2, 1e-3), (30, 2), (0, 1)]
    ).T
    shear = np.array([[1, 0, 0], [1, 1, 0], [-1, 0.5, 2]])
    covariances = shear @ np.array([np.diag([1, v, 1]) for v in variances]) @ shear.T
    kernel = kernels.MultivariateNormal()
    p = mixture(kernel, [1], {"mean": np.zeros((1, 3)), "covariance": [shear @ shear.T]})
    atoms = {"mean": np.outer(shifts, shear[:, 1])[:, None], "covariance": covariances[:, None]}
    values = getattr(transport, name)(p, mixture(kernel, np.ones((7, 1)), atoms)).value
    grid, widths = cells(np.linspace(-12, 48, 1_200_001))
    expected = [
        of_log_densities(name, stats.norm.logpdf(grid), stats.norm.logpdf(grid, m, v**0.5), widths)
        for m, v in zip(shifts, variances, strict=True)
    ]
    np.testing.assert_allclose(values, expected, rtol=3e-4 if dtype is np.float32 else 1e-6)
    if name != "kullback_leibler":  # At unit distance, V is above h.
        np.testing.assert_allclose(values[0], 0.343 if name == "hellinger" else 0.383, atol=5e-4)


def test_total_variation_between_crossed_normals_and_its_gradient(x64):
    def distance(G, H):
        p, q = (mx.Mixture(kernels.MultivariateNormal("diag"), side) for side in (G, H))
        return transport.total_variation(p, q).value

    G, H = (mx.MixingMeasure([1], {"mean": [[0, 0]], "covariance": [v]}) for v in ([4, 1], [1, 4]))
    # Each is the larger in the two quadrants between the diagonals that hold its long axis.
    np.testing.assert_allclose(distance(G, H), 4 * np.arctan(2) / np.pi - 1, rtol=1e-4)
    assert_derivatives(distance, random_normals(0, 1, "diag"), random_normals(1, 1, "diag"))


def test_known_errors_widen_the_components(x64):
    p, q = (mixture(kernels.Normal(), [1], {"mean": [m], "variance": [1]}) for m in (0, 1))
    np.testing.assert_allclose(transport.kullback_leibler(p, q, known={"scale": 2}).value, 1 / 10)
    with pytest.raises(ValueError, match="fitted with known"):
        transport.hellinger(mx.Mixture(p.kernel, p.measure, ("scale",)), q)


def test_mmd_between_counts_with_one_kernel_or_two(x64):
    p, q = (mixture(kernels.Binomial(8), [0.4, 0.6], atoms) for atoms in ([0.1, 0.7], [0.3, 0.4]))
    other = mx.Mixture(kernels.Binomial(12), q.measure)
    x = np.arange(13)

    def by_sums(p, q):
        gap = np.exp(log_prob(p.kernel, p.measure, x)) - np.exp(log_prob(q.kernel, q.measure, x))
        return np.sqrt(gap @ np.exp(-((x[:, None] - x) ** 2) / (2 * 1.5**2)) @ gap)

    np.testing.assert_allclose(transport.mmd(p, q, 1.5).value, by_sums(p, q), rtol=1e-9)
    np.testing.assert_allclose(jax.jit(transport.mmd)(p, q, 1.5).value, by_sums(p, q), rtol=1e-9)
    value, error = transport.mmd(p, other, 1.5, key=KEY)
    assert abs(value - by_sums(p, other)) < 4 * error < 0.05


@pytest.mark.slow
def test_lemma_1_1_and_the_corrected_bounds_for_normals(x64):
    G, H = random_measure(0, 3, batch=(16,)), random_measure(1, 3, batch=(16,))
    # Half of the pairs are close, where the printed bounds fail.
    near = np.where(np.arange(16)[:, None] < 8, G.atoms + 0.05 * H.atoms, H.atoms)
    H = mx.MixingMeasure(np.r_[G.weights[:8], H.weights[8:]], near)
    kernel = kernels.NormalLocation()
    h, V, K = (
        getattr(transport, n)(mx.Mixture(kernel, G), mx.Mixture(kernel, H)).value for n in NAMES
    )
    composite = [
        mx.wasserstein(G, H, 1 + (n == "hellinger"), cost=transport.Composite(kernel, n))
        for n in NAMES
    ]
    W1, W2 = (mx.wasserstein(G, H, r) for r in (1, 2))
    assert (h <= composite[0]).all() and (composite[0] ** 2 <= W2**2 / 8).all()
    assert (composite[1] >= V).all() and (composite[1] <= W1 / np.sqrt(2 * np.pi)).all()
    assert (composite[2] >= K).all()
    np.testing.assert_allclose(composite[2], W2**2 / 2, rtol=1e-12)
    assert (h**2 <= V).all() and (h * np.sqrt(2 - h**2) >= V).all()
    assert (h < V).any() and (W2**2 / 8 < V).any()


def test_a_composite_cost_for_another_kernel(x64):
    kernel = kernels.Exponential()
    G, H = mx.MixingMeasure([0.3, 0.7], [1, 5]), mx.MixingMeasure([0.6, 0.4], [0.2, 4])
    first, second = np.asarray(G.atoms)[:, None], np.asarray(H.atoms)
    crossing = np.log(first / second) / (first - second)
    ground = abs(np.exp(-first * crossing) - np.exp(-second * crossing))
    value = mx.wasserstein(G, H, cost=transport.Composite(kernel, "total_variation"))
    np.testing.assert_allclose(value, pot_cost(G.weights, H.weights, ground), rtol=1e-9)


def test_bad_arguments_are_named():
    normal = mx.Mixture(kernels.NormalLocation(), random_measure(0, 2))
    spatial = mx.Mixture(kernels.NormalLocation(), random_measure(0, 2, 3))
    for call, error, message in [
        (lambda: transport.hellinger(normal, normal.measure), TypeError, "q must be a Mixture"),
        (lambda: transport.hellinger(normal, spatial), ValueError, "column"),
        (lambda: transport.hellinger(spatial, spatial), ValueError, "needs key="),
        (lambda: transport.hellinger(normal, counts()[0]), ValueError, "discrete"),
        (lambda: transport.hellinger(normal, normal, samples=1), ValueError, "samples"),
        (lambda: transport.mmd(normal, normal, 0), ValueError, "bandwidth"),
        (lambda: transport.Composite(normal.kernel, "h"), ValueError, "must be one of"),
    ]:
        with pytest.raises(error, match=message):
            call()
