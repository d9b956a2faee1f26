"""What `grouped.fit` returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from mixot._arrays import is_concrete, members
from mixot.grouped._admixture import ATOM, FRESH, base_and_fresh
from mixot.measure import MixingMeasure
from mixot.result import Fit
from mixot.uncertainty.entries import Estimates


class BaseEstimates(eqx.Module):
    """A value, such as a standard error, for each weight, each entry of the atoms, and α."""

    weights: Float[Array, "*batch k"]
    atoms: PyTree[Array]
    alpha: Float[Array, "*batch"]


def _of_joint(name: str) -> Any:
    return property(lambda self: getattr(self.joint, name), doc=f"As in `Fit.{name}`.")


class BaseFit(eqx.Module):
    """An estimate of the base measure G and the concentration α, or a batch of them.

    Attributes:
        joint: The solver's fit, which `mixot.bootstrap` takes. Its atoms hold the kernel's under
            `"atom"`, and α / (1 + α) under `"fresh"`.
        given: α, if it was not estimated.
    """

    joint: Fit
    given: Float[Array, "*batch"] | None

    status, converged, message = map(_of_joint, ("status", "converged", "message"))
    objective, log_likelihood, bic = map(_of_joint, ("objective", "log_likelihood", "bic"))

    @property
    def measure(self) -> MixingMeasure:
        return base_and_fresh(self.joint.measure)[0]

    @property
    def alpha(self) -> Float[Array, "*batch"]:
        """Infinite if rows of one group are no more alike than any. NaN if G has one atom."""
        return self._alpha(base_and_fresh(self.joint.measure)[1])

    @property
    def standard_errors(self) -> BaseEstimates:
        """From the sandwich covariance of whole groups. NaN where there is none."""
        errors, fresh = self.joint.standard_errors, base_and_fresh(self.joint.measure)[1]
        own = errors.atoms[FRESH][..., 0]
        alpha = jnp.where(own == 0, 0 * self.alpha, own / (1 - fresh) ** 2)
        alpha = alpha if self.given is None else jnp.zeros_like(alpha)
        return BaseEstimates(errors.weights, errors.atoms[ATOM], alpha)

    def intervals(self, level: ArrayLike = 0.95) -> tuple[BaseEstimates, BaseEstimates]:
        """As in `Fit.intervals`. That of α is normal on the log scale."""

        def of(end: Estimates) -> BaseEstimates:
            return BaseEstimates(
                end.weights, end.atoms[ATOM], self._alpha(end.atoms[FRESH][..., 0])
            )

        lower, upper = self.joint.intervals(level)
        return of(lower), of(upper)

    def _alpha(self, fresh: Array) -> Array:
        if self.given is not None:
            return self.given + 0 * fresh
        # The division must not spoil the derivatives of G where α is infinite.
        alpha = jnp.where(fresh >= 1, jnp.inf, fresh / jnp.where(fresh >= 1, 1, 1 - fresh))
        return jnp.where(self.joint.measure.order > 1, alpha, jnp.nan)

    def __getitem__(self, index: Any) -> "BaseFit":
        """Members of a batch, as `vmap` or `replicate` returns it."""
        return members(self, self.status.shape, index)

    def __repr__(self) -> str:
        if not eqx.is_array(self.status) or self.status.ndim or not is_concrete(self):
            return f"BaseFit(batch_shape={getattr(self.status, 'shape', None)})"
        groups = f"{self.joint.n:g} groups"
        return f"BaseFit: {self.message}\n  alpha {self.alpha:.5g}, {groups}\n{self.measure!r}"
