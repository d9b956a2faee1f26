"""Reproducing kernels for MMD.

Each is a positive mixture of Gaussians of several widths, so whatever has a closed form for
the Gaussian has one for all, in any dimension. Add them with `+` and weight them with `*`.
"""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy import special

from mixot import _bumps
from mixot._arrays import as_numbers
from mixot.status import require_positive

Scalar = Float[Array, ""]
_MATERN_TERMS = 32


def _positive(value: Any, name: str) -> Array:
    value = as_numbers(value, name).reshape(())
    require_positive(value, name)
    return value


class ReproducingKernel(eqx.Module):
    """ker(x, y), a function of r = |x - y| / γ. The bandwidth γ may differ by column."""

    @abc.abstractmethod
    def mix(self, gaussian: Callable[[Array], Scalar], bandwidth: Array) -> Scalar:
        """An expectation of ker, from that of the Gaussian as a function of its bandwidth."""

    @property
    def terms(self) -> int:
        """How many Gaussians it mixes."""
        return 1

    def __call__(self, x: ArrayLike, y: ArrayLike, bandwidth: ArrayLike = 1.0) -> Scalar:
        gap = jnp.subtract(x, y) * 1.0
        return self.mix(
            lambda width: _bumps.of_point(gap, width), jnp.asarray(bandwidth, gap.dtype)
        )

    def __add__(self, other: "ReproducingKernel") -> "Sum":
        return Sum((self, other))

    def __mul__(self, weight: Any) -> "Sum":
        return Sum((self,), (weight,))

    __rmul__ = __mul__


class Gaussian(ReproducingKernel):
    """exp(-r² / 2).

    Args:
        scale: Multiplies the bandwidth, so that the terms of a sum can differ in width.
    """

    scale: Array

    def __init__(self, scale: ArrayLike = 1.0):
        self.scale = _positive(scale, "scale")

    def mix(self, gaussian: Callable[[Array], Scalar], bandwidth: Array) -> Scalar:
        return gaussian(bandwidth * jnp.asarray(self.scale, bandwidth.dtype))


class Matern(ReproducingKernel):
    """Matérn's kernel of smoothness ν ≥ 1/2: (1 + √3 r) exp(-√3 r) at ν = 3/2.

    It is the mean of exp(-r² / 2u) for u ~ Gamma(ν, ν), which is taken by quadrature to 2e-5.
    """

    smoothness: float = eqx.field(static=True)
    scale: Array

    def __init__(self, smoothness: float = 1.5, scale: ArrayLike = 1.0):
        if not 0.5 <= smoothness < np.inf:
            raise ValueError(f"smoothness must be finite and at least 0.5, not {smoothness}.")
        self.smoothness = float(smoothness)
        self.scale = _positive(scale, "scale")

    @property
    def terms(self) -> int:
        return _MATERN_TERMS

    def mix(self, gaussian: Callable[[Array], Scalar], bandwidth: Array) -> Scalar:
        weights, widths = (jnp.asarray(a, bandwidth.dtype) for a in _gamma_rule(self.smoothness))
        bandwidth = bandwidth * jnp.asarray(self.scale, bandwidth.dtype)
        return jnp.sum(weights * jax.vmap(lambda width: gaussian(bandwidth * width))(widths))


class Laplace(Matern):
    """exp(-r), which is Matérn's kernel at ν = 1/2."""

    def __init__(self, scale: ArrayLike = 1.0):
        super().__init__(0.5, scale)


class Sum(ReproducingKernel):
    """A positively weighted sum of reproducing kernels."""

    parts: tuple[ReproducingKernel, ...]
    weights: tuple[Array, ...]

    def __init__(self, parts: Any, weights: Any = None):
        self.parts = tuple(parts)
        if not self.parts or not all(isinstance(p, ReproducingKernel) for p in self.parts):
            raise TypeError("A sum takes reproducing kernels, such as rkhs.Gaussian().")
        weights = [1.0] * len(self.parts) if weights is None else weights
        self.weights = tuple(
            _positive(w, "A weight") for w, _ in zip(weights, self.parts, strict=True)
        )

    @property
    def terms(self) -> int:
        return sum(part.terms for part in self.parts)

    def mix(self, gaussian: Callable[[Array], Scalar], bandwidth: Array) -> Scalar:
        terms = (
            jnp.asarray(weight, bandwidth.dtype) * part.mix(gaussian, bandwidth)
            for weight, part in zip(self.weights, self.parts, strict=True)
        )
        return functools.reduce(operator.add, terms)


def _gamma_rule(shape: float) -> tuple[np.ndarray, np.ndarray]:
    """Weights and √u for Gamma(shape, shape): the trapezoid rule in log u."""
    ends = np.log(special.gammaincinv(shape, [3e-5, 1 - 1e-6]))
    logs, step = np.linspace(ends[0], ends[1], _MATERN_TERMS, retstep=True)
    weights = step * np.exp(shape * logs - np.exp(logs) - special.gammaln(shape))
    # The narrowest Gaussian stands for all that are narrower.
    weights[0] += max(1 - weights.sum(), 0)
    return weights / weights.sum(), np.sqrt(np.exp(logs) / shape)
