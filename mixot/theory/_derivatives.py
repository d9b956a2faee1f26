"""The derivatives of every component, as the columns of one matrix that has no units."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixot.theory._components import multi_indices
from mixot.theory._coordinates import Atoms
from mixot.theory._model import Model
from mixot.theory._relation import Relation, Term, reduced

Matrix = Float[np.ndarray, "n columns"]


class Derivatives(NamedTuple):
    """Columns D^α f / √p̄ of unit length, where p̄ is the mean of the components.

    Attributes:
        owners: Each column's atom, or -1 for a derivative of the mixture in shared parameters.
        terms: Each column's place among the `multi_indices`.
        log_mean: log p̄ at the model's own atoms, which stays as they move.
    """

    model: Model
    order: int

    owners: Int[np.ndarray, " columns"]
    terms: Int[np.ndarray, " columns"]
    log_mean: Float[np.ndarray, " n"]

    @staticmethod
    def of(model: Model, order: int) -> "Derivatives":
        shared, columns = model.coordinates.shared, []
        for term, index in enumerate(map(list, multi_indices(len(shared), order))):
            free = np.flatnonzero(~model.held[:, index].any(1))
            pooled = index and shared[index].all() and len(free) > 1
            columns += [(owner, term) for owner in ([-1] if pooled else free)]
        owners, terms = np.transpose(columns)
        log_mean = np.logaddexp.reduce(model.expand(model.atoms, 0)[0]) - np.log(model.k)
        return Derivatives(model, order, owners, terms, np.maximum(log_mean, -1e300))

    @property
    def indices(self) -> list[tuple[int, ...]]:
        return multi_indices(len(self.model.coordinates.own), self.order)

    @property
    def degrees(self) -> Int[np.ndarray, " columns"]:
        return np.array(list(map(len, self.indices)))[self.terms]

    def at(self, atoms: Atoms) -> tuple[Matrix, Float[np.ndarray, " columns"]]:
        """The matrix, and the length by which each column was divided."""
        logs, ratios = self.model.expand(atoms, self.order)
        functions = np.exp(logs - self.log_mean / 2)[:, None] * ratios
        if not np.isfinite(functions).all():
            name = self.model.components.kernel.name
            raise ValueError(f"The derivatives of {name} are not finite at the atoms of G.")
        pooled = np.tensordot(self.model.weights, functions, 1)
        functions = np.concatenate([functions, pooled[None]])
        lengths = np.linalg.norm(functions, axis=-1)
        # A derivative that vanishes leaves only rounding, which must not be scaled up.
        slopes = lengths[:, 1 : 1 + len(self.model.coordinates.own)] / lengths[:, :1]
        usual = np.transpose([slopes[:, list(index)].prod(1) for index in self.indices])
        lengths = np.maximum(lengths, lengths[:, :1] * usual / 10)[self.owners, self.terms]
        lengths = np.where(lengths > 0, lengths, 1)
        return functions[self.owners, self.terms].T / lengths, lengths

    def relations(
        self, columns: np.ndarray, null: np.ndarray, lengths: np.ndarray, noise: float
    ) -> list[Relation]:
        """Null vectors of some columns, in the kernel's own units and as short as they can be."""
        names, indices, relations = self.model.coordinates.names, self.indices, []
        for row in reduced(null, noise):
            used = row.nonzero()[0][::-1]
            values, coefficients = row[used] / lengths[columns[used]], {}
            for column, value in zip(columns[used], values / values[0], strict=True):
                owner = self.owners[column]
                slot = None if owner < 0 else int(self.model.slots[owner])
                derivative = tuple(names[j] for j in indices[self.terms[column]])
                coefficients[Term(slot, derivative)] = float(value)
            relations.append(Relation(coefficients))
        return relations
