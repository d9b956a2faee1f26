"""How far apart two measures are, with the slopes of its logarithm in both their vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixot.theory._descent import Vector
from mixot.theory._model import Model
from mixot.theory._neighbourhood import Point


class Size(NamedTuple):
    """`power(H, G)` is the r-th power of the size, with its slopes."""

    power: Callable[[Point, Point], tuple[float, Vector]]
    r: float

    def between(self, point: Point, other: Point) -> float:
        return self.power(point, other)[0] ** (1 / self.r)


def optimal_plan(a: np.ndarray, b: np.ndarray, cost: np.ndarray) -> tuple[np.ndarray, ...]:
    """The plan and its duals, in float64 and without a compilation."""
    from ot.lp.emd_wrap import emd_c

    unit = cost.max() or 1.0
    plan, _, u, v, _ = emd_c(a.copy(), b * (a.sum() / b.sum()), cost / unit, 10**6, 1)
    return plan, u * unit, v * unit


def transport(model: Model, r: float, standardised: bool = False) -> Size:
    """W_r in the domain's metric, or `standardised`: in `units`, with long moves capped."""
    coordinates = model.coordinates
    embedding, cap = coordinates.embedding, np.inf
    if standardised:
        units = np.exp(np.log(model.units).mean(0))
        embedding, cap = np.eye(len(embedding))[:, coordinates.own] / units, 3.0
    pull: Float[np.ndarray, "m q"] = (coordinates.directions @ embedding).T

    def power(point: Point, other: Point) -> tuple[float, Vector]:
        gaps = coordinates.gaps(point.atoms, other.atoms) @ embedding
        lengths = np.linalg.norm(gaps, axis=-1)
        capped = (lengths > cap) & (point.cells[:, None] != other.cells)
        cost = np.where(capped, cap, lengths) ** r
        plan, u, v = optimal_plan(point.weights, other.weights, cost)
        forces = r * plan * ~capped * np.where(lengths > 0, lengths, 1) ** (r - 2)
        forces = forces[..., None] * gaps @ pull
        slopes = np.r_[point.chain(u, forces.sum(1)), other.chain(v, -forces.sum(0))]
        return float(np.sum(plan * cost)), slopes

    return Size(power, r)


def field_error(model: Model, field: str) -> Size:
    """The root mean square error of one field of the atoms, in the model's units."""
    chosen = np.equal(model.coordinates.fields, field) / model.units

    def power(point: Point, _: Point) -> tuple[float, Vector]:
        scale = chosen[point.cells]
        errors = (point.atoms - model.atoms[point.cells])[:, model.coordinates.own] * scale
        squares = np.sum(errors**2, 1)
        slopes = point.chain(squares, 2 * point.weights[:, None] * errors * scale)
        return float(point.weights @ squares), slopes

    return Size(power, 2)


def mass_error(model: Model) -> Size:
    """The error in the total weight near each atom of G, relative to the lightest."""
    least = model.weights.min()

    def power(point: Point, _: Point) -> tuple[float, Vector]:
        errors = (np.bincount(point.cells, point.weights) - model.weights) / least
        slopes = point.chain(
            2 * errors[point.cells] / least, np.zeros(model.held[point.cells].shape)
        )
        return float(errors @ errors), slopes

    return Size(power, 2)
