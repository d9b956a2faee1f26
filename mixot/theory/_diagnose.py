"""A few plain sentences on what kind of fit this is, and how fast its error falls."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from mixot._arrays import is_concrete
from mixot._npmle import NonparametricFit
from mixot.data import Rows
from mixot.kernels._gaussian import GaussianKernel
from mixot.kernels._location import LocationKernel
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.status import Status
from mixot.theory._components import Known
from mixot.theory._coordinates import coordinates_of
from mixot.theory._derivatives import Derivatives
from mixot.theory._independence import Independence, decide, obstacle
from mixot.theory._model import Model, model_of, read_design, read_mixture, read_sizes
from mixot.theory._plausible import fewest_atoms, has_stand_in, singular_neighbour
from mixot.theory._polynomial_system import MAX_SPARE, r_bar
from mixot.theory._repeats import first_order_length
from mixot.theory._search import MAX_PARAMETERS
from mixot.theory._singularity import Singularity, rate_in_words, singularity_of
from mixot.theory._smoothness import smoothness
from mixot.uncertainty.source import Source

Kind = Literal["regular", "overfitted", "singular", "nonparametric"]

_DESIGN_ROWS = 1024
# A probability or a rate on its edge moves this far inside for a search.
_HAIR = 0.01


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What a fit's own measure suggests about its rate. Printing it gives the `sentences`.

    Attributes:
        order: The number of atoms that the rows support.
        slope: Of log W_r against log n. It is zero if the error falls more slowly than any power,
            or not at all, and NaN if it is not known.
    """

    kind: Kind
    order: int
    r: float
    slope: float
    sentences: tuple[str, ...]

    def __repr__(self) -> str:
        return " ".join(self.sentences)


