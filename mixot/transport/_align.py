"""Relabelling measures to match a reference, so that summaries escape label switching."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mixot._arrays import diagonal, frozen, matmul
from mixot.domains import Covariance
from mixot.measure import MixingMeasure
from mixot.transport._arguments import check_measures
from mixot.transport._batches import Measures, as_batch, padded
from mixot.transport._bures import Bures, spread_field
from mixot.transport._costs import Cost, Euclidean
from mixot.transport._exact import solve_one
from mixot.transport._ground import all_pairs, lengths, positive_or_one, power_mean, take
from mixot.transport._mass import live_cells
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, over_batch, pair_of
from mixot.transport._simplex import ceiling
from mixot.transport._status import Code, first_trouble, run


def align(measures: Measures, reference: MixingMeasure, *, cost: CostLike = None) -> MixingMeasure:
    """The same measures, with their atoms reordered so that slot j matches the reference's atom j.

    The matching has the least total squared distance. Where a measure has atoms to spare, heavier
    ones are preferred, and the rest follow by falling weight. Where it has too few, a slot is
    empty.

    Args:
        measures: A batch, or a list of measures of any sizes.
        reference: The truth, a fit or a `barycenter`. Batch axes broadcast.
        cost: The ground metric. The default does not depend on the data's units: `"bures"` on
            standardised columns for normals, and otherwise the domain's metric with each
            field scaled by its spread.
    """
    batch = as_batch(measures)
    check_measures(reference=reference)
    return run(
        _align_all, batch, reference, None if cost is None else as_cost(cost, batch, reference)
    )


def _align_all(
    batch: MixingMeasure, reference: MixingMeasure, cost: Cost | None
) -> tuple[MixingMeasure, Code]:
    def align_one(G: MixingMeasure, reference: MixingMeasure) -> tuple[MixingMeasure, Code]:
        k = max(G.k, reference.k)
        G = padded(G, k)
        pair = pair_of(*frozen((G, padded(reference, k))))
        order, status = _matching(pair, frozen(cost))
        return take(G, order), first_trouble(pair.status, status)

    return over_batch(align_one, (batch.batch_shape, reference.batch_shape))(batch, reference)


def _matching(pair: Pair, cost: Cost | None) -> tuple[Int[Array, " k"], Code]:
    """The atom for each slot."""
    a, b = pair.weights
    k, live = len(a), live_cells(pair.weights)
    distance, within = _distances(pair, cost)
    unit = positive_or_one(jnp.where(live, distance, 0).max())
    # A reward for weight, too small to draw an atom from one reference atom to the next.
    apart = jnp.where(live_cells((b, b)) & (within > 0), within / unit, 1).min()
    paid = jnp.where(live, (distance / unit) ** 2 + apart**2 * (1 - a[:, None]), 0)
    # An empty atom takes a real slot only if no other is left.
    paid += 2 * ceiling(k, k) * ((a[:, None] == 0) & (b[None] > 0))
    equal = jnp.full_like(a, 1 / k)
    solution = solve_one(equal, equal, paid)
    moved = jnp.where(solution.mass > 0.5 / k, solution.rows, 0)
    order = jax.ops.segment_sum(moved, solution.columns, k)

    spare_slots = jnp.argsort(b > 0, stable=True)
    spare_atoms = order[jnp.lexsort((-a[order], b > 0))]
    order = jnp.where(b > 0, order, order.at[spare_slots].set(spare_atoms))
    return order, solution.status


def _distances(pair: Pair, cost: Cost | None) -> tuple[Float[Array, "k k"], Float[Array, "k k"]]:
    """From the measure to the reference, and within the reference."""
    if cost is None and spread_field(pair.domain):
        pair, cost = _in_column_units(pair), Bures()
    domain, reference = pair.domain, pair.atoms[1]
    if cost is not None:
        across, within = (cost.displacements(domain, x, reference) for x in pair.atoms)
        return lengths(across), lengths(within)

    def differences(atoms: Array) -> list[Array]:
        return all_pairs(lambda x, y: Euclidean().differences(domain, x, y), atoms, reference)

    across, within = map(differences, pair.atoms)
    mass = jnp.outer(*pair.weights).ravel()
    spreads = [power_mean(mass, gap.reshape(len(mass), -1), 2, root=True) for gap in across]

    def scaled(fields: list[Array]) -> Array:
        ratios = [gap / positive_or_one(size) for gap, size in zip(fields, spreads, strict=True)]
        return lengths(jnp.concatenate(ratios, -1))

    return scaled(across), scaled(within)


def _in_column_units(pair: Pair) -> Pair:
    """Normal atoms, with each column divided by the reference mixture's standard deviation."""
    field, weights, reference = spread_field(pair.domain), pair.weights[1], pair.atoms[1]
    means = reference["mean"].reshape(len(weights), -1)
    d = means.shape[1]
    spread = Covariance((d, d), dimension=d)

    def matrices(atoms: PyTree) -> Float[Array, "k d d"]:
        return jax.vmap(spread.embed)(atoms[field]).reshape(-1, d, d)

    variances = diagonal(matrices(reference)) + (means - matmul(weights, means)) ** 2
    unit = positive_or_one(jnp.sqrt(matmul(weights, variances)))

    def rescaled(atoms: PyTree) -> PyTree:
        return {
            "mean": atoms["mean"].reshape(-1, d) / unit,
            field: matrices(atoms) / unit / unit[:, None],
        }

    return pair._replace(atoms=tuple(map(rescaled, pair.atoms)))
