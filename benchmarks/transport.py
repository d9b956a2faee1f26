"""Batches of small exact distances, against POT in a loop."""

import jax
import numpy as np
import ot
from scipy.spatial.distance import cdist

import mixot as mx
from benchmarks.timing import Row, clock

COUNT = 10_000


def compare(n: int, m: int, target: float) -> Row:
    rng = np.random.default_rng(n * m)
    a, b = rng.dirichlet(np.ones(n), COUNT), rng.dirichlet(np.ones(m), COUNT)
    x, y = rng.normal(size=(COUNT, n, 2)), rng.normal(size=(COUNT, m, 2))
    G, H = mx.MixingMeasure(a, x), mx.MixingMeasure(b, y)
    distances = jax.jit(jax.vmap(mx.wasserstein))

    def pot():
        # SciPy's cost matrix is quicker than POT's own, and the weights need no checking.
        return [
            ot.emd2(a[i], b[i], cdist(x[i], y[i]), check_marginals=False, center_dual=False)
            for i in range(COUNT)
        ]

    ours, peer = clock(lambda: distances(G, H), repeats=15), clock(pot, repeats=3)
    return Row(
        work=f"Batch of exact distances, {n}×{m} atoms in the plane",
        peer="POT in a loop",
        seconds=ours.warm / COUNT,
        peer_seconds=peer.warm / COUNT,
        compile_seconds=ours.compile,
        objective=float(np.mean(ours.result)),
        peer_objective=float(np.mean(peer.result)),
        target=target,
    )


def rows() -> list[Row]:
    return [compare(3, 4, target=50), compare(5, 8, target=15)]
