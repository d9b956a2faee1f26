"""The Fisher information of one row about the weights and atoms."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._derivatives import Derivatives
from mixot.theory._independence import NOISE, decide, obstacle, right_vectors
from mixot.theory._model import read_model
from mixot.theory._relation import reduced
from mixot.transport._arguments import as_count

Name = tuple[str, int | None]


@dataclasses.dataclass(frozen=True, repr=False)
class FisherInformation:
    """E[s sᵀ], for the score s of log p_G. The last weight, and last probability, balance the rest.

    Attributes:
        names: Each parameter's name and atom. A shared one has None for its atom.
        eigenvalues: Those of the matrix scaled to a unit diagonal, from the least upwards.
        directions: Their eigenvectors as rows, in the parameters' own units.
        degenerate: A basis of the moves that leave the density unchanged to first order.
        sampled: Whether the expectation is by Monte Carlo. Degeneracy is exact even then.
    """

    matrix: Float[np.ndarray, "m m"]
    names: list[Name]
    eigenvalues: Float[np.ndarray, " m"]
    directions: Float[np.ndarray, "m m"]
    degenerate: list[dict[Name, float]]
    sampled: bool

    @property
    def singular(self) -> bool:
        return bool(self.degenerate)

    def __repr__(self) -> str:
        start = f"Fisher information of {len(self.names)} parameters:"
        if not self.singular:
            return f"{start} regular, with a least scaled eigenvalue of {self.eigenvalues[0]:.2g}."
        moves = [
            ", ".join(
                f"{name}({'all' if atom is None else atom}) {value:+.4g}"
                for (name, atom), value in move.items()
            )
            for move in self.degenerate
        ]
        return "\n  ".join([f"{start} singular along", *moves])


def fisher_information(
    kernel: Kernel, G: MixingMeasure, *, known: Any = None, sizes: Any = None, samples: int = 16_384
) -> FisherInformation:
    """The information at G, with every slot counted: empty or repeated atoms make it singular.

    Args:
        known: Known values as `fit` takes them. The information is the mean over their rows.
        sizes: For a `Product`, the rows in a group. The information is then that of a group.
        samples: The draws, where columns, groups or many rows of `known` call for Monte Carlo.
    """
    samples = as_count(samples, "samples")
    model = read_model(kernel, G, known, sizes, empty=True)
    k, coordinates = model.k, model.coordinates
    if reason := obstacle(k, len(coordinates.own), 1):
        raise ValueError(reason)
    verdict = decide(Derivatives.of(model.distinct(), 1))
    if model.sampled:
        model = read_model(kernel, G, known, sizes, samples, empty=True)

    logs, ratios = model.expand(model.atoms, 1)
    live = model.weights > 0
    log_mixture = np.logaddexp.reduce(logs[live] + np.log(model.weights[live, None]))
    scaled = np.exp(np.minimum(logs - np.maximum(log_mixture, -1e300) / 2, 300))
    slopes = (model.weights[:, None] * scaled)[:, None] * ratios[:, 1:]
    scores: dict[Name, np.ndarray] = {("weights", j): scaled[j] - scaled[-1] for j in range(k - 1)}
    for direction, name in enumerate(coordinates.names):
        if coordinates.shared[direction]:
            scores[name, None] = slopes[:, direction].sum(0)
        else:
            scores |= {(name, j): slopes[j, direction] for j in range(k)}

    names, root = list(scores), np.transpose(list(scores.values()))
    lengths = np.linalg.norm(root, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    # Singular values of the scores have twice the digits of the matrix's own eigenvalues.
    vectors = right_vectors(root / lengths)[::-1]
    values = np.linalg.norm(root / lengths @ vectors.T, axis=0)
    regular = verdict.holds and model.distinct().k == k
    limit = 0 if regular else max(NOISE, 30 * verdict.margin * (not verdict.holds))
    null = vectors[: max(np.sum(values < limit), int(not regular))]
    moves = reduced(null, float(np.clip(1e3 * limit, 1e-9, 1e-3))) / lengths if len(null) else []
    degenerate = [
        {names[j]: float(move[j] / move[move.nonzero()[0][0]]) for j in move.nonzero()[0]}
        for move in moves
    ]
    matrix = root.T @ root
    return FisherInformation(matrix, names, values**2, vectors / lengths, degenerate, model.sampled)
