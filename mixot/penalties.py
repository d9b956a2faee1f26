"""Penalties for `MLE(penalty=...)`. Each is subtracted from the total log-likelihood."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot import _lapack
from mixot._arrays import as_numbers, replaced
from mixot._closure import Closure
from mixot._spread import local_spread
from mixot.domains import FullCovariance, Scale
from mixot.measure import MixingMeasure
from mixot.status import require_positive

Scalar = Float[Array, ""]


def _strength(value: Any, name: str = "strength") -> Any:
    if value is None:
        return None
    value = as_numbers(value, name)
    require_positive(value, name)
    return value


class Penalty(eqx.Module):
    """A function of the measure, in the data's units."""

    # Whether it keeps every variance off zero, so that the likelihood has no needles.
    bounds_variances: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, measure: MixingMeasure, live: Array) -> Scalar:
        """The penalty on the atoms that are `live`."""

    def calibrated(self, features: Float[Array, "n d"], weights: Array, count: Scalar) -> Self:
        return self


class Weights(Penalty):
    """-strength Σ log p_j, which keeps every weight off zero. The default strength is log n."""

    strength: Any = eqx.field(default=None, converter=_strength)

    def calibrated(self, features: Float[Array, "n d"], weights: Array, count: Scalar) -> Self:
        if self.strength is not None:
            return self
        return replaced(self, strength=jnp.log(jnp.maximum(count, math.e)))

    def __call__(self, measure: MixingMeasure, live: Array) -> Scalar:
        return -self.strength * jnp.log(jnp.where(live, measure.weights, 1)).sum()


class Variances(Penalty):
    """strength Σ_j (tr(S Σ_j⁻¹) - log det(S Σ_j⁻¹) - d), which bounds the likelihood.

    It is zero where each atom's covariance Σ_j, or squared scale, equals the diagonal matrix S.

    Args:
        strength: By default 1 / √n.
        variance: S: one number, or one for each column. By default it is the square of the
            width of the clusters, so their distance apart does not matter.
    """

    strength: Any = eqx.field(default=None, converter=_strength)
    variance: Any = eqx.field(default=None, converter=lambda v: _strength(v, "variance"))

    bounds_variances = True

    def calibrated(self, features: Float[Array, "n d"], weights: Array, count: Scalar) -> Self:
        variance = self.variance
        if variance is None:
            variance = (
                jax.vmap(local_spread, 1)(features, jnp.broadcast_to(weights, features.shape)) ** 2
            )
        elif variance.size not in (1, features.shape[1]):
            raise ValueError(
                f"variance has {variance.size} entries, for {features.shape[1]} column(s)."
            )
        strength = jax.lax.rsqrt(count) if self.strength is None else self.strength
        variance = jnp.broadcast_to(variance.ravel(), features.shape[1:])
        return replaced(self, strength=strength, variance=variance)

    def __call__(self, measure: MixingMeasure, live: Array) -> Scalar:
        domain, terms = measure.domain, []
        assert domain is not None
        fields = domain.parts, domain.split(measure.atoms), domain.over_columns(self.variance)
        for part, values, variance in zip(*fields, strict=True):
            deviation = jnp.sqrt(variance)
            if isinstance(part, FullCovariance):
                scaled = values / deviation / deviation[:, None]
                factors, inverses = jax.vmap(_lapack.whitening)(scaled)
                logs = 2 * jnp.log(jnp.diagonal(factors, axis1=1, axis2=2))
                terms.append((inverses**2).sum((1, 2)) + (logs - 1).sum(1))
            elif isinstance(part, Scale):
                values = values.reshape(measure.k, -1)
                ratio = values / variance if part.is_variance else (values / deviation) ** 2
                terms.append((1 / ratio + jnp.log(ratio) - 1).sum(1))
        if not terms:
            raise ValueError("penalties.Variances needs atoms that have a variance or a scale.")
        return self.strength * jnp.where(live, sum(terms), 0).sum()


class _Own(Penalty):
    function: Closure

    def __call__(self, measure: MixingMeasure, live: Array) -> Scalar:
        value = jnp.asarray(self.function(measure), measure.weights.dtype)
        if value.size != 1:
            raise ValueError(f"A penalty must return one number, not shape {value.shape}.")
        return value.reshape(())


def as_penalties(penalty: Penalty | Callable | list | tuple | None) -> tuple[Penalty, ...]:
    given = () if penalty is None else penalty if isinstance(penalty, list | tuple) else (penalty,)
    return tuple(p if isinstance(p, Penalty) else _Own(Closure(p, "penalty")) for p in given)
