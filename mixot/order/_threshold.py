"""The two-step estimator: the least order whose Φ-distance from the data is small enough."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import as_numbers, cast, eps, matmul
from mixot.data import Rows
from mixot.methods import MMD, Hellinger, Method, Sinkhorn
from mixot.methods._contrasts import Contrasts
from mixot.order._base import Choice, Criterion
from mixot.order._search import explore
from mixot.order._task import Task
from mixot.result import Fit
from mixot.solver.summary import on_nodes
from mixot.status import require

# The data sets that measure a distance's sampling noise, their size, and the steps of each refit.
_LEAST_DRAWS, _MOST_DRAWS, _MOST_ROWS, _MOST_STEPS = 5, 40, 8192, 30
_MOST_PAIRED_ROWS = 2048


class Threshold(Criterion):
    """The first k whose least Φ-distance is at most a_n.

    If there is none, it is the first whose distance is within a tenth of the least of all. The
    method is the distance, by default `MMD()`, and the path's criterion is that distance.

    Args:
        threshold: a_n. By default it is (m + `scale` × s × √(log n)) / √n, where m and s are the
            mean and standard deviation of √n × the least distance, on data simulated from the
            fit of that order. That suits any distance in any units.
        scale: The constant of the default.
    """

    threshold: Array | None
    scale: Array

    compares_kernels = False
    simulates = property(lambda self: self.threshold is None)  # pyright: ignore

    def __init__(self, threshold: ArrayLike | None = None, *, scale: ArrayLike = 1.0):
        self.threshold = None if threshold is None else as_numbers(threshold, "threshold")
        self.scale = as_numbers(scale, "scale")
        for name, value in {"threshold": self.threshold, "scale": self.scale}.items():
            if value is not None:
                require((value > 0) & (np.ndim(value) == 0), f"{name} must be one positive number.")

    @property
    def default_method(self) -> Method:
        return MMD()

    def validate(self, task: Task) -> None:
        if task.method.is_likelihood:
            raise ValueError(
                "Threshold needs a distance as its method, such as MMD(), KS() or Moments(). For "
                "the likelihood, use BIC or Bootstrap."
            )
        if "background" in task.options:
            raise ValueError("Threshold cannot take background=. Use BIC or Bootstrap.")
        if isinstance(task.method, MMD) and task.known:
            raise ValueError(
                "With known= or missing cells the loss of MMD() is not a distance from the data, "
                "so Threshold cannot judge it. Use BIC or CrossValidation."
            )

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        simulating, searching = jax.random.split(key)
        distance = _distance_from(task)

        def excess(fitted: Fit, k: Array, others: Array) -> Float[Array, ""]:
            """How far the distance is over a_n. Once a lower order passes, that does not matter."""
            observed = distance(fitted.objective)
            if self.threshold is not None:
                return observed - self.threshold.astype(observed.dtype)
            return jax.lax.cond(
                ((others > 0) | (task.orders >= k)).all(),
                lambda: observed - self._simulated(task, fitted, k, observed, simulating),
                lambda: -jnp.ones_like(observed),
            )

        def referee(fits: Fit, excesses: Array) -> tuple[Array, Array]:
            distances, passes = distance(fits.objective), excesses <= 0
            close = distances <= 1.1 * distances.min()
            k = task.orders[jnp.argmax(jnp.where(passes.any(), passes, close))]
            return k, task.orders == k - 1

        fits, excesses, searched = explore(task, searching, referee, excess)
        return Choice(referee(fits, excesses)[0], fits, distance(fits.objective), searched)

    def _simulated(
        self, task: Task, fitted: Fit, k: Array, observed: Array, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """a_n, from the least distances that k atoms reach on draws from this fit."""
        length = min(task.length, _MOST_ROWS)
        size, dtype = jnp.minimum(task.n, length), observed.dtype
        margin = (self.scale * jnp.sqrt(jnp.log(task.n))).astype(dtype)

        def draw(state: tuple[Array, Array]) -> tuple[Array, Array]:
            count, values = state
            own = task.simulated(fitted.mixture, jax.random.fold_in(key, count), length, size)
            refit = own.fit(k, init=fitted.measure, starts=1, max_steps=_MOST_STEPS)
            value = _distance_from(own)(refit.objective) * jnp.sqrt(size / task.n)
            return count + 1, values.at[count].set(value)

        def level(values: Array, deviations: Array | float) -> Array:
            return jnp.nanmean(values) + deviations * jnp.nanstd(values, ddof=1)

        def undecided(state: tuple[Array, Array]) -> Array:
            count, values = state
            # The margin is itself an estimate, whose error falls as the draws come in.
            doubt = 2.5 * (1 + margin) * jax.lax.rsqrt(count.astype(dtype))
            close = (level(values, margin - doubt) < observed) & (
                observed < level(values, margin + 2 * doubt)
            )
            return (count < _LEAST_DRAWS) | (close & (count < _MOST_DRAWS))

        start = jnp.int32(0), jnp.full(_MOST_DRAWS, jnp.nan, dtype)
        threshold = level(jax.lax.while_loop(undecided, draw, start)[1], margin)
        # A distance is only known to within the rounding of the loss that it is the root of.
        rounds = isinstance(task.method, MMD | Hellinger)
        return jnp.maximum(threshold, rounds * (10 * eps(observed)) ** 0.5)


def _distance_from(task: Task) -> Callable[[Array], Array]:
    """The map from the method's loss on these rows to its distance."""
    method, factor, offset = task.method, 1.0, 0.0
    if isinstance(method, MMD):
        offset = _between_rows(task, method)
    elif isinstance(method, Contrasts) and method.norm != "sup":
        factor = 2.0
    elif not isinstance(method, Hellinger | Sinkhorn):
        return lambda loss: loss
    return lambda loss: jnp.sqrt(jnp.maximum(factor * loss + offset, 0))


def _between_rows(task: Task, method: MMD) -> Float[Array, ""]:
    """The mean of ker(x, y) over pairs of rows, which the loss of MMD leaves out."""
    rows = task.rows
    kernel, method = cast((task.kernel, method), rows.x.dtype)
    bandwidth = method.calibrated(kernel, rows, task.max_k).bandwidth
    assert bandwidth is not None
    if rows.columns == 1 and rows.size > _MOST_PAIRED_ROWS:
        rows = on_nodes(kernel, rows, _MOST_PAIRED_ROWS // 8, for_likelihood=False)

    def pair(x: Array, y: Array) -> Array:
        return method.rkhs.mix(lambda width: kernel.rkhs_points(width, x, y, {}), bandwidth)

    def on_block(block: Rows) -> Array:
        pairs = jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(block.x, rows.x)
        return matmul(block.weights, matmul(pairs, rows.weights))

    return rows.sum_over_blocks(on_block, rows.size)
