"""A mixture with its known values bound, as a plain density on rows of d numbers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import cast, frozen
from mixot.data import Known
from mixot.kernels import Kernel
from mixot.kernels._gaussian import GaussianKernel
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.transport._ground import safe_power
from mixot.transport._mass import normalised
from mixot.transport._pairs import atom_status, common_dtype, over_batch
from mixot.transport._status import Code, first_trouble

DEFAULT_SAMPLES = 2**16


class Estimate(NamedTuple):
    """A distance and its Monte Carlo standard error, which is zero if nothing was drawn."""

    value: Float[Array, "*batch"]
    standard_error: Float[Array, "*batch"]


def exactly(value: Array) -> Estimate:
    return Estimate(value, jnp.zeros_like(value))


def square_root(square: Estimate) -> Estimate:
    """The root, whose error is the rise from one standard error: finite at zero too."""
    value = jnp.maximum(square.value, 0)
    return Estimate(
        safe_power(value, 0.5), frozen(jnp.sqrt(value + square.standard_error) - jnp.sqrt(value))
    )


class Normals(NamedTuple):
    mean: Float[Array, "*k d"]
    covariance: Float[Array, "*k d d"]


class Density(eqx.Module):
    mixture: Mixture
    known: Known

    @property
    def measure(self) -> MixingMeasure:
        return self.mixture.measure

    @property
    def columns(self) -> int:
        return math.prod(self.mixture.row_shape)

    @property
    def is_normal(self) -> bool:
        return isinstance(self.mixture.kernel, GaussianKernel)

    def with_measure(self, measure: MixingMeasure) -> "Density":
        return eqx.tree_at(lambda density: density.mixture.measure, self, measure)

    def known_for(self, n: int) -> Known:
        return {name: jnp.broadcast_to(x, (n, *x.shape)) for name, x in self.known.items()}

    def log(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.mixture.log_prob(x, self.known_for(len(x)))

    def draw(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        """Draws with no derivatives."""
        return frozen(self.mixture).sample(key, n, frozen(self.known_for(n))).reshape(n, -1)

    def normals(self) -> Normals:
        """The components, if they are normal."""

        def moments(atom: Any) -> Normals:
            mean, variance = self.mixture.kernel.mean_and_variance(atom, self.known)
            identity = jnp.eye(self.columns, dtype=mean.dtype)
            return Normals(mean.ravel(), variance if variance.ndim == 2 else variance * identity)

        return jax.vmap(moments)(self.measure.atoms)


def as_densities(p: Any, q: Any, known: Any) -> tuple[Density, Density]:
    for name, mixture in [("p", p), ("q", q)]:
        if not isinstance(mixture, Mixture):
            raise TypeError(
                f"{name} must be a Mixture, not {type(mixture).__name__}. "
                "Pass fit.mixture, or Mixture(kernel, measure)."
            )
    p, q = (Density(mixture.joint(), mixture._read_known(known, ())) for mixture in (p, q))
    if p.columns != q.columns:
        raise ValueError(f"p has {p.columns} column(s) and q has {q.columns}. They must agree.")
    return p, q


def require_key(key: PRNGKeyArray | None) -> None:
    if key is None:
        raise ValueError("This distance is estimated by Monte Carlo here, so it needs key=.")


def over_densities(
    p: Density, q: Density, *arguments: Any, of: Callable[..., Estimate], **static: Any
) -> tuple[Estimate, Code]:
    """`of(p, q, *arguments, **static)` over the batch axes of the two measures."""
    dtype = common_dtype(p.measure, q.measure)
    p, q, arguments = cast((p, q, arguments), dtype)

    def checked(density: Density, kernel: Kernel, G: MixingMeasure) -> tuple[Density, Code]:
        weights, status = normalised(G.weights, dtype)
        density = eqx.tree_at(lambda side: side.mixture.kernel, density, kernel)
        density = density.with_measure(eqx.tree_at(lambda G: G.weights, G, weights))
        return density, first_trouble(status, atom_status(G))

    def of_members(one: tuple, other: tuple) -> tuple[Estimate, Code]:
        (ours, first), (theirs, second) = checked(p, *one), checked(q, *other)
        return of(ours, theirs, *arguments, **static), first_trouble(first, second)

    shapes = p.measure.batch_shape, q.measure.batch_shape
    members = ((side.mixture.member_kernels(), side.measure) for side in (p, q))
    return over_batch(of_members, shapes)(*members)
