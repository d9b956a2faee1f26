"""The measures near G, as smooth functions of a vector that has no units."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixot.theory._coordinates import Atoms, Weights
from mixot.theory._descent import Vector
from mixot.theory._model import Model


class Point(NamedTuple):
    """A measure, and the slopes of its weights and then of its atoms' moves in the vector.

    Attributes:
        cells: The atom of G that each atom is near.
    """

    weights: Weights
    atoms: Atoms
    cells: Int[np.ndarray, " k"]
    jacobian: Float[np.ndarray, "v k+kq"]

    @staticmethod
    def fixed(model: Model) -> "Point":
        jacobian = np.zeros((0, model.k + model.held.size))
        return Point(model.weights, model.atoms, np.arange(model.k), jacobian)

    def chain(self, in_weights: np.ndarray, in_moves: np.ndarray) -> np.ndarray:
        """Slopes in the vector, from those `(k, ...)` in weights and `(k, q, ...)` in moves."""
        in_moves = in_moves.reshape(-1, *in_weights.shape[1:])
        return self.jacobian @ np.concatenate([in_weights, in_moves])


@dataclasses.dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The vector holds the atoms' moves, the changes in the cells' masses, and logits within cells.

    Attributes:
        floor: The least weight.
        reach: How many `units` an atom can move in each direction.
    """

    model: Model
    cells: Int[np.ndarray, " k"]
    floor: float
    reach: float

    @functools.cached_property
    def _moves(self) -> Float[np.ndarray, "moves kq"]:
        """A shared parameter moves in all atoms at once."""
        shared, free = self.model.coordinates.shared, ~self.model.held[self.cells]
        units = self.model.units[self.cells]
        moves = np.diag(np.where(shared, units.min(0), units).ravel()).reshape(*free.shape, -1)
        return np.vstack([moves[free & ~shared], moves.sum(0)[shared & free.all(0)]])

    @functools.cached_property
    def _transfers(self) -> Float[np.ndarray, "k0-1 k0"]:
        roots = np.sqrt(self.model.weights)
        return np.linalg.svd(roots[None])[2][1:] * roots * roots.min()

    @property
    def small(self) -> np.ndarray:
        """The entries that shrink as the measure nears G."""
        return np.arange(self.size) < self.size - len(self.cells)

    @property
    def size(self) -> int:
        return len(self._moves) + len(self._transfers) + len(self.cells)

    def at(self, vector: Vector) -> Point | None:
        """None if it leaves the domain."""
        model, cells, k = self.model, self.cells, len(self.cells)
        first, last = len(self._moves), self.size - k
        bent = np.tanh(vector[:first] / self.reach)
        moves = (self.reach * bent @ self._moves).reshape(k, -1)
        atoms = model.atoms[cells] + moves @ model.coordinates.directions
        masses = model.weights + vector[first:last] @ self._transfers
        spare = (masses - self.floor * np.bincount(cells))[cells]
        if (spare <= 0).any() or not model.coordinates.inside(atoms).all():
            return None
        together, odds = cells[:, None] == cells, np.exp(np.clip(vector[last:], -30, 30))
        shares = odds / (together @ odds)
        jacobian = np.zeros((self.size, k + moves.size))
        jacobian[:first, k:] = (1 - bent**2)[:, None] * self._moves
        jacobian[first:last, :k] = self._transfers[:, cells] * shares
        jacobian[last:, :k] = spare * shares * (np.eye(k) - together * shares[:, None])
        return Point(self.floor + spare * shares, atoms, cells, jacobian)
