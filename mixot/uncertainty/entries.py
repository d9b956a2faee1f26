"""A fit's numbers as one vector, in which each appears once."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from mixot._arrays import principal, safe_divide
from mixot.domains import Real
from mixot.measure import name_of
from mixot.mixture import Mixture
from mixot.solver.constraints import Constraints
from mixot.solver.layout import Layout

Vector = Float[Array, " m"]


class Estimates(eqx.Module):
    """A value, such as a standard error, for each weight and each entry of the atoms.

    Attributes:
        background: The value for a background's weight, if there is one.
    """

    weights: Float[Array, "*batch k"]
    atoms: PyTree[Array]
    background: Float[Array, "*batch"] | None = None

    @staticmethod
    def of(mixture: Mixture) -> "Estimates":
        return Estimates(mixture.measure.weights, mixture.measure.atoms, mixture.background_weight)


class Entries:
    """The weights, each entry of the atoms in turn, and any background's weight.

    A shared entry appears once, and a symmetric matrix gives its lower triangle.
    """

    def __init__(self, constraints: Constraints):
        domain, self.constraints = constraints.domain, constraints
        self.domain = domain.with_parts([part.constrainable() for part in domain.parts])
        self.layout = Layout(self.domain, constraints.k)
        self.background = int(constraints.background)
        self.size = self.layout.size + self.background

    def vector(self, estimates: Estimates) -> Vector:
        own = self.layout.gather(self.layout.tabulate(estimates.weights, estimates.atoms))
        return own if estimates.background is None else jnp.append(own, estimates.background)

    def estimates(self, vector: Vector) -> Estimates:
        measure = self.layout.measure(vector[: self.layout.size])
        return Estimates(measure.weights, measure.atoms, vector[-1] if self.background else None)

    def _each(self, weights: Any, coordinates: Any) -> Any:
        """One value for the weights and one for each coordinate of an atom, as a vector."""
        column = np.append(weights, coordinates)[:, None]
        own = self.layout.gather(np.broadcast_to(column, self.layout.position.shape))
        return np.append(own, np.full(self.background, weights))

    @property
    def rows(self) -> list[tuple[str, int | None]]:
        """Each entry's name, and its atom unless it belongs to none or to all."""

        def names(path: tuple, part: Real) -> list[str]:
            with jax.ensure_compile_time_eval():
                index = part.encode(jnp.arange(np.prod(part.shape, dtype=int)).reshape(part.shape))
            cells = (np.unravel_index(i, part.shape) for i in np.asarray(index))
            name = name_of(path) if path else "atom"
            return [name + (str(list(map(int, cell))) if cell else "") for cell in cells]

        fields = zip(self.domain.paths, self.domain.parts, strict=True)
        own = ["weight", *(name for field in fields for name in names(*field))]
        shared = np.append(False, self.layout.shared)
        rows: list[tuple[str, int | None]] = [
            (name, atom)
            for name, same in zip(own, shared, strict=True)
            for atom in ([None] if same else range(self.layout.k))
        ]
        return rows + [("background", None)] * self.background

    def unwrapped(self, vector: Vector, centre: Vector) -> Vector:
        """Angles moved by whole turns to lie near the centre's."""
        periodic = np.concatenate([np.full(p.size, bool(p.period)) for p in self.domain.parts])
        nearest = centre + principal(vector - centre, 2 * np.pi)
        return jnp.where(self._each(False, periodic), nearest, vector)

    def used(self, weights: Array) -> Bool[Array, " m"]:
        """The entries of the atoms that have weight."""
        return jnp.append(self.layout.used(weights > 0), np.ones(self.background, bool))

    @property
    def are_scales(self) -> Bool[np.ndarray, " m"]:
        return self._each(False, self.domain.marked("has_floor"))

    def ends(self, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """The range of each entry's domain."""

        def side(index: int) -> np.ndarray:
            ends = [(0, 1) if p.simplices else p.ends for p in self.domain.parts]
            pairs = zip(ends, self.domain.parts, strict=True)
            own = np.concatenate([np.broadcast_to(e[index], p.size) for e, p in pairs])
            return self._each(index, own).astype(dtype)

        return side(0), side(1)

    def bounds(self, dtype: Any) -> tuple[Vector, Vector]:
        """The user's bounds. Beside a background only its own weight's are plain ones."""
        constraints = self.constraints

        def side(index: int, weights: Any, unbounded: float) -> Vector:
            weights = jnp.broadcast_to(
                index if weights is None else weights, constraints.k + self.background
            )
            own = jnp.full(constraints.k, index) if self.background else weights
            own = jnp.where(constraints.in_use, own, 0)
            table = jnp.full(self.layout.position[1:].shape, unbounded)
            if constraints.limits is not None:
                table = jax.vmap(self.domain.flatten, out_axes=1)(constraints.limits[index])
            vector = self.layout.gather(jnp.vstack([own, table]))
            return jnp.append(vector, weights[constraints.k :]).astype(dtype)

        return side(0, constraints.least, -np.inf), side(1, constraints.most, np.inf)

    def fixed(self, dtype: Any) -> Bool[Array, " m"]:
        """The entries that are given, or that follow from given ones in a set that sums to one."""
        lower, upper = self.bounds(dtype)
        free = (lower < upper).astype(dtype)
        alone = self.layout.simplices.total(free[: self.layout.size]) == 1
        return (free == 0) | jnp.pad(alone, (0, self.background))

    def moved(self, vector: Vector, change: Vector) -> Vector:
        """`vector + change` to first order, along a log or logit that stays within the domain."""
        lower, upper = self.ends(vector.dtype)
        below = jnp.where(lower > -np.inf, vector - np.nan_to_num(lower, neginf=0), 0)
        above = jnp.where(upper < np.inf, np.nan_to_num(upper, posinf=0) - vector, 0)
        rate = safe_divide(change, below) + safe_divide(change, above)
        growth = jnp.exp(jnp.clip(rate, -30, 30))
        half_line = vector + below * (growth - 1)
        between = vector + safe_divide(below * above * (growth - 1), above + below * growth)
        bounded = jnp.where(upper < np.inf, between, half_line)
        return jnp.where(lower > -np.inf, bounded, vector + change)

    def normalised(self, vector: Vector) -> Vector:
        simplices = self.layout.simplices
        totals = jnp.where(simplices.inside, simplices.total(vector[: self.layout.size]), 1)
        return vector / jnp.pad(totals, (0, self.background), constant_values=1)
