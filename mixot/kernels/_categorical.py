import operator
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import is_concrete, replaced, weighted_quantile_rows
from mixot.data import OBSERVED, Known, Rows
from mixot.domains import Real, Simplex, UnitInterval
from mixot.kernels._base import Scalar, Shape
from mixot.kernels._counts import off_zero
from mixot.kernels._tables import TableKernel

# A level is a column of the rows' table, so codes such as years or identifiers are refused.
MAX_LEVELS = 100_000
# One column with more levels than this is a vocabulary, whose table is never written out. Its
# words stand at random points in this many dimensions.
_VOCABULARY = 64


class _Outcomes(TableKernel):
    """Columns that each hold one of a few codes, and are independent given the atom."""

    marginalises = masks_freely = True

    def row_shape(self, columns: int) -> Shape:
        return (columns,) if columns > 1 else ()

    def _indicators(self, x: Array, known: Known, levels: int) -> Array:
        chosen = x[..., None] == jnp.arange(levels, dtype=x.dtype)
        return (chosen & known[OBSERVED][..., None] if OBSERVED in known else chosen).astype(
            x.dtype
        )

    def draw(self, key: PRNGKeyArray, atom: Array, known: Known) -> Array:
        return jax.random.categorical(key, jnp.log(self.probabilities(atom))).astype(atom.dtype)

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        """Of the codes."""
        probabilities = self.probabilities(atom)
        codes = jnp.arange(probabilities.shape[-1], dtype=atom.dtype)
        mean = (probabilities * codes).sum(-1)
        return mean, (probabilities * (codes - mean[..., None]) ** 2).sum(-1)

    def characteristic(self, w: Array, atom: Array, known: Known) -> Array:
        probabilities = self.probabilities(atom)
        phases = w[..., None] * jnp.arange(probabilities.shape[-1], dtype=atom.dtype)
        return jnp.prod((probabilities * jnp.exp(1j * phases)).sum(-1))

    def tails(self, x: Array, atom: Array, known: Known) -> tuple[Scalar, Scalar]:
        probabilities = self.probabilities(atom)
        below = jnp.arange(probabilities.shape[-1]) <= x
        return jnp.sum(probabilities * below), jnp.sum(probabilities * ~below)

    def cluster_width(self, rows: Rows) -> Array:
        return jnp.full(rows.x.shape[1:], 0.4, rows.x.dtype)

    def _agreeing(self, first: Array, second: Array, bandwidth: Array, known: Known) -> Scalar:
        """E ker, where any two different codes are one apart."""
        same = (first * second).sum(-1)
        factors = same + (1 - same) * jnp.exp(-0.5 / bandwidth**2)
        return jnp.prod(jnp.where(known.get(OBSERVED, True), factors, 1))

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        return self._agreeing(self.counts(x, known), self.counts(y, known), bandwidth, known)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Array, known: Known) -> Scalar:
        return self._agreeing(self.counts(x, known), self.probabilities(atom), bandwidth, known)

    def rkhs_product(self, bandwidth: Array, atom: Array, other: Array, known: Known) -> Scalar:
        return self._agreeing(self.probabilities(atom), self.probabilities(other), bandwidth, known)


class Bernoulli(_Outcomes):
    """Latent classes of yes-or-no answers. Atoms are the probabilities of a 1, `(k, d)`."""

    def domain(self, shape: Shape) -> Real:
        return UnitInterval(shape)

    def columns_of(self, atom: Array) -> int:
        return jax.tree.leaves(atom)[0].size

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, 1.0

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        return {"x must be 0 or 1 for Bernoulli": (x == 0) | (x == 1)}

    def counts(self, x: Array, known: Known) -> Array:
        return self._indicators(x, known, 2)

    def probabilities(self, atoms: Array) -> Array:
        return jnp.stack([1 - atoms, atoms], -1)

    def from_probabilities(self, probabilities: Array) -> Array:
        return probabilities[..., 1]

    def coordinate_units(self, atom: Array) -> Array:
        return jnp.sqrt(off_zero(atom * (1 - atom))).ravel()


