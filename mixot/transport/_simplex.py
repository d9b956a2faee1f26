"""The transportation simplex, for many small problems at once.

A basis is a spanning tree on the n + m atoms, rows first. Each edge stores the set of atoms that
it cuts off from the root, as a bit mask. Those masks are the rows of the basis inverse, up to
sign, so the rank-one update of a pivot is one exclusive-or for each edge on the cycle.

Costs are rounded to integers, so reduced costs are exact and optimality needs no tolerance. Each
atom but the root has an infinitesimal extra supply, so no pivot is degenerate and none can cycle.

Arrays hold one problem in each lane of their last axis, which is the one that XLA vectorises.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from mixot._arrays import matmul
from mixot._platform import on_cpu
from mixot.transport._mass import Marginals, discard_rounding

WORD = 32
# A block on a CPU stays in cache, and does not wait long for its slowest lane.
BLOCK_LANES = 128
BLOCK_CELLS = 2**14
# Solve again, on a finer scale, if that would give the costs this many times the resolution.
REFINEMENT = 64


class SimplexBasis(NamedTuple):
    """An optimal tree. It is optimal too when costs are capped at `ceiling(n, m)` × scale^r."""

    cells: Int[Array, " edges"]
    cuts: UInt32[Array, "words edges"]
    sign: Int[Array, " edges"]  # +1 if an edge's cut holds its row, −1 if its column.
    flow: Float[Array, " edges"]
    scale: Float[Array, ""]
    converged: Bool[Array, ""]

    @property
    def inverse(self) -> Float[Array, "atoms edges"]:
        inside = _members(self.cuts, len(self.cells) + 1)
        return jnp.where(inside, self.sign[None], 0).astype(self.flow.dtype)

    def carry(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, " edges"]:
        """The flows that take `a` to `b` along the tree."""
        return matmul(jnp.concatenate([a, -b]), self.inverse)

    def duals(self, cost: Float[Array, "n m"]) -> Marginals:
        """The duals for `cost`, in whose units `scale` must be."""
        n, m = cost.shape
        edges = jnp.minimum(cost.ravel()[self.cells], ceiling(n, m) * self.scale)
        potential = matmul(self.inverse, edges)
        return potential[:n], -potential[n:]


class _Tree(NamedTuple):
    cells: Int[Array, "edges lanes"]
    cuts: UInt32[Array, "words edges lanes"]
    flow: Float[Array, "edges lanes"]
    extra: Int[Array, "edges lanes"]  # The infinitesimal flow: ± the size of the cut.


def ceiling(n: int, m: int) -> int:
    """No optimal plan uses a cost this many times the largest of any other plan.

    The cycle that it would close takes flow from at most min(n, m) edges.
    """
    return min(n, m) + 1


def relative_cost(distance: Array, scale: Array, r: float, cap: int) -> Array:
    """(distance / scale)^r, at most `cap`, and zero if the scale is."""
    ratio = jnp.where(scale > 0, distance / jnp.where(scale > 0, scale, 1), 0)
    return jnp.minimum(ratio if r == 1 else ratio ** (2 if r == 2 else r), cap)


def simplex_basis(
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    ground: Float[Array, "n m"],
    r: float,
    precision: float,
    max_pivots: int,
) -> SimplexBasis:
    """Minimise the transport of `ground`^r, which must be finite and not negative."""
    solve_block = functools.partial(_solve, r=r, precision=precision, max_pivots=max_pivots)

    @custom_vmap
    def solve_all(a: Array, b: Array, ground: Array) -> SimplexBasis:
        count = len(ground)
        lanes = max(count, 1)
        if on_cpu():
            fitting = max(1, min(BLOCK_LANES, BLOCK_CELLS // math.prod(ground.shape[1:])))
            lanes = min(lanes, 1 << (fitting.bit_length() - 1))

        def in_blocks(array: Array) -> Array:
            padded = jnp.pad(array, [(0, -count % lanes)] + [(0, 0)] * (array.ndim - 1))
            return jnp.moveaxis(
                padded.reshape(len(padded) // lanes, lanes, *array.shape[1:]), 1, -1
            )

        bases = jax.lax.map(
            lambda block: solve_block(*block), tuple(map(in_blocks, (a, b, ground)))
        )
        return jax.tree.map(lambda x: jax.lax.collapse(jnp.moveaxis(x, -1, 1), 0, 2)[:count], bases)

    @solve_all.def_vmap
    def merge_batches(
        size: int, batched: list[bool], *arrays: Array
    ) -> tuple[SimplexBasis, SimplexBasis]:
        full = [
            x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
            for x, has_axis in zip(arrays, batched, strict=True)
        ]
        bases = solve_all(*(jax.lax.collapse(x, 0, 2) for x in full))
        bases = jax.tree.map(lambda x: x.reshape(*full[0].shape[:2], *x.shape[1:]), bases)
        return bases, jax.tree.map(lambda _: True, bases)

    problem = jax.lax.stop_gradient((a[None], b[None], ground[None]))
    return jax.tree.map(lambda x: x[0], solve_all(*problem))


def _members(cuts: UInt32[Array, "words *rest"], atoms: int) -> Bool[Array, "atoms *rest"]:
    """The masks as booleans."""
    shifts = np.arange(WORD, dtype=np.uint32)[:atoms].reshape(-1, *[1] * (cuts.ndim - 1))
    return jax.lax.collapse((cuts[:, None] >> shifts[None]) & 1, 0, 2)[:atoms] == 1


def _positions(size: int) -> Int[Array, "size 1"]:
    return jnp.arange(size, dtype=np.int32)[:, None]


def _argmin(values: Array) -> tuple[Array, Int[Array, " lanes"]]:
    """Two plain reductions, which vectorise where `argmin` does not."""
    least = values.min(0)
    return least, jnp.where(values == least[None], _positions(len(values)), len(values) - 1).min(0)


def _pick(values: Array, index: Int[Array, " lanes"]) -> Array:
    """`values[index]`, lane by lane."""
    index = index.reshape(*[1] * (values.ndim - 1), -1)
    return jnp.take_along_axis(values, index, axis=0, mode="promise_in_bounds")[0]


def _take(values: Array, indices: Int[Array, "edges lanes"]) -> Array:
    return jnp.take_along_axis(values, indices, axis=0, mode="promise_in_bounds")


def _cheapest_cell(
    costs: Shaped[Array, "n m lanes"], u: Shaped[Array, "n lanes"], v: Shaped[Array, "m lanes"]
) -> tuple[Array, Int[Array, " lanes"], Int[Array, " lanes"]]:
    """The least cost_ij + u_i + v_j, with its row and its column."""
    least, column = _argmin((costs + u[:, None]).min(0) + v)
    return least, _argmin(_pick(costs.swapaxes(0, 1), column) + u)[1], column


def _holds(cuts: UInt32[Array, "words edges lanes"], atom: Int[Array, " lanes"]) -> Array:
    word = cuts[0] if len(cuts) == 1 else _pick(cuts, jax.lax.div(atom, np.int32(WORD)))
    return ((word >> (atom & (WORD - 1)).astype(np.uint32)[None]) & 1).astype(np.int32)


def _greedy_tree(weights: Float[Array, "atoms lanes"], ground: Float[Array, "n m lanes"]) -> _Tree:
    """Fill the cheapest open cell, and hang the atom that it exhausts below the other one."""
    n, m, lanes = ground.shape
    atoms = _positions(n + m)
    index = np.arange(n + m)
    alone = np.zeros((n + m, -(-(n + m) // WORD), 1), np.uint32)
    alone[index, index // WORD, 0] = 1 << (index % WORD)

    def fill(state: tuple[Array, Array, Array], edge: Array):
        left, below, open_rows = state  # `left` is −1 at an exhausted atom.
        barred = jnp.where(left < 0, jnp.inf, jnp.zeros_like(left))
        _, row, column = _cheapest_cell(ground, barred[:n], barred[n:])
        supply, demand = _pick(left, row), _pick(left, n + column)
        open_columns = n + m - edge - open_rows
        row_ends = (open_columns == 1) | ((supply <= demand) & (open_rows > 1))
        child, parent = jnp.where(row_ends, row, n + column), jnp.where(row_ends, n + column, row)
        # The last edge takes the larger remainder, or rounding could swallow a light atom.
        flow = jnp.where(row_ends & ((open_rows > 1) | (supply > demand)), supply, demand)
        cut = _pick(below, child)
        is_parent = atoms == parent[None]
        left = jnp.where(is_parent, jnp.maximum(left - flow[None], 0), left)
        left = jnp.where(atoms == child[None], -1, left)
        below = jnp.where(is_parent[:, None], below | cut[None], below)
        return (left, below, open_rows - row_ends), (row * m + column, cut, flow, row_ends)

    start = weights, jnp.tile(alone, lanes), jnp.full(lanes, n, np.int32)
    _, (cells, cuts, flow, row_ends) = jax.lax.scan(fill, start, atoms[:-1, 0])
    cuts = cuts.swapaxes(0, 1)
    size = jax.lax.population_count(cuts).sum(0, dtype=np.int32)
    # With every flow positive, the tree is feasible whatever the signs of the extra flows.
    limits = jnp.finfo(flow.dtype)
    flow = jnp.maximum(flow, limits.tiny / limits.eps)
    return _Tree(cells, cuts, flow, jnp.where(row_ends, size, -size))


def _pivot_to_optimum(
    tree: _Tree, costs: Int[Array, "n m lanes"], pivots_left: Int[Array, ""]
) -> tuple[_Tree, Bool[Array, " lanes"], Int[Array, ""]]:
    n, m, _ = costs.shape
    edges = _positions(n + m - 1)
    edge_bits = (n + m).bit_length()

    def price(potential: Array) -> tuple[Array, Array, Array]:
        return _cheapest_cell(costs, -potential[:n], potential[n:])

    def pivot(state):
        tree, potential, (reduced, row, column), pivots_left = state
        improves = (reduced < 0)[None]
        loss = improves * jnp.sign(tree.extra)
        loss *= _holds(tree.cuts, row) - _holds(tree.cuts, n + column)
        # The edge that empties first leaves. The extra flows break ties, and are all different.
        flow = jnp.where(loss > 0, tree.flow, 2).min(0)[None]
        tied = (loss > 0) & (tree.flow == flow)
        winner = jnp.where(tied, (tree.extra << edge_bits) | edges, 1 << 30).min(0)
        extra, leaving = (winner >> edge_bits)[None], winner & ((1 << edge_bits) - 1)
        cut = _pick(tree.cuts.swapaxes(0, 1), leaving)
        # The entering edge takes the slot of the leaving one, whose cut it shares.
        enters = improves & (edges == leaving[None])
        loss = jnp.where(enters, 0, loss)
        tree = _Tree(
            jnp.where(enters, (row * m + column)[None], tree.cells),
            jnp.where((loss != 0)[None], tree.cuts ^ cut[:, None], tree.cuts),
            tree.flow - loss.astype(flow.dtype) * flow,
            tree.extra - loss * extra,
        )
        shift = jnp.minimum(reduced, 0)[None] * jnp.sign(extra).astype(costs.dtype)
        potential += jnp.where(_members(cut, n + m), shift, 0)
        return tree, potential, price(potential), pivots_left - 1

    signed = jnp.sign(tree.extra).astype(costs.dtype) * _take(costs.reshape(n * m, -1), tree.cells)
    potential = jnp.where(_members(tree.cuts, n + m), signed[None], 0).sum(1, dtype=costs.dtype)
    tree, _, (reduced, _, _), pivots_left = jax.lax.while_loop(
        lambda state: (state[2][0] < 0).any() & (state[3] > 0),
        pivot,
        (tree, potential, price(potential), pivots_left),
    )
    return tree, reduced >= 0, pivots_left


def _settled_flow(
    tree: _Tree, a: Float[Array, "n lanes"], b: Float[Array, "m lanes"], precision: float
) -> Float[Array, "edges lanes"]:
    """Flows from the weights on the lighter side of each cut, free of the pivots' rounding."""
    n, m = len(a), len(b)
    inside = _members(tree.cuts, n + m)
    lighter = jnp.where(inside, jnp.concatenate([a, b])[:, None], 0).sum(0) <= 1
    side = inside == lighter[None]
    supply = jnp.where(side[:n], a[:, None], 0).sum(0)
    demand = jnp.where(side[n:], b[:, None], 0).sum(0)
    flow = jnp.where(lighter == (tree.extra > 0), supply - demand, demand - supply)
    rows = jax.lax.div(tree.cells, np.int32(m))
    lighter_atom = jnp.minimum(_take(a, rows), _take(b, tree.cells - rows * m))
    return discard_rounding(flow, supply + demand, lighter_atom, precision)


