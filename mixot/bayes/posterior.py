"""Draws from a posterior, and the summaries that label switching cannot disturb."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mixot import transport
from mixot._arrays import cast, is_concrete, replaced
from mixot._optional import optional
from mixot.bayes import _diagnostics
from mixot.bayes._new_group import impute
from mixot.bayes._random import log_dirichlet
from mixot.bayes._rows import single_rows
from mixot.bayes._threefry import fast_key
from mixot.bayes.priors import Hierarchy, MeasurePrior
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble, conform
from mixot.mixture import Mixture
from mixot.status import Status
from mixot.transport._batches import flattened
from mixot.transport._named_costs import CostLike, as_cost
from mixot.transport._voronoi import _cells as nearest_centres
from mixot.uncertainty.calls import read_level

ByDraw = Float[Array, "chain draw"]

# Chains agree if every R-hat is under this, and the truncation is harmless under this `overflow`.
R_HAT_LIMIT = 1.05
OVERFLOW_LIMIT = 0.01
# How many draws are tried as the point estimate, and how many it is compared with.
_CANDIDATES, _JUDGES = 64, 128
_MOST_ENTRIES = 2**29


class Ball(eqx.Module):
    """The measures within `radius` of `center`, in W_r."""

    center: MixingMeasure
    radius: Float[Array, ""]
    r: float = eqx.field(static=True)
    cost: transport.Cost

    def contains(self, G: MixingMeasure) -> Bool[Array, "*batch"]:
        return transport.wasserstein(G, self.center, self.r, cost=self.cost) <= self.radius


class Posterior(eqx.Module):
    """Draws of G. Every array has the leading axes (chain, draw).

    Attributes:
        prior: The prior, with every default filled in.
        clusters: The number of atoms that have a row.
        log_likelihood: The total over the rows, given the measure that each is drawn from.
        leftover: The mass of the atoms past the truncation, which one atom carries for them all.
        overflow: The chance that a longer truncation would have changed the next sweep.
        status: Zero, or under a transform the `Status` of invalid input, whose draws are NaN.
    """

    measure: MixingMeasure
    concentration: ByDraw
    clusters: Int[Array, "chain draw"]
    log_likelihood: ByDraw
    leftover: ByDraw
    overflow: ByDraw
    status: Int[Array, ""]
    kernel: Kernel
    prior: MeasurePrior | Hierarchy
    requires: tuple[str, ...] = eqx.field(static=True)

    @property
    def mixture(self) -> Mixture:
        """The density of a new row under each draw."""
        return Mixture(self.kernel, self.measure, self.requires)

    def log_predictive(self, x: ArrayLike, known: Any = None) -> Array:
        """The log posterior predictive density of each row by itself."""
        self._require_one()
        logs = self.mixture.log_prob(x, known)
        return logsumexp(logs, (0, 1)) - math.log(math.prod(logs.shape[:2]))

    def masses(self, reference: MixingMeasure | ArrayLike) -> Float[Array, "chain draw m"]:
        """Each draw's mass nearest to each atom of a measure, or to each of these atoms."""
        if not isinstance(reference, MixingMeasure):
            count = len(jax.tree.leaves(reference, lambda a: isinstance(a, list | tuple))[0])
            reference = MixingMeasure(np.full(count, 1 / count), reference)
        assert self.measure.domain is not None
        return _masses(self.measure, conform(reference, self.measure.domain, "the reference")[0])

    def estimate(
        self, r: float = 1, *, k: int | None = None, cost: CostLike = None
    ) -> MixingMeasure:
        """The draw of least expected W_r^r to the others, or with k, their W_2 barycentre."""
        judges = self._spaced(_JUDGES)
        if k is not None:
            return transport.barycenter(judges, k, key=jax.random.key(0), cost=cost, starts=4)
        candidates = self._spaced(_CANDIDATES)
        losses = transport.pairwise_wasserstein(candidates, judges, r, cost=cost, root=False)
        return jax.tree.map(lambda a: a[losses.mean(1).argmin()], candidates)

    def credible_ball(
        self,
        level: ArrayLike = 0.95,
        r: float = 1,
        *,
        center: MixingMeasure | None = None,
        cost: CostLike = None,
    ) -> Ball:
        """The least ball in W_r that holds this share of the draws, by default about `estimate`."""
        level = read_level(level)
        self._require_one()
        center = self.estimate(r, cost=cost) if center is None else center
        distances = transport.wasserstein(self.measure, center, r, cost=cost)
        return Ball(center, jnp.quantile(distances, level), r, as_cost(cost, center, center))

    def _require_one(self) -> None:
        if self.status.ndim:
            raise ValueError("This is a batch of posteriors. Summarise each under jax.vmap.")

    def _spaced(self, count: int) -> MixingMeasure:
        self._require_one()
        draws = flattened(self.measure)
        total = len(draws.weights)
        return draws[np.linspace(0, total - 1, min(count, total)).astype(int)]

    @property
    def quantities(self) -> dict[str, ByDraw]:
        """Numbers that ignore labels. `mean` and `spread` are those of G in its first field."""
        xp: Any = np if is_concrete(self.measure) else jnp
        weights, domain = xp.asarray(self.measure.weights), self.measure.domain
        assert domain is not None
        first = xp.asarray(domain.split(self.measure.atoms)[0]).reshape(*weights.shape, -1)
        if domain.parts[0].period:
            first = xp.concatenate([xp.cos(first), xp.sin(first)], -1)
        mean = (weights[..., None] * first).sum(-2, keepdims=True)
        return {
            "log_likelihood": self.log_likelihood,
            "clusters": self.clusters,
            "concentration": self.concentration,
            "mean": mean[..., 0, 0],
            "spread": xp.sqrt((weights * ((first - mean) ** 2).sum(-1)).sum(-1)),
            "entropy": -(weights * xp.log(xp.where(weights > 0, weights, 1))).sum(-1),
        }

    @property
    def r_hat(self) -> dict[str, Float[Array, ""]]:
        """Rank-normalised split R-hat of each of the `quantities`."""
        return {name: _diagnostics.r_hat(draws) for name, draws in self.quantities.items()}

    @property
    def ess(self) -> dict[str, Float[Array, ""]]:
        """Their bulk effective sample sizes."""
        return {name: _diagnostics.effective_size(a) for name, a in self.quantities.items()}

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the input was valid, the truncation harmless and every R-hat under 1.05."""
        holds = (self.status == 0) & (self.overflow.mean((-2, -1)) < OVERFLOW_LIMIT)
        for value in self.r_hat.values():
            holds &= value < R_HAT_LIMIT
        return holds

    def summary(self) -> str:
        """A table of the `quantities`, with 95% intervals and diagnostics."""
        if not is_concrete(self) or self.status.ndim:
            raise ValueError("Only one posterior, outside a transform, has a summary.")
        headings = "".join(f"{h:>11}" for h in ("mean", "sd", "2.5%", "97.5%", "R-hat", "ESS"))
        lines, r_hat, ess = [repr(self), " " * 14 + headings], self.r_hat, self.ess
        for name, draws in self.quantities.items():
            draws = np.asarray(draws, float)
            values = draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])
            cells = "".join(f"{value:11.5g}" for value in values)
            lines.append(f"{name:<14}{cells}{r_hat[name]:11.3f}{ess[name]:11.0f}")
        return "\n".join([*lines, f"Mean leftover mass {self.leftover.mean():.2g}."])

    def to_arviz(self) -> Any:
        """The `quantities` as ArviZ's posterior, and the truncation as its sample statistics."""
        arviz = optional("arviz", "arviz")
        statistics = {"leftover": self.leftover, "overflow": self.overflow}
        quantities = self.quantities
        # ArviZ keeps the shorter name for values by row.
        quantities["total_log_likelihood"] = quantities.pop("log_likelihood")
        groups: Any = {"posterior": quantities, "sample_stats": statistics}
        groups = jax.tree.map(np.asarray, groups)
        is_old = arviz.__version__.startswith("0.")
        return arviz.from_dict(**groups) if is_old else arviz.from_dict(groups)

    def __repr__(self) -> str:
        name = type(self).__name__
        if not eqx.is_array(self.status) or not is_concrete(self.status) or self.status.ndim:
            return f"{name}(...)"
        if self.status:
            return f"{name}: {Status(int(self.status)).name}"
        chains, draws, slots = self.measure.weights.shape
        return f"{name}: {chains} chains of {draws} draws, with at most {slots} atoms"


