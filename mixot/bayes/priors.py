"""Priors on mixing measures: to draw from, and to say what a sampler needs of each."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, gammaln, logsumexp, xlog1py
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mixot._arrays import MASS_TOLERANCE, as_numbers, is_concrete
from mixot._programs import bounded_jit
from mixot.bayes import _concentration
from mixot.bayes._concentration import Concentration, Scalar, read_concentration
from mixot.bayes._random import choose, log_dirichlet
from mixot.bayes._threefry import fast_key
from mixot.bayes.atoms import AtomPrior, Gamma
from mixot.measure import MixingMeasure, assemble
from mixot.status import positive_integer, require

# The default truncation of a draw from a prior leaves about this much mass over.
_LEFTOVER = 1e-6
_MOST_SLOTS = 100_000

Counts = Float[Array, " slots"]


class Weights(NamedTuple):
    """A draw of the weights, given clusters that fill the first slots.

    Attributes:
        width: The number of slots that have weight.
        leftover: The mass that stands for the atoms without a slot.
        overflow: The chance that more slots would have changed the next partition.
    """

    logs: Float[Array, " slots"]
    width: Int[Array, ""]
    leftover: Scalar
    overflow: Scalar


class Draw(NamedTuple):
    """A measure from a prior. Its last atom carries the `leftover` mass of all later ones."""

    measure: MixingMeasure
    leftover: Scalar
    concentration: Scalar


class HierarchicalDraw(NamedTuple):
    """A base measure G, and a batch of measures from DP(alpha G) on the same atoms."""

    base: MixingMeasure
    groups: MixingMeasure
    alpha: Scalar
    leftover: Scalar
    concentration: Scalar


class MeasurePrior(eqx.Module):
    """A law of G: random weights, on atoms that are independent draws from `atoms`."""

    concentration: Concentration
    atoms: AtomPrior | MixingMeasure | None

    def __check_init__(self) -> None:
        if not isinstance(self.atoms, AtomPrior | MixingMeasure | None):
            raise TypeError(f"atoms must be a law such as bayes.Normal(0, 1), not {self.atoms!r}.")

    def sample(self, key: PRNGKeyArray, truncation: int | None = None) -> Draw:
        """One measure, with at most `truncation` atoms. The default leaves about 1e-6 over."""
        if self.atoms is None:
            raise ValueError("To draw from a prior, give it atoms=, such as bayes.Normal(0, 1).")
        return _sample(self, key, self.slots(truncation) or self._enough_slots())

    def validate(self) -> Any:
        valid = _concentration.validate_concentration(self.concentration, "concentration")
        return valid & self.atoms.validate() if isinstance(self.atoms, AtomPrior) else valid

    def slots(self, truncation: int | None) -> int | None:
        """The most atoms of a measure, or None if that is still open."""
        return None if truncation is None else positive_integer(truncation, "truncation")

    def first_clusters(self, proposed: Int[Array, ""], slots: int) -> Array | int:
        """The number of clusters from which a chain starts."""
        return proposed

    def _enough_slots(self) -> int:
        if not is_concrete(self._decay_parameters):
            raise ValueError("A prior with traced parameters needs truncation=.")
        count = 2 + math.log(_LEFTOVER) / math.log1p(-min(self._stopping_chance(), 0.5))
        if count > _MOST_SLOTS:
            raise ValueError(f"This prior needs about {count:.0f} atoms. Give truncation=.")
        return int(count)

    @property
    def _decay_parameters(self) -> Any:
        return self.concentration

    def _stopping_chance(self) -> float:
        """The share by which each further slot lowers the error of truncation."""
        raise NotImplementedError

    @abc.abstractmethod
    def weights(self, key: PRNGKeyArray, value: Scalar, counts: Counts, unit: int) -> Weights:
        """Given the concentration's `value`. Slots come cheapest in multiples of `unit`."""

    @abc.abstractmethod
    def update_concentration(self, key: PRNGKeyArray, value: Scalar, counts: Counts) -> Scalar: ...

    @abc.abstractmethod
    def log_split(self, value: Scalar, counts: Counts, merged: Scalar, size: Scalar) -> Scalar:
        """The log prior odds of splitting one of `merged` clusters, which has `size` members.

        With shares u and 1 - u, a split has the further factors (u (1 - u))^(`pseudocount` - 1),
        and a share for each member.
        """

    @abc.abstractmethod
    def pseudocount(self, value: Scalar) -> Scalar: ...


