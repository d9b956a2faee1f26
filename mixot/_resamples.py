"""What `bootstrap` returns."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from mixot._arrays import is_concrete, replaced
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.transport import wasserstein
from mixot.transport._named_costs import CostLike
from mixot.uncertainty.calls import read_level, source_of
from mixot.uncertainty.entries import Entries, Estimates, Vector
from mixot.uncertainty.summary import Summary, tabulate


class Refits(eqx.Module):
    """Refits on resampled data. Those that did not converge are left out of every summary.

    Attributes:
        measures: A batch, with each one's atoms in the places of the fit's.
    """

    fit: Fit
    measures: MixingMeasure
    background_weights: Float[Array, " count"] | None
    converged: Bool[Array, " count"]

    @property
    def mixtures(self) -> Mixture:
        return replaced(
            self.fit.mixture, measure=self.measures, background_weight=self.background_weights
        )

    @property
    def standard_errors(self) -> Estimates:
        return _as_estimates(self, 0.5)[0]

    def intervals(self, level: ArrayLike = 0.95) -> tuple[Estimates, Estimates]:
        """The ends of percentile intervals."""
        _, lower, upper = _as_estimates(self, read_level(level))
        return lower, upper

    def radius(self, level: ArrayLike = 0.95, r: float = 1, *, cost: CostLike = None) -> Array:
        """The radius of a confidence ball for G about the fit, in W_r."""
        distances = wasserstein(self.measures, self.fit.measure, r, cost=cost)
        return jnp.nanquantile(self._kept(distances), read_level(level))

    def contains(
        self, G: MixingMeasure, level: ArrayLike = 0.95, r: float = 1, *, cost: CostLike = None
    ) -> Bool[Array, "*batch"]:
        """Whether G lies in that ball."""
        return wasserstein(G, self.fit.measure, r, cost=cost) <= self.radius(level, r, cost=cost)

    def density_band(
        self, x: ArrayLike, level: ArrayLike = 0.95, *, known: Any = None, pointwise: bool = False
    ) -> tuple[Array, Array]:
        """Ends that hold the density at all of x at once, or at each point if `pointwise`."""
        centre, level = self.fit.mixture.log_prob(x, known), read_level(level)
        gaps = self._kept(self.mixtures.log_prob(x, known) - centre)
        if pointwise:
            reach = jnp.nanquantile(abs(gaps), level, 0)
        else:
            unit = jnp.sqrt(jnp.nanmean(gaps**2, 0))
            scores = jnp.where(unit > 0, abs(gaps) / unit, 0).reshape(len(gaps), -1).max(1)
            reach = unit * jnp.nanquantile(self._kept(scores), level)
        reach = jnp.where(centre == -jnp.inf, 0, reach)
        return jnp.exp(centre - reach), jnp.exp(centre + reach)

    def summary(self, level: float = 0.95) -> Summary:
        """The fit's table, with these standard errors and intervals."""
        note = f"Standard errors and percentile intervals from {self.converged.sum()} refits."
        return tabulate(self.fit, level, _spread(self, read_level(level)), [note])

    @property
    def _entries(self) -> Entries:
        if self.fit.status.ndim:
            raise ValueError("This is a batch of bootstraps. Summarise each under jax.vmap.")
        return Entries(source_of(self.fit).constraints)

    def _kept(self, values: Array) -> Array:
        return jnp.where(self.converged.reshape(-1, *(1,) * (values.ndim - 1)), values, jnp.nan)

    def __repr__(self) -> str:
        if not eqx.is_array(self.converged) or not is_concrete(self.converged):
            return "Refits(...)"
        return f"Refits: {self.converged.sum()} of {self.converged.size} refits converged"


@eqx.filter_jit
def _as_estimates(refits: Refits, level: Any) -> list[Estimates]:
    return [refits._entries.estimates(vector) for vector in _spread(refits, level)]


@eqx.filter_jit
def _spread(refits: Refits, level: Any) -> tuple[Vector, Vector, Vector]:
    """Each entry's standard deviation and percentiles, over the refits that have its atom."""
    entries, fit = refits._entries, refits.fit
    centre = entries.vector(Estimates.of(fit.mixture))

    def of_refit(estimates: Estimates) -> Vector:
        known = entries.used(estimates.weights) | (jnp.arange(entries.size) < fit.measure.k)
        return jnp.where(known, entries.unwrapped(entries.vector(estimates), centre), jnp.nan)

    values = refits._kept(jax.vmap(of_refit)(Estimates.of(refits.mixtures)))
    gaps = values - centre
    size = jnp.nanmax(abs(gaps), 0)
    errors = size * jnp.nanstd(gaps / jnp.where(size > 0, size, 1), 0, ddof=1)
    lower, upper = jnp.nanquantile(values, jnp.stack([1 - level, 1 + level]) / 2, 0)
    # An entry that never moved rests on a bound, which does not make it certain.
    fixed = entries.fixed(centre.dtype)
    errors, lower, upper = (
        jnp.where(fixed | (size > 0), a, jnp.nan) for a in (errors, lower, upper)
    )
    return jnp.where(fixed, 0, errors), lower, upper
