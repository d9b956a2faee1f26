"""Exact distances against POT, which is given its quickest settings."""

import jax
import numpy as np
import ot
from scipy.spatial.distance import cdist

import mixot as mx
from benchmarks.timing import Row, clock


def random_measures(count, sizes, *shape):
    """For each size, weights and atoms in NumPy for POT, then the same as a batch of measures."""
    rng = np.random.default_rng(sizes)
    arrays = [
        (rng.dirichlet(np.ones(k), count), rng.normal(size=(count, k, *shape))) for k in sizes
    ]
    return arrays, [mx.MixingMeasure(*side) for side in arrays]


def emd(a, b, cost):
    return ot.emd2(a, b, cost, numItermax=10**8, check_marginals=False, center_dual=False)


def pot_distance(a, x, b, y):
    # SciPy's cost matrix is quicker than POT's own.
    return emd(a, b, cdist(x, y))


def row(work, peer, ours, theirs, count, target):
    return Row(
        work=work,
        peer=peer,
        seconds=ours.warm / count,
        peer_seconds=theirs.warm / count,
        compile_seconds=ours.compile,
        objective=float(np.mean(ours.result)),
        peer_objective=float(np.mean(theirs.result)),
        target=target,
    )


def batch(n, m, target, count=10_000):
    ((a, x), (b, y)), (G, H) = random_measures(count, (n, m), 2)
    distances = jax.jit(jax.vmap(mx.wasserstein))
    ours = clock(lambda: distances(G, H), repeats=15)
    theirs = clock(lambda: list(map(pot_distance, a, x, b, y)), repeats=3)
    work = f"Batch of exact distances, {n}×{m} atoms in the plane"
    return row(work, "POT in a loop", ours, theirs, count, target)


def single(n):
    """Plain calls, one problem at a time, each waited for."""
    count = max(1, 100_000 // n**2)
    ((a, x), (b, y)), (G, H) = random_measures(count, (n, n), 2)
    pairs = [(G[i], H[i]) for i in range(count)]
    repeats = 15 if n < 1000 else 3
    ours = clock(lambda: [mx.wasserstein(*pair).block_until_ready() for pair in pairs], repeats)
    theirs = clock(lambda: list(map(pot_distance, a, x, b, y)), repeats)
    return row(f"One exact distance, {n}×{n} atoms", "POT", ours, theirs, count, target=1 / 1.5)


def line(n, r):
    """Against whichever is quicker of POT's two solvers for the line."""
    count = min(10**6 // n, 10_000)
    ((a, x), (b, y)), (G, H) = random_measures(count, (n, n))
    metric = "cityblock" if r == 1 else "sqeuclidean"

    def looped():
        problems = zip(x, y, a, b, strict=True)
        return [ot.emd2_1d(*problem, metric=metric) for problem in problems]

    ours = clock(lambda: mx.wasserstein(G, H, r, root=False), repeats=9)
    peers = {
        "POT's emd2_1d in a loop": clock(looped, repeats=3),
        "POT's batched wasserstein_1d": clock(
            lambda: ot.wasserstein_1d(x.T, y.T, a.T, b.T, p=r), repeats=3
        ),
    }
    peer = min(peers, key=lambda name: peers[name].warm)
    return row(f"Batch of W_{r} on the line, {n} atoms", peer, ours, peers[peer], count, target=2)


def nested(count=200, k=5):
    ((a, x), (b, y)), (G, H) = random_measures(count, (k, k), 2)
    shares = np.full(count, 1 / count)

    def looped():
        inner = [[pot_distance(a[i], x[i], b[j], y[j]) for j in range(count)] for i in range(count)]
        return emd(shares, shares, np.array(inner))

    ours, theirs = clock(lambda: mx.transport.nested_wasserstein(G, H)), clock(looped, repeats=1)
    work = f"Nested W_1 between {count} and {count} measures of {k} atoms in the plane"
    return row(work, "POT in a loop", ours, theirs, 1, target=10)


def rows() -> list[Row]:
    return [
        batch(3, 4, target=50),
        batch(5, 8, target=15),
        *(batch(n, m, target=5) for n, m in [(2, 2), (2, 10), (7, 7), (10, 10)]),
        *(single(n) for n in (20, 50, 200, 2000)),
        *(line(n, r) for n in (10, 100, 1000, 10_000, 100_000) for r in (1, 2)),
        nested(),
    ]
