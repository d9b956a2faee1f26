from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot.data import Known
from mixot.domains import Rate
from mixot.kernels._base import MeanKernel, Scalar, Shape, Symmetry
from mixot.rkhs import Gaussian


class Exponential(MeanKernel):
    """The density θ exp(-θx). Atoms are rates."""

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

    def sample(self, key: PRNGKeyArray, atoms: Array, labels: Array, known: Known) -> Array:
        return jax.random.exponential(key, labels.shape, atoms.dtype) / atoms[labels]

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

    def rkhs_mean(
        self, rkhs: Gaussian, bandwidth: Array, x: Array, atom: Array, known: Known
    ) -> Scalar:
        return rkhs.of_exponential(atom, x, bandwidth)

    def rkhs_product(
        self, rkhs: Gaussian, bandwidth: Array, atom: Array, other: Array, known: Known
    ) -> Scalar:
        # Whichever draw is larger exceeds the other by a fresh draw from its own law.
        first, second = (
            rkhs.of_exponential(a, jnp.zeros_like(a), bandwidth) for a in (atom, other)
        )
        return (other * first + atom * second) / (atom + other)
