"""The dendrogram of a mixing measure: merge the two closest atoms until one is left."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixot._arrays import cast, safe_divide
from mixot.domains import Atom, Domain, Real, Variance
from mixot.measure import MixingMeasure, assemble
from mixot.order._levels import Reduction
from mixot.order._search import scout_all
from mixot.order._task import Task, pick
from mixot.result import Fit
from mixot.solver.units import choose_units
from mixot.transport._costs import Euclidean
from mixot.transport._ground import all_pairs
from mixot.transport._pairs import domain_of


class Tree(NamedTuple):
    """Entry l - 1 describes the level with l atoms.

    Attributes:
        levels: The measures, each with its atoms in the first slots. A level above the order of
            the given measure repeats it.
        heights: The dissimilarity of the pair that merges to leave the level. The first is zero.
        pairs: That pair's slots in the level.
    """

    levels: MixingMeasure
    heights: Float[Array, "*batch k"]
    pairs: Int[Array, "*batch k 2"]

    def cut(self, k: int) -> MixingMeasure:
        """The level with k atoms."""
        if not 1 <= k <= self.levels.k:
            raise ValueError(f"k must be from 1 to {self.levels.k}, not {k}.")
        before = (slice(None),) * (self.heights.ndim - 1)
        return jax.tree.map(lambda leaf: leaf[(*before, k - 1, slice(k))], self.levels)


def dendrogram(measure: MixingMeasure) -> Tree:
    """Merge the pair with the least p_i p_j / (p_i + p_j) |θ_i - θ_j|², again and again.

    The new atom has the summed weight and the weighted mean, so a height is W_2² between two
    levels. Normal atoms of a fit merge by their moments, and their covariances differ by a norm
    that is not squared.
    """
    if not isinstance(measure, MixingMeasure):
        raise TypeError(f"dendrogram takes a MixingMeasure, not {type(measure).__name__}.")
    build = _tree
    for _ in measure.batch_shape:
        build = jax.vmap(build)
    return build(measure)


@jax.jit
def _tree(measure: MixingMeasure) -> Tree:
    domain, slots = domain_of(measure), jnp.arange(measure.k)

    def packed(weights: Array, atoms: Atom) -> MixingMeasure:
        order = jnp.argsort(weights == 0)
        return assemble(weights[order], pick(atoms, order), measure.domain)

    def descend(level: MixingMeasure, count: Array) -> tuple[MixingMeasure, Tree]:
        weights = level.weights
        distances = all_pairs(lambda a, b: _dissimilarity(domain, a, b), level.atoms, level.atoms)
        heights = safe_divide(weights * weights[:, None], weights + weights[:, None]) * distances
        heights = jnp.where((slots[:, None] < slots) & (weights > 0), heights, jnp.inf)
        pair = jnp.stack(jnp.divmod(jnp.argmin(heights), measure.k))
        merges = (level.order >= count) & (count > 1)
        merged = packed(*_merged(domain, level, pair))
        following = jax.tree.map(lambda a, b: jnp.where(merges, a, b), merged, level)
        return following, Tree(level, jnp.where(merges, heights.min(), 0), pair * merges)

    dtype = jnp.result_type(*jax.tree.leaves(measure))
    start = cast(packed(measure.weights, measure.atoms), dtype)
    return jax.lax.scan(descend, start, slots + 1, reverse=True)[1]


def _is_normal(domain: Domain) -> bool:
    """Whether an atom is a mean and its variance."""
    return len(domain.parts) == 2 and isinstance(domain.parts[1], Variance)


def _dissimilarity(domain: Domain, atom: Atom, other: Atom) -> Float[Array, ""]:
    squares = [jnp.sum(gap**2) for gap in Euclidean().differences(domain, atom, other)]
    return squares[0] + jnp.sqrt(squares[1]) if _is_normal(domain) else jnp.stack(squares).sum()


def _merged(domain: Domain, level: MixingMeasure, pair: Array) -> tuple[Array, Atom]:
    mass, both = level.weights[pair].sum(), pick(level.atoms, pair)
    shares = safe_divide(level.weights[pair], mass)
    values = domain.split(domain.map(lambda part, value: part.average(shares, value), both))
    merged = [a.at[pair[0]].set(b) for a, b in zip(domain.split(level.atoms), values, strict=True)]
    if _is_normal(domain):
        part, means = domain.parts[1], domain.split(both)[0]
        between = shares[0] * shares[1] * _square(part, means[0] - means[1])
        # A variance that all atoms share takes the pair's part of what they spread.
        merged[1] = (
            merged[1] + mass * between if part.shared else merged[1].at[pair[0]].add(between)
        )
    return level.weights.at[pair[1]].set(0).at[pair[0]].set(mass), domain.join(merged)


def _square(variance: Real, gap: Array) -> Array:
    """The outer product of `gap`, as this kind of variance stores it."""
    if len(variance.shape) == 2:
        return jnp.outer(gap, gap)
    return gap**2 if variance.shape else jnp.mean(gap**2)


class Dendrogram(Reduction):
    """Cut the dendrogram of a fit with `max_k` atoms, at the level of lowest BIC.

    The tree is built in units of each column's spread, so the choice does not depend on units.

    Args:
        published: Use the published criterion, -(height + log n × mean log-likelihood), in the
            data's units. It depends on them, and never answers 1.
    """

    published: bool = eqx.field(static=True, default=False)

    def validate(self, task: Task) -> None:
        if self.published and task.max_k < 2:
            raise ValueError(
                "The published criterion never answers 1, so max_k must be at least 2."
            )

    def overfit(self, task: Task, key: PRNGKeyArray) -> Fit:
        return pick(scout_all(task, key), -1)

    def reduce(self, task: Task, overfit: Fit) -> tuple[MixingMeasure, Float[Array, " max_k"]]:
        measure, kernel = overfit.measure, overfit.mixture.kernel
        if self.published:
            return _tree(measure)[:2]
        shift, scale, spread = choose_units(kernel, task.rows)
        scale *= jnp.where(np.not_equal(kernel.symmetry, "none"), spread, 1)
        atoms = kernel.transform(measure.atoms, shift, scale)
        levels, heights, _ = _tree(assemble(measure.weights, atoms, measure.domain))
        atoms = jax.vmap(lambda a: kernel.transform(a, -shift / scale, 1 / scale))(levels.atoms)
        return assemble(levels.weights, atoms, measure.domain), heights

    def values(self, task: Task, fits: Fit, notes: Array) -> Float[Array, " max_k"]:
        if not self.published:
            return fits.bic
        value = -(notes + jnp.log(task.n) * fits.log_likelihood / task.n)
        return jnp.where(task.orders > 1, value, jnp.inf)
