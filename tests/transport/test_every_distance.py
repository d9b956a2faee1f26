"""What every distance must do. Each is compiled once for each dtype, and meets every case."""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import pytest
import transport_oracles as oracles
from transport_cases import all_finite, euclidean, normalised

import mixot as mx
from mixot import transport
from mixot.measure import assemble

SLOTS, COUNT = 6, 16
DIRECTIONS = [[1, 0], [1, 2], [-3, 1], [0.1, 1]]


@dataclasses.dataclass(frozen=True)
class Distance:
    function: Callable
    oracle: Callable
    on_line: bool = False
    # Which of symmetry, the triangle inequality and invariance to splitting it lacks.
    lacks: tuple[str, ...] = ()
    # Absolute errors in float32 and float64, where something must cancel.
    noise: tuple[float, float] = (0, 0)
    rtol: float = 1e-8


def exact(r, ground=euclidean, cost=lambda: None, **options):
    oracle = oracles.bottleneck if r == np.inf else partial(oracles.wasserstein, r=r, ground=ground)
    return Distance(lambda G, H: mx.wasserstein(G, H, r, cost=cost()), oracle, **options)


def on_the_host(G, H):
    """Enough empty atoms to pass the size at which the simplex hands over."""
    wide = mx.MixingMeasure(np.full(20, 0.05), np.zeros((20, 2), G.weights.dtype))
    wide = jax.tree.map(lambda leaf: leaf.astype(G.weights.dtype), wide)
    return mx.wasserstein(*(transport.stack([side, wide])[0] for side in (G, H)), 2)


def between_densities(function, oracle, *arguments, **options):
    def distance(G, H):
        kernel = mx.kernels.NormalLocation()
        return function(mx.Mixture(kernel, G), mx.Mixture(kernel, H), *arguments).value

    return Distance(distance, oracle, on_line=True, **options)


def divergence(name, **options):
    oracle = partial(oracles.unit_normal_divergence, name=name)
    return between_densities(getattr(transport, name), oracle, noise=(1e-6, 1e-14), **options)


DISTANCES = {
    "W1": exact(1),
    "W2 on the host": dataclasses.replace(exact(2), function=on_the_host),
    "W3 on the line": exact(3, on_line=True),
    "Winf": exact(np.inf),
    "Winf on the line": exact(np.inf, on_line=True),
    "weighted": exact(
        2, lambda x, y: euclidean(x * [2, 0.5], y * [2, 0.5]), lambda: transport.Weighted([4, 0.25])
    ),
    "circular": exact(
        1,
        partial(oracles.arc_length, period=3),
        lambda: transport.Circular(3),
        on_line=True,
        noise=(0, 1e-10),
    ),
    "composite": exact(
        2,
        lambda x, y: (-np.expm1(-(euclidean(x, y) ** 2) / 8)) ** 0.5,
        lambda: transport.Composite(mx.kernels.NormalLocation()),
    ),
    "sliced": Distance(
        partial(transport.sliced_wasserstein, directions=DIRECTIONS),
        partial(oracles.sliced, directions=np.array(DIRECTIONS)),
    ),
    "orlicz": Distance(transport.orlicz_wasserstein, oracles.orlicz, rtol=1e-6),
    "orlicz on the line": Distance(transport.orlicz_wasserstein, oracles.orlicz, True, rtol=1e-6),
    "generalized": Distance(
        partial(transport.generalized_wasserstein, index=[2, 1]),
        partial(oracles.generalized, index=[2, 1]),
        lacks=("triangle",),
    ),
    "voronoi": Distance(
        transport.voronoi_loss,
        oracles.voronoi,
        lacks=("symmetry", "triangle", "splitting"),
        noise=(2e-7, 1e-15),
    ),
    "product": Distance(
        partial(transport.product_distance, N=9),
        partial(oracles.product, N=9),
        lacks=("splitting",),
    ),
    "moments": Distance(
        partial(transport.moment_distance, degree=2),
        partial(oracles.moments, degree=2),
        noise=(1e-6, 1e-14),
    ),
    # Between laws of one member each, both are W_1.
    "nested": Distance(transport.nested_wasserstein, oracles.wasserstein, on_line=True),
    "ipm": Distance(
        partial(transport.hierarchical_ipm, key=jax.random.key(0), starts=2),
        oracles.wasserstein,
        on_line=True,
        noise=(1e-6, 1e-14),
    ),
    "hellinger": divergence("hellinger"),
    "total variation": divergence("total_variation", rtol=1e-4),
    "kullback-leibler": divergence("kullback_leibler", lacks=("symmetry", "triangle"), rtol=1e-7),
    "mmd": between_densities(transport.mmd, oracles.unit_normal_mmd, 1.0, noise=(1e-3, 5e-8)),
}
INTEGRATED = "hellinger", "total variation", "kullback-leibler"