def diagnose(fit: Fit, *, known: Any = None) -> Diagnosis:
    """Whether a fit is regular, overfitted or singular, what rate to expect, and what to do.

    It takes the model to be right and the rows to be seen exactly.

    Args:
        known: The known values, if the fit did not keep its rows.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"diagnose takes what fit returns, not {type(fit).__name__}.")
    if not is_concrete(fit.status):
        raise TypeError("The fit is traced, and this runs on the host. Call it outside jit.")
    if fit.status.ndim:
        raise ValueError("A batch of fits has many diagnoses. Pick one: fit[i].")
    if (status := Status(int(fit.status))) >= Status.INVALID_DATA:
        raise ValueError(f"The fit has no measure: {status.message}.")
    found = _of_npmle(fit) if isinstance(fit, NonparametricFit) else _of_finite(fit, known)
    if status == Status.CONVERGED:
        return found
    return dataclasses.replace(found, sentences=(f"The fit {status.message}.", *found.sentences))


def _of_finite(fit: Fit, known: Any) -> Diagnosis:
    source = fit.source
    kernel, sizes = read_sizes(fit.mixture.kernel, _sizes_of(source))
    mixture = read_mixture(kernel, fit.measure)
    if source is None or known is not None:
        design = read_design(fit.mixture, known)
    else:
        design = _design_of(source, mixture)
    q = len(coordinates_of(mixture.measure.domain).own)
    if reason := obstacle(int(np.count_nonzero(fit.measure.weights)), q, 1):
        raise ValueError(reason)
    model = _constrained(model_of(mixture, design), source).in_groups(sizes)
    k = fit.measure.k if source is None else int(np.sum(source.constraints.in_use))
    n = float(fit.n) * (1 - float(0 if fit.background_weight is None else fit.background_weight))

    labelled = source is not None and source.constraints.labelled
    simplest = model if labelled else fewest_atoms(model, n)
    if not (verdict := decide(Derivatives.of(simplest, 1))).holds:
        return _singular(simplest, verdict, "The fit is singular:")
    if simplest.k < k:
        floored = source is not None and source.constraints.least is not None
        return _overfitted(simplest, k, n, floored)
    if (neighbour := singular_neighbour(model, n)) is not None:
        opening = (
            f"The fit is singular as far as {n:,.0f} observations can tell: within sampling error,"
        )
        return _singular(neighbour, decide(Derivatives.of(neighbour, 1)), opening)
    sentences = (
        f"The fit is regular: {n:,.0f} observations support {_atoms(k)}.",
        "No singular measure is near, so expect W_1 to fall as n^(-1/2).",
        "Standard errors and the bootstrap apply.",
    )
    return Diagnosis("regular", k, 1, -0.5, sentences)


def _overfitted(model: Model, k: int, n: float, floored: bool) -> Diagnosis:
    spare, kernel, fields = k - model.k, model.components.kernel, model.coordinates.fields
    opening = (
        f"The fit is overfitted: {n:,.0f} observations cannot tell its {k} atoms from {model.k}."
    )
    advice = (
        f"Refit with k={model.k}, or use select_order, to regain n^(-1/2) in W_1. "
        "Until then, do not trust standard errors."
    )
    free = not (model.coordinates.shared.any() or model.held.any()) and model.products is None
    # A spherical variance cannot cancel a split along one column of several.
    by_column = len(set(fields)) == 2 and len(fields) >= 2 * math.prod(model.components.row_shape)
    if isinstance(kernel, GaussianKernel) and by_column and free:
        # Theorem 3.17, which spares a search that is long in many dimensions.
        order = r_bar(min(spare, MAX_SPARE))
        found, beyond = (
            Singularity({fields[0]: order, fields[-1]: order / 2}, None),
            spare > MAX_SPARE,
        )
    elif (model.k + min(spare, 2)) * (1 + len(fields)) > MAX_PARAMETERS:
        rate = "Expect W_2 to fall as n^(-1/4) at best."
        return Diagnosis("overfitted", model.k, 2, math.nan, (opening, rate, advice))
    else:
        found = singularity_of(_off_the_edge(model), model.k + min(spare, 2))
        beyond = spare > 2 and found.measured is not None
    if found.level == math.inf:
        rate = f"With {k} atoms G is not identified, so more rows will not bring the error down."
    elif found.level == 1 and not floored and has_stand_in(_off_the_edge(model)):
        rate = (
            "A light atom elsewhere can stand in for a move of the others, so W_2 falls more "
            "slowly than n^(-1/4), unless min_weight= puts a floor on the weights."
        )
        return Diagnosis("overfitted", model.k, 2, math.nan, (opening, rate, advice))
    else:
        floor = " with a floor on the weights (min_weight=)" * (found.level > 1 and not floored)
        cause = "Second-order identifiability fails, so" if found.level > 1 else "With spare atoms,"
        rate = f"{cause}{floor} {rate_in_words(found)}{' or more slowly' * beyond}."
    return Diagnosis("overfitted", model.k, found.r, found.slope, (opening, rate, advice))


def _singular(model: Model, verdict: Independence, opening: str) -> Diagnosis:
    if (relation := verdict.relation) is None:
        name = model.components.kernel.name
        raise ValueError(f"The density of {name} is not differentiable in θ, so no rate is known.")
    short = len(relation.coefficients) <= 4
    cause = repr(relation) if short else "the components and their slopes are linearly dependent"
    r, slope, rate = (
        1.0,
        math.nan,
        "Expect an error that falls more slowly than n^(-1/2), if at all.",
    )
    if model.k * (1 + len(model.coordinates.own)) <= MAX_PARAMETERS:
        found = singularity_of(_off_the_edge(model), model.k)
        r, slope, rate = (
            found.r,
            found.slope,
            f"A numerical search finds that {rate_in_words(found)}.",
        )
    repeats = first_order_length(model)
    cure = f"fit a Product to {repeats} rows of each unit" if repeats else "change the kernel"
    advice = f"Do not trust standard errors. Fix or share a parameter, or {cure}."
    return Diagnosis("singular", model.k, r, slope, (f"{opening} {cause}.", rate, advice))


def _of_npmle(fit: Fit) -> Diagnosis:
    kernel, slope = fit.mixture.kernel, math.nan
    rate = "The density converges much faster than G does."
    if isinstance(kernel, LocationKernel):
        noise = smoothness(type(kernel)())
        slope = 0.0 if noise.kind == "supersmooth" else slope
        rate = f"For any G, the noise bounds the error by the density's. {noise!r}"
    sentences = (
        "The fit is nonparametric, so its atoms are not estimates of clusters.",
        rate,
        "If G has a few atoms, select_order estimates them at n^(-1/2) in W_1.",
    )
    return Diagnosis("nonparametric", int(fit.measure.order), 2, slope, sentences)


def _design_of(source: Source, mixture: Mixture) -> Known:
    rows = source.rows.flat()
    names, typical = set(mixture.kernel.known_names) & set(rows.known), _typical(rows)
    return {name: np.asarray(rows.known[name])[typical] for name in names}


def _sizes_of(source: Source | None) -> np.ndarray | None:
    if source is None or source.rows.grouping is None:
        return None
    return np.ceil(np.asarray(source.rows.grouping.sizes))[_typical(source.rows)].clip(1)


def _typical(rows: Rows) -> np.ndarray:
    """Rows that are spread evenly by weight."""
    weights = np.asarray(rows.weights, float).cumsum()
    return np.searchsorted(weights, (np.arange(_DESIGN_ROWS) + 0.5) / _DESIGN_ROWS * weights[-1])


def _constrained(model: Model, source: Source | None) -> Model:
    """With what the user shared or fixed."""
    if source is None:
        return model
    coordinates, held = coordinates_of(source.constraints.domain), model.held
    if (limits := source.constraints.limits) is not None:
        lower, upper = (coordinates.read(side)[model.slots] for side in limits)
        held = (lower == upper)[:, coordinates.own]
    components = model.components._replace(coordinates=coordinates)
    return dataclasses.replace(model, components=components, held=held)


def _off_the_edge(model: Model) -> Model:
    """With atoms moved a hair inside, since the searches need room on every side."""
    coordinates = model.coordinates
    parts = zip(coordinates.domain.parts, coordinates.arrays(model.atoms), strict=True)
    arrays = []
    for part, values in parts:
        if part.simplices:
            used = np.asarray(part.used)  # pyright: ignore[reportAttributeAccessIssue]
            values = (1 - _HAIR) * values + _HAIR * used / used.sum(-1, keepdims=True)
        elif part.is_share:
            values = np.clip(values, part.ends[0] + _HAIR, part.ends[1] - _HAIR)
        arrays.append(values)
    return dataclasses.replace(model, atoms=coordinates.read(coordinates.domain.join(arrays)))


def _atoms(count: int) -> str:
    return "one atom" if count == 1 else f"all {count} atoms"
