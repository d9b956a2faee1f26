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

from mixot._arrays import eps, matmul, select

SINKHORN_ITERATIONS = 200
# ε falls from the largest cost to its target over this many of them.
ANNEALING_ITERATIONS = 150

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


def entropic_cost(
    a: Rows, b: Columns, cost: Cells, max_steps: int
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """min <P, cost> + KL(P | a ⊗ b), and whether it was reached."""
    if len(b) > len(a):  # Newton's system has a row for each column.
        return entropic_cost(b, a, cost.T, max_steps)
    fixed = jax.lax.stop_gradient((a, b, cost))
    duals, converged = _newton(*fixed, _sinkhorn(*fixed), max_steps)
    return _value(a, b, cost, duals), converged


def _sinkhorn(a: Rows, b: Columns, cost: Cells) -> Columns:
    """A rough dual for the columns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*JAXopt is no longer maintained")
        from ott.geometry.epsilon_scheduler import Epsilon
        from ott.geometry.geometry import Geometry
        from ott.problems.linear.linear_problem import LinearProblem
        from ott.solvers.linear.sinkhorn import Sinkhorn

    cost = jnp.where((a[:, None] > 0) & (b[None] > 0), cost, 0)
    first = jnp.maximum(cost.max(), 1)
    schedule = Epsilon(jnp.ones_like(first))
    schedule.init, schedule.decay = first, first ** (-1 / ANNEALING_ITERATIONS)
    solver = Sinkhorn(min_iterations=SINKHORN_ITERATIONS, max_iterations=SINKHORN_ITERATIONS)
    scaling = solver(LinearProblem(Geometry(cost, epsilon=schedule), a, b)).g
    # ott's potentials include the logarithms of the weights.
    g = jnp.where(b > 0, scaling - jnp.log(b), 0)
    # Below a cost of one, their rounding exceeds what they add: a sweep from zero is better.
    return jnp.where(first > 1, g - jnp.sum(b * g), 0)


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
    return jnp.linalg.solve(system, wanted)


def _newton(
    a: Rows, b: Columns, cost: Cells, g: Columns, max_steps: int
) -> tuple[_Duals, Bool[Array, ""]]:
    precision = eps(cost)

    def shortfall(duals: _Duals) -> Columns:
        return jnp.where(b > 0, -jnp.expm1(_log_mean_exp(duals.log_ratio.T, a)), 0)

    def converged(duals: _Duals) -> Bool[Array, ""]:
        return abs(shortfall(duals)).max() <= precision**0.75

    def step(state: tuple[_Duals, Array, Array]) -> tuple[_Duals, Array, Array]:
        duals, damping, steps = state
        wanted = shortfall(duals)
        damped = jnp.maximum(damping * abs(wanted).max(), 8 * precision)
        dg = _column_change(duals.ratio, a, b, wanted, damped)
        df = -_log_mean_exp(duals.log_ratio + dg[None], b)
        gain = jnp.sum(a * df) + jnp.sum(b * dg)
        accepted = gain >= -4 * precision * (1 + jnp.sum(b * abs(dg)))
        duals = _sweep(select(accepted, duals.shifted(df, dg), duals), a, b)
        damping = jnp.clip(damping * jnp.where(accepted, 1 / 3, 4), precision, 1 / precision)
        return duals, damping, steps + 1

    start = _balance_rows(_Duals(jnp.zeros_like(a), g, g[None] - cost), b)
    duals, _, _ = jax.lax.while_loop(
        lambda state: ~converged(state[0]) & (state[2] < max_steps),
        step,
        (_sweep(start, a, b), jnp.ones((), cost.dtype), 0),
    )
    return _sweep(duals, a, b), converged(duals)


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
