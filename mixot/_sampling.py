"""Draws from a mixture, with derivatives whose means are those of expectations.

A change in the atoms moves each row along its own draw. A change in the weights cannot, since
labels jump. Then every row moves so as to keep its conditional cdfs, one column after another.
"""

from typing import NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import frozen, push, weighted_quantile_rows
from mixot._density import mix
from mixot.data import Known
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure


class Law(NamedTuple):
    kernel: Kernel
    measure: MixingMeasure
    known: Known


def _draw(law: Law, key: PRNGKeyArray, n: int) -> Array:
    kernel, measure, known = law
    choose, draw = jax.random.split(key)
    levels = jax.random.uniform(choose, (n,), measure.weights.dtype)
    labels = weighted_quantile_rows(_held(measure.weights), levels)
    return kernel.sample(draw, measure.atoms, labels, known)


@eqx.filter_custom_jvp
def sample(law: Law, key: PRNGKeyArray, n: int) -> Array:
    return _draw(law, key, n)


@sample.def_jvp
def _sample_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (law, key, n), tangent = primals, tangents[0]
    if np.any(law.kernel.discrete_columns):
        _refuse(f"Draws of {law.kernel.name} are whole numbers, so they have no derivative")
    if tangent.measure.weights is None:
        return sample(*primals), push(lambda law: _draw(law, key, n), law, tangent)
    x = sample(*primals)
    if not law.kernel.has_conditionals or law.kernel.before(x) is not None:
        _refuse(f"Draws of {law.kernel.name} have no derivative in the weights")

    def levels(law: Law, x: Array) -> Float[Array, "n d"]:
        return jax.vmap(_levels, (None, None, 0, 0))(law.kernel, law.measure, x, law.known)

    over_rows = jax.vmap(jax.jacfwd(_levels, 2), (None, None, 0, 0))
    change = push(lambda law: levels(law, x), law, tangent)
    slopes = over_rows(law.kernel, law.measure, x, law.known).reshape(*change.shape, -1)
    if change.shape[1] == 1:
        return x, -(change / slopes[:, 0]).reshape(x.shape)
    return x, -solve_triangular(slopes, change[..., None], lower=True)[..., 0]


def _levels(kernel: Kernel, measure: MixingMeasure, x: Array, known: Known) -> Float[Array, " d"]:
    """Each cell's cdf given those before it, or that less one where it keeps more digits."""
    logs, below, above = jax.vmap(kernel.conditionals, (None, 0, None))(x, measure.atoms, known)
    shares = measure.weights[:, None] * mix(measure.weights, jnp.cumsum(logs, 1) - logs)[1]
    below, above = (shares * below).sum(0), (shares * above).sum(0)
    return jnp.where(frozen(below) < 0.5, below, -above)


@jax.custom_jvp
def _held(weights: Array) -> Array:
    """The weights, where a derivative in them would miss that labels jump."""
    return weights


@_held.defjvp
def _held_jvp(primals: tuple, tangents: tuple) -> NoReturn:
    _refuse("A derivative of draws in the atoms alone cannot be differentiated in the weights")


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"{reason}. Use jax.lax.stop_gradient on what should not count, or draw from a fixed "
        "mixture and weight the rows by the ratio of densities."
    )
