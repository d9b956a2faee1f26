import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from mixot.data import Known
from mixot.domains import Atom, Real, Shape
from mixot.kernels._family import Family, known_value
from mixot.kernels._line import Line
from mixot.kernels._means import MeanKernel
from mixot.kernels._special import log_squared_gamma


class GHS(Family, MeanKernel):
    """The natural exponential family of the generalised hyperbolic secant. Atoms are means.

    The density is ∝ |Γ((r + ix) / 2)|² exp(ux), with mean θ = r tan u and variance r + θ² / r.

    Args:
        shape: r, which is known.
    """

    shape: Any = eqx.field(default=1.0, converter=known_value)

    parameters: ClassVar[dict[str, Real]] = {"mean": Real(), "shape": Shape()}

    def validate(self) -> Any:
        if self.shape is None:
            raise ValueError("GHS needs a known shape.")
        return super().validate()

    def line(self, atom: Atom, known: Known) -> Line:
        mean, r = self.values(atom)
        constant = (r - 2) * math.log(2) - math.log(math.pi) - gammaln(r)
        constant -= r / 2 * jnp.log1p((mean / r) ** 2)
        u = jnp.arctan2(mean, r)

        def log_density(x: Array) -> Array:
            return constant + u * x + log_squared_gamma(r / 2, x / 2)

        # With a large mean it is nearly a gamma law, whose edge is blurred.
        excess = jnp.maximum(r - 1, 0)
        width = jnp.minimum(r, 1) * jnp.sqrt(r) + abs(mean) * jnp.sqrt(excess) / r
        return Line(log_density, mean * excess / r, width)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        mean, r = self.values(atom)
        return mean, r + mean**2 / r

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        mean, r = self.values(atom)
        log_cosh = jnp.logaddexp(w, -w) - math.log(2)
        return jnp.exp(-r * (log_cosh + jnp.log1p(-1j * jnp.tanh(w) * mean / r)))

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        return self.shape, 0.0, 1 / self.shape
