"""The hierarchical integral probability metric between laws of measures.

The search is Frank and Wolfe's. Near a test function f, the objective is ∫ f dμ for a signed
combination μ of the members, and the best 1-Lipschitz f for that is a Kantorovich potential.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import cast, frozen
from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_count
from mixot.transport._batches import Measures, as_laws, in_chunks, law_of, pooled
from mixot.transport._costs import Cost
from mixot.transport._exact import solve_one
from mixot.transport._ground import Scalar, largest, lengths, take
from mixot.transport._line import quantile_plan
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, common_dtype, pair_of
from mixot.transport._status import Code, TransportStatus, first_trouble, run, unless
from mixot.transport._wasserstein import on_the_line

# Off the line, each step solves transport among all the members' atoms.
MAX_ATOMS = 4096
# Whole steps climb quickly to a corner of the constraints. Shorter ones then follow the ridges.
STEP_SIZES = np.r_[np.ones(8), 2 / np.arange(4, 28)]

Values = Float[Array, " atoms"]


def hierarchical_ipm(
    G: Measures,
    H: Measures,
    *,
    key: PRNGKeyArray,
    weights: tuple[Any, Any] = (None, None),
    cost: CostLike = None,
    starts: int = 16,
) -> Scalar:
    """d_Lip: the largest W_1 between the laws of ∫ f dG_s and ∫ f dH_t, over 1-Lipschitz f.

    The problem is not concave, so the result is a lower bound. It is never below W_1 between the
    two mean measures, nor above `nested_wasserstein`, whose arguments it shares.

    Args:
        key: Draws all starts but the first, which is the potential between the mean measures.
        cost: The ground distance, which must be a finite metric.
        starts: How many searches to run.
    """
    G, H, weights = as_laws(G, H, weights)
    return run(_ipm, G, H, weights, as_cost(cost, G, H), key, starts=as_count(starts, "starts"))


def _ipm(
    G: MixingMeasure,
    H: MixingMeasure,
    weights: tuple[Array, Array],
    cost: Cost,
    key: PRNGKeyArray,
    starts: int,
) -> tuple[Scalar, Code]:
    G, H = cast((G, H), common_dtype(G, H))
    (G, a, first), (H, b, second) = map(law_of, (G, H), weights)
    (p, mean_G, third), (q, mean_H, fourth) = pooled(G, a), pooled(H, b)
    means = pair_of(mean_G, mean_H)
    potential, size = _potential_of(means, cost)

    def objective(f: Values) -> tuple[Scalar, tuple[Array, Array]]:
        """W_1 between the members' integrals, and its slope in each of them."""
        ours = jnp.sum(p * f[: p.size].reshape(p.shape), 1)
        theirs = jnp.sum(q * f[p.size :].reshape(q.shape), 1)
        plan = quantile_plan((a, b), ours, theirs, means.precision)
        gaps = ours[plan.rows] - theirs[plan.columns]
        pull = plan.mass * jnp.sign(gaps)
        slopes = (
            jax.ops.segment_sum(pull, plan.rows, len(a)),
            jax.ops.segment_sum(-pull, plan.columns, len(b)),
        )
        return jnp.sum(pull * gaps), frozen(slopes)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def climb(state: tuple[Values, tuple[Array, Array]], step: Array) -> tuple[Any, Scalar]:
        f, (ours, theirs) = state
        signed = jnp.concatenate([(ours[:, None] * p).ravel(), (theirs[:, None] * q).ravel()])
        f += step * (potential(frozen(signed)) - f)
        value, slopes = objective(f)
        return (f, slopes), value

    def search(start: Array) -> Scalar:
        shares, dtype = frozen(jnp.concatenate([a, b])), means.weights[0].dtype
        noise = jax.random.normal(jax.random.fold_in(key, start), shares.shape, np.float32)
        # Cubes let a few members set the direction, where sums of many would average out.
        random = shares * (noise**3 - jnp.sum(shares * noise**3) / 2)
        slopes = jnp.where(start == 0, shares.at[len(a) :].multiply(-1), random).astype(dtype)
        state = jnp.zeros(p.size + q.size, dtype), (slopes[: len(a)], slopes[len(a) :])
        return largest(jax.lax.scan(climb, state, STEP_SIZES.astype(dtype))[1])

    best = largest(in_chunks(search, starts, size))
    solved = unless(jnp.isfinite(best), TransportStatus.INVALID_COST)
    return best, first_trouble(first, second, third, fourth, means.status, solved)


def _potential_of(means: Pair, cost: Cost) -> tuple[Callable[[Values], Values], int]:
    """The map from a signed measure on all atoms to its best f, and the memory that it needs."""
    domain, count = means.domain, sum(map(len, means.weights))
    if on_the_line(means, cost):
        atoms = jax.tree.map(lambda *sides: jnp.concatenate(sides), *means.atoms)
        order = jnp.argsort(frozen(jnp.concatenate(means.coordinates())[:, 0]))
        neighbours = take(atoms, order[1:]), take(atoms, order[:-1])
        gaps = jax.vmap(lambda x, y: cost.displacement(domain, x, y)[0])(*neighbours)

        def by_slopes(signed: Values) -> Values:
            sums = jnp.stack([signed, abs(signed)])[:, order]
            below, above = jnp.cumsum(sums, 1)[:, :-1], jax.lax.cumsum(sums, 1, reverse=True)[:, 1:]
            # Sum the lighter side, or rounding could hide a light atom in the tail.
            rises = jnp.sign(jnp.where(below[1] < above[1], -below[0], above[0])) * gaps
            return jnp.zeros_like(signed).at[order[1:]].set(jnp.cumsum(rises))

        return by_slopes, count

    if count > MAX_ATOMS:
        raise ValueError(
            f"Off the line, hierarchical_ipm takes at most {MAX_ATOMS} atoms in all, not {count}. "
            "Thin the members, or use nested_wasserstein."
        )
    ground = jnp.block(
        [[lengths(cost.displacements(domain, x, y)) for y in means.atoms] for x in means.atoms]
    )

    def by_duals(signed: Values) -> Values:
        sides = jnp.maximum(jnp.stack([signed, -signed]), 0)
        sides = jnp.where(sides.sum(1).min() > 0, sides, 1)
        surplus, deficit = sides / sides.sum(1, keepdims=True)
        solution = solve_one(surplus, deficit, ground)
        return jnp.where(solution.converged, solution.duals[0], jnp.nan)

    return by_duals, count**2
