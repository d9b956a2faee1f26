import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot.data import Known
from mixot.domains import Atom, Concentration, Domain, NonNegative, Real, Shape
from mixot.kernels._base import Symmetry
from mixot.kernels._family import Family, known_value
from mixot.kernels._line import Line
from mixot.kernels._means import MeanKernel
from mixot.kernels._special import gamma_line


class Gamma(Family, MeanKernel):
    """The density ∝ x^(shape - 1) exp(-rate x). Atoms are `{"shape", "rate"}`.

    Args:
        shape: If it is known, atoms are an array of rates.
    """

    shape: Any = eqx.field(default=None, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"shape": Concentration(), "rate": Shape()}
    dimensions: ClassVar[dict[str, int]] = {"rate": -1}

    @property
    def symmetry(self) -> Symmetry:
        return "scale"

    def extent(self, known: Known) -> tuple[Any, Any]:
        return 0.0, math.inf

    def line(self, atom: Atom, known: Known) -> Line:
        shape, rate = self.values(atom)
        return gamma_line(shape, jnp.log(shape / rate))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        shape, rate = self.values(atom)
        x = jax.random.gamma(key, shape, dtype=rate.dtype) / rate
        return jnp.maximum(x, jnp.finfo(x.dtype).tiny)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        shape, rate = self.values(atom)
        return shape / rate, shape / rate**2

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        shape, rate = self.values(atom)
        return jnp.exp(-shape * jnp.log1p(-1j * w / rate))

    @property
    def logarithmic(self) -> bool:
        return self.shape is None

    def match_moments(self, mean: Array, covariance: Array) -> Atom:
        if self.shape is not None:
            return self.from_mean(mean)
        # The logarithm has variance ψ'(shape) and mean ψ(shape) - log rate, both roughly here.
        variance = covariance.reshape(())
        shape = (1 + jnp.sqrt(1 + 3 * variance)) / (2 * variance)
        return self.atom(shape, (shape + 0.55) * jnp.exp(-1 / shape - mean))

    def from_mean(self, mean: Array) -> Array:
        return self.shape / mean

    to_mean = from_mean  # pyright: ignore[reportAssignmentType]

    @property
    def has_em(self) -> bool:
        return self.shape is not None

    @property
    def has_polynomials(self) -> bool:
        return self.has_em

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return 0.0, 0.0, 1 / self.shape

    def centre_and_rest(self) -> tuple[Domain, dict[str, Domain]]:
        return NonNegative(), {"shape": Concentration()} if self.shape is None else {}

    def join_centre(self, centre: Array, rest: dict[str, Array]) -> Atom:
        shape = rest["shape"] if self.shape is None else self.shape
        return self.atom(shape, shape / centre)

    def split_centre(self, atom: Atom) -> tuple[Array, dict[str, Array]]:
        shape, rate = self.values(atom)
        return shape / rate, {"shape": shape} if self.shape is None else {}
