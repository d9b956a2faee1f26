"""Voronoi losses, which judge a fitted atom by how many share its nearest true atom."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from mixot._arrays import frozen
from mixot.domains import Domain
from mixot.measure import MixingMeasure
from mixot.transport._arguments import check_measures
from mixot.transport._bures import spread_field
from mixot.transport._costs import Euclidean
from mixot.transport._exact import solve_one
from mixot.transport._ground import Scalar, lengths, safe_power, take
from mixot.transport._pairs import Pair, compare, over_batch, pair_of
from mixot.transport._status import Code, first_trouble, run

Kind = Literal["strong", "gaussian"]


def voronoi_loss(
    G: MixingMeasure, truth: MixingMeasure, kind: Kind | None = None
) -> Float[Array, "*batch"]:
    """Σ_j |Σ_{i ∈ A_j} p_i − p⁰_j| + Σ_j Σ_{i ∈ A_j} p_i c_ij, over the true atoms' cells A_j.

    Args:
        kind: `"strong"` is for strongly identifiable kernels: c is the distance in a cell of one
            atom, and its square otherwise. `"gaussian"` is for free means and covariances: c is
            |Δμ| + ‖ΔΣ‖ in a cell of one, and |Δμ|^2J + ‖ΔΣ‖^J in a cell of J. The default is
            `"gaussian"` for atoms with a mean and a variance or covariance that is not shared.
    """
    check_measures(G=G, truth=truth)
    if kind not in (None, "strong", "gaussian"):
        raise ValueError(f'kind must be "strong" or "gaussian", not {kind!r}.')
    return compare(_pointwise, G, truth, kind=kind)


def uniform_voronoi_loss(
    G: MixingMeasure, H: MixingMeasure, reference: MixingMeasure
) -> Float[Array, "*batch"]:
    """Transport that pays ρ^(|A| + |B| − 1) within a cell of `reference`, and 1 across cells.

    A and B are the atoms of G and of H in the cell.
    """
    check_measures(G=G, H=H, reference=reference)
    return run(_uniform_over_batch, G, H, reference)


def _cells(domain: Domain, atoms: PyTree, centres: PyTree, live: Bool[Array, " m"]) -> Array:
    """The index of each atom's nearest live centre, the first of any that coincide."""
    distance = lengths(Euclidean().displacements(domain, *frozen((atoms, centres))))
    return jnp.where(live[None], distance, jnp.inf).argmin(1)


def _pointwise(pair: Pair, kind: Kind | None) -> tuple[Scalar, Code]:
    (p, true_p), (atoms, true_atoms), domain = pair.weights, pair.atoms, pair.domain
    spread = spread_field(domain)
    if kind is None:
        kind = "gaussian" if spread and not any(part.shared for part in domain.parts) else "strong"
    if kind == "gaussian" and spread is None:
        raise ValueError('kind="gaussian" needs atoms with a mean and a variance or covariance.')
    cell, own_cell = (_cells(domain, x, true_atoms, true_p > 0) for x in pair.atoms)
    surplus = jnp.zeros_like(true_p).at[cell].add(p) - jnp.zeros_like(true_p).at[own_cell].add(
        true_p
    )
    size = jnp.zeros_like(true_p).at[cell].add(p > 0)[cell]

    differences = jax.vmap(lambda x, y: Euclidean().differences(domain, x, y))
    gaps = differences(atoms, take(true_atoms, cell))
    if kind == "strong":
        paid = _capped_power(lengths(jnp.hstack(gaps)), jnp.where(size > 1, 2, 1))
    else:
        gap = domain.join(list(map(lengths, gaps)))
        paid = _capped_power(gap["mean"], jnp.where(size > 1, 2 * size, 1))
        paid += _capped_power(gap[spread], jnp.maximum(size, 1))
    paid = jnp.where((p == 0) & (paid == jnp.inf), 0, paid)
    return jnp.sum(surplus * jnp.sign(surplus)) + jnp.sum(p * paid), pair.status


def _capped_power(length: Array, exponent: Array) -> Array:
    """A power whose derivative is zero, not NaN, where it overflows."""
    overflows = frozen(length) ** exponent == jnp.inf
    return jnp.where(overflows, jnp.inf, safe_power(jnp.where(overflows, 1, length), exponent))


def _uniform_over_batch(*measures: MixingMeasure) -> tuple[Array, Code]:
    return over_batch(_uniform, [measure.batch_shape for measure in measures])(*measures)


def _uniform(G: MixingMeasure, H: MixingMeasure, reference: MixingMeasure) -> tuple[Scalar, Code]:
    pair, around = pair_of(G, H), [pair_of(side, reference) for side in (G, H)]
    ours, theirs = (_cells(side.domain, *side.atoms, side.weights[1] > 0) for side in around)
    a, b = pair.weights
    size = jnp.zeros(reference.k, a.dtype).at[ours].add(a > 0).at[theirs].add(b > 0)
    length = lengths(Euclidean().displacements(reference.domain or pair.domain, *pair.atoms))
    within = _capped_power(length, jnp.maximum(size[ours] - 1, 1)[:, None])
    within = jnp.minimum(within, jnp.finfo(a.dtype).max ** 0.8)
    solution = solve_one(G.weights, H.weights, jnp.where(ours[:, None] == theirs[None], within, 1))
    return solution.value, first_trouble(pair.status, around[0].status, solution.status)
