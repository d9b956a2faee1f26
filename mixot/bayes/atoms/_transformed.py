"""The prior that suits any kernel: normal in the unconstrained coordinates of its atoms."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from mixot._arrays import matmul, principal, replaced
from mixot.bayes._starts import nearest_seeds, rough_atoms
from mixot.bayes.atoms._base import AtomPrior, numbers, shaped
from mixot.data import Rows
from mixot.domains import Atom, Domain, FullCovariance, Real
from mixot.kernels import Kernel
from mixot.measure import plain_domain
from mixot.status import require, require_positive

_REGIONS = 8


class Transformed(AtomPrior):
    """Independent normals on real parameters, and on the logarithms or logits of the others.

    An angle is uniform, and a covariance is held as L and log D of L D Lᵀ.

    Args:
        centre: One atom, which is the prior's median.
        spread: The standard deviations on those scales: one number, or one entry for each field.
        domain: The kernel's domain, which is only needed to draw from the prior by itself.
    """

    centre: Atom
    spread: PyTree[Array]

    def __init__(self, centre: Any, spread: Any, *, domain: Domain | None = None):
        self.centre, self.spread, self.domain = _read(centre), _read(spread), None
        if domain is not None:
            placed = self.on(domain)
            self.centre, self.spread, self.domain = placed.centre, placed.spread, domain

    def validate(self) -> Any:
        valid = True
        for spread in jax.tree.leaves(self.spread):
            valid &= require_positive(spread, "The prior's spread")
        if self.domain is not None:
            for part, value in zip(self.domain.parts, self.domain.split(self.centre), strict=True):
                message = f"The prior's centre must be {part.requirement}."
                valid &= require(part.contains(value), message)
        return valid

    def on(self, domain: Domain) -> Self:
        spread = self.spread
        if not isinstance(spread, Mapping):
            spread = domain.join([spread] * len(domain.parts))
        if any(set(plain_domain(a).paths) != set(domain.paths) for a in (self.centre, spread)):
            raise ValueError(f"The prior's centre and spread must have the fields of {domain}.")
        centre = domain.map(lambda part, a: shaped(a, part.shape, "centre"), self.centre)
        spread = domain.map(lambda part, a: shaped(a, (part.size,), "spread"), spread)
        return replaced(self, centre=centre, spread=spread, domain=domain)

    @property
    def _domain(self) -> Domain:
        if self.domain is None:
            raise ValueError("To draw from Transformed, give it domain=kernel.domain(row_shape).")
        return self.domain

    def marked(self, quality: str) -> Bool[np.ndarray, " p"]:
        return self._domain.marked(quality).astype(bool)

    def to_atoms(self, states: Float[Array, "k p"]) -> Atom:
        if (angles := self.marked("period")).any():
            states = jnp.where(angles, principal(states, 2 * math.pi), states)
        return jax.vmap(self._domain.atom_at)(states)

    def to_states(self, atoms: Atom) -> Float[Array, "k p"]:
        return jax.vmap(lambda atom: _released(self._domain, atom))(atoms)

    def _normal(self) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
        domain, centre = self._domain, jax.tree.map(jnp.asarray, self.centre)
        return _released(domain, centre), jnp.concatenate(domain.split(self.spread))

    def states(self, key: PRNGKeyArray, k: int) -> Float[Array, "k p"]:
        mean, scale = self._normal()
        noise = jax.random.normal(key, (k, len(mean)), mean.dtype)
        noise = jnp.where(self.marked("shared"), noise[0], noise)
        uniform = 2 * math.pi * stats.norm.cdf(noise)
        return mean + jnp.where(self.marked("period"), uniform, scale * noise)

    def _log_density(self, states: Array, chosen: np.ndarray) -> Float[Array, " k"]:
        mean, scale = self._normal()
        logs = stats.norm.logpdf((states - mean) / scale) - jnp.log(scale)
        return jnp.where(self.marked("period"), -math.log(2 * math.pi), logs)[:, chosen].sum(1)

    def log_density(self, states: Array) -> Float[Array, " k"]:
        return self._log_density(states, ~self.marked("shared"))

    def log_shared_density(self, states: Array) -> Float[Array, " k"]:
        return self._log_density(states, self.marked("shared"))


def spanning(kernel: Kernel, rows: Rows) -> Transformed:
    """The prior that spans the atoms fitted to regions of the data."""
    domain = kernel.domain(rows.x.shape[1:])
    regions = nearest_seeds(kernel, rows, _REGIONS) == jnp.arange(_REGIONS)[:, None]
    sets = jnp.concatenate([rows.weights[None], rows.weights * regions])
    free = jax.vmap(lambda atom: _released(domain, atom))(rough_atoms(kernel, rows, sets))
    free = jnp.where(jnp.isfinite(free), free, jnp.nan)
    low, high = jnp.nanmin(free, 0), jnp.nanmax(free, 0)

    def logs(free: Array) -> Float[Array, " n"]:
        atoms = jax.vmap(domain.atom_at)(free[None])
        return kernel.log_densities(atoms, rows.x, rows.known)[0]

    # A parameter with units spreads at least as far as one row leaves open.
    unit = jax.lax.rsqrt(matmul(rows.normalised().weights, jax.jacfwd(logs)(free[0]) ** 2))
    has_units = np.concatenate([_has_units(part) for part in domain.parts])
    reach, least = high / 2 - low / 2, jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    # On a log scale, one region of tied rows would draw the range towards needles.
    spread = jnp.where(has_units, jnp.maximum(reach, least), jnp.clip(reach, 1, 3))
    centre = jnp.where(has_units, low + reach, jnp.nanmedian(free, 0))
    return Transformed(domain.atom_at(centre), domain.sections(spread), domain=domain)


def _has_units(part: Real) -> np.ndarray:
    """The coordinates that are not released to a log or a logit, such as a factor's slopes."""
    return (
        ~part.is_scale
        if isinstance(part, FullCovariance)
        else np.full(part.size, type(part) is Real)
    )


def _released(domain: Domain, atom: Atom) -> Float[Array, " p"]:
    free = domain.map(lambda part, value: part.release(part.encode(value)), atom)
    return jnp.concatenate(domain.split(free))


def _read(values: Any) -> PyTree:
    if isinstance(values, Mapping):
        return {name: _read(value) for name, value in values.items()}
    return numbers(values)
