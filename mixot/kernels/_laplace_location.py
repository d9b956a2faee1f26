import math
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot import _bumps
from mixot._arrays import replaced
from mixot.data import OBSERVED, Known, observed_only
from mixot.kernels._base import Scalar
from mixot.kernels._line import Line
from mixot.kernels._location import LocationKernel

T = TypeVar("T")


class LaplaceLocation(LocationKernel):
    """The density exp(-|x - θ| / scale) / 2 scale in each column. Atoms are `(k,)` or `(k, d)`.

    Args:
        scale: One number, or one for each column. `known["scale"]` replaces it row by row.
    """

    # The width, in scales, over which the solver rounds off the density's kink.
    softness: Array | None = eqx.field(default=None, init=False, repr=False)

    __init__ = LocationKernel.__init__

    def _scale(self, known: Known) -> Array:
        return known.get("scale", self.scale)

    def _log_density(self, distance: Array, known: Known) -> Scalar:
        return -observed_only(distance + jnp.log(2 * self._scale(known)), known).sum()

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        return self._log_density(abs(x - atom) / self._scale(known), known)

    def smooth_log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        if self.softness is None:
            return self.log_density(x, atom, known)
        z = (x - atom) / self._scale(known)
        return self._log_density(jnp.sqrt(z**2 + self.softness**2), known)

    def line(self, atom: Array, known: Known) -> Line:
        return Line(lambda x: self.log_density(x, atom, known), atom, self._scale(known))

    def draw(self, key: PRNGKeyArray, atom: Array, known: Known) -> Array:
        return atom + self._scale(known) * jax.random.laplace(key, atom.shape, atom.dtype)

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        return atom, 2 * self._scale(known) ** 2

    def characteristic(self, w: Array, atom: Array, known: Known) -> Array:
        return jnp.prod(jnp.exp(1j * w * atom) / (1 + (w * self._scale(known)) ** 2))

    def log_tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        z = (x - atom) / self._scale(known)
        outer = jnp.where(z > 0, -z, z) - math.log(2)
        inner = jnp.log1p(-jnp.exp(outer))
        return jnp.where(z > 0, inner, outer), jnp.where(z > 0, outer, inner)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Array, known: Known) -> Scalar:
        return _over_cells(_of_laplace(x - atom, self._scale(known), bandwidth), known)

    def rkhs_product(self, bandwidth: Array, atom: Array, other: Array, known: Known) -> Scalar:
        # The difference of two draws has the density f + (scale / 2) ∂f / ∂scale.
        scale = jnp.asarray(self._scale(known))
        mean, slope = jax.jvp(
            lambda scale: _of_laplace(atom - other, scale, bandwidth), (scale,), (scale / 2,)
        )
        return _over_cells(mean + slope, known)


def _of_laplace(gap: Array, scale: Array, bandwidth: Array) -> Array:
    return _bumps.of_exponential(1 / scale, jnp.stack([gap, -gap], 0), bandwidth).mean(0)


def _over_cells(factors: Array, known: Known) -> Scalar:
    return jnp.prod(jnp.where(known.get(OBSERVED, True), factors, 1))


def _is_kinked(node: object) -> bool:
    return isinstance(node, LaplaceLocation)


def has_kinks(tree: object) -> bool:
    """Whether a kernel, or one inside it, has a log density with a kink."""
    return any(map(_is_kinked, jax.tree.leaves(tree, _is_kinked)))


def softened(tree: T, softness: Array) -> T:
    return jax.tree.map(
        lambda node: replaced(node, softness=softness) if _is_kinked(node) else node,
        tree,
        is_leaf=_is_kinked,
    )
