"""The two-step estimator: the least order whose Φ-distance from the data is small enough."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mixot._arrays import as_numbers, cast, matmul
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.methods import KS, MMD, Hellinger, Method, Sinkhorn
from mixot.methods._contrasts import Contrasts
from mixot.order._base import Choice, Criterion
from mixot.order._search import explore
from mixot.order._task import Task
from mixot.result import Fit
from mixot.solver.summary import _gauss_nodes
from mixot.status import require

# The data sets that measure a distance's sampling noise, and their size.
_SIMULATIONS, _SIMULATED_ROWS = 24, 512
_MOST_PAIRED_ROWS = 4096


class Threshold(Criterion):
    """The first k whose least Φ-distance is at most a_n, or `max_k` if there is none.

    The method is the distance: by default `KS()` on the line, and `MMD()` elsewhere. The path's
    criterion is the distance itself.

    Args:
        threshold: a_n. By default it is `scale` × s × √(log n / n), where s / √n is the root mean
            square distance between a mixture and n draws from it, found by simulation. That suits
            any distance in any units.
        scale: The constant of the default.
    """

    threshold: Array | None
    scale: Array

    compares_kernels = False
    simulates = True

    def __init__(self, threshold: ArrayLike | None = None, *, scale: ArrayLike = 0.3):
        self.threshold = None if threshold is None else as_numbers(threshold, "threshold")
        self.scale = as_numbers(scale, "scale")
        for name, value in {"threshold": self.threshold, "scale": self.scale}.items():
            if value is not None:
                require((value > 0) & (np.ndim(value) == 0), f"{name} must be one positive number.")

    def default_method(self, kernel: Kernel, rows: Rows) -> Method:
        return KS() if rows.columns == 1 and kernel.has_cdf else MMD()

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
                "With known= or missing cells the loss of MMD() is not a distance from the data, so Threshold "
                "cannot judge it. Use BIC or CrossValidation."
            )

    def choose(self, task: Task, key: PRNGKeyArray) -> Choice:
        scouting, simulating, searching = jax.random.split(key, 3)
        distance = _distance_from(task)
        if self.threshold is not None:
            threshold = self.threshold
        else:
            largest = task.fit(task.max_k, key=scouting, starts=1, max_steps=30)
            noise = _noise(task, largest, simulating)
            threshold = self.scale * noise * jnp.sqrt(jnp.log(task.n) / task.n)

        def referee(fits: Fit, _: Array) -> tuple[Array, Array]:
            passes = (distance(fits.objective) <= threshold) | (task.orders == task.max_k)
            k = task.orders[jnp.argmax(passes)]
            return k, task.orders == k - 1

        fits, losses, searched = explore(task, searching, referee)
        return Choice(referee(fits, losses)[0], fits, distance(losses), searched)


def _noise(task: Task, fitted: Fit, key: PRNGKeyArray) -> Float[Array, ""]:
    """√n times the root mean square distance between the mixture and n draws from it."""

    def squared_distance(key: PRNGKeyArray) -> Array:
        own = task.simulated(fitted.mixture, key, _SIMULATED_ROWS, _SIMULATED_ROWS)
        return _distance_from(own)(own.loss(fitted)) ** 2

    squares = jax.lax.map(squared_distance, jax.random.split(key, _SIMULATIONS))
    return jnp.sqrt(_SIMULATED_ROWS * squares.mean())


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
        nodes, weights = _gauss_nodes(rows.x.ravel(), rows.weights, _MOST_PAIRED_ROWS // 16)
        rows = Rows(nodes.reshape(-1, *rows.x.shape[1:]), weights, {})

    def pair(x: Array, y: Array) -> Array:
        return method.rkhs.mix(lambda width: kernel.rkhs_points(width, x, y, {}), bandwidth)

    def on_block(block: Rows) -> Array:
        pairs = jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(block.x, rows.x)
        return matmul(block.weights, matmul(pairs, rows.weights))

    return rows.sum_over_blocks(on_block, rows.size)
