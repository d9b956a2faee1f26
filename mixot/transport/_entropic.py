"""Entropic transport at ε = 1: ott's Sinkhorn iterations, finished by damped Newton steps.

Sinkhorn alone crawls when atoms are far apart beside ε, as a mixing measure's usually are. The
Newton steps, and the derivatives, work with each atom's marginal relative to its own weight, so
light and empty atoms are as accurate as heavy ones.
"""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixot import _lapack
from mixot._arrays import eps, matmul, select
from mixot.transport._mass import live_cells

# ε falls from the largest cost to its target by this factor a stage.
ANNEALING = 2
ITERATIONS_PER_STAGE = 5

Rows = Float[Array, " n"]
Columns = Float[Array, " m"]
Cells = Float[Array, "n m"]


class _Duals(NamedTuple):
    f: Rows
    g: Columns
    # f + g − cost, kept apart because it is small where its terms are large.
    log_ratio: Cells

    def shifted(self, df: Rows, dg: Columns) -> "_Duals":
        return _Duals(self.f + df, self.g + dg, self.log_ratio + df[:, None] + dg[None])

    @property
    def ratio(self) -> Cells:
        """The plan over a ⊗ b. Only a pair of empty atoms can reach the cap."""
        return jnp.exp(jnp.minimum(self.log_ratio, 0.9 * jnp.log(jnp.finfo(self.f.dtype).max)))


class Entropic(NamedTuple):
    value: Float[Array, ""]
    plan: Cells
    duals: tuple[Rows, Columns]
    converged: Bool[Array, ""]


def entropic_optimum(a: Rows, b: Columns, cost: Cells, max_steps: int) -> Entropic:
    """min <P, cost> + KL(P | a ⊗ b)."""
    if len(b) > len(a):  # Newton's system has a row for each column.
        mirrored = entropic_optimum(b, a, cost.T, max_steps)
        return mirrored._replace(plan=mirrored.plan.T, duals=mirrored.duals[::-1])
    fixed = jax.lax.stop_gradient((a, b, cost))
    duals, converged = _newton(*fixed, _sinkhorn(*fixed), max_steps)
    moving = _optimal(a, b, cost, duals)
    plan = a[:, None] * moving.ratio * b[None]
    return Entropic(_value(a, b, cost, duals), plan, (moving.f, moving.g), converged)


def _sinkhorn(a: Rows, b: Columns, cost: Cells) -> Columns:
    """A rough dual for the columns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*JAXopt is no longer maintained")
        from ott.geometry.geometry import Geometry
        from ott.problems.linear.linear_problem import LinearProblem
        from ott.solvers.linear.sinkhorn import Sinkhorn

    cost = jnp.where(live_cells((a, b)), cost, 0)
    first = jnp.maximum(cost.max(), 1)
    count = ITERATIONS_PER_STAGE
    solver = Sinkhorn(min_iterations=count, inner_iterations=count, max_iterations=count)

    # ott's own schedule cannot start from a traced ε.
    def stage(state: tuple[Array, tuple[Rows, Columns]]) -> tuple[Array, tuple[Rows, Columns]]:
        epsilon = jnp.maximum(state[0] / ANNEALING, 1)
        geometry = Geometry(cost, epsilon=epsilon)  # pyright: ignore[reportArgumentType]
        output = solver(LinearProblem(geometry, a, b), init=state[1])
        return epsilon, (output.f, output.g)

    start = first, (first * jnp.log(a), first * jnp.log(b))
    _, (_, scaling) = jax.lax.while_loop(lambda s: (s[0] > 1) & (s[0] < jnp.inf), stage, start)
    # ott's potentials include the logarithms of the weights.
    g = jnp.where(b > 0, scaling - jnp.log(b), 0)
    return g - jnp.sum(b * g)


def _log_mean_exp(values: Cells, weights: Columns) -> Rows:
    """log Σ_j weights_j exp(values_ij), to relative precision near zero too."""
    values = jnp.where(weights[None] > 0, values, -jnp.inf)
    peak = values.max(1, keepdims=True)
    excess = jnp.sum(weights[None] * jnp.expm1(values - peak), 1)
    mean = jnp.sum(weights[None] * jnp.exp(values - peak), 1)
    return peak[:, 0] + jnp.where(mean > 0.5, jnp.log1p(excess), jnp.log(mean))


def _balance_rows(duals: _Duals, b: Columns) -> _Duals:
    return duals.shifted(-_log_mean_exp(duals.log_ratio, b), jnp.zeros_like(b))


def _sweep(duals: _Duals, a: Rows, b: Columns) -> _Duals:
    balanced = duals.shifted(jnp.zeros_like(a), -_log_mean_exp(duals.log_ratio.T, a))
    return _balance_rows(balanced, b)


def _column_change(
    ratio: Cells, a: Rows, b: Columns, wanted: Columns, damping: Array | float
) -> Columns:
    """The change of g that moves the columns' relative marginals by `wanted`, rows kept right."""
    coupling = matmul((a[:, None] * ratio).T, ratio * b[None])
    # The term in b pins the constant that f and g can trade.
    system = jnp.diag(coupling.sum(1) + damping) - coupling + b[None]
    return _lapack.solve(system, wanted)


