"""What `fit` returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import is_concrete, members
from mixot.measure import MixingMeasure
from mixot.mixture import Mixture
from mixot.status import Status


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
