"""Laws of atoms that are one array. Each posterior is the same law with a leading axis."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import domains
from mixot._arrays import eps, replaced
from mixot.bayes._random import LOG_ZERO, log_dirichlet, log_gamma
from mixot.bayes.atoms._base import ConjugatePrior, numbers, shaped, total_by_atom
from mixot.status import require, require_positive

Pair = tuple[Array, Array]


class _Elementary(ConjugatePrior):
    # The least and the greatest value of a draw.
    ends: ClassVar[tuple[float, float]]

    @property
    def _parameters(self) -> dict[str, Array]:
        names = (field.name for field in dataclasses.fields(self) if field.name != "domain")
        return {name: getattr(self, name) for name in names}

    def validate(self) -> Any:
        valid = True
        for name, value in self._parameters.items():
            valid &= require_positive(value, f"The {name} of a {type(self).__name__} prior")
        return valid

    def on(self, domain: domains.Domain) -> Self:
        name = type(self).__name__
        fits = isinstance(domain, domains.Real) and not domain.period and not np.any(domain.shared)
        if not (fits and domain.entangled != self.flat and np.array_equal(domain.ends, self.ends)):  # pyright: ignore
            raise ValueError(
                f"A {name} prior does not suit this kernel, whose atoms are {domain}. "
                "bayes.Transformed suits any kernel."
            )
        shape = domain.parts[0].shape
        own = {n: shaped(v, shape, f"The prior's {n}") for n, v in self._parameters.items()}
        return replaced(self, domain=domain, **own)

    def states(self, key: PRNGKeyArray, k: int) -> Array:
        shape = jnp.broadcast_shapes(*(value.shape for value in self._parameters.values()))
        own = {name: jnp.broadcast_to(v, (k, *shape)) for name, v in self._parameters.items()}
        return replaced(self, **own).draw(key)

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray) -> Array: ...

    @abc.abstractmethod
    def typical(self) -> Array: ...


class Normal(_Elementary):
    """N(mean, scale²) for each coordinate. Its statistics are the rows' precision and mean."""

    mean: Array = eqx.field(converter=numbers)
    scale: Array = eqx.field(converter=numbers)

    ends = (-np.inf, np.inf)

    def validate(self) -> Any:
        finite = require(abs(self.mean) < np.inf, "The mean of a Normal prior must be finite.")
        return finite & require_positive(self.scale, "The scale of a Normal prior")

    def given(self, statistics: Pair, states: Array) -> Self:
        precision, mean = statistics
        odds = precision * self.scale * self.scale
        centre = jnp.where(odds > 0, mean + (self.mean - mean) / (1 + odds), self.mean)
        return replaced(self, mean=centre, scale=self.scale * jax.lax.rsqrt(1 + odds))

    def draw(self, key: PRNGKeyArray) -> Array:
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape, self.mean.dtype)

    def log_density(self, states: Array) -> Float[Array, " k"]:
        logs = stats.norm.logpdf((states - self.mean) / self.scale) - jnp.log(self.scale)
        return total_by_atom(logs)

    def typical(self) -> Array:
        return self.mean


class Gamma(_Elementary):
    """Gamma(shape, rate), for a rate or a concentration. Its statistics add to the two."""

    shape: Array = eqx.field(converter=numbers)
    rate: Array = eqx.field(converter=numbers)

    ends = (0, np.inf)

    def given(self, statistics: Pair, states: Array) -> Self:
        return replaced(self, shape=self.shape + statistics[0], rate=self.rate + statistics[1])

    def draw(self, key: PRNGKeyArray) -> Array:
        return jnp.maximum(jnp.exp(log_gamma(key, self.shape)) / self.rate, 1e-30)

    def log_density(self, states: Array) -> Float[Array, " k"]:
        logs = stats.gamma.logpdf(states * self.rate, self.shape) + jnp.log(self.rate)
        return total_by_atom(logs)

    def typical(self) -> Array:
        return self.shape / self.rate


class Beta(_Elementary):
    """Beta(successes, failures) for each probability. Its statistics add to the two."""

    successes: Array = eqx.field(converter=numbers)
    failures: Array = eqx.field(converter=numbers)

    ends = (0, 1)

    def given(self, statistics: Pair, states: Array) -> Self:
        successes, failures = statistics
        return replaced(
            self, successes=self.successes + successes, failures=self.failures + failures
        )

    def draw(self, key: PRNGKeyArray) -> Array:
        first, second = log_gamma(key, jnp.stack([self.successes, self.failures]))
        return jnp.clip(jax.nn.sigmoid(first - second), 1e-30, 1 - eps(first))

    def log_density(self, states: Array) -> Float[Array, " k"]:
        return total_by_atom(stats.beta.logpdf(states, self.successes, self.failures))

    def typical(self) -> Array:
        return self.successes / (self.successes + self.failures)


class Dirichlet(_Elementary):
    """Dirichlet(concentration) for each set of probabilities. Its statistics are counts.

    States are log probabilities, since those of a sparse topic underflow.
    """

    concentration: Array = eqx.field(converter=numbers)

    ends = (0, np.inf)

    @property
    def flat(self) -> bool:
        return False

    @property
    def _used(self) -> Any:
        return self.domain.used if isinstance(self.domain, domains.Simplex) else True

    def to_atoms(self, states: Array) -> Array:
        return jnp.exp(states)

    def to_states(self, atoms: Array) -> Array:
        return jnp.maximum(jnp.log(atoms), LOG_ZERO)

    def given(self, statistics: Array, states: Array) -> Self:
        return replaced(self, concentration=self.concentration + statistics)

    def draw(self, key: PRNGKeyArray) -> Array:
        if self.concentration.ndim < 2:
            raise ValueError(
                "Give Dirichlet a concentration for each outcome, to set their number."
            )
        return jnp.maximum(log_dirichlet(key, self.concentration * self._used), LOG_ZERO)

    def log_density(self, states: Array) -> Float[Array, " k"]:
        counts = jnp.broadcast_to(self.concentration * self._used, states.shape)
        terms = jnp.where(self._used, counts * states - gammaln(counts), 0)
        return total_by_atom(terms.sum(-1) + gammaln(counts.sum(-1)))

    def typical(self) -> Array:
        counts = self.concentration * self._used
        return self.to_states(counts / counts.sum(-1, keepdims=True))
