from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot import _bumps
from mixot.data import Known
from mixot.domains import Rate
from mixot.kernels._base import Scalar, Shape, Symmetry
from mixot.kernels._line import Line
from mixot.kernels._means import MeanKernel
from mixot.kernels._special import gamma_line


class Exponential(MeanKernel):
    """The density θ exp(-θx). Atoms are rates."""

    sufficient = "means"  # pyright: ignore

    def domain(self, shape: Shape) -> Rate:
        return Rate()

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        return jnp.log(atom) - atom * x

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        return {"x must not be negative for Exponential": x >= 0}

    @property
    def symmetry(self) -> Symmetry:
        return "scale"

    def transform(self, atoms: Array, shift: Array, scale: Array) -> Array:
        return atoms * scale

    def line(self, atom: Array, known: Known) -> Line:
        return gamma_line(jnp.ones_like(atom), -jnp.log(atom))

    def draw(self, key: PRNGKeyArray, atom: Array, known: Known) -> Array:
        return jax.random.exponential(key, dtype=atom.dtype) / atom

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        return 1 / atom, atom**-2

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, jnp.inf

    def tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        exponent = -atom * jnp.where(x < 0, 0, x)
        return -jnp.expm1(exponent), jnp.exp(exponent)

    def log_tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        return super().log_tails(x, atom, known)[0], -atom * jnp.where(x < 0, 0, x)

    def from_mean(self, mean: Array) -> Array:
        return 1 / mean

    def to_mean(self, atom: Array) -> Array:
        return 1 / atom

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return 0.0, 0.0, 1.0

    def characteristic(self, w: Array, atom: Array, known: Known) -> Array:
        return atom / (atom - 1j * w)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Array, known: Known) -> Scalar:
        return _bumps.of_exponential(atom, x, bandwidth)

    def rkhs_product(self, bandwidth: Array, atom: Array, other: Array, known: Known) -> Scalar:
        # Whichever draw is larger exceeds the other by a fresh draw from its own law.
        first, second = (
            _bumps.of_exponential(a, jnp.zeros_like(a), bandwidth) for a in (atom, other)
        )
        return (other * first + atom * second) / (atom + other)
