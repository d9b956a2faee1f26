"""Multilevel Wasserstein means: a few atoms for each group, and clusters of those measures.

It minimises Σ_j W₂²(G_j, P_j) + λ min_u W₂²(G_j, H_u), where P_j is the law of a group's rows.
"""

import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mixot._arguments import check_key
from mixot._arrays import (
    as_numbers,
    cast,
    eps,
    is_concrete,
    matmul,
    safe_divide,
    select,
    without_derivatives,
)
from mixot._grouping import SizeClass, in_group_order, size_classes
from mixot._intake import read_rows
from mixot._programs import bounded_jit
from mixot.data import OBSERVED
from mixot.grouped._k_means import centred, k_means, squared_distances
from mixot.groups import Groups, as_groups
from mixot.kernels import NormalLocation
from mixot.measure import MixingMeasure, assemble, canonical_order
from mixot.status import ConvergenceWarning, positive_integer, require, require_positive
from mixot.transport._barycenter import PATIENCE, Search
from mixot.transport._batches import all_distances
from mixot.transport._exact import solve_one
from mixot.transport._ground import take
from mixot.transport._named_costs import as_cost
from mixot.transport._pairs import over_pairs
from mixot.transport._wasserstein import pair_solution

Scalar = Float[Array, ""]

# A cycle that gains less than this share of the clusters' term is the last.
_TOLERANCE = 1e-4
_MOST_CENTRE_STEPS = 100
# The quantiles and the directions by which the first clusters are found.
_QUANTILES, _DIRECTIONS = 8, 16


class MultilevelMeans(eqx.Module):
    """
    Attributes:
        groups: Each group's measure G_j, as a batch.
        centres: Each cluster's measure H_u, as a batch, with the largest cluster first.
        clusters: The centre that is nearest to each group.
        objective: The minimised sum. It is NaN if the input was invalid.
        steps: The cycles that it took.
    """

    groups: MixingMeasure
    centres: MixingMeasure
    clusters: Int[Array, " m"]
    objective: Scalar
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def multilevel_means(
    groups: Groups | ArrayLike,
    k: int,
    clusters: int,
    *,
    key: PRNGKeyArray,
    centre_atoms: int | None = None,
    shared: bool = False,
    pull: ArrayLike | None = None,
    starts: int = 8,
    max_steps: int = 100,
) -> MultilevelMeans:
    """Sum up each group by at most k atoms, and cluster the groups by those measures.

    The rows may be traced, but not the labels. It has no derivatives.

    Args:
        groups: `Groups`, or an array of shape `(m, N)` or `(m, N, d)`.
        clusters: The number of centres.
        centre_atoms: The most atoms in a centre. By default k.
        shared: Whether all groups have the same k atoms, and differ only in their weights.
        pull: λ, the weight of the distances from the centres. By default 1 / m.
        starts: The starts of each k-means from which the cycles begin.
        max_steps: The most cycles.
    """
    check_key(key)
    groups = as_groups(groups)
    if not is_concrete(groups.labels):
        raise TypeError("multilevel_means sorts the groups by size, so labels cannot be traced.")
    sizes = _Sizes(
        positive_integer(k, "k"),
        positive_integer(clusters, "clusters"),
        positive_integer(k if centre_atoms is None else centre_atoms, "centre_atoms"),
        positive_integer(starts, "starts"),
        bool(shared),
    )
    if sizes.clusters > groups.count:
        raise ValueError(f"There are {groups.count} groups, too few for {clusters} clusters.")
    pull = as_numbers(1 / groups.count if pull is None else pull, "pull").reshape(())
    xp: Any = np if is_concrete(groups) else jnp
    absent = (groups.x != groups.x).reshape(len(groups.x), -1).all(1)
    anywhere = NormalLocation()  # pyright: ignore[reportCallIssue]
    rows, valid = read_rows(groups.x, anywhere, xp.where(absent, 0, groups.repeats))
    if OBSERVED in rows.known:
        raise ValueError("multilevel_means cannot take a row with some cells missing (NaN).")
    filled = Groups(rows.x, groups.labels, groups.count, rows.weights).sizes > 0
    valid &= require(filled, "Every group needs a row.") & require_positive(pull, "pull")

    data: Any = without_derivatives(
        (rows.x, rows.weights, pull), "multilevel_means has no derivatives."
    )
    classes = size_classes(np.asarray(groups.labels), groups.count)
    limit: Any = np.int32(positive_integer(max_steps, "max_steps"))
    found = _multilevel(data[0], data[1], data[2], classes, sizes, key, limit, xp.asarray(valid))
    if is_concrete(found.converged) and not found.converged:
        message = "multilevel_means did not converge within max_steps; raise it."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return found


class _Sizes(NamedTuple):
    k: int
    clusters: int
    centre_atoms: int
    starts: int
    shared: bool


