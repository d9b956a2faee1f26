import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import eps
from mixot.data import Rows, observed_only
from mixot.domains import Atom, Domain, NonNegative, Positive
from mixot.kernels._base import Kernel


class MeanKernel(Kernel):
    """An exponential family with one parameter to a column, which its mean determines."""

    def from_mean(self, mean: Array) -> Array:
        """The atom whose `feature` has this mean."""
        return mean

    def to_mean(self, atom: Array) -> Array:
        return atom

    def precision(self, rows: Rows) -> Array:
        """How much each cell counts towards the mean."""
        return observed_only(jnp.ones_like(rows.x), rows.known)

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        return self.from_mean(mean)

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        precision = self.precision(rows)
        weighted = precision * self.feature(rows.x, rows.known)
        return tuple(
            jnp.tensordot(weights, a, 1, precision="highest") for a in (weighted, precision)
        )

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        total, precision = statistics
        return jnp.where(precision > 0, self.from_mean(total / precision), atom)

    def coordinate_units(self, atom: Atom) -> Array:
        mean, slope = jax.jvp(self.to_mean, (atom,), (jnp.ones_like(atom),))
        v0, v1, v2 = self.variance_function({})
        variance = jnp.maximum(v0 + mean * (v1 + mean * v2), 10 * eps(mean) * v1)
        return jnp.ravel(jnp.sqrt(variance) / abs(slope))

    def latent_normal(self, atom: Atom) -> tuple[Array, Array | None]:
        return self.to_mean(atom), None

    def centre_and_rest(self) -> tuple[Domain, dict[str, Domain]]:
        centre, rest = super().centre_and_rest()
        return NonNegative() if isinstance(centre, Positive) else centre, rest

    def join_centre(self, centre: Array, rest: dict[str, Array]) -> Atom:
        return super().join_centre(self.from_mean(centre), rest)

    def split_centre(self, atom: Atom) -> tuple[Array, dict[str, Array]]:
        centre, rest = super().split_centre(atom)
        return self.to_mean(centre), rest
