"""Normal vectors, given by their precision."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import diagonal
from mixot._lapack import whitening

Vectors = Float[Array, "k p"]


class Gaussian(NamedTuple):
    """k normal laws. Each precision is a lower `factor` times its transpose."""

    mean: Vectors
    factor: Float[Array, "k p p"]
    inverse: Float[Array, "k p p"]

    @staticmethod
    def centred(precision: Float[Array, "k p p"]) -> "Gaussian":
        zeros = jnp.zeros_like(precision[..., 0])
        if precision.shape[-1] == 1:
            return Gaussian(zeros, jnp.sqrt(precision), jax.lax.rsqrt(precision))
        return Gaussian(zeros, *jax.vmap(whitening)(precision))

    def colour(self, noise: Vectors) -> Vectors:
        return (self.inverse * noise[..., None]).sum(-2)

    def whiten(self, step: Vectors) -> Vectors:
        return (self.factor * step[..., None]).sum(-2)

    def pull(self, gradient: Vectors) -> Vectors:
        """Newton's step for this gradient, whitened."""
        return (self.inverse * gradient[..., None, :]).sum(-1)

    def draw(self, key: PRNGKeyArray) -> Vectors:
        return self.mean + self.colour(jax.random.normal(key, self.mean.shape, self.mean.dtype))

    def log_density(self, values: Vectors) -> Float[Array, " k"]:
        squares = self.whiten(values - self.mean) ** 2
        return log_determinant(self.factor) - (squares + math.log(2 * math.pi)).sum(-1) / 2


def log_determinant(triangle: Float[Array, "k p p"]) -> Float[Array, " k"]:
    return jnp.log(diagonal(triangle)).sum(-1)