class _Laws(NamedTuple):
    """The P_j of a class of groups."""

    members: Int[Array, " c"]
    x: Float[Array, "c width d"]
    mass: Float[Array, "c width"]


class _Cycle(NamedTuple):
    """Measures with their costs by group, and those from which the next cycle starts."""

    groups: MixingMeasure
    centres: MixingMeasure
    clusters: Int[Array, " m"]
    costs: Float[Array, " m"]
    following: tuple[Float[Array, "m k d"], MixingMeasure]
    settled: Bool[Array, ""]
    steps: Int[Array, ""]


@bounded_jit
def _multilevel(
    x: Array,
    repeats: Array,
    pull: Scalar,
    classes: list[SizeClass],
    sizes: _Sizes,
    key: PRNGKeyArray,
    max_steps: Array,
    valid: Array,
) -> MultilevelMeans:
    shape, (repeats, pull) = x.shape[1:], cast((repeats, pull), x.dtype)
    x = x.reshape(len(x), -1)
    # Standard units keep the digits of the means, and the squares in range.
    shift = x[jnp.argmax(repeats)]
    scale = jnp.max(
        abs(x - shift), where=repeats[:, None] > 0, initial=jnp.finfo(x.dtype).tiny ** 0.5
    )
    x = jnp.where(valid & (repeats[:, None] > 0), (x - shift) / scale, 0)

    def laws_of(own: SizeClass) -> _Laws:
        mass = jnp.where(own.filled, repeats[own.cells], 0).T
        return _Laws(own.members, x[own.cells.T], mass / mass.sum(1, keepdims=True))

    laws = [laws_of(own) for own in classes]

    def cycle(last: _Cycle) -> _Cycle:
        atoms, centres = last.following
        own = take(centres, last.clusters)
        found = [_through(law, atoms[law.members], take(own, law.members), pull) for law in laws]
        costs, weights, moments = in_group_order(classes, found)
        groups = assemble(weights, atoms, None)
        distances = all_distances(groups, centres, as_cost(None, groups, centres), 2, False)[0]
        clusters, nearest = distances.argmin(1).astype(jnp.int32), distances.min(1)
        costs -= pull * (jnp.take_along_axis(distances, last.clusters[:, None], 1)[:, 0] - nearest)
        enough = _TOLERANCE * pull * nearest.sum() + 10 * eps(x) * costs.sum()
        settled = ~(jnp.sum(last.costs - costs) > enough)

        received = (a.sum(0) if sizes.shared else a for a in (weights, moments))
        atoms = centred(atoms, *received)
        moved = _barycentres(centres, assemble(weights, atoms, None), clusters, settled)
        return _Cycle(groups, centres, clusters, costs, (atoms, moved), settled, last.steps + 1)

    groups, centres, clusters = _start(key, laws, classes, sizes)
    unknown, following = jnp.full(len(clusters), jnp.inf, x.dtype), (groups.atoms, centres)
    start = _Cycle(groups, centres, clusters, unknown, following, jnp.array(False), jnp.int32(0))
    end = jax.lax.while_loop(lambda last: ~last.settled & (last.steps < max_steps), cycle, start)

    valid &= jnp.isfinite(end.costs).all()
    poison = jnp.where(valid, 1, jnp.nan).astype(x.dtype)

    def restored(G: MixingMeasure, ranked: MixingMeasure) -> MixingMeasure:
        G = take(G, canonical_order(ranked))
        atoms = (G.atoms * scale + shift).reshape(-1, *shape)
        return assemble(G.weights * poison, atoms * poison, None)

    ranked = end.groups
    if sizes.shared:
        ranked = assemble(jnp.ones_like(ranked.weights), ranked.atoms, None)
    order = jnp.argsort(-jnp.bincount(end.clusters, length=sizes.clusters))
    return MultilevelMeans(
        jax.vmap(restored)(end.groups, ranked),
        take(jax.vmap(restored)(end.centres, end.centres), order),
        jnp.argsort(order)[end.clusters],
        end.costs.sum() * scale**2 * poison,
        end.settled & valid,
        end.steps,
    )