def _solve(
    a: Float[Array, "n lanes"],
    b: Float[Array, "m lanes"],
    ground: Float[Array, "n m lanes"],
    *,
    r: float,
    precision: float,
    max_pivots: int,
) -> SimplexBasis:
    n, m, lanes = ground.shape
    cap = ceiling(n, m)
    integer = np.dtype(f"int{8 * ground.dtype.itemsize}")
    # A reduced cost is at most `cap` costs, so it cannot overflow.
    levels = np.iinfo(integer).max // (cap + 1)
    largest = ground.max((0, 1))

    relative = functools.partial(relative_cost, r=r, cap=cap)

    def refine(state):
        basis, tree, scale, _, pivots_left = state
        top = relative(largest, scale)
        costs = relative(ground, scale[None, None]) * (levels / jnp.maximum(top, 1))[None, None]
        tree, optimal, pivots_left = _pivot_to_optimum(
            tree, jnp.rint(costs).astype(integer), pivots_left
        )
        flow = _settled_flow(tree, a, b, precision)
        basis = SimplexBasis(tree.cells, tree.cuts, jnp.sign(tree.extra), flow, scale, optimal)
        used = jnp.where(flow > 0, _take(ground.reshape(n * m, lanes), tree.cells), 0).max(0)
        coarse = optimal & (REFINEMENT * cap * relative(used, scale) < top)
        return basis, tree, jnp.where(coarse, used, scale), coarse.any(), pivots_left

    tree = _greedy_tree(jnp.concatenate([a, b]), ground)
    unsolved = SimplexBasis(
        tree.cells, tree.cuts, tree.extra, tree.flow, largest, jnp.zeros(lanes, bool)
    )
    start = unsolved, tree, largest, np.True_, np.int32(max_pivots)
    return jax.lax.while_loop(lambda state: state[3], refine, start)[0]
