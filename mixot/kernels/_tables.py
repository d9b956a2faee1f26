"""What the kernels share whose atoms are tables of probabilities."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import eps, matmul, safe_divide
from mixot.data import LOWER, Known, Rows
from mixot.domains import Atom
from mixot.kernels._base import Kernel, Scalar
from mixot.kernels._counts import off_zero

# A start leans this far towards the whole data, since EM is slow to leave a probability of zero.
_SHRINKAGE = 0.2


class TableKernel(Kernel):
    """log f = Σ count × log probability, over the outcomes of one or more variables."""

    discrete = True

    @abc.abstractmethod
    def counts(self, x: Array, known: Known) -> Array:
        """How often each outcome occurs, on a new or the last axis, for one row or many."""

    def probabilities(self, atoms: Array) -> Array:
        """Each outcome's probability, shaped like one row's `counts`."""
        return atoms

    def from_probabilities(self, probabilities: Array) -> Array:
        return probabilities

    def log_arrangements(self, x: Array) -> Array | float:
        """The term of the log density that has no probability in it."""
        return 0.0

    def log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        counts = self.counts(x, known)
        logs = jnp.log(jnp.where(counts > 0, self.probabilities(atom), 1))
        return jnp.sum(counts * logs) + self.log_arrangements(x) + 0 * x.sum()

    def smooth_log_density(self, x: Array, atom: Array, known: Known) -> Scalar:
        logs = jnp.log(off_zero(self.probabilities(atom)))
        return jnp.sum(self.counts(x, known) * logs) + self.log_arrangements(x)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        if LOWER in known:
            return super().log_densities(atoms, x, known)
        logs = jnp.log(off_zero(self.probabilities(atoms))).reshape(len(atoms), -1)
        return matmul(logs, self.counts(x, known).reshape(len(x), -1).T) + self.log_arrangements(x)

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "m n"]:
        counts = self.counts(rows.x, rows.known)
        return safe_divide(counts, counts.sum(-1, keepdims=True)).reshape(rows.size, -1).T

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        totals = self.em_statistics(None, rows, weights + _SHRINKAGE * rows.weights)
        return self.from_probabilities(safe_divide(totals, totals.sum(-1, keepdims=True)))

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        return jnp.tensordot(weights, self.counts(rows.x, rows.known), 1, precision="highest")

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        seen = statistics.sum(-1, keepdims=True)
        return self.from_probabilities(
            jnp.where(seen > 0, statistics / seen, self.probabilities(atom))
        )

    def coordinate_units(self, atom: Atom) -> Array:
        probabilities = self.domain(self.row_shape(self.columns_of(atom))).flatten(atom)
        return jnp.sqrt(jnp.maximum(probabilities, 10 * eps(probabilities)))
