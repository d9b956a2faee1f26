"""A conjugate prior for each column of an `Independent` kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import domains
from mixot._arrays import replaced
from mixot.bayes.atoms._base import AtomPrior, ConjugatePrior

ByColumn = dict[Any, Any]


class Columns(ConjugatePrior):
    """Independent priors for the columns: a list, or a dict by name, as the kernel has them."""

    priors: ByColumn

    def __init__(self, priors: Sequence[ConjugatePrior] | Mapping[Any, ConjugatePrior]):
        self.priors = dict(priors if isinstance(priors, Mapping) else enumerate(priors))
        self.domain = None
        if not all(isinstance(prior, AtomPrior) for prior in self.priors.values()):
            raise TypeError("Columns takes a prior for each column, such as bayes.Gamma(1, 1).")

    def validate(self) -> Any:
        valid = True
        for prior in self.priors.values():
            valid &= prior.validate()
        return valid

    def on(self, domain: domains.Domain) -> Self:
        if not isinstance(domain, domains.Columns) or set(domain.names) != set(self.priors):
            raise ValueError(f"Columns needs an Independent kernel of {list(self.priors)}.")
        priors = {name: self.priors[name].on(own) for name, own in domain.fields}
        return replaced(self, priors=priors, domain=domain)

    @property
    def flat(self) -> bool:
        return False

    def states(self, key: PRNGKeyArray, k: int) -> ByColumn:
        return _each(self.priors, "states", dict.fromkeys(self.priors, k), key=key)

    def log_density(self, states: ByColumn) -> Float[Array, " k"]:
        return _Conditionals(self.priors).log_density(states)

    def to_atoms(self, states: ByColumn) -> ByColumn:
        return _each(self.priors, "to_atoms", states)

    def to_states(self, atoms: ByColumn) -> ByColumn:
        return _each(self.priors, "to_states", atoms)

    def given(self, statistics: ByColumn, states: ByColumn) -> "_Conditionals":
        return _Conditionals(_each(self.priors, "given", statistics, states))

    def gibbs(self, key: PRNGKeyArray, statistics: ByColumn, states: ByColumn) -> ByColumn:
        return _each(self.priors, "gibbs", statistics, states, key=key)

    def gibbs_shared(self, key: PRNGKeyArray, statistics: ByColumn, states: ByColumn) -> ByColumn:
        return _each(self.priors, "gibbs_shared", statistics, states, key=key)


class _Conditionals(NamedTuple):
    laws: ByColumn

    def draw(self, key: PRNGKeyArray) -> ByColumn:
        return _each(self.laws, "draw", key=key)

    def log_density(self, states: ByColumn) -> Float[Array, " k"]:
        return jnp.stack(list(_each(self.laws, "log_density", states).values())).sum(0)

    def typical(self) -> ByColumn:
        return _each(self.laws, "typical")


def _each(
    laws: ByColumn, method: str, *arguments: ByColumn, key: PRNGKeyArray | None = None
) -> ByColumn:
    """Each column's own method, on a key of its own and its part of the arguments."""
    results = {}
    for number, (name, law) in enumerate(laws.items()):
        keys = () if key is None else (jax.random.fold_in(key, number),)
        results[name] = getattr(law, method)(*keys, *(own[name] for own in arguments))
    return results