def _newton(
    a: Rows, b: Columns, cost: Cells, g: Columns, max_steps: int
) -> tuple[_Duals, Bool[Array, ""]]:
    precision = eps(cost)
    # The logarithms of light weights are large, and their rounding is a floor on the marginals.
    tolerance = max(precision**0.75, 256 * precision)

    def shortfall(duals: _Duals) -> Columns:
        return jnp.where(b > 0, -jnp.expm1(_log_mean_exp(duals.log_ratio.T, a)), 0)

    def unconverged(wanted: Columns) -> Bool[Array, ""]:
        return ~(abs(wanted).max() <= tolerance)

    def step(state: tuple[_Duals, Columns, Array, Array]) -> tuple[_Duals, Columns, Array, Array]:
        duals, wanted, damping, steps = state
        error = abs(wanted).max()
        dg = _column_change(duals.ratio, a, b, wanted, jnp.maximum(damping * error, 8 * precision))
        df = -_log_mean_exp(duals.log_ratio + dg[None], b)
        gain, noise = jnp.sum(a * df) + jnp.sum(b * dg), 4 * precision * (1 + jnp.sum(b * abs(dg)))
        duals = _sweep(select(gain >= -noise, duals.shifted(df, dg), duals), a, b)
        worst, before, wanted = abs(wanted).argmax(), wanted, shortfall(duals)
        bounced = (wanted[worst] * before[worst] < 0) & (abs(wanted[worst]) > 0.1 * error)
        # The objective is blind to light atoms, so within its rounding the marginals judge a step.
        overshot = (gain < -noise) | (
            (gain <= noise) & (bounced | (abs(wanted).max() > 1.1 * error))
        )
        damping = jnp.clip(damping * jnp.where(overshot, 4, 1 / 3), precision, 1 / precision)
        return duals, wanted, damping, steps + 1

    start = _sweep(_balance_rows(_Duals(jnp.zeros_like(a), g, g[None] - cost), b), a, b)
    duals, wanted, _, _ = jax.lax.while_loop(
        lambda state: unconverged(state[1]) & (state[3] < max_steps),
        step,
        (start, shortfall(start), jnp.ones((), cost.dtype), jnp.zeros((), int)),
    )
    return _sweep(duals, a, b), ~unconverged(wanted)


@jax.custom_jvp
def _optimal(a: Rows, b: Columns, cost: Cells, duals: _Duals) -> _Duals:
    """`duals`, as the function of the problem that the marginal conditions make them."""
    return duals


@_optimal.defjvp
def _optimal_jvp(primals, tangents):
    a, b, _, _ = primals
    da, db, dcost, _ = tangents
    duals = _optimal(*primals)
    ratio = duals.ratio
    rows = jnp.sum(ratio * (b[None] * dcost - db[None]), 1)
    columns = jnp.sum(ratio * (a[:, None] * (dcost - rows[:, None]) - da[:, None]), 0)
    dg = _column_change(ratio, a, b, columns, 8 * eps(ratio))
    df = rows - matmul(ratio * b[None], dg)
    return duals, _Duals(df, dg, df[:, None] + dg[None] - dcost)


@jax.custom_jvp
def _value(a: Rows, b: Columns, cost: Cells, duals: _Duals) -> Float[Array, ""]:
    return jnp.sum(a * duals.f) + jnp.sum(b * duals.g)


@_value.defjvp
def _value_jvp(primals, tangents):
    """The envelope theorem. The duals' own derivatives enter at second order."""
    a, b, _, _ = primals
    da, db, dcost, _ = tangents
    duals = _optimal(*primals)
    moved = jnp.sum(a[:, None] * duals.ratio * b[None] * dcost)
    return _value(*primals), moved + jnp.sum(duals.f * da) + jnp.sum(duals.g * db)