class Categorical(_Outcomes):
    """Latent classes of answers coded 0, 1, 2 and so on.

    Atoms are probabilities: `(k, levels)` for one column and `(k, d, most levels)` for several,
    with zeros past each column's own levels.

    Args:
        levels: Their number, for all columns or for each. By default it is one more than a
            column's largest code, which needs concrete data.
    """

    levels: int | tuple[int, ...] | None = eqx.field(static=True)
    unseen: int = eqx.field(static=True, repr=False)

    def __init__(self, levels: int | Sequence[int] | None = None):
        if levels is not None:
            each = [operator.index(count) for count in np.ravel(levels)]
            if not all(1 <= count <= MAX_LEVELS for count in each):
                raise ValueError(f"levels must be from 1 to {MAX_LEVELS}, not {levels}.")
            levels = tuple(each) if len(each) > 1 else each[0]
        self.levels, self.unseen = levels, 0

    @property
    def unseen_outcomes(self) -> int:
        return self.unseen

    @property
    def _most(self) -> int:
        assert self.levels is not None
        return int(np.max(self.levels))

    @property
    def columns(self) -> int:
        return np.size(self.levels)  # pyright: ignore[reportArgumentType]

    def row_shape(self, columns: int) -> Shape:
        if self.columns not in (1, columns):
            raise ValueError(f"levels has {self.columns} entries, but x has {columns} column(s).")
        return super().row_shape(columns)

    def columns_of(self, atom: Array) -> int:
        shape = jax.tree.leaves(atom)[0].shape
        return shape[0] if len(shape) == 2 else 1

    def sized_for_rows(self, x: Any, known: dict[str, Any]) -> Self:
        if self.levels is not None:
            return self
        if not is_concrete(x):
            raise ValueError("Categorical needs levels= when x is traced.")
        largest = np.max(x, 0, where=np.isfinite(x), initial=0)
        levels = np.minimum(largest, MAX_LEVELS - 1).astype(int) + 1
        seen = sum(len(np.unique(own[np.isfinite(own)])) for own in x.reshape(len(x), -1).T)
        return replaced(type(self)(levels), unseen=int(np.sum(levels)) - seen)

    def sized_for_atom(self, atom: Array) -> Self:
        shape = jax.tree.leaves(atom)[0].shape
        return self if self.levels else replaced(self, levels=shape[-1] if shape else 1)

    def domain(self, shape: Shape) -> Simplex:
        ragged = self.levels if isinstance(self.levels, tuple) else None
        return Simplex((*shape, self._most), levels=ragged)

    @property
    def collapses(self) -> bool:
        return False

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, self._most - 1.0

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        holds = (x >= 0) & (x == x.round()) & (x < np.asarray(self.levels))
        return {f"x must be a code 0, 1, 2, ... below the levels, {self.levels}": holds}

    def counts(self, x: Array, known: Known) -> Array:
        return self._indicators(x, known, self._most)

    # A vocabulary

    def _is_vocabulary(self, x: Array, known: Known, rank: int) -> bool:
        return self._most > _VOCABULARY and x.ndim == rank and not known

    def _word_logs(self, atoms: Array, x: Array) -> Array:
        # A rare word's probability may be under the floor of a few outcomes.
        logs = jnp.log(off_zero(atoms * self._most) / self._most)
        return logs[..., x.astype(jnp.int32)]

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        if not self._is_vocabulary(x, known, 0):
            return super().log_density(x, atom, known)
        return jnp.log(atom[x.astype(jnp.int32)]) + 0 * x

    def smooth_log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        if not self._is_vocabulary(x, known, 0):
            return super().smooth_log_density(x, atom, known)
        return self._word_logs(atom, x)

    def log_densities(self, atoms: Array, x: Array, known: Known) -> Float[Array, "k n"]:
        if not self._is_vocabulary(x, known, 1):
            return super().log_densities(atoms, x, known)
        return self._word_logs(atoms, x)

    def em_statistics(self, atoms: Any, rows: Rows, weights: Float[Array, "k n"]) -> Array:
        if not self._is_vocabulary(rows.x, rows.known, 1):
            return super().em_statistics(atoms, rows, weights)
        return jax.ops.segment_sum(weights.T, rows.x.astype(jnp.int32), self._most).T

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "m n"]:
        if not self._is_vocabulary(rows.x, rows.known, 1):
            return super().positions(rows, ruler)
        points = jax.random.rademacher(jax.random.key(0), (self._most, _VOCABULARY), rows.x.dtype)
        # As in a χ² distance, or the commonest words would decide alone.
        shares = self.em_statistics(None, rows, rows.weights[None])[0] + 1 / self._most
        return (points * jax.lax.rsqrt(shares)[:, None])[rows.x.astype(jnp.int32)].T

    def sample(self, key: PRNGKeyArray, atoms: Array, labels: Array, known: Known) -> Array:
        if atoms.ndim > 2 or self._most <= _VOCABULARY:
            return super().sample(key, atoms, labels, known)
        levels = jax.random.uniform(key, labels.shape, atoms.dtype)
        words = jax.vmap(weighted_quantile_rows, (0, None))(atoms, levels)
        return words[labels, jnp.arange(len(labels))].astype(atoms.dtype)
