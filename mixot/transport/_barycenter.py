"""The W_2 barycentre of measures, with free atoms and weights.

Given the plans, the best atoms are centres of what they receive. The cost is convex and piecewise
linear in the weights, with the mean of the duals as its slope, and its optimum is a corner at
which plain descent stalls. Shor's r-algorithm finds it, by shrinking space across each kink.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from mixot import _lapack
from mixot._arrays import eps, frozen, matmul, select
from mixot.domains import Domain
from mixot.measure import MixingMeasure, assemble, canonical_order
from mixot.transport._arguments import as_count, check_measures
from mixot.transport._batches import Measures, as_batch, as_shares, law_of, pooled
from mixot.transport._costs import Cost
from mixot.transport._exact import Solution
from mixot.transport._ground import Scalar, lengths, positive_or_one, take
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import describe, over_pairs, pair_of
from mixot.transport._status import Code, TransportStatus, first_trouble, run, unless
from mixot.transport._wasserstein import pair_solution

FIRST_STEP = 0.05
GROWTH = 1.25
CONTRACTION = 0.6
# The search ends once this many steps in a row have changed nothing.
PATIENCE = 8
# Centres of angles and covariances are fixed points, reached and differentiated by repetition.
CENTRING_ROUNDS = 40

Weights = Float[Array, " k"]


def barycenter(
    measures: Measures,
    k: int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    init: MixingMeasure | None = None,
    weights: Any = None,
    cost: CostLike = None,
    starts: int = 8,
    max_steps: int = 10_000,
) -> MixingMeasure:
    """The measure B of at most k atoms that minimises Σ_s λ_s W_2²(B, G_s).

    Args:
        measures: A batch, all of whose axes are pooled, or a list of measures of any sizes.
        k: The number of atoms. By default the members' number of slots, or that of `init`.
        key: Draws the starts. The problem is not convex, and the best result is returned, with its
            atoms in ascending order.
        init: One start, in place of `key`. Its order of atoms is kept.
        weights: The members' relative weights λ. A failed fit is ignored if its weight is zero.
        cost: The domain's metric, a `Weighted` or `Circular` one, or `"bures"`.
        starts: How many starts to draw.
        max_steps: The cap on steps from each start, each of which solves transport to all members.
    """
    batch = as_batch(measures)
    if init is None and not eqx.is_array(key):
        raise ValueError("barycenter needs key=, to draw its starts, or init=.")
    if init is not None:
        check_measures(init=init)
        if init.batch_shape or k not in (None, init.k):
            raise ValueError(f"init must be one measure of k atoms, but k is {k} and it is {init}.")
    counts = {"k": batch.k if k is None else k, "starts": starts, "max_steps": max_steps}
    counts = {name: as_count(value, name) for name, value in counts.items()}
    cost = as_cost(cost, batch, batch)
    return run(_barycenter, batch, as_shares(weights, batch), cost, key, init, **counts)


class _Problem(eqx.Module):
    members: MixingMeasure
    shares: Float[Array, " members"]
    mean: Any  # The mean measure's weights and atoms, which are all the members' in a row.
    cost: Cost
    domain: Domain = eqx.field(static=True)

    def transport(self, weights: Weights, atoms: PyTree) -> Solution:
        center = assemble(weights, atoms, self.domain)
        return over_pairs(center, self.members, self.cost, of=pair_solution, r=2)[0]

    def centred(self, atoms: PyTree, solution: Solution) -> PyTree:
        plan = jnp.moveaxis(self.shares[:, None, None] * solution.plan, 0, 1)
        return self.cost.centres(self.domain, atoms, self.mean[1], jax.lax.collapse(plan, 1, 3))


def _barycenter(
    batch: MixingMeasure,
    weights: Array | None,
    cost: Cost,
    key: PRNGKeyArray,
    init: MixingMeasure | None,
    k: int,
    starts: int,
    max_steps: int,
) -> tuple[MixingMeasure, Code]:
    members, shares, status = law_of(batch, weights)
    _, mean, members_status = pooled(members, shares)
    pair = pair_of(mean, mean if init is None else init)
    problem = _Problem(members, shares, (pair.weights[0], pair.atoms[0]), cost, pair.domain)
    fixed = frozen(problem)
    if init is None:
        seeds = jax.vmap(lambda key: _seed(fixed, key, k))(jax.random.split(key, starts))
    elif describe(pair.atoms[0]) != describe(pair.atoms[1]):
        raise ValueError(f"init must store its atoms as the members do: {describe(pair.atoms[0])}.")
    else:
        seeds = take(frozen((pair.weights[1], pair.atoms[1])), None)
    ends = jax.lax.map(lambda seed: _descend(fixed, seed[0], seed[1], max_steps), seeds)
    best = take(ends, ends.value.argmin())
    best_weights, atoms, solved = _with_derivatives(problem, _on_simplex(best.position), best.atoms)
    if init is None:
        order = canonical_order(assemble(best_weights, atoms, pair.domain))
        best_weights, atoms = take((best_weights, atoms), order)
    settled = unless(best.quiet >= PATIENCE, TransportStatus.UNSETTLED)
    finite = unless(jnp.isfinite(best.value), TransportStatus.OVERFLOW)
    status = first_trouble(status, members_status, pair.status, solved, finite, settled)
    domain = members.domain or (init and init.domain)
    return assemble(best_weights, atoms, domain), status


def _seed(problem: _Problem, key: PRNGKeyArray, k: int) -> tuple[Weights, PyTree]:
    """k-means++ on the mean measure, with the mass nearest to each atom."""
    mass, atoms = problem.mean

    def choose(nearest: Array, key: PRNGKeyArray) -> tuple[Array, tuple[Array, Array]]:
        reach = jnp.clip(jnp.log(nearest), -1e3, 1e3)
        index = jax.random.categorical(key, jnp.log(mass) + 2 * reach)
        distance = lengths(
            problem.cost.displacements(problem.domain, take(atoms, index[None]), atoms)
        )
        return jnp.minimum(nearest, distance[0]), (index, distance[0])

    _, (chosen, distances) = jax.lax.scan(
        choose, jnp.full_like(mass, jnp.inf), jax.random.split(key, k)
    )
    return jax.ops.segment_sum(mass, distances.argmin(0), k), take(atoms, chosen)


class _Heading(NamedTuple):
    """The step along the present line, the slope where it began, and the steps taken on it."""

    step: Weights
    slope: Weights
    space: Float[Array, "k k"]
    length: Int[Array, ""]

    def after(self, slope: Weights) -> "_Heading":
        """Go on while the cost falls. Then shrink space across the kink, and turn downhill."""
        growth = jnp.where(self.length >= 2, GROWTH, 1).astype(slope.dtype)
        onward = _Heading(growth * self.step, self.slope, growth * self.space, self.length + 1)
        # The first line has no kink behind it.
        across = _unit(matmul(slope - self.slope, self.space)) * self.slope.any()
        space = self.space - CONTRACTION * jnp.outer(matmul(self.space, across), across)
        space -= space.mean(0)  # Steps must keep the total mass.
        step = -matmul(space, _unit(matmul(slope, space)))
        turned = _Heading(step, slope, space, 0 * self.length)
        return select(matmul(slope, self.step) < 0, onward, turned)


class Search(NamedTuple):
    position: Weights  # It sums to one, but may be negative.
    atoms: PyTree
    value: Scalar
    heading: _Heading
    quiet: Int[Array, ""]
    steps: Int[Array, ""]

    @staticmethod
    def start(weights: Weights, atoms: PyTree) -> "Search":
        zero, none = jnp.zeros_like(weights), jnp.int32(0)
        heading = _Heading(zero, zero, jnp.diag(zero + FIRST_STEP), none)
        return Search(weights, atoms, zero[0], heading, none, none)

    def trial(self) -> Weights:
        """The weights at which to solve transport next."""
        return _on_simplex(self.position + self.heading.step)

    def after(self, value: Scalar, duals: Weights, atoms: PyTree, tolerance: float) -> "Search":
        """The search, given the trial's mean cost and duals, and the centres of its plans."""
        position = self.position + self.heading.step
        duals -= matmul(self.trial(), duals)
        steepest = jnp.where(position >= 0, abs(duals), 0).max()
        # Outside the simplex, a penalty as steep as the cost leads back.
        slope = jnp.where(position >= 0, duals, -steepest)
        slope -= slope.mean()
        change = abs(value - self.value) + abs(matmul(slope, self.heading.step))
        quiet = jnp.where(change > tolerance * (value + steepest), 0, self.quiet + 1)
        return Search(position, atoms, value, self.heading.after(slope), quiet, self.steps + 1)


