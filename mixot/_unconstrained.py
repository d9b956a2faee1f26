"""A measure as unconstrained arrays, for a training loop of the user's own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot.domains import Domain, Real, Simplex
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.mixture import Mixture


class Unconstrained(eqx.Module):
    """A pytree of real arrays, any values of which are a valid measure for the kernel.

    Weights and probabilities are held as logits, positive numbers as logarithms, and a
    covariance as L and log D of L D Lᵀ. A value on the edge of its domain moves just inside.

    Attributes:
        logits: Of the weights.
        atoms: Each field's free numbers, with one row for each atom, or one if they share it.
    """

    logits: Float[Array, " k"]
    atoms: PyTree[Array]
    domain: Domain = eqx.field(static=True)

    def __init__(self, kernel: Kernel, measure: MixingMeasure):
        measure = Mixture(kernel, measure).measure
        if measure.batch_shape:
            raise ValueError("Unconstrained takes one measure. For a batch, use jax.vmap.")
        assert measure.domain is not None

        def release(part: Real, values: Array) -> Array:
            values = values[:1] if np.all(part.shared) else values
            return jax.vmap(lambda value: part.release(part.encode(value)))(values)

        self.logits = Simplex((measure.k,)).release(measure.weights)
        self.atoms = measure.domain.map(release, measure.atoms)
        self.domain = measure.domain

    @property
    def measure(self) -> MixingMeasure:
        def confine(part: Real, free: Array) -> Array:
            free = jnp.where(np.asarray(part.shared), free[0], free)
            values = jax.vmap(lambda row: part.decode(part.confine(row)))(free)
            return jnp.broadcast_to(values, (len(self.logits), *part.shape))

        atoms = self.domain.map(confine, self.atoms)
        return assemble(jax.nn.softmax(self.logits), atoms, self.domain)