@functools.cache
def compiled(name):
    batched = jax.vmap(jax.value_and_grad(DISTANCES[name].function, (0, 1)))
    # Quadrature runs long enough to repay an optimised compilation.
    options = {"xla_backend_optimization_level": 1} if name in INTEGRATED else None
    return jax.jit(batched, compiler_options=options)


def as_batch(measures, on_line):
    """(weights, atoms in the plane) as a batch of one fixed shape, padded with far empty atoms."""
    weights, atoms = np.zeros((COUNT, SLOTS)), np.full((COUNT, SLOTS, 2), 77.0)
    for i, (w, x) in enumerate([*measures, *measures[:1] * COUNT][:COUNT]):
        weights[i, : len(w)], atoms[i, : len(w)] = w, x
    return assemble(*map(jax.numpy.asarray, (weights, atoms[..., 0] if on_line else atoms)), None)


def evaluate(name, first, second):
    G, H = (as_batch(side, DISTANCES[name].on_line) for side in (first, second))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(first)], compiled(name)(G, H))


def random_measures(seed, k=4):
    rng = np.random.default_rng(seed)
    return [(rng.dirichlet(np.full(k, 2)), rng.normal(size=(k, 2))) for _ in range(COUNT)]


def tied_measures(seed):
    """Equal weights, and atoms on a lattice."""
    rng = np.random.default_rng(seed)
    return [(np.full(6, 1 / 6), rng.integers(0, 3, (6, 2))) for _ in range(COUNT)]


def tolerances(name, dtype):
    distance = DISTANCES[name]
    if dtype is np.float32:
        return {"rtol": max(1e-4, distance.rtol), "atol": distance.noise[0]}
    return {"rtol": distance.rtol, "atol": distance.noise[1]}


def assert_matches_oracle(name, dtype, first, second, **wider):
    values, gradients = evaluate(name, first, second)
    assert values.dtype == dtype
    columns = 0 if DISTANCES[name].on_line else slice(None)

    def held(weights, atoms):
        weights, atoms = np.array(weights, float), np.array(atoms, dtype).astype(float)
        return normalised(weights[weights > 0]), atoms[weights > 0][:, columns]

    pairs = zip(first, second, strict=True)
    expected = [DISTANCES[name].oracle(*held(*G), *held(*H)) for G, H in pairs]
    np.testing.assert_allclose(values, expected, **tolerances(name, dtype) | wider)
    assert all_finite(jax.tree.map(lambda leaf: leaf[~np.isnan(values)], gradients))
    return values


def along_an_axis(weights, positions):
    return weights, np.outer(positions, [1, 0])


# Other files test these in the quick run.
REPEATED = "W1", "nested", "ipm", "total variation"
every_distance = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in REPEATED else ()) for n in DISTANCES]
)


@every_distance
def test_agrees_with_its_definition(dtype, name):
    assert_matches_oracle(name, dtype, random_measures(0), random_measures(1))
    if name != "voronoi":  # Its cells are undefined where an atom is as near to two true ones.
        assert_matches_oracle(name, dtype, tied_measures(0), tied_measures(1))


@every_distance
def test_hard_cases(dtype, name):
    thirds = [0.1, 0.2, 0.7], [3, -1, 0.5]
    cases = [
        (thirds, thirds),
        (([0.5, 0.2, 0.3], [2, 0, 1]), ([1], [0])),
        (([1, 0], [0, 2]), ([0.5, 0.5], [0, 2])),
        (([1, 0], [0, 1]), ([0, 1], [0, 1])),
        (([1], [1]), ([1], [1.0001])),
        (([1 - 1e-8, 1e-8], [0, 1e3]), ([0.5, 0.5], [0, 0.01])),
        (([0.25, 0.5, 0.25], [1e-2, 1, 100]), ([0.5, 0.25, 0.25], [1.5, 3e-2, 101])),
        ((np.full(5, np.float32(0.2)), range(5)), (np.full(5, 0.2), range(1, 6))),
    ]
    first, second = ([along_an_axis(*side) for side in sides] for sides in zip(*cases, strict=True))
    assert assert_matches_oracle(name, dtype, first, second)[0] == 0
    # At 10000, float32 holds the nodes of a quadrature, and squares, to three digits.
    far = [along_an_axis([1], [10000])], [along_an_axis([1], [10001])]
    coarse = name in (*INTEGRATED, "moments")
    assert_matches_oracle(name, dtype, *far, **{"rtol": 1e-3} if coarse else {})


