"""What `fit` returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mixot._arrays import is_concrete, members
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.status import Status
from mixot.uncertainty import calls
from mixot.uncertainty.entries import Entries, Estimates
from mixot.uncertainty.source import Source
from mixot.uncertainty.summary import Summary, summarise


class Fit(eqx.Module):
    """An estimate and how it was reached, or a batch of them.

    Attributes:
        mixture: The kernel with the estimated measure. It is NaN if the input was invalid.
        status: A `Status` code.
        objective: The minimised loss per unit of weight.
        log_likelihood: The total, at the estimate, without any penalty. NaN for a simulator.
        n: The sum of the weights.
        parameter_count: The free parameters: not the fixed ones, and a shared one once.
        stationarity: The scaled length of the projected gradient, which `tolerance` bounds.
        steps: The steps from the winning start.
        starts: The starts that were tried.
        source: The rows and the model, from which the uncertainty is computed when asked for.
    """

    mixture: Mixture
    status: Int[Array, "*batch"]
    objective: Float[Array, "*batch"]
    log_likelihood: Float[Array, "*batch"]
    n: Float[Array, "*batch"]
    parameter_count: Int[Array, "*batch"]
    stationarity: Float[Array, "*batch"]
    steps: Int[Array, "*batch"]
    starts: Int[Array, "*batch"]
    source: Source | None = eqx.field(default=None, kw_only=True)

    @property
    def measure(self) -> MixingMeasure:
        return self.mixture.measure

    @property
    def background_weight(self) -> Float[Array, "*batch"] | None:
        """The background's share of the rows, if the fit had one."""
        return self.mixture.background_weight

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the estimate is a stationary point of the loss, within its constraints."""
        return self.status <= Status.SPURIOUS

    @property
    def bic(self) -> Float[Array, "*batch"]:
        """The Bayesian information criterion. Lower is better."""
        return self.parameter_count * jnp.log(self.n) - 2 * self.log_likelihood

    @property
    def message(self) -> str:
        """The status of one concrete fit, in words."""
        if self.status.ndim:
            raise ValueError("A batch of fits has many messages. Pick one: fit[i].message.")
        return Status(int(self.status)).message

    @property
    def standard_errors(self) -> Estimates:
        """From the sandwich `covariance`: zero for fixed values, and NaN where there is none."""
        return calls.errors_and_covariance(self)[0]

    @property
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The sandwich covariance of the numbers in `parameter_names`."""
        return calls.errors_and_covariance(self)[1]

    @property
    def parameter_names(self) -> list[tuple[str, int | None]]:
        """Each number's name and atom. A shared one has None for its atom."""
        return Entries(calls.source_of(self).constraints).rows

    def intervals(self, level: ArrayLike = 0.95) -> tuple[Estimates, Estimates]:
        """The ends of normal intervals within each domain, and NaN where they would not hold."""
        return calls.intervals(self, level)[1:]

    def influence(self) -> Estimates:
        """The derivative in each row's weight. A row of weight one adds about that much."""
        return calls.influences(self)

    def summary(self, level: float = 0.95) -> Summary:
        """A table of the estimates, their standard errors and their intervals."""
        return summarise(self, level)

    def __getitem__(self, index: Any) -> "Fit":
        """Members of a batch, as `vmap` or `replicate` returns it."""
        return members(self, self.status.shape, index)

    def __repr__(self) -> str:
        if not eqx.is_array(self.status) or self.status.ndim or not is_concrete(self):
            return f"Fit(batch_shape={getattr(self.status, 'shape', None)})"
        share = self.background_weight
        background = "" if share is None else f", background {share:.4g}"
        return (
            f"Fit: {self.message}\n  log-likelihood {self.log_likelihood:.4f}, "
            f"BIC {self.bic:.4f}, n {self.n:g}{background}\n{self.measure!r}"
        )