class DirichletProcess(MeasurePrior):
    """DP(concentration × atoms).

    Args:
        concentration: A number, or a `Gamma` prior. By default `Gamma(1, 1)`.
        atoms: The law H of an atom. If it is a `MixingMeasure`, draws are exact.
    """

    def __init__(self, concentration: Any = None, atoms: AtomPrior | MixingMeasure | None = None):
        concentration = Gamma(1, 1) if concentration is None else concentration
        self.concentration, self.atoms = read_concentration(concentration, "concentration"), atoms

    def slots(self, truncation: int | None) -> int | None:
        return self.atoms.k if isinstance(self.atoms, MixingMeasure) else super().slots(truncation)

    def _stopping_chance(self) -> float:
        prior = self.concentration
        large = (
            (prior.shape + 4 * prior.shape**0.5) / prior.rate if isinstance(prior, Gamma) else prior
        )
        return 1 / (1 + float(large))

    def weights(self, key: PRNGKeyArray, value: Scalar, counts: Counts, unit: int) -> Weights:
        """Dirichlet weights for the clusters and the rest, which is broken into sticks."""
        first, second = jax.random.split(key)
        slot, clusters, total = jnp.arange(len(counts)), jnp.sum(counts > 0), counts.sum()
        logs = log_dirichlet(first, jnp.append(counts, value))
        shrinkage = jax.random.exponential(second, counts.shape, counts.dtype) / value
        shrinkage = jnp.where(slot < clusters, 0, jnp.minimum(shrinkage, 1e20))
        rest = logs[-1] - jnp.cumsum(jnp.pad(shrinkage[:-1], (1, 0)))
        # One atom can stand for all later ones, until two members fall on it at once.
        needed = clusters + 1 + jnp.sum((slot >= clusters) & (jnp.exp(rest) * (total + 100) > 0.01))
        width = jnp.minimum(-(-needed // unit) * unit, len(counts)).astype(jnp.int32)
        sticks = jnp.where(slot < width - 1, rest + jnp.log(-jnp.expm1(-shrinkage)), rest)
        logs = jnp.where(slot < clusters, logs[:-1], jnp.where(slot < width, sticks, -jnp.inf))
        leftover = jnp.exp(rest[width - 1])
        overflow = jnp.where(clusters < width, jnp.minimum((total * leftover) ** 2 / 2, 1), 1)
        return Weights(jax.nn.log_softmax(logs), width, leftover, overflow)

    def update_concentration(self, key: PRNGKeyArray, value: Scalar, counts: Counts) -> Scalar:
        clusters, total = jnp.sum(counts > 0, dtype=counts.dtype), counts.sum(keepdims=True)
        return _concentration.update_from_tables(key, self.concentration, value, clusters, total)

    def log_split(self, value: Scalar, counts: Counts, merged: Scalar, size: Scalar) -> Scalar:
        return jnp.log(value)

    def pseudocount(self, value: Scalar) -> Scalar:
        return jnp.zeros_like(value)


class _Finite(MeasurePrior):
    """Symmetric Dirichlet weights on a number of atoms that has a prior."""

    @abc.abstractmethod
    def _orders(self, slots: int, dtype: Any) -> tuple[Array, Array]:
        """Numbers of atoms, reaching past the slots if the prior does, and their log priors."""

    def _order_logs(self, value: Scalar, counts: Counts, clusters: Scalar) -> tuple[Array, Array]:
        """The orders, and for each the factors of a partition's probability that depend on it."""
        k, logs = self._orders(len(counts), counts.dtype)
        logs += gammaln(k + 1) - gammaln(jnp.maximum(k - clusters, 0) + 1)
        logs += jnp.where(counts.sum() > 0, betaln(k * value, counts.sum()), 0)
        return k, jnp.where(k >= clusters, logs, -jnp.inf)

    def _log_partitions(self, value: Scalar, counts: Counts, clusters: Scalar) -> Scalar:
        k, logs = self._order_logs(value, counts, clusters)
        return logsumexp(logs, where=k <= len(counts))

    def weights(self, key: PRNGKeyArray, value: Scalar, counts: Counts, unit: int) -> Weights:
        first, second = jax.random.split(key)
        k, logs = self._order_logs(value, counts, jnp.sum(counts > 0, dtype=counts.dtype))
        width = k[choose(first, jnp.where(k <= len(counts), logs, -jnp.inf))].astype(jnp.int32)
        overflow = jnp.sum(jax.nn.softmax(logs), where=k > len(counts))
        shapes = jnp.where(jnp.arange(len(counts)) < width, counts + value, 0)
        return Weights(log_dirichlet(second, shapes), width, overflow, overflow)

    def update_concentration(self, key: PRNGKeyArray, value: Scalar, counts: Counts) -> Scalar:
        clusters = jnp.sum(counts > 0, dtype=counts.dtype)

        def log_likelihood(value: Scalar) -> Scalar:
            within = jnp.sum(betaln(value, jnp.maximum(counts, 1)), where=counts > 0)
            return self._log_partitions(value, counts, clusters) - within

        prior = self.concentration
        return _concentration.update_concentration(key, prior, value, log_likelihood, clusters - 1)

    def log_split(self, value: Scalar, counts: Counts, merged: Scalar, size: Scalar) -> Scalar:
        after, before = (self._log_partitions(value, counts, merged + more) for more in (1, 0))
        return after - before - betaln(value, size + value)

    def pseudocount(self, value: Scalar) -> Scalar:
        return value


class FiniteDirichlet(_Finite):
    """k atoms, with Dirichlet(concentration, ..., concentration) weights."""

    k: int = eqx.field(static=True)

    def __init__(self, k: int, concentration: Any = 1.0, atoms: AtomPrior | None = None):
        self.k = positive_integer(k, "k")
        self.concentration, self.atoms = read_concentration(concentration, "concentration"), atoms

    def slots(self, truncation: int | None) -> int:
        if truncation is not None:
            raise ValueError(f"A prior of {self.k} atoms takes no truncation.")
        return self.k

    def first_clusters(self, proposed: Int[Array, ""], slots: int) -> int:
        return self.k

    def _orders(self, slots: int, dtype: Any) -> tuple[Array, Array]:
        return jnp.full(1, self.k, dtype), jnp.zeros(1, dtype)


class MixtureOfFiniteMixtures(_Finite):
    """A random number of atoms, with Dirichlet(concentration, ..., concentration) weights.

    Its `leftover` is the probability of more atoms than there are slots.

    Args:
        order: The mean of a geometric prior on 1, 2, 3, ..., or the probability of each of those.
    """

    order: Float[Array, "..."]

    def __init__(self, order: Any = 5.0, concentration: Any = 1.0, atoms: AtomPrior | None = None):
        self.order = as_numbers(order, "order")
        self.concentration, self.atoms = read_concentration(concentration, "concentration"), atoms
        self.validate()

    def validate(self) -> Any:
        order = self.order
        holds = (order >= 1) & (order < np.inf)
        if order.ndim:
            holds = (order >= 0) & (abs(order.sum() - 1) < MASS_TOLERANCE) & (order.ndim == 1)
        message = "order must be a mean of at least 1, or probabilities that sum to one."
        return super().validate() & require(holds, message)

    def slots(self, truncation: int | None) -> int | None:
        return len(self.order) if self.order.ndim and not truncation else super().slots(truncation)

    def first_clusters(self, proposed: Int[Array, ""], slots: int) -> Array:
        k, logs = self._orders(slots, self.order.dtype)
        return jnp.minimum(proposed, k.max(where=logs > -jnp.inf, initial=1).astype(jnp.int32))

    @property
    def _decay_parameters(self) -> Any:
        return self.order

    def _stopping_chance(self) -> float:
        return 1 / float(self.order)

    def _orders(self, slots: int, dtype: Any) -> tuple[Array, Array]:
        k = jnp.arange(1, 1 + (len(self.order) if self.order.ndim else slots + 1), dtype=dtype)
        if self.order.ndim:
            return k, jnp.log(self.order)
        # The first order without a slot carries the prior's whole tail.
        return k, xlog1py(k - 1, -1 / self.order) - (k <= slots) * jnp.log(self.order)


class Hierarchy(eqx.Module):
    """G from the prior `base`, and for each group a measure from DP(alpha G).

    With a `DirichletProcess` it is the HDP, and with a `FiniteDirichlet` an admixture such as LDA.

    Args:
        alpha: A number, or a `Gamma` prior. By default `Gamma(1, 0.1)`.
    """

    base: MeasurePrior
    alpha: Concentration

    def __init__(self, base: MeasurePrior, alpha: Any = None):
        if not isinstance(base, MeasurePrior):
            raise TypeError(f"base must be a prior such as bayes.DirichletProcess(), not {base!r}.")
        self.base = base
        self.alpha = read_concentration(Gamma(1, 0.1) if alpha is None else alpha, "alpha")

    def validate(self) -> Any:
        return self.base.validate() & _concentration.validate_concentration(self.alpha, "alpha")

    def sample(
        self, key: PRNGKeyArray, groups: int, truncation: int | None = None
    ) -> HierarchicalDraw:
        """G, and the measures of this many groups."""
        first, second, third = jax.random.split(key, 3)
        top = self.base.sample(first, truncation)
        alpha = _concentration.draw_concentration(second, self.alpha)
        keys = jax.random.split(third, positive_integer(groups, "groups"))
        measures = jax.vmap(DirichletProcess(alpha, top.measure).sample)(keys).measure
        return HierarchicalDraw(top.measure, measures, alpha, top.leftover, top.concentration)


@bounded_jit
def _sample(prior: MeasurePrior, key: PRNGKeyArray, slots: int) -> Draw:
    first, second, third = jax.random.split(fast_key(key), 3)
    value, law = _concentration.draw_concentration(first, prior.concentration), prior.atoms
    spoilt = jnp.where(prior.validate(), 0, jnp.nan).astype(value.dtype)
    if isinstance(law, MixingMeasure):
        if not isinstance(prior, DirichletProcess):
            raise TypeError("Only a DirichletProcess takes a MixingMeasure as its atoms.")
        weights = jnp.exp(log_dirichlet(second, value * law.weights)) + spoilt
        return Draw(assemble(weights, law.atoms, law.domain), spoilt, value)
    assert law is not None
    drawn = prior.weights(second, value, jnp.zeros(slots, value.dtype), slots)
    measure = assemble(jnp.exp(drawn.logs) + spoilt, law.sample(third, slots), law.domain)
    return Draw(measure, drawn.leftover, value)
