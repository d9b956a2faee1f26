"""Starting points, each proposed as a share of every row for every atom.

Shares suit any kernel: its `start` turns them into atoms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot import _lapack
from mixot._arrays import even_levels, matmul, safe_divide, total, weighted_quantile_rows
from mixot._density import mix
from mixot._spread import weighted_moments
from mixot.domains import Atom
from mixot.solver.layout import Parameters
from mixot.solver.problem import Problem

Shares = Float[Array, "k n"]
Positions = Float[Array, "d n"]

_SEED_TRIALS = 6
_BALLS = 12
_BALL_MARKS = 12


class Draws(NamedTuple):
    """The uniform numbers that one proposal uses."""

    seeds: Float[Array, "k trials"]
    choices: Float[Array, " 4"]
    balls: Float[Array, " balls"]
    marks: Float[Array, "balls marks"]

    @staticmethod
    def size(k: int) -> int:
        return k * _SEED_TRIALS + 4 + _BALLS * (1 + _BALL_MARKS)

    @staticmethod
    def split(uniform: Float[Array, " size"], k: int) -> "Draws":
        seeds, rest = uniform[: k * _SEED_TRIALS], uniform[k * _SEED_TRIALS :]
        marks = rest[4 + _BALLS :].reshape(_BALLS, -1)
        return Draws(seeds.reshape(k, -1), rest[:4], rest[4 : 4 + _BALLS], marks)


def positions(problem: Problem, whiten: Bool[Array, ""] | None = None) -> Positions:
    """The rows in the ruler's units, or uncorrelated if `whiten`.

    Whitening shows the groups that a strong common factor, such as size, would hide.
    """
    points = problem.positions
    if whiten is None or len(points) == 1:
        return points
    _, (covariance,) = weighted_moments(points, problem.rows.weights[None])
    factor = _lapack.cholesky(covariance + 1e-3 * jnp.diag(jnp.diag(covariance) + 1e-9))
    return jnp.where(whiten, _lapack.solve_lower(factor, points), points)


def _distances(points: Positions, index: Array) -> Float[Array, "m n"]:
    """Squared distances from some rows to all."""
    return total((points[:, index, None] - points[:, None]) ** 2, short=32)


def seeded(
    problem: Problem, points: Positions, draws: Draws, careful: Bool[Array, ""] | bool
) -> Shares:
    """Each row to its nearest seed: greedy k-means++ if `careful`, else random rows.

    For a robust method a seed gains by the share of each distance that it removes, which far
    rows cannot dominate, and rows count less the further they lie from their seed.
    """
    weights, layout = problem.kernel.explicable(problem.rows), problem.space.layout
    robust = problem.expects_outliers

    def add(nearest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        levels, live = inputs
        first = jnp.isinf(nearest[0])
        odds = jnp.where(first | robust | ~jnp.asarray(careful), nearest > 0, nearest)
        trials = _distances(points, weighted_quantile_rows(weights * odds, levels))
        left = jnp.minimum(trials, nearest)
        if robust:
            left = jnp.where(first, jnp.log(left + 1e-30), safe_divide(left, nearest))
        choice = jnp.argmin(matmul(left, weights)) * (careful & (robust | ~first))
        distances = jnp.where(live, trials[choice], jnp.inf)
        return jnp.minimum(nearest, distances), distances

    start = jnp.full_like(weights, jnp.inf)
    nearest, distances = jax.lax.scan(add, start, (draws.seeds, problem.space.live))
    shares = (distances == nearest).astype(weights.dtype)
    shares /= total(shares)
    if robust:
        apart = weights * (nearest > 0)
        typical = jnp.exp(safe_divide(matmul(apart, jnp.log(nearest + 1e-30)), apart.sum()))
        shares /= (1 + nearest / (30 * typical)) ** 2
    if layout.background:
        shares = 0.9 * shares * (weights > 0)
        shares = shares.at[-1].set(1 - total(shares))
    return shares


def relocated(
    problem: Problem,
    points: Positions,
    optimum: Parameters,
    flaws: Array,
    draws: Draws,
    split: Array,
) -> Shares:
    """Take away an atom that the others can spare, and use it elsewhere.

    It takes half of another atom's rows if `split`, and otherwise the ball of rows that the
    mixture explains worst.
    """
    rows, measure = problem.rows, problem.space.layout.measure(optimum)
    weights, k = measure.weights, measure.k
    logs = problem.kernel.log_densities(measure.atoms, rows.x, rows.known)
    log_density, ratios = mix(weights, logs)
    kept = jnp.log(jnp.clip(1 - weights[:, None] * ratios, 1e-6, 1))
    cost = jnp.log1p(-jnp.minimum(weights, 0.999)) - matmul(kept, rows.weights)
    cost = jnp.where(flaws > 0, 0, jnp.maximum(cost, 0))
    odds = problem.space.live * jax.lax.rsqrt(cost + 0.1 / problem.count)
    spare = jnp.arange(k) == weighted_quantile_rows(odds, draws.choices[:1])[0]

    others = jnp.where(spare, 0, weights + 1e-6 * (problem.space.upper[:k] > 0))
    shares = others[:, None] * mix(others, logs)[1]
    donor = weighted_quantile_rows(jnp.sqrt(others) * problem.space.live, draws.choices[1:2])[0]
    own = rows.weights * shares[donor]
    ends = _distances(points, weighted_quantile_rows(own, draws.choices[2:]))
    side = ends[0] - ends[1]
    half = shares[donor] * (side * own.sum() < matmul(own, side))
    taken = jnp.where(split, half, _worst_ball(problem, points, log_density, draws))
    giving = jnp.where(split, (jnp.arange(k) == donor)[:, None] * half, shares * taken)
    return jnp.where(spare[:, None], taken, shares - giving)


def _worst_ball(
    problem: Problem, points: Positions, log_density: Array, draws: Draws
) -> Float[Array, " n"]:
    """Of some random balls of rows, the one whose own atom adds most to the likelihood."""
    rows = problem.rows
    # Half of the centres favour rows that the mixture finds unlikely.
    surprise = log_density.max() - log_density
    odds = problem.kernel.explicable(rows) * (
        1 + safe_divide(surprise, matmul(rows.weights, surprise))
    )
    distances = _distances(points, weighted_quantile_rows(odds, draws.balls))
    # The nearest of m random rows encloses about 1 / (m + 1) of the weight, in any dimension.
    marks = weighted_quantile_rows(rows.weights, draws.marks.ravel()).reshape(draws.marks.shape)
    radii = jnp.take_along_axis(distances, marks, 1)
    used = jnp.arange(_BALL_MARKS) < jnp.arange(_BALLS)[:, None] + 2
    inside = distances <= jnp.where(used & (radii > 0), radii, jnp.inf).min(1, keepdims=True)
    inside = inside.astype(distances.dtype)

    mass, atoms = _fit_shares(problem, inside)
    logs = problem.kernel.log_densities(atoms, rows.x, rows.known)
    excess = jnp.minimum(logs - log_density, 3 if problem.expects_outliers else 25)
    share = mass[:, None] / 3
    gain = matmul(jnp.log1p(share * (jnp.exp(excess) - 1)), rows.weights)
    enough = (
        matmul(
            inside, problem.tallies(rows) * (1 if rows.grouping is None else rows.grouping.sizes)
        )
        > rows.covariates + min(rows.columns, 3 if problem.kernel.discrete else rows.columns) + 1.5
    )
    return 0.8 * inside[jnp.argmax(jnp.where(enough & jnp.isfinite(gain), gain, -jnp.inf))]


def _fit_shares(problem: Problem, shares: Shares) -> tuple[Array, Atom]:
    """The mass of each set of rows, and an atom with its moments."""
    # An empty set gets an atom that fits all the data.
    mass = matmul(shares, problem.rows.weights)
    weights = problem.rows.weights * jnp.where(mass[:, None] > 0, shares / mass[:, None], 1)
    return mass, problem.kernel.start(problem.rows, weights, mass * problem.count)


def swapped(problem: Problem, optimum: Parameters, draws: Draws) -> Parameters:
    """Two atoms change places, which matters where each place has constraints of its own."""
    space, index = problem.space, jnp.arange(problem.space.k)
    live = space.live.astype(optimum.dtype)
    first = weighted_quantile_rows(live, draws.choices[:1])[0]
    second = weighted_quantile_rows(live * (index != first) + 1e-6 * live, draws.choices[1:2])[0]
    order = jnp.where(index == first, second, jnp.where(index == second, first, index))
    measure = jax.tree.map(lambda leaf: leaf[order], space.layout.measure(optimum))
    return space.nearest(measure.weights + 1e-3 / problem.count, measure.atoms)


def from_shares(problem: Problem, shares: Shares) -> Parameters:
    mass, atoms = _fit_shares(problem, shares)
    return problem.space.nearest(mass + 1e-3 / problem.count, atoms)


def revived(problem: Problem, start: Parameters, empty: Bool[Array, " k"]) -> Parameters:
    """A warm start whose empty atoms, unless rows already want them, move to where some do."""
    problem = problem.in_single_atoms()
    space, rows, k = problem.space, problem.rows, problem.space.k
    measure = space.layout.measure(start)
    levels = even_levels(Draws.size(k), start.dtype) * Draws.size(k) % 1
    shares = seeded(problem, positions(problem), Draws.split(levels, k), True)
    _, fresh = _fit_shares(problem, shares)
    atoms = jax.tree.map(lambda *both: jnp.concatenate(both), measure.atoms, fresh)
    weights = jnp.where(empty, 0, measure.weights)
    logs = problem.kernel.log_densities(atoms, rows.x, rows.known)
    # The derivative of the log-likelihood in the weight of each atom, old or fresh.
    wanted = matmul(mix(jnp.pad(weights, (0, k)), logs)[1], rows.weights)
    moves = empty & ~(wanted[:k] > 1)
    ranking = jnp.argsort(jnp.where(space.live, -wanted[k:], jnp.inf))
    chosen = jnp.where(moves, k + ranking[jnp.cumsum(moves) - 1], jnp.arange(k))
    atoms = jax.tree.map(lambda leaf: leaf[chosen], atoms)
    return space.nearest(jnp.where(empty, 0.2 / k, measure.weights), atoms)
