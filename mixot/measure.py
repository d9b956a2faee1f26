"""The mixing measure G = Σ p_j δ(θ_j)."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mixot._arrays import MASS_TOLERANCE, as_numbers, frozen, is_concrete, members
from mixot.domains import Domain, Real, Record
from mixot.status import require


class MixingMeasure(eqx.Module):
    """A discrete probability measure on a kernel's parameters, or a batch of them.

    Args:
        weights: Shape `(*batch, k)`, summing to one. A zero weight means "no atom".
        atoms: An array, or a dict of arrays, with leading axes `(*batch, k)`.
        domain: Where the atoms live, which sets the ground metric. `None` means real numbers,
            or the domain of the measure that this one is compared with.
    """

    weights: Float[Array, "*batch k"]
    atoms: PyTree[Array]
    domain: Domain | None = eqx.field(static=True)

    def __init__(self, weights: Any, atoms: Any, domain: Domain | None = None):
        weights = as_numbers(weights, "weights")
        atoms = _read_atoms(atoms, "atoms")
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

    def __repr__(self) -> str:
        if not all(isinstance(a, Array | np.ndarray) for a in jax.tree.leaves(self)):
            return f"MixingMeasure(weights={self.weights}, atoms={self.atoms})"
        if self.batch_shape or not is_concrete(self):
            return f"MixingMeasure(k={self.k}, batch_shape={self.batch_shape})"
        domain = self.domain or plain_domain(self.atoms)
        names = [name_of(path) for path in domain.paths]
        lines = ["MixingMeasure"]
        for name, value in [
            ("weights", self.weights),
            *zip(names, domain.split(self.atoms), strict=True),
        ]:
            label = f"  {name:<{max(10, *map(len, names))}} "
            style = {"float_kind": "{:9.5g}".format}
            text = np.array2string(np.asarray(value), 100, prefix=label, formatter=style)  # pyright: ignore
            lines.append(label + text)
        return "\n".join(lines)

    def __getitem__(self, index: Any) -> "MixingMeasure":
        """Members of a batch."""
        return members(self, self.batch_shape, index)


def assemble(weights: Array, atoms: PyTree[Array], domain: Domain | None) -> MixingMeasure:
    """A measure from arrays that need no checks, or that mark a failure with NaN."""
    measure = object.__new__(MixingMeasure)
    for name, value in {"weights": weights, "atoms": atoms, "domain": domain}.items():
        object.__setattr__(measure, name, value)
    return measure


def conform(measure: MixingMeasure, domain: Domain, name: str) -> tuple[MixingMeasure, Any]:
    """`measure` as one on `domain`, and whether its traced atoms lie there."""
    if not isinstance(measure, MixingMeasure):
        raise TypeError(f"{name} must be a MixingMeasure, not {type(measure).__name__}.")
    wanted, found = (set(d.paths) for d in (domain, plain_domain(measure.atoms)))
    if wanted != found:
        wanted, found = (
            "an array" if paths == {()} else f"a dict of {sorted(map(name_of, paths))}"
            for paths in (wanted, found)
        )
        raise ValueError(f"The kernel's atoms are {wanted}, but those of {name} are {found}.")
    values, valid = [], True
    for label, part, value in zip(
        map(name_of, domain.paths), domain.parts, domain.split(measure.atoms), strict=True
    ):
        own = value.shape[measure.weights.ndim :]
        if own != part.shape and not math.prod(own) == math.prod(part.shape) == 1:
            raise ValueError(
                f"The {label} of {name} has shape {value.shape}, but the kernel needs "
                f"{measure.weights.shape + part.shape}."
            )
        shape = measure.weights.shape + part.shape
        seen = np.asarray(value).reshape(shape) if is_concrete(value) else value.reshape(shape)
        # NaN marks a failed member of a batch, and stays NaN in whatever follows.
        holds = part.contains(seen) | (seen != seen)
        valid &= require(holds, f"The {label} of {name} must be {part.requirement}.")
        values.append(value.reshape(shape))
    return assemble(measure.weights, domain.join(values), domain), valid


def plain_domain(atoms: PyTree) -> Domain:
    """Real numbers in the structure of these atoms."""
    if isinstance(atoms, Mapping):
        return Record({name: plain_domain(atoms[name]) for name in sorted(atoms)})
    return Real()


def name_of(path: tuple) -> str:
    return ".".join(map(str, path)) or "atoms"


def canonical_order(measure: MixingMeasure) -> Array:
    """Atoms by their first coordinate, then their second, with the empty ones last.

    Angles run anticlockwise from the widest gap between them, so a rotation keeps their order.
    """
    domain, present = measure.domain or plain_domain(measure.atoms), measure.weights > 0
    first, *second = frozen(jax.vmap(domain.embed, out_axes=1)(measure.atoms)[:2])
    if period := domain.parts[0].period:
        ahead = (first - first[:, None]) % period
        first = ahead[jnp.argmin(jnp.where(present, (ahead * present).max(1), jnp.inf))]
    return jnp.lexsort((*second, first, ~present))


def _read_atoms(atoms: Any, name: str) -> PyTree:
    if isinstance(atoms, list | tuple) and any(isinstance(entry, Mapping) for entry in atoms):
        atoms = dict(enumerate(atoms))
    if isinstance(atoms, Mapping):
        return {key: _read_atoms(value, f"{name}[{key!r}]") for key, value in atoms.items()}
    return as_numbers(atoms, name)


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
