"""Group-Sort-Fuse: penalise the gaps between neighbouring atoms until some of them close."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixot._arrays import matmul
from mixot._density import mix
from mixot._taylor import row_slopes, second_order
from mixot.data import Rows
from mixot.domains import Atom, Domain, Real
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.order._levels import Reduction
from mixot.order._task import Task, pick
from mixot.result import Fit

Penalty = Literal["scad", "mcp", "adaptive lasso"]

_STRENGTHS, _FIRST_STEPS, _MOST_STEPS = 40, 8, 60
_SCAD, _MCP = 3.7, 3.0
# Each weight counts this many more observations, which keeps it off zero.
_PSEUDO_COUNT = 3.0
# The log of the factor by which a scale may pass the first ones. It stops needles.
_SCALE_ROOM = 2.0
# Gaps are in standard errors of one row. Below the first they are closed.
_FUSED, _SETTLED, _LEAST_GAP = 0.01, 3e-4, 1e-4


class _State(NamedTuple):
    """The weights, the atoms as points, and what the last step saw."""

    weights: Float[Array, " k"]
    points: Float[Array, "k q"]
    chain: Int[Array, " k"]
    gaps: Float[Array, " k-1"]
    loss: Float[Array, ""]


class GroupSortFuse(Reduction):
    """Maximise log L + 3 Σ log p_j - n Σ pen_λ(|η_j|) for a rising λ, and choose by BIC.

    The η_j are the gaps along a chain of nearest neighbours, measured by the information in one
    row, so that units do not matter. Each order's measure is refitted without the penalty before
    it is scored, and an order above all on the path has an infinite criterion.

    Args:
        penalty: `"scad"`, `"mcp"` or `"adaptive lasso"`.
    """

    penalty: Penalty = eqx.field(static=True, default="scad")

    refits = True

    def __check_init__(self) -> None:
        if self.penalty not in get_args(Penalty):
            raise ValueError(f"penalty must be one of {get_args(Penalty)}, not {self.penalty!r}.")

    def validate(self, task: Task) -> None:
        if not task.method.is_likelihood or task.options.get("truncation") is not None:
            raise ValueError("GroupSortFuse penalises the plain likelihood: MLE(), untruncated.")

    def _pull(self, gaps: Array, strength: Array, first_gaps: Array) -> Array:
        """The slope of the penalty."""
        if self.penalty == "scad":
            return jnp.clip((_SCAD * strength - gaps) / (_SCAD - 1), 0, strength)
        if self.penalty == "mcp":
            return jnp.maximum(strength - gaps / _MCP, 0)
        # The r-th largest gap takes its weight from the r-th largest without a penalty.
        return strength**3 / jnp.sort(first_gaps)[jnp.argsort(jnp.argsort(gaps))] ** 2

    def overfit(self, task: Task, key: PRNGKeyArray) -> Fit:
        """A few steps from k-means. A search would find narrow atoms on chance clumps of rows."""
        return task.fit(task.max_k, key=key, starts=1, max_steps=_FIRST_STEPS)

    def reduce(self, task: Task, overfit: Fit) -> tuple[MixingMeasure, Float[Array, " max_k"]]:
        measure, k = overfit.measure, task.max_k
        if k == 1:
            return pick(measure, None), jnp.zeros(1, measure.weights.dtype)
        assert measure.domain is not None
        domain, slots = measure.domain, jnp.arange(k)
        present = jnp.where(measure.weights > 0, slots, jnp.argmax(measure.weights))
        points = jax.vmap(lambda atom: _point(domain, atom))(pick(measure.atoms, present))
        fusion = _Fusion(overfit.mixture.kernel, task.rows, task.n, points, domain)
        weights = measure.weights + 1e-3
        start = _State(weights / weights.sum(), points, slots, weights[1:], weights[0])
        start = fusion.step(start, lambda gaps: 0 * gaps)
        first_gaps = jnp.maximum(start.gaps, _FUSED)

        def settle(state: _State, strength: Array) -> tuple[_State, _State]:
            def step(loop: tuple[_State, Array, int]) -> tuple[_State, Array, int]:
                state = fusion.step(loop[0], lambda gaps: self._pull(gaps, strength, first_gaps))
                change = abs(jnp.sort(state.gaps) - jnp.sort(loop[0].gaps)).max()
                return state, change, loop[2] + 1

            loop = state, jnp.full_like(strength, jnp.inf), 0
            state = jax.lax.while_loop(
                lambda s: (s[1] > _SETTLED) & (s[2] < _MOST_STEPS), step, loop
            )[0]
            return state, state

        ends = 0.3 * jax.lax.rsqrt(task.n), 2 * first_gaps.sum() + 1
        strengths = jnp.geomspace(*ends, _STRENGTHS, dtype=weights.dtype)
        states = jax.lax.scan(settle, start, strengths)[1]
        orders = 1 + (states.gaps > _FUSED).sum(1)
        exact, above = orders == task.orders[:, None], orders > task.orders[:, None]
        fittest = jnp.where(exact, jnp.nan_to_num(states.loss, nan=jnp.inf), jnp.inf).argmin(1)
        # Where several gaps close between two strengths, the shorter are taken to close first.
        best = jnp.where(exact.any(1), fittest, (above * jnp.arange(_STRENGTHS)).argmax(1))
        reached = (exact | above).any(1)
        levels = jax.vmap(fusion.distinct)(pick(states, best), task.orders)
        return levels, jnp.where(reached, strengths[best], jnp.nan)


def _is_released(part: Real) -> bool:
    """Scales move by their logarithms, and probabilities that add up by their logits."""
    return bool(np.any(part.is_scale)) or bool(part.simplices)


def _point(domain: Domain, atom: Atom) -> Float[Array, " q"]:
    def of_part(part: Real, value: Array) -> Array:
        return part.release(part.encode(value)) if _is_released(part) else part.encode(value)

    return jnp.concatenate(domain.split(domain.map(of_part, atom)))


class _Fusion(eqx.Module):
    """EM steps, whose M-step takes both the likelihood and the penalty to be quadratic."""

    kernel: Kernel
    rows: Rows
    n: Float[Array, ""]
    first_points: Float[Array, "k q"]
    domain: Domain = eqx.field(static=True)

    def atom(self, point: Float[Array, " q"]) -> Atom:
        return self.domain.map(
            lambda part, a: part.decode(part.confine(a) if _is_released(part) else a),
            self.domain.sections(point),
        )

    def _expectations(self, state: _State) -> tuple[Array, ...]:
        """The loss, and each atom's mass and the slope and curvature of its log-likelihood."""

        def on_block(block: Rows) -> tuple[Array, ...]:
            def logs(point: Array) -> Array:
                atom = pick(self.atom(point), None)
                return self.kernel.log_densities(atom, block.x, block.known)[0]

            def derivatives(point: Array, shares: Array) -> tuple[Array, Array, Array]:
                _, slope, bend = second_order(lambda point: matmul(logs(point), shares), point)
                scores = jnp.where(shares > 0, row_slopes(logs, point)[1], 0)
                return slope, -jnp.diag(bend), matmul(scores**2, shares)

            log_density, ratios = mix(state.weights, jax.vmap(logs)(state.points))
            shares = state.weights[:, None] * ratios * block.weights
            sums = jax.vmap(derivatives)(state.points, shares)
            return -matmul(log_density, block.weights), shares.sum(1), *sums

        width = self.rows.width(state.points.size)
        loss, mass, slope, bend, outer = self.rows.sum_over_blocks(on_block, width)
        return loss, mass, slope, jnp.maximum(bend, outer / 2) + 1e-30

    def step(self, state: _State, pull: Callable[[Array], Array]) -> _State:
        points, (k, q) = state.points, state.points.shape
        loss, mass, slope, curvature = self._expectations(state)
        information = curvature / (mass[:, None] + 1e-30)
        shared = self.domain.marked("shared")
        metric = 2 / (1 / information + 1 / information[:, None])
        offsets = self._offsets(points)
        distances = jnp.sqrt((metric * offsets**2).sum(-1))
        chain = _chain(distances)
        links = chain[:-1], chain[1:]
        gaps = distances[links]
        # The penalty lies under the parabola that touches it at the present gap.
        springs = (pull(gaps) / jnp.maximum(gaps, _LEAST_GAP))[:, None] * metric[links]
        # An atom with next to no rows may move only as freely as its pseudo-counts allow.
        stiffness = information * (mass[:, None] + _PSEUDO_COUNT / self.n) * (1 if q == 1 else 1.5)
        moves = _relax(stiffness[chain], slope[chain], springs, offsets[links])
        moves = jnp.where(shared, slope.sum(0) / stiffness.sum(0), moves[jnp.argsort(chain)])
        moved = jnp.clip(points + jnp.nan_to_num(moves), *self._room(points))
        weights = (self.n * mass + _PSEUDO_COUNT) / (self.n + k * _PSEUDO_COUNT)
        return _State(weights, moved, chain, gaps, loss)

    def _room(self, points: Array) -> tuple[Array, Array]:
        """How far a step may go: most of the way to a bound, and a scale not far past the first."""
        parts, first = self.domain.parts, self.first_points
        ends = [
            np.broadcast_to((-np.inf, np.inf) if _is_released(p) else p.limits(first), (p.size, 2))
            for p in parts
        ]
        lower, upper = (points + 0.9 * (end - points) for end in np.concatenate(ends).T)
        scale = self.domain.marked("is_scale")
        lower = jnp.where(scale, jnp.maximum(points - 1, first.min(0) - _SCALE_ROOM), lower)
        upper = jnp.where(scale, jnp.minimum(points + 1, first.max(0) + _SCALE_ROOM), upper)
        return lower.astype(points.dtype), upper.astype(points.dtype)

    def _offsets(self, points: Array) -> Float[Array, "k k q"]:
        """From each point to each other, the short way round for angles."""
        offsets = points - points[:, None]
        period = jnp.concatenate([jnp.full(p.size, p.period or 0) for p in self.domain.parts])
        period = period.astype(points.dtype)
        return offsets - jnp.where(period > 0, period * jnp.round(offsets / period), 0)

    def distinct(self, state: _State, order: Array) -> MixingMeasure:
        """The measure with all but its `order` - 1 widest gaps closed, in the first slots."""
        rank = jnp.argsort(jnp.argsort(-state.gaps))
        group = jnp.cumsum(jnp.append(0, rank < order - 1))
        weights = jax.ops.segment_sum(state.weights[state.chain], group, len(group))
        members = group == jnp.arange(len(group))[:, None]
        heaviest = state.chain[jnp.argmax(members * state.weights[state.chain], axis=1)]
        return assemble(weights, jax.vmap(self.atom)(state.points[heaviest]), self.domain)