class HierarchicalPosterior(Posterior):
    """Draws of the base measure G, of α, and of each group's weights on the atoms of G."""

    alpha: ByDraw
    group_weights: Float[Array, "chain draw groups k"]
    _names: tuple[Any, ...] | None = eqx.field(static=True)

    __repr__ = Posterior.__repr__

    @property
    def base(self) -> MixingMeasure:
        return self.measure

    @property
    def names(self) -> tuple[Any, ...]:
        """The groups' labels, in the order of `groups`."""
        return self._names or tuple(range(self.group_weights.shape[-2]))

    @property
    def groups(self) -> MixingMeasure:
        """The groups' measures, with axes (chain, draw, group). Each holds a copy of the atoms."""
        axis, count = self.alpha.ndim, self.group_weights.shape[-2]
        entries = count * sum(a.size for a in jax.tree.leaves(self.measure.atoms))
        if entries > _MOST_ENTRIES:
            raise ValueError(
                f"A copy of the atoms for every group would hold {entries:.2g} numbers. Use "
                ".group(name), or .group_weights with .base.atoms."
            )
        atoms = jax.tree.map(
            lambda a: jnp.repeat(jnp.expand_dims(a, axis), count, axis), self.measure.atoms
        )
        return assemble(self.group_weights, atoms, self.measure.domain)

    def group(self, name: Any) -> MixingMeasure:
        """The draws of one group's measure."""
        if name not in self.names:
            raise ValueError(f"No group is labelled {name!r}. The first are {self.names[:5]}.")
        return replaced(self.measure, weights=self.group_weights[..., self.names.index(name), :])

    def new_group(self, key: PRNGKeyArray, x: Any = None, known: Any = None) -> MixingMeasure:
        """A new group's measure for each draw of G and α, given its rows x if it has any."""
        if x is not None:
            return replaced(self.measure, weights=self._impute(key, x, known)[0])
        shapes = self.alpha[..., None] * self.measure.weights
        return replaced(self.measure, weights=jnp.exp(log_dirichlet(fast_key(key), shapes)))

    def log_predictive_group(self, key: PRNGKeyArray, x: Any, known: Any = None) -> Array:
        """The log predictive density of a new group's rows together, by importance sampling."""
        self._require_one()
        return logsumexp(self._impute(key, x, known)[1]) - math.log(self.alpha.size)

    def _impute(self, key: PRNGKeyArray, x: Any, known: Any) -> tuple[Array, Array]:
        for name in set(self.requires) - set(known or ()):
            raise ValueError(f"This posterior was drawn with known[{name!r}], so pass it here.")
        rows, _, valid = single_rows(x, self.kernel, None, known, "weights", pad=False)
        if rows.x.shape[1:] != (shape := self.mixture.row_shape):
            raise ValueError(f"Rows must have shape {shape}, not {rows.x.shape[1:]}.")
        kernel, rows = cast((self.kernel, rows), self.alpha.dtype)
        law: Any = self.prior.base.atoms  # pyright: ignore[reportAttributeAccessIssue]
        drawn = impute(key, kernel, law, flattened(self.measure), self.alpha.ravel(), rows)
        weights, logs = (jnp.where(valid, a, jnp.nan) for a in drawn)
        return weights.reshape(self.measure.weights.shape), logs

    @property
    def quantities(self) -> dict[str, ByDraw]:
        return super().quantities | {"alpha": self.alpha}


@jax.jit
def _masses(draws: MixingMeasure, reference: MixingMeasure) -> Float[Array, "*batch m"]:
    def of_draw(G: MixingMeasure) -> Array:
        assert G.domain is not None
        cells = nearest_centres(G.domain, G.atoms, reference.atoms, reference.weights > 0)
        return jax.ops.segment_sum(G.weights, cells, reference.k)

    return jax.vmap(of_draw)(flattened(draws)).reshape(*draws.batch_shape, -1)