@every_distance
def test_a_failed_fit_or_missing_mass_spoils_only_its_own_pair(dtype, name):
    first, second = random_measures(0), random_measures(1)
    expected = evaluate(name, first, second)[0].copy()
    (weights, atoms), expected[:3] = first[0], np.nan
    first[:3] = (
        (np.nan * weights, np.nan * atoms),
        (0.9 * weights, atoms),
        (weights, np.inf * atoms),
    )
    np.testing.assert_array_equal(evaluate(name, first, second)[0], expected)


@every_distance
def test_metric_axioms_and_invariances(dtype, name):
    lacks, close = DISTANCES[name].lacks, tolerances(name, dtype)
    F, G, H = (random_measures(seed) for seed in (2, 3, 4))

    def distance(first, second):
        return evaluate(name, first, second)[0]

    direct = distance(G, H)
    assert (direct > 0).all() and (distance(G, G) == 0).all()
    if "symmetry" not in lacks:
        np.testing.assert_allclose(distance(H, G), direct, **close)
    if "triangle" not in lacks:
        # A measure between the two makes the inequality nearly tight.
        between = [((a + b) / 2, (x + y) / 2) for (a, x), (b, y) in zip(G, H, strict=True)]
        for middle in (F, between):
            assert (direct <= (distance(G, middle) + distance(middle, H)) * (1 + 1e-5)).all()

    variants = [
        [(w[[2, 0, 3, 1]], x[[2, 0, 3, 1]]) for w, x in G],
        [(np.r_[0, w[:2], 0, w[2:]], np.r_[[[0.3, 0]], x[:2], [[-1e6, 1]], x[2:]]) for w, x in G],
    ]
    if "splitting" not in lacks:
        variants.append([(np.r_[w[0] / 3, w[1:], 2 * w[0] / 3], np.r_[x, x[:1]]) for w, x in G])
    for variant in variants:
        np.testing.assert_allclose(distance(variant, H), direct, **close)
        np.testing.assert_allclose(
            distance(variant, G), 0, atol=close["atol"] + close["rtol"] / 100
        )


@every_distance
def test_gradients_agree_with_finite_differences_of_the_definition(dtype, name):
    first, second = random_measures(5), random_measures(6)
    _, gradients = evaluate(name, first, second)
    rng, step = np.random.default_rng(0), 1e-6
    columns = 0 if DISTANCES[name].on_line else slice(None)
    for i in range(COUNT):
        point = [part for w, x in (first[i], second[i]) for part in (w, x[:, columns])]
        change = [rng.normal(size=part.shape) for part in point]
        change[::2] = (part - part.mean() for part in change[::2])
        ahead, behind = (
            DISTANCES[name].oracle(*(x + h * dx for x, dx in zip(point, change, strict=True)))
            for h in (step, -step)
        )
        leaves = zip(jax.tree.leaves(gradients), change, strict=True)
        slope = sum(np.sum(gradient[i, :4] * dx) for gradient, dx in leaves)
        tolerance = 2e-4 if dtype is np.float32 else 1e-6
        tolerance = max(tolerance, 30 * DISTANCES[name].rtol)
        assert slope == pytest.approx((ahead - behind) / (2 * step), rel=tolerance, abs=tolerance)


@pytest.mark.slow
@every_distance
def test_float32_weights_meet_float64_ones(x64, name):
    atoms = np.arange(5.0) if DISTANCES[name].on_line else np.outer(range(5), [1.0, 2.0])
    G, H = (mx.MixingMeasure(np.full(5, 0.2, dtype), atoms) for dtype in (np.float32, np.float64))
    assert DISTANCES[name].function(G, H) <= 1e-15 + DISTANCES[name].noise[1]
