"""The prior of a normal kernel's mean and its variance or covariance."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, multigammaln
from jaxtyping import Array, Float, PRNGKeyArray

from mixot import domains
from mixot._arrays import matmul, replaced
from mixot._lapack import cholesky, solve_lower, whitening
from mixot.bayes._cells import Cells
from mixot.bayes._gaussian import Gaussian, log_determinant
from mixot.bayes._random import log_gamma
from mixot.bayes.atoms._base import ConjugatePrior, numbers, shaped, total_by_atom
from mixot.bayes.atoms._elementary import Normal
from mixot.status import require_positive

State = dict[str, Array]


class Moments(NamedTuple):
    """Each cluster's rows, their mean, and their squares about it in a variance's shape."""

    size: Float[Array, " k"]
    mean: Array
    scatter: Array


class MeanAndVariance(ConjugatePrior):
    """A normal mean, and apart from it an inverse-gamma variance or inverse-Wishart covariance.

    The two are independent, so a cluster far from the centre is not taken to be wide.

    Args:
        mean: The centre of the atoms' means, for all columns or for each.
        scale: Their standard deviation.
        variance: The prior mean of a column's variance.
        strength: The number of rows that `variance` is worth.
    """

    mean: Array = eqx.field(converter=numbers)
    scale: Array = eqx.field(converter=numbers)
    variance: Array = eqx.field(converter=numbers)
    strength: Array = eqx.field(converter=numbers, default=1.0)

    def validate(self) -> Any:
        valid = self._means.validate()
        for name in ("variance", "strength"):
            valid &= require_positive(getattr(self, name), f"The prior's {name}")
        return valid

    def on(self, domain: domains.Domain) -> Self:
        if domain.paths not in ((("mean",), ("variance",)), (("mean",), ("covariance",))):
            raise ValueError(f"MeanAndVariance does not suit a kernel whose atoms are {domain}.")
        shape = domain.parts[0].shape
        own = {n: shaped(getattr(self, n), shape, n) for n in ("mean", "scale", "variance")}
        return replaced(self, domain=domain, strength=shaped(self.strength, (), "strength"), **own)

    @property
    def _means(self) -> Normal:
        return Normal(self.mean, self.scale)

    @property
    def _name(self) -> str:
        assert isinstance(self.domain, domains.Record)
        return self.domain.names[1]

    @property
    def _part(self) -> domains.Real:
        assert self.domain is not None
        return self.domain.parts[1]

    @property
    def flat(self) -> bool:
        return not self._part.entangled

    def _squares(self, gaps: Float[Array, "k ..."]) -> Array:
        """In the shape of a variance. One that serves every column has their sum."""
        if not self.flat:
            return gaps[:, None] * gaps[:, :, None]
        return gaps**2 if self._part.shape else total_by_atom(gaps**2)

    def moments(self, x: Array, cells: Cells) -> Moments:
        count, mean = cells.mean(x)
        scatter = cells.sum(self._squares(x - cells.by_row(mean)))
        return Moments(count.reshape(cells.count, -1)[:, 0], mean, scatter)

    def _variances(self, count: Float[Array, " k"], scatter: Array) -> "_InverseWishart":
        if not self.flat:
            degrees = len(self.mean) + 1 + self.strength + count
            return _InverseWishart(degrees, self.strength * jnp.diag(self.variance) + scatter, True)
        own = self.variance if self._part.shape else self.variance.mean()
        degrees = 2 + self.strength + _by_atom(count, scatter) * (self.mean.size // own.size)
        return _InverseWishart(degrees, self.strength * own + scatter, False)

    def _unseen(self, k: int) -> "_InverseWishart":
        zeros = jnp.zeros((k, *self._part.shape), jnp.asarray(self.mean).dtype)
        return self._variances(total_by_atom(zeros), zeros)

    def states(self, key: PRNGKeyArray, k: int) -> State:
        if self.domain is None:
            shape = jnp.broadcast_shapes(self.mean.shape, self.scale.shape, self.variance.shape)
            spread: dict[str, Any] = {"variance": domains.Variance()}
            if shape:
                spread = {"covariance": domains.FullCovariance(2 * shape, dimension=shape[0])}
            return self.on(domains.Record(mean=domains.Real(shape), **spread)).states(key, k)
        first, second = jax.random.split(key)
        variances = self._unseen(1 if self._part.shared else k).draw(second)
        variances = jnp.broadcast_to(variances, (k, *self._part.shape))
        return {"mean": self._means.states(first, k), self._name: variances}

    def log_density(self, states: State) -> Float[Array, " k"]:
        logs = self._means.log_density(states["mean"])
        return logs if self._part.shared else logs + self.log_shared_density(states)

    def log_shared_density(self, states: State) -> Float[Array, " k"]:
        return self._unseen(len(states["mean"])).log_density(states[self._name])

    def between(self, gap: State) -> State:
        added = self._squares(gap["mean"][None])[0] * (self._part.size / self.mean.size)
        return {"mean": 0 * gap["mean"], self._name: 0 * added if self._part.shared else added}

    def given(self, statistics: Moments, states: State) -> "_Conditional":
        # The variance's law is exact only under a flat prior for the mean.
        variances = self._variances(jnp.maximum(statistics.size - 1, 0), statistics.scatter)
        return _Conditional(self, statistics, variances, states[self._name])

    def _scatter_about(self, statistics: Moments, states: State) -> Array:
        squares = self._squares(statistics.mean - states["mean"])
        return statistics.scatter + _by_atom(statistics.size, squares) * squares

    def gibbs(self, key: PRNGKeyArray, statistics: Moments, states: State) -> State:
        variances = self._variances(statistics.size, self._scatter_about(statistics, states))
        return _Conditional(self, statistics, variances, states[self._name]).draw(key)

    def gibbs_shared(self, key: PRNGKeyArray, statistics: Moments, states: State) -> State:
        if not self._part.shared:
            return states
        pooled = statistics.size, self._scatter_about(statistics, states)
        variance = self._variances(*(a.sum(0, keepdims=True) for a in pooled)).draw(key)
        return states | {self._name: jnp.broadcast_to(variance, pooled[1].shape)}


class _InverseWishart(NamedTuple):
    """For matrices, or else for each entry, where it is the inverse gamma."""

    degrees: Array
    scatter: Array
    is_matrix: bool

    def draw(self, key: PRNGKeyArray) -> Array:
        if not self.is_matrix:
            shape = jnp.broadcast_to(self.degrees / 2, self.scatter.shape)
            return self.scatter / 2 * jnp.exp(-log_gamma(key, shape))
        # Bartlett's decomposition of the precision.
        first, second = jax.random.split(key)
        d, dtype = self.scatter.shape[-1], self.scatter.dtype
        logs = log_gamma(first, (self.degrees[:, None] - jnp.arange(d, dtype=dtype)) / 2)
        factor = jnp.tril(jax.random.normal(second, self.scatter.shape, dtype), -1)
        factor += jnp.sqrt(2 * jnp.exp(logs))[:, None] * jnp.eye(d, dtype=dtype)
        root = jax.vmap(solve_lower)(factor, jax.vmap(cholesky)(self.scatter).mT)
        product = matmul(root.mT, root)
        return (product + product.mT) / 2

    def log_density(self, variances: Array) -> Float[Array, " k"]:
        half = self.degrees / 2
        if not self.is_matrix:
            ratio = self.scatter / (2 * variances)
            return total_by_atom(half * jnp.log(ratio) - ratio - gammaln(half) - jnp.log(variances))
        d, (factor, inverse) = variances.shape[-1], jax.vmap(whitening)(variances)
        ratio = matmul(inverse, jax.vmap(cholesky)(self.scatter / 2))
        logs = self.degrees * log_determinant(ratio) - total_by_atom(ratio**2)
        return logs - multigammaln(half, d) - (d + 1) * log_determinant(factor)

    def typical(self) -> Array:
        d = self.scatter.shape[-1] if self.is_matrix else 1
        return self.scatter / _by_atom(self.degrees - d - 1, self.scatter)


class _Conditional(NamedTuple):
    """A variance from `variances`, or the `current` shared one, and then the mean given it."""

    prior: MeanAndVariance
    statistics: Moments
    variances: _InverseWishart
    current: Array

    def _means(self, variances: Array) -> Any:
        prior, (count, mean, _) = self.prior, self.statistics
        if prior.flat:
            precision = _by_atom(_by_atom(count, variances) / variances, mean)
            return prior._means.given((precision, mean), mean)
        # In units of the prior's scale.
        identity = jnp.eye(len(prior.mean), dtype=mean.dtype)
        own = jax.vmap(whitening)(variances)[1] * prior.scale
        factor, inverse = jax.vmap(whitening)(identity + count[:, None, None] * matmul(own.mT, own))
        mean = jnp.where(count[:, None] > 0, mean, prior.mean)
        law = Gaussian(mean, factor / prior.scale[:, None], inverse * prior.scale)
        return law._replace(mean=mean + law.colour(law.pull((prior.mean - mean) / prior.scale**2)))

    def draw(self, key: PRNGKeyArray) -> State:
        first, second = jax.random.split(key)
        variances = self.current if self.prior._part.shared else self.variances.draw(first)
        return {"mean": self._means(variances).draw(second), self.prior._name: variances}

    def log_density(self, states: State) -> Float[Array, " k"]:
        variances = states[self.prior._name]
        logs = self._means(variances).log_density(states["mean"])
        return logs if self.prior._part.shared else logs + self.variances.log_density(variances)

    def typical(self) -> State:
        variances = self.current if self.prior._part.shared else self.variances.typical()
        return {"mean": self._means(variances).mean, self.prior._name: variances}


def _by_atom(values: Array, like: Array) -> Array:
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
