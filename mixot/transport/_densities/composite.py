"""The ground cost of the survey's composite transportation distances."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import cast, frozen, select
from mixot.domains import Atom, Domain
from mixot.kernels import Kernel
from mixot.measure import assemble, conform
from mixot.mixture import Mixture
from mixot.transport._arguments import as_fields
from mixot.transport._costs import Cost
from mixot.transport._densities.density import as_densities
from mixot.transport._densities.divergences import DIVERGENCES, Name, divergence, is_deterministic
from mixot.transport._ground import take


class Composite(Cost):
    """ρ(θ, θ') is a divergence between the components f(·|θ) and f(·|θ').

    The survey's W_φ is `wasserstein` with r = 1 for V and K. For its h², take r = 2 and
    `root=False`.

    Args:
        kernel: Any normal kernel, or one on the line that has a cdf.
        divergence: `"hellinger"` for h, `"total_variation"` or `"kullback_leibler"`.
        known: The known values of one row.
    """

    kernel: Kernel
    divergence: Name = eqx.field(static=True)
    known: Any

    def __init__(self, kernel: Kernel, divergence: Name = "hellinger", *, known: Any = None):
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be one such as kernels.Normal(), not {kernel!r}.")
        if divergence not in DIVERGENCES:
            raise ValueError(f"divergence must be one of {list(DIVERGENCES)}, not {divergence!r}.")
        self.kernel = kernel
        self.divergence = divergence
        self.known = None if known is None else as_fields(known, "known")

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Float[Array, " 1"]:
        dtype = jax.tree.leaves(x)[0].dtype
        one = jnp.ones(1, dtype)
        p, q = [Mixture(self.kernel, assemble(one, take(atom, None), None)) for atom in (x, y)]
        sides = cast(as_densities(p, q, self.known), dtype)
        if not is_deterministic(*sides):
            self.kernel.lacks("a cdf on the line, which a composite cost needs")
        own = self.kernel.domain(p.row_shape)
        valid = jnp.all(
            jnp.array([conform(G, own, "an atom")[1] for G in frozen((p.measure, q.measure))])
        )
        # An empty atom may lie outside the domain, and its NaN must not reach the derivatives.
        p, q = select(valid, sides, frozen(sides))
        value = divergence(p, q, None, self.divergence, samples=None).value
        return jnp.where(valid, value, jnp.nan)[None]
