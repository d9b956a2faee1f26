from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc
from jaxtyping import Array, PRNGKeyArray

from mixot._arrays import frozen
from mixot.data import Known
from mixot.domains import NonNegative
from mixot.kernels._base import Scalar, Shape
from mixot.kernels._counts import CountKernel, log_poisson, off_zero


class Poisson(CountKernel):
    """Poisson(θ). Atoms are rates, and a rate may be zero."""

    sufficient = "means"  # pyright: ignore

    def domain(self, shape: Shape) -> NonNegative:
        return NonNegative()

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        return log_poisson(x, atom)

    def smooth_log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        return log_poisson(x, off_zero(atom))

    def sample(self, key: PRNGKeyArray, atoms: Array, labels: Array, known: Known) -> Array:
        return jax.random.poisson(key, atoms[labels]).astype(atoms.dtype)

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        return atom, atom

    def tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        shape, rate = frozen(jnp.floor(jnp.maximum(x, 0)) + 1), off_zero(atom)
        below, above = gammaincc(shape, rate), gammainc(shape, rate)
        return jnp.where(x < 0, 0, below), jnp.where(x < 0, 1, above)

    def log_characteristic(self, w: Array, atom: Array, known: Known) -> tuple[Array, Array]:
        return -2 * atom * jnp.sin(w / 2) ** 2, atom * jnp.sin(w)

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return 0.0, 1.0, 0.0