def _on_simplex(position: Weights) -> Weights:
    weights = jnp.maximum(position, 0)
    return weights / weights.sum()


def _unit(vector: Weights) -> Weights:
    return vector / positive_or_one(lengths(vector))


def _descend(problem: _Problem, weights: Weights, atoms: PyTree, max_steps: int) -> Search:
    tolerance = eps(weights) ** 0.8
    # Seeds mix members, and centring moves a shared field as one, so it must start as one.
    atoms = problem.domain.map(lambda part, a: a.at[:].set(a[0]) if part.shared else a, atoms)

    def advance(last: Search) -> Search:
        solution = problem.transport(last.trial(), last.atoms)
        value = jnp.where(solution.converged.all(), matmul(problem.shares, solution.value), jnp.nan)
        duals = matmul(problem.shares, solution.duals[0])
        return last.after(value, duals, problem.centred(last.atoms, solution), tolerance)

    return jax.lax.while_loop(
        lambda search: (search.quiet < PATIENCE) & (search.steps < max_steps),
        advance,
        Search.start(weights, atoms),
    )


def _with_derivatives(
    problem: _Problem, weights: Weights, atoms: PyTree
) -> tuple[Weights, PyTree, Code]:
    """The optimum as a function of the members: its weights keep the empty moves empty."""
    negligible = eps(weights) ** 0.6
    weights = _on_simplex(jnp.where(weights > 4 * eps(weights) ** 0.8, weights, 0))

    def masses(weights: Weights) -> tuple[Array, Solution]:
        solution = problem.transport(weights, atoms)
        return solution.mass.ravel(), solution

    slopes, solution = jax.jacfwd(masses, has_aux=True)(weights)
    slopes, mass = frozen(slopes), solution.mass.ravel()
    empty = ((solution.mass < negligible) & (problem.shares[:, None] > 0)).ravel()
    binding = jnp.where(empty[:, None], slopes, 0)
    system = matmul(binding.T, binding) + 1 + jnp.diag(weights == 0)
    inverse = _lapack.in_pieces(
        lambda a: jnp.linalg.pinv(a, hermitian=True), system, cost=_lapack.ITERATIVE
    )
    shift = -matmul(inverse, matmul(mass - frozen(mass), binding))
    mass = (mass + matmul(slopes, shift)).reshape(solution.mass.shape)
    solution = eqx.tree_at(lambda s: s.mass, solution, mass)
    atoms = jax.lax.fori_loop(0, CENTRING_ROUNDS, lambda _, x: problem.centred(x, solution), atoms)
    return weights + shift, atoms, solution.status.max()