def _chain(distances: Float[Array, "k k"]) -> Int[Array, " k"]:
    """From one end of the farthest pair, always on to the nearest atom not yet visited."""

    def visit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        here, seen = state[0], state[1].at[state[0]].set(True)
        return (jnp.argmin(jnp.where(seen, jnp.inf, distances[here])), seen), here

    start = jnp.argmax(distances.max(1)), jnp.zeros(len(distances), bool)
    return jax.lax.scan(visit, start, length=len(distances))[1]


def _relax(
    stiffness: Float[Array, "k q"],
    force: Float[Array, "k q"],
    springs: Float[Array, "k-1 q"],
    stretch: Float[Array, "k-1 q"],
) -> Float[Array, "k q"]:
    """The moves u that minimise Σ (stiffness u² / 2 - force u) + Σ springs (stretch + Δu)² / 2.

    Eliminating along the chain puts the springs in series, where nothing cancels however stiff
    they are.
    """

    def forward(left: tuple[Array, Array], link: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (held, pushed), (own, push, spring, gap) = left, link
        share = spring / (spring + held)
        return (own + share * held, push + share * (pushed - held * gap)), (share, pushed / held)

    def backward(right: Array, link: tuple[Array, ...]) -> tuple[Array, Array]:
        share, alone, gap = link
        move = share * (right + gap) + (1 - share) * alone
        return move, move

    links = stiffness[1:], force[1:], springs, stretch
    (held, pushed), eliminated = jax.lax.scan(forward, (stiffness[0], force[0]), links)
    moves = jax.lax.scan(backward, pushed / held, (*eliminated, stretch), reverse=True)[1]
    return jnp.concatenate([moves, (pushed / held)[None]])
