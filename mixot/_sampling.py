"""Draws from a mixture, with derivatives whose means are those of expectations.

A change in the atoms moves each row along its own draw. A change in the weights cannot, since
labels jump. Then every row moves so as to keep its conditional cdfs, one column after another.
"""

from typing import NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixot._arrays import frozen, matmul, push, weighted_quantile_rows
from mixot._density import mix
from mixot.data import Known
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure

# The least number of draws in which to look for rows between the components.
_PROBES = 4096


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
    change *= jnp.where(_is_bridged(*frozen((law, x))), 1, jnp.nan).astype(x.dtype)
    slopes = over_rows(law.kernel, law.measure, x, law.known).reshape(*change.shape, -1)
    # The slopes are triangular, and small.
    moves = []
    for j in range(change.shape[1]):
        moves.append(-change[:, j] / slopes[:, j, j])
        change += slopes[:, :, j] * moves[j][:, None]
    return x, jnp.stack(moves, 1).reshape(x.shape)


def _is_bridged(law: Law, x: Array) -> Bool[Array, ""]:
    """Whether draws fall between the components, since only those carry the weights' derivative."""
    if len(x) < _PROBES:
        known = jax.tree.map(lambda a: a[np.arange(_PROBES) % len(x)], law.known)
        law = law._replace(known=known)
        x = _draw(law, jax.random.key(0), _PROBES)
    weights, k = law.measure.weights, law.measure.k
    _, ratios = mix(weights, law.kernel.log_densities(law.measure.atoms, x, law.known))
    shared = matmul(ratios, ratios.T) * jnp.maximum(weights, weights[:, None])
    linked = ((shared > 0.1) | np.eye(k, dtype=bool)).astype(x.dtype)
    for _ in range((k - 1).bit_length()):
        linked = jnp.minimum(matmul(linked, linked), 1)
    return (linked > 0).all()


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
