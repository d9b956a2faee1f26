"""What `select_order` returns."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixot._arrays import is_concrete, members
from mixot.kernels import Kernel, MultivariateNormal
from mixot.measure import MixingMeasure, assemble
from mixot.result import Fit


class Path(eqx.Module):
    """Every order that was considered. Entry i is for k = i + 1.

    Attributes:
        fits: The best proper fit found with at most k atoms. Each has `max_k` slots.
        criterion: What the choice was made by.
        searched: Whether the order had the whole search of `fit`. The others had a few starts and
            a loose tolerance.
    """

    fits: Fit
    criterion: Float[Array, "*batch max_k"]
    searched: Bool[Array, "*batch max_k"]

    @property
    def k(self) -> Int[np.ndarray, " max_k"]:
        return np.arange(1, len(self) + 1)

    @property
    def measures(self) -> MixingMeasure:
        return self.fits.measure

    @property
    def log_likelihood(self) -> Float[Array, "*batch max_k"]:
        return self.fits.log_likelihood

    @property
    def bic(self) -> Float[Array, "*batch max_k"]:
        return self.fits.bic

    def __len__(self) -> int:
        return self.criterion.shape[-1]

    def __repr__(self) -> str:
        if not _is_single(self.criterion, 1):
            return f"Path(shape={getattr(self.criterion, 'shape', None)})"
        columns = map(np.asarray, (self.criterion, self.log_likelihood, self.searched))
        lines = [f"{'k':>3} {'criterion':>12} {'log-likelihood':>15}  search"]
        for k, value, total, searched in zip(self.k, *columns, strict=True):
            lines.append(f"{k:3} {value:12.7g} {total:15.7g}  {'whole' if searched else 'short'}")
        return "\n".join(lines)


class Selection(eqx.Module):
    """A chosen order, or a batch of them.

    Attributes:
        k: The order. It is 0 if traced input was invalid.
        fit: The fit of that order. It has k slots after a plain call, and under a transform it
            has `max_k`, with zero weights for the unused ones.
    """

    k: Int[Array, "*batch"]
    fit: Fit
    path: Path

    @property
    def measure(self) -> MixingMeasure:
        return self.fit.measure

    @property
    def kernel(self) -> Kernel:
        return self.fit.mixture.kernel

    def __getitem__(self, index: Any) -> "Selection":
        """Members of a batch."""
        return members(self, self.k.shape, index)

    def __repr__(self) -> str:
        if not _is_single(self.k):
            return f"Selection(batch_shape={getattr(self.k, 'shape', None)})"
        return f"Selection: k = {self.k}\n{self.path!r}\n{self.measure!r}"


class Comparison(eqx.Module):
    """A choice among kernels as well as orders. It reads like the winner's `Selection`.

    Attributes:
        index: The winner's place among the kernels.
        selections: The choice for each kernel.
    """

    index: Int[Array, "*batch"]
    selections: tuple[Selection, ...]

    @property
    def k(self) -> Int[Array, "*batch"]:
        return self._of_winner([selection.k for selection in self.selections])

    @property
    def criteria(self) -> Float[Array, "*batch kernels max_k"]:
        return jnp.stack([selection.path.criterion for selection in self.selections], -2)

    @property
    def winner(self) -> Selection:
        if not _is_single(self.index):
            raise ValueError(
                "The winning kernel may differ between members, and so may the shapes of their "
                "fits. Read .index, .k, .measure and .selections, or pick a member: result[i]."
            )
        return self.selections[int(self.index)]

    @property
    def kernel(self) -> Kernel:
        return self.winner.kernel

    @property
    def fit(self) -> Fit:
        return self.winner.fit

    @property
    def path(self) -> Path:
        return self.winner.path

    @property
    def measure(self) -> MixingMeasure:
        """The winner's. Under a transform, covariances of any structure are full matrices."""
        if _is_single(self.index):
            return self.winner.measure
        measures = [_widened(selection) for selection in self.selections]
        forms = {str(jax.tree.map(jnp.shape, measure.atoms)) for measure in measures}
        if len(forms) > 1:
            return self.winner.measure
        parts = [(measure.weights, measure.atoms) for measure in measures]
        weights, atoms = jax.tree.map(lambda *options: self._of_winner(options), *parts)
        return assemble(weights, atoms, measures[0].domain)

    def _of_winner(self, options: Any) -> Array:
        index = jnp.expand_dims(self.index, range(self.index.ndim, options[0].ndim))
        return jnp.choose(index, options, mode="clip")

    def __getitem__(self, index: Any) -> "Comparison":
        return members(self, self.index.shape, index)

    def __repr__(self) -> str:
        if not _is_single(self.index):
            return f"Comparison(batch_shape={getattr(self.index, 'shape', None)})"
        return f"Comparison: {self.kernel!r} wins\n{self.winner!r}"


def _is_single(array: Any, ndim: int = 0) -> bool:
    return eqx.is_array(array) and is_concrete(array) and array.ndim == ndim


def _widened(selection: Selection) -> MixingMeasure:
    measure = selection.measure
    if not isinstance(selection.kernel, MultivariateNormal):
        return measure
    mean, covariance = measure.atoms["mean"], measure.atoms["covariance"]
    if covariance.ndim <= mean.ndim:
        variances = covariance.reshape(*mean.shape[:-1], -1, 1)
        covariance = variances * jnp.eye(mean.shape[-1], dtype=mean.dtype)
    domain = MultivariateNormal().domain(mean.shape[-1:])
    return assemble(measure.weights, {"mean": mean, "covariance": covariance}, domain)
