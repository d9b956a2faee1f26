from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot.data import Known
from mixot.domains import Atom, Concentration, Domain, Real, UnitInterval
from mixot.kernels._family import Family
from mixot.kernels._line import Line
from mixot.kernels._special import beta_line


class Beta(Family):
    """The density ∝ x^(alpha - 1) (1 - x)^(beta - 1). Atoms are `{"alpha", "beta"}`."""

    parameters: ClassVar[dict[str, Real]] = {"alpha": Concentration(), "beta": Concentration()}

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, 1.0

    def line(self, atom: Atom, known: Known) -> Line:
        return beta_line(*self.values(atom))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        a, b = self.values(atom)
        limits = jnp.finfo(a.dtype)
        return jnp.clip(jax.random.beta(key, a, b, dtype=a.dtype), limits.tiny, 1 - limits.epsneg)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        a, b = self.values(atom)
        return a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        precision = jnp.maximum(mean * (1 - mean) / covariance.reshape(()) - 1, 0.1)
        return self.join_centre(mean, {"precision": precision})

    def centre_and_rest(self) -> tuple[Domain, dict[str, Domain]]:
        return UnitInterval(), {"precision": Concentration()}

    def join_centre(self, centre: Array, rest: dict[str, Array]) -> Atom:
        return self.atom(centre * rest["precision"], (1 - centre) * rest["precision"])

    def split_centre(self, atom: Atom) -> tuple[Array, dict[str, Array]]:
        a, b = self.values(atom)
        return a / (a + b), {"precision": a + b}
