"""What the three normal kernels share."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr
from jaxtyping import Array, PRNGKeyArray

from mixot import _bumps, _lapack
from mixot._arrays import matmul
from mixot.data import OBSERVED, Known, observed_only
from mixot.domains import Atom
from mixot.kernels._base import Kernel, Scalar, Symmetry
from mixot.kernels._line import Line
from mixot.kernels._special import LOG_2PI


def saturate(z: Array, power: int = 1) -> Array:
    """Powers of standard scores, capped so that log densities and their derivatives stay finite."""
    cap = float(jnp.finfo(z.dtype).max) ** (power / 4)
    return jnp.where(abs(z) > cap, cap, z)


def noise_variance(known: Known) -> Array | float:
    return known["scale"] ** 2 if "scale" in known else 0.0


class GaussianKernel(Kernel):
    """A kernel whose components are normal. `known["scale"]` holds standard errors."""

    known_names = ("scale",)
    marginalises = True

    @abc.abstractmethod
    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]: ...

    @property
    def symmetry(self) -> Symmetry:
        return "affine"

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        holds = known.get("scale", np.ones(())) >= 0
        return {'known["scale"] must be zero or more': holds}

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        mean, variance = self.mean_and_variance(atom, known)
        z = saturate((x - mean) * jax.lax.rsqrt(variance))
        return -0.5 * observed_only(z**2 + (jnp.log(variance) + LOG_2PI), known).sum()

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        chosen = jax.tree.map(lambda leaf: leaf[labels], atoms)
        mean, variance = jax.vmap(self.mean_and_variance)(chosen, known)
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        return mean + jax.vmap(jnp.multiply)(jnp.sqrt(variance), noise)

    def _standard_score(self, x: Array, atom: Atom, known: Known) -> Scalar:
        mean, variance = self.mean_and_variance(atom, known)
        return ((x - mean) * jax.lax.rsqrt(variance)).reshape(())

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        z = self._standard_score(x, atom, known)
        return ndtr(z), ndtr(-z)

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        z = self._standard_score(x, atom, known)
        return log_ndtr(z), log_ndtr(-z)

    def conditionals(self, x: Array, atom: Atom, known: Known) -> tuple[Array, Array, Array]:
        mean, variance = self.mean_and_variance(atom, known)
        if variance.ndim == 2:
            factor, whitener = _lapack.whitening(variance)
            z, deviation = matmul(whitener, x - mean), jnp.diag(factor)
        else:
            z, deviation = ((x - mean) * jax.lax.rsqrt(variance)).ravel(), jnp.sqrt(variance)
        return -0.5 * saturate(z) ** 2 - jnp.log(deviation), ndtr(z), ndtr(-z)

    def line(self, atom: Atom, known: Known) -> Line:
        mean, variance = (a.reshape(()) for a in self.mean_and_variance(atom, known))
        return Line(lambda x: self.log_density(x, atom, known), mean, jnp.sqrt(variance))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        atoms, known = jax.tree.map(lambda a: a[None], (atom, known))
        return self.sample(key, atoms, jnp.zeros(1, int), known)[0]

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        mean, variance = self.mean_and_variance(atom, known)
        spread = matmul(variance, w) if variance.ndim == 2 else variance * w
        return jnp.exp(jnp.sum(w * (1j * mean - spread / 2)))

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        mean, variance = self.mean_and_variance(atom, known)
        return _bumps.of_normal(*_marginal(mean - x, variance, known), bandwidth)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        mean, variance = self.mean_and_variance(atom, known)
        other_mean, other_variance = self.mean_and_variance(other, known)
        difference = _marginal(mean - other_mean, variance + other_variance, known)
        return _bumps.of_normal(*difference, bandwidth)


def _marginal(mean: Array, variance: Array, known: Known) -> tuple[Array, Array]:
    """The law of a normal vector whose missing cells are set to zero."""
    variance = observed_only(variance, known)
    if variance.ndim == 2:
        variance = observed_only(variance.T, known)
    return observed_only(mean, known), variance


def diagonal_em_statistics(
    mean: Array, variance: Array, x: Array, known: Known, weights: Array
) -> tuple[Array, Array]:
    """Weighted sums of the first two moments of one atom's noiseless, centred rows.

    With known errors or missing cells they are conditional moments, given what was seen.
    """
    residual = x - mean
    if "scale" not in known and OBSERVED not in known:
        return matmul(weights, residual), matmul(weights, residual**2)
    reliability = observed_only(variance / (variance + noise_variance(known)), known)
    signal = reliability * residual
    return matmul(weights, signal), matmul(weights, signal**2 + (1 - reliability) * variance)
