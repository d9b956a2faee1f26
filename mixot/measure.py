"""The mixing measure G = Σ p_j δ(θ_j)."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot._arrays import as_numbers, is_concrete
from mixot.domains import Domain

# Wide enough for float32 sums and finite differences, too narrow for a forgotten atom.
MASS_TOLERANCE = 2e-4


class MixingMeasure(eqx.Module):
    """A discrete probability measure on a kernel's parameters, or a batch of them.

    Args:
        weights: Shape `(*batch, k)`, summing to one. A zero weight means "no atom".
        atoms: An array, or a dict of arrays, with leading axes `(*batch, k)`.
        domain: Where the atoms live, which sets the ground metric. `None` means real numbers,
            or the domain of the measure that this one is compared with.
    """

    weights: Float[Array, "*batch k"]
    atoms: PyTree[Float[Array, "*batch k ..."]]
    domain: Domain | None = eqx.field(static=True)

    def __init__(self, weights: Any, atoms: Any, domain: Domain | None = None):
        weights = as_numbers(weights, "weights")
        if isinstance(atoms, Mapping):
            atoms = {name: as_numbers(value, f"atoms[{name!r}]") for name, value in atoms.items()}
        else:
            atoms = as_numbers(atoms, "atoms")
        _check_shapes(weights, atoms)
        if is_concrete(weights):
            _check_weights(weights)
        if is_concrete(atoms) and not all(np.isfinite(a).all() for a in jax.tree.leaves(atoms)):
            raise ValueError("atoms must be finite. To leave an atom out, give it a zero weight.")
        self.weights = jnp.asarray(weights)
        self.atoms = jax.tree.map(jnp.asarray, atoms)
        self.domain = domain

    @property
    def k(self) -> int:
        """The number of slots for atoms, empty ones included."""
        return self.weights.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.weights.shape[:-1]

    @property
    def order(self) -> Array:
        """The number of atoms with positive weight."""
        return jnp.sum(self.weights > 0, axis=-1)

    def __getitem__(self, index: Any) -> "MixingMeasure":
        """Members of a batch."""
        members = np.arange(np.prod(self.batch_shape, dtype=int)).reshape(self.batch_shape)[index]
        depth = len(self.batch_shape)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:])[members], self)


def _check_shapes(weights: Array, atoms: PyTree[Array]) -> None:
    if weights.ndim == 0 or weights.shape[-1] == 0:
        raise ValueError(f"weights must have shape (k,) with k ≥ 1, not {weights.shape}.")
    if not jax.tree.leaves(atoms):
        raise ValueError("atoms is an empty dict. Give it an array for each parameter.")
    for path, leaf in jax.tree.leaves_with_path(atoms):
        if leaf.shape[: weights.ndim] != weights.shape:
            raise ValueError(
                f"atoms{jax.tree_util.keystr(path)} has shape {leaf.shape}, which must start with "
                f"the shape of weights, {weights.shape}: one atom for each weight."
            )


def _check_weights(weights: np.ndarray) -> None:
    if not (weights >= 0).all():
        index = np.argwhere(~(weights >= 0))[0]
        raise ValueError(
            f"weights must not be negative or NaN, but weights{index.tolist()} is "
            f"{weights[tuple(index)]}."
        )
    mass = weights.sum(-1, dtype=np.float64).ravel()
    wrong = np.abs(mass - 1) > MASS_TOLERANCE
    if wrong.any():
        raise ValueError(
            f"weights must sum to one, but their total mass is {mass[wrong][0]:.6g}. "
            "Divide them by their sum."
        )
