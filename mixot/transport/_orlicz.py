"""The Orlicz-Wasserstein distance, which weighs far mass more than any power does."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import eps, frozen, safe_divide
from mixot.measure import MixingMeasure
from mixot.status import require
from mixot.transport._costs import Cost
from mixot.transport._exact import Basis, least_cost, optimal_basis, status_of
from mixot.transport._ground import Scalar, lengths, longest, positive_or_one
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._pairs import Pair, common_dtype, compare
from mixot.transport._status import Code, first_trouble
from mixot.transport._traced import TracedFunction
from mixot.transport._wasserstein import finite_ground, line_moves, on_the_line, or_infinite

# λ is sought within this factor of the longest move.
_REACH = 2.0**60


def orlicz_wasserstein(
    G: MixingMeasure,
    H: MixingMeasure,
    phi: Callable[[Array], Array] = jnp.expm1,
    *,
    cost: CostLike = None,
) -> Float[Array, "*batch"]:
    """The least λ at which some coupling P has Σ P_ij Φ(ρ_ij / λ) ≤ 1.

    Args:
        phi: Φ, a convex, increasing function of one number, with Φ(0) = 0. By default eᵗ − 1.
        cost: The ground metric ρ, as for `wasserstein`.
    """
    cost = as_cost(cost, G, H)
    if not callable(phi):
        raise TypeError(f"phi must be a function of one number, not {phi!r}.")
    dtype = common_dtype(G, H)
    at_zero, at_one, at_two = (phi(jnp.asarray(t, dtype)) for t in range(3))
    require(
        (at_zero == 0) & (at_one >= 0) & (at_two >= 1.999 * at_one),
        "phi must be convex and increasing, with phi(0) = 0.",
    )
    traced = TracedFunction(lambda t: jnp.asarray(phi(t), dtype), jax.ShapeDtypeStruct((), dtype))
    return compare(_orlicz, G, H, cost, traced)


def _orlicz(pair: Pair, cost: Cost, phi: TracedFunction) -> tuple[Scalar, Code]:
    if on_the_line(pair, cost):
        plan, displacement = line_moves(pair, cost)
        length = lengths(displacement)
        norm = _norm(*frozen((phi, plan.mass, length)))
        norm = _implicit(lambda scale: jnp.sum(plan.mass * _paid(phi, length, scale)), norm)
        return norm, pair.status
    displacement = cost.displacements(pair.domain, *pair.atoms)
    ground, infinite, status = finite_ground(pair.weights, displacement)
    norm, basis = _best_basis(pair, frozen(phi), ground)
    length = lengths(displacement)
    norm = _implicit(lambda scale: least_cost(pair.weights, _paid(phi, length, scale), basis), norm)
    return or_infinite(norm, basis, infinite), first_trouble(status, status_of(basis))


def _paid(phi: TracedFunction, length: Float[Array, "*rest"], scale: Scalar) -> Array:
    """Φ(length / scale), capped where it would overflow, which is only on empty moves."""
    cap = float(jnp.finfo(length.dtype).max) ** 0.8
    within = frozen(jnp.vectorize(phi)(frozen(length / scale))) < cap
    return jnp.where(within, jnp.vectorize(phi)(jnp.where(within, length, 0) / scale), cap)


def _norm(phi: TracedFunction, mass: Float[Array, " n"], length: Float[Array, " n"]) -> Scalar:
    """The λ of one plan, by bisection on a logarithmic scale."""
    top = longest(mass, length)
    relative = jnp.where(mass > 0, length / positive_or_one(top), 0)

    def halve(_, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0] * ends[1])
        enough = jnp.sum(mass * jax.vmap(phi)(relative / middle)) <= 1
        return jnp.where(enough, ends[0], middle), jnp.where(enough, middle, ends[1])

    ends = jnp.full_like(top, 1 / _REACH), jnp.full_like(top, _REACH)
    return top * jax.lax.fori_loop(0, jnp.finfo(top.dtype).bits, halve, ends)[1]


def _best_basis(
    pair: Pair, phi: TracedFunction, ground: Float[Array, "n m"]
) -> tuple[Scalar, Basis]:
    """Solve at the last plan's λ until it stops falling, which takes a few solves, not fifty."""

    def solve(scale: Scalar) -> Basis:
        return optimal_basis(frozen(pair.weights), _paid(phi, ground, scale), 1, pair.precision)

    def improve(state: tuple[Scalar, Basis, Array]) -> tuple[Scalar, Basis, Array]:
        last = state[0]
        basis = solve(jnp.where(last < jnp.inf, last, positive_or_one(ground.max())))
        norm = _norm(phi, basis.flow, ground.ravel()[basis.cells])
        return norm, basis, (norm > 0) & (norm < last * (1 - 16 * eps(ground)))

    infinite = jnp.asarray(jnp.inf, ground.dtype)
    unsolved = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, infinite))
    return jax.lax.while_loop(
        lambda state: state[2], improve, (infinite, unsolved, jnp.array(True))
    )[:2]


def _implicit(total: Callable[[Scalar], Scalar], norm: Scalar) -> Scalar:
    """`norm`, with the derivatives that keep `total` at one."""
    return norm * jax.lax.custom_root(
        lambda factor: total(factor * positive_or_one(norm)) - 1,
        jnp.ones_like(norm),
        lambda _, factor: factor,
        lambda linear, y: y * safe_divide(jnp.ones_like(y), linear(jnp.ones_like(y))),
    )