def _start(
    key: PRNGKeyArray, laws: list[_Laws], classes: list[SizeClass], sizes: _Sizes
) -> tuple[MixingMeasure, MixingMeasure, Int[Array, " m"]]:
    """k-means of the rows, then of the groups' quantiles, then of each cluster's atoms."""
    local, slicing, grouping, centring = jax.random.split(key, 4)
    d = laws[0].x.shape[2]
    x = jnp.concatenate([law.x.reshape(-1, d) for law in laws])
    mass = jnp.concatenate([law.mass.ravel() for law in laws])
    common = k_means(local, x, mass, sizes.k, sizes.starts)[1] if sizes.shared else None

    def of_group(key: PRNGKeyArray, x: Array, mass: Array) -> tuple[Array, Array]:
        if common is None:
            return k_means(key, x, mass, sizes.k, sizes.starts)
        return jax.ops.segment_sum(mass, squared_distances(common, x).argmin(0), sizes.k), common

    keys = jax.random.split(local, sum(len(law.members) for law in laws))
    found = [jax.vmap(of_group)(keys[law.members], law.x, law.mass) for law in laws]
    weights, atoms = in_group_order(classes, found)

    directions = jax.random.normal(slicing, (d, 1 if d == 1 else _DIRECTIONS), atoms.dtype)
    directions /= jnp.linalg.norm(directions, axis=0)
    points = jax.vmap(jax.vmap(_quantiles, (None, 1)))(weights, matmul(atoms, directions))
    points, each = points.reshape(len(points), -1), jnp.ones_like(weights[:, 0])
    middles = k_means(grouping, points, each, sizes.clusters, 2 * sizes.starts)[1]
    clusters = squared_distances(middles, points).argmin(0).astype(jnp.int32)

    def of_cluster(cluster: Array) -> tuple[Array, Array]:
        # An empty cluster starts from all the groups.
        mass = (weights * ((clusters == cluster) | (clusters != cluster).all())[:, None]).ravel()
        own = jax.random.fold_in(centring, cluster)
        pool = atoms.reshape(-1, d), mass / mass.sum()
        return k_means(own, *pool, sizes.centre_atoms, sizes.starts)

    masses, places = jax.lax.map(of_cluster, jnp.arange(sizes.clusters))
    return assemble(weights, atoms, None), assemble(masses, places, None), clusters


def _quantiles(weights: Float[Array, " k"], atoms: Float[Array, " k"]) -> Float[Array, " q"]:
    """The mean of each equal slice of a law on the line. Their distances approach W₂."""
    order = jnp.argsort(atoms)
    edges = jnp.pad(jnp.cumsum(weights[order]), (1, 0)) * _QUANTILES
    passed = jnp.clip(edges - jnp.arange(_QUANTILES, dtype=edges.dtype)[:, None], 0, 1)
    return (jnp.diff(passed) * atoms[order]).sum(1)


def _through(laws: _Laws, atoms: Array, centres: MixingMeasure, pull: Scalar) -> tuple[Array, ...]:
    """Each group's least cost on these atoms, its weights there, and the moments they receive.

    The best weights need no search: they are what one transport from the rows to the centre
    leaves on the atoms, when each move goes through the atom that makes it cheapest.
    """

    def of_group(x: Array, mass: Array, atoms: Array, H: MixingMeasure) -> tuple[Array, ...]:
        inward, onward = squared_distances(atoms, x), squared_distances(atoms, H.atoms)
        nearest = inward.min(0)
        routes = ((inward - nearest) / pull)[..., None] + onward[:, None]
        plan = solve_one(mass, H.weights, routes.min(0))
        moved = (
            routes[:, plan.rows, plan.columns].argmin(0) == jnp.arange(len(atoms))[:, None]
        ) * plan.mass
        targets = (x[plan.rows] + pull * H.atoms[plan.columns]) / (1 + pull)
        cost = jnp.where(plan.converged, matmul(mass, nearest) + pull * plan.value, jnp.nan)
        return cost, moved.sum(1), matmul(moved, targets)

    return jax.vmap(of_group)(laws.x, laws.mass, atoms, centres)


def _barycentres(
    centres: MixingMeasure, groups: MixingMeasure, clusters: Array, skipped: Array
) -> MixingMeasure:
    """The search of `barycenter` for all clusters at once, with one transport for each group."""
    shares = (clusters == jnp.arange(len(centres.weights))[:, None]).astype(groups.weights.dtype)
    shares = safe_divide(shares, shares.sum(1, keepdims=True))
    cost = as_cost(None, centres, groups)

    def advance(state: tuple[Search, MixingMeasure, Array]) -> tuple[Search, MixingMeasure, Array]:
        last, best, least = state
        trial = assemble(jax.vmap(Search.trial)(last), last.atoms, None)
        plans = over_pairs(take(trial, clusters), groups, cost, of=pair_solution, r=2)[0]
        sums = plans.value, plans.duals[0], matmul(plans.plan, groups.atoms)
        value, duals, moments = (jnp.tensordot(shares, a, 1, precision="highest") for a in sums)
        atoms = centred(last.atoms, trial.weights * shares.any(1, keepdims=True), moments)
        found = assemble(trial.weights, atoms, None), value
        best, least = jax.vmap(select)(value < least, found, (best, least))
        search = jax.vmap(Search.after, (0, 0, 0, 0, None))(last, value, duals, atoms, _TOLERANCE)
        return search, best, least

    def unfinished(state: tuple[Search, MixingMeasure, Array]) -> Array:
        search = state[0]
        return ~skipped & (search.quiet < PATIENCE).any() & (search.steps[0] < _MOST_CENTRE_STEPS)

    start = jax.vmap(Search.start)(centres.weights, centres.atoms)
    return jax.lax.while_loop(unfinished, advance, (start, centres, start.value + jnp.inf))[1]
