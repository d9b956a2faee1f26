from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mixot._arrays import as_numbers, frozen, safe_divide
from mixot.data import Known, Rows
from mixot.domains import UnitInterval
from mixot.kernels._base import Scalar, Shape
from mixot.kernels._counts import CountKernel, is_count, log_poisson, off_zero
from mixot.status import require


class Binomial(CountKernel):
    """Binomial(trials, θ). Atoms are probabilities, 0 and 1 included.

    Args:
        trials: The number of trials. `known["trials"]` replaces it row by row.
    """

    trials: Array

    known_names = ("trials",)
    sufficient = "means"  # pyright: ignore

    def __init__(self, trials: ArrayLike = 1):
        self.trials = as_numbers(trials, "trials")
        if self.trials.ndim:
            raise ValueError('trials must be one number. Pass known={"trials": ...} for each row.')
        self.validate()

    def validate(self) -> Any:
        holds = is_count(self.trials) & (self.trials > 0) & (self.trials < np.inf)
        return require(holds, "trials must be a positive whole number.")

    def _trials(self, known: dict[str, Any]) -> Array:
        return known.get("trials", self.trials)

    def domain(self, shape: Shape) -> UnitInterval:
        return UnitInterval()

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        within = {"x counts successes, which cannot exceed the trials": x <= self._trials(known)}
        return super().support(x, known) | within

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        if "trials" not in known:
            return {}
        holds = is_count(known["trials"]) & (known["trials"] < np.inf)
        return {'known["trials"] must be a whole number, and not negative': holds}

    def feature(self, x: Array, known: Known) -> Array:
        return safe_divide(x, self._trials(known))

    def precision(self, rows: Rows) -> Array:
        return jnp.broadcast_to(self._trials(rows.known), rows.x.shape)

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        trials = self._trials(known)
        return _log_binomial(x, trials, trials * atom, trials * (1 - atom))

    def smooth_log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        trials = self._trials(known)
        return _log_binomial(x, trials, off_zero(trials * atom), off_zero(trials * (1 - atom)))

    def sample(self, key: PRNGKeyArray, atoms: Array, labels: Array, known: Known) -> Array:
        return jax.random.binomial(key, self._trials(known), atoms[labels], dtype=atoms.dtype)

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        trials = self._trials(known)
        return trials * atom, trials * atom * (1 - atom)

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, self._trials(known)

    def tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        trials = frozen(self._trials(known))
        inside = (x >= 0) & (x < trials)
        count = frozen(jnp.where(inside, jnp.floor(x), 0))
        rest = jnp.maximum(trials - count, 1)
        p = 1 - off_zero(1 - atom)
        p = jnp.where(atom < 0.5, off_zero(atom * trials) / jnp.maximum(trials, 1), p)
        below, above = betainc(rest, count + 1, 1 - p), betainc(count + 1, rest, p)
        return jnp.where(inside, below, x >= 0), jnp.where(inside, above, x < 0)

    def log_characteristic(self, w: Array, atom: Array, known: Known) -> tuple[Array, Array]:
        trials, sine = self._trials(known), jnp.sin(w / 2) ** 2
        log_modulus = jnp.log1p(-4 * atom * (1 - atom) * sine) / 2
        return trials * log_modulus, trials * jnp.arctan2(atom * jnp.sin(w), 1 - 2 * atom * sine)

    def highest_power(self, rows: Rows) -> Any:
        return self._trials(rows.known)

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        inverse = 1 / self._trials(known)
        return 0.0, inverse, -inverse


def _log_binomial(x: Array, trials: Array, successes: Array, failures: Array) -> Array:
    """Two Poisson counts with these means, given that they add up to `trials`."""
    joint = log_poisson(x, successes) + log_poisson(trials - x, failures)
    return joint - log_poisson(trials, trials)
