"""The derivatives of every component, as the columns of one matrix that has no units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixot.theory._components import Logs, Ratios, multi_indices
from mixot.theory._coordinates import Atoms
from mixot.theory._model import Model
from mixot.theory._relation import Relation, Term, reduced

Matrix = Float[np.ndarray, "n columns"]
Expand = Callable[[Atoms, int], tuple[Logs, Ratios]]


class Derivatives(NamedTuple):
    """Columns D^α f / √p̄ of unit length, where p̄ is the mean of the components.

    Attributes:
        owners: Each column's atom, or -1 for a derivative of the mixture in shared parameters.
        terms: Each column's place among the `multi_indices`.
    """

    model: Model
    order: int
    expand: Expand
    owners: Int[np.ndarray, " columns"]
    terms: Int[np.ndarray, " columns"]

    @staticmethod
    def of(model: Model, order: int, expand: Expand | None = None) -> "Derivatives":
        shared, columns = model.coordinates.shared, []
        for term, index in enumerate(map(list, multi_indices(len(shared), order))):
            (free,) = (~model.held[:, index].any(1)).nonzero()
            pooled = index and shared[index].all() and len(free) > 1
            columns += [(owner, term) for owner in ([-1] if pooled else free)]
        owners, terms = np.transpose(columns)
        return Derivatives(model, order, expand or model.expand, owners, terms)

    @property
    def indices(self) -> list[tuple[int, ...]]:
        return multi_indices(len(self.model.coordinates.own), self.order)

    @property
    def degrees(self) -> Int[np.ndarray, " columns"]:
        return np.array(list(map(len, self.indices)))[self.terms]

    def at(self, atoms: Atoms) -> tuple[Matrix, Float[np.ndarray, " columns"]]:
        """The matrix, and the length by which each column was divided."""
        logs, ratios = self.expand(atoms, self.order)
        log_mean = np.logaddexp.reduce(logs) - np.log(len(logs))
        functions = np.exp(logs - np.maximum(log_mean, -1e300) / 2)[:, None] * ratios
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
