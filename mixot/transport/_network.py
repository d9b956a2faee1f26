"""Large exact problems, by POT's network simplex on the host, in float64.

POT gives the plan and the duals, which are the first derivatives. Their own derivatives need the
shape of the plan's forest, which a second call works out only when they are asked for.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot.transport._callback import on_host, one_by_one
from mixot.transport._mass import Marginals, discard_rounding
from mixot.transport._simplex import ceiling

# Solve again, on a finer scale, if that would give the costs this many times the resolution.
REFINEMENT = 1e4
OPTIMAL = 1  # POT's result code.


class NetworkBasis(NamedTuple):
    """An optimal forest, padded with empty edges. `u` and `v` are in units of scale^r."""

    cells: Int[Array, " edges"]
    flow: Float[Array, " edges"]
    u: Float[Array, " n"]
    v: Float[Array, " m"]
    scale: Float[Array, ""]
    converged: Bool[Array, ""]

    def carry(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, " edges"]:
        """The flows that take `a` to `b`: each edge carries the surplus of the atoms below it."""
        n, m = len(a), len(b)
        results = [((n + m,), np.int32)] + 3 * [(self.cells.shape, np.int32)]
        tour = one_by_one(functools.partial(_tour, n=n, m=m))
        order, start, stop, sign = on_host(tour, results, self.cells, self.flow > 0)
        passed = jnp.pad(jnp.cumsum(jnp.concatenate([a, -b])[order]), (1, 0))
        return sign.astype(a.dtype) * (passed[stop] - passed[start])

    def duals(self, cost: Float[Array, "n m"]) -> Marginals:
        return self.u * self.scale, self.v * self.scale


def network_basis(
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    ground: Float[Array, "n m"],
    r: float,
    precision: float,
    max_pivots: int,
) -> NetworkBasis:
    """Minimise the transport of `ground`^r, which must be finite and not negative."""
    # The solver beneath `ot.emd`, whose checks take longer than a 20 × 20 problem does.
    from ot.lp.emd_wrap import emd_c

    n, m = ground.shape

    def emd(a: np.ndarray, b: np.ndarray, cost: np.ndarray) -> tuple:
        return emd_c(a, b, cost, max(max_pivots, 1), 1)  # To POT, a cap of zero is no cap.

    solve = one_by_one(functools.partial(_solve, emd, r=r, precision=precision))
    results = [((n + m - 1,), np.int32), ((2 * (n + m) + 1,), ground.dtype)]
    cells, numbers = on_host(solve, results, a, b, ground)
    flow, u, v, (scale, code) = jnp.split(numbers, np.cumsum([n + m - 1, n, m]))
    return NetworkBasis(cells, flow, u, v, scale, code == OPTIMAL)


def _solve(
    emd: Callable, a: np.ndarray, b: np.ndarray, ground: np.ndarray, *, r: float, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """The cells, then the other fields in one array, since each array of a callback takes time."""
    n, m = ground.shape
    (rows,), (columns,) = a.nonzero(), b.nonzero()
    if len(rows) + len(columns) < n + m:
        a, b, ground = a[rows], b[columns], ground[np.ix_(rows, columns)]
    a, b = a.astype(np.float64), b.astype(np.float64)
    b *= a.sum() / b.sum()
    cap, scale = ceiling(n, m), float(ground.max())
    cost = np.divide(ground, scale or 1, dtype=np.float64)
    while True:
        if r != 1:
            cost **= r
        plan, _, u, v, code = emd(a, b, cost)
        i, j = np.divmod((plan.ravel() > 0).nonzero()[0], len(b))
        flow = discard_rounding(plan[i, j], 1, np.minimum(a[i], b[j]), precision)
        used = float((ground[i, j] * (flow > 0)).max(initial=0))
        if code != OPTIMAL or used == 0 or REFINEMENT * cap * (used / scale) ** r > 1:
            break
        scale = used
        cost = np.minimum(ground, scale * cap ** (1 / r), dtype=np.float64) / scale

    cells, numbers = np.zeros(n + m - 1, np.int32), np.zeros(2 * (n + m) + 1)
    cells[: len(i)], numbers[: len(i)] = rows[i] * m + columns[j], flow
    duals = numbers[n + m - 1 :]
    # POT's duals share a large constant, which would cost float32 its digits.
    duals[rows], duals[n:][columns] = u - u[0], v + u[0]
    numbers[-2:] = scale, code
    return cells, numbers


def _tour(cells: np.ndarray, used: np.ndarray, *, n: int, m: int) -> tuple[np.ndarray, ...]:
    """The atoms in depth-first order, the stretch of it below each edge, and the edge's sign."""
    from scipy.sparse import coo_array, csgraph

    def graph(tails: np.ndarray, heads: np.ndarray) -> coo_array:
        return coo_array((np.ones(len(tails)), (tails, heads)), shape=(n + m + 1,) * 2)

    rows, columns = cells // m, n + cells % m
    _, tree_of = csgraph.connected_components(graph(rows[used], columns[used]), directed=False)
    # One more node, above every tree, makes the forest a tree.
    roots = np.unique(tree_of[:-1], return_index=True)[1]
    joined = graph(np.r_[rows[used], roots], np.r_[columns[used], np.full_like(roots, n + m)])
    order, parent = csgraph.depth_first_order(joined, n + m, directed=False)
    size = np.ones(n + m + 1, int)
    for atom in order[:0:-1]:
        size[parent[atom]] += size[atom]
    child = np.where(parent[rows] == columns, rows, columns)
    start = np.argsort(order)[child] - 1
    return order[1:], start, start + size[child], np.where(child < n, 1, -1) * used
