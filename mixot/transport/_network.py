"""Large exact problems, by POT's network simplex on the host, in float64.

POT gives the plan and the duals, which are the first derivatives. Their own derivatives need the
shape of the plan's forest, which a second call works out only when they are asked for.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import frozen
from mixot.transport._callback import on_host, one_by_one
from mixot.transport._ground import longest
from mixot.transport._mass import Marginals, discard_rounding, live_cells
from mixot.transport._simplex import ceiling, relative_cost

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

    a, b, ground = frozen((a, b, jnp.where(live_cells((a, b)), ground, 0)))
    (n, m), cap = ground.shape, ceiling(*ground.shape)
    # To POT, a cap of zero pivots is no cap.
    solve = one_by_one(functools.partial(_solve, emd_c, max(max_pivots, 1)))
    results = [((n + m - 1,), np.int32), ((2 * (n + m),), ground.dtype)]

    def refine(state: tuple[NetworkBasis, Array, Array]) -> tuple[NetworkBasis, Array, Array]:
        _, scale, coarse = state
        # Under `vmap`, a member that is finished gets a problem that takes no time.
        cost = jnp.where(coarse, relative_cost(ground, scale, r, cap), 0)
        cells, numbers = on_host(solve, results, a, b, cost)
        flow, u, v, code = jnp.split(numbers, np.cumsum([n + m - 1, n, m]))
        flow = discard_rounding(flow, 1, jnp.minimum(a[cells // m], b[cells % m]), precision)
        basis = NetworkBasis(cells, flow, u, v, scale, code[0] == OPTIMAL)
        used = longest(flow, ground.ravel()[cells])
        coarse = basis.converged & (used > 0) & (REFINEMENT * cap * (used / scale) ** r < 1)
        return basis, used, coarse

    scale = ground.max()
    empty = jnp.zeros(*results[0]), jnp.zeros(n + m - 1, ground.dtype)
    start = NetworkBasis(*empty, a, b, scale, jnp.array(False)), scale, jnp.array(True)
    return jax.lax.while_loop(lambda state: state[2], refine, start)[0]


def _solve(
    emd: Callable, max_pivots: int, a: np.ndarray, b: np.ndarray, cost: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cells, then the flows, duals and code as one array, since each array takes time."""
    if cost.dtype != np.float64:
        a, b, cost = (x.astype(np.float64) for x in (a, b, cost))
        b *= a.sum() / b.sum()
    plan, _, u, v, code = emd(a, b, cost, max_pivots, 1)
    (used,) = (plan.ravel() > 0).nonzero()
    edges = len(u) + len(v) - 1
    cells, numbers = np.zeros(edges, np.int32), np.zeros(2 * edges + 2)
    cells[: len(used)], numbers[: len(used)] = used, plan.take(used)
    numbers[edges : edges + len(u)], numbers[edges + len(u) : -1], numbers[-1] = u, v, code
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
