"""Distances between the laws of two measures, each the norm of a vector of residuals."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import matmul
from mixot._closure import Closure
from mixot._taylor import row_slopes
from mixot.domains import Domain
from mixot.theory._components import multi_indices
from mixot.theory._coordinates import Atoms
from mixot.theory._host import in_float64
from mixot.theory._model import Model
from mixot.theory._neighbourhood import Point

# Each atom's features, and then their slopes in each direction.
Features = Float[np.ndarray, "k 1+q m"]
NAMES = "hellinger", "total_variation", "kolmogorov_smirnov", "moments"
_MAX_MOMENTS = 5000


class Distance(NamedTuple):
    """The `norm` of the difference between two `image`s.

    Attributes:
        emphasis: Weights on the residuals, with which least squares stands in for the norm.
        rooted: Whether the image is the square root of the mixed features.
    """

    features: Callable[[Atoms], Features]
    norm: float
    emphasis: Float[np.ndarray, " m"] | float = 1.0
    rooted: bool = False

    def image(self, point: Point) -> tuple[Float[np.ndarray, " m"], Float[np.ndarray, "v m"]]:
        features = self.features(point.atoms)
        mixed = point.weights @ features[:, 0]
        slopes = point.chain(features[:, 0], point.weights[:, None, None] * features[:, 1:])
        if not self.rooted:
            return mixed, slopes
        root = np.sqrt(mixed / 2)
        return root, slopes / (4 * np.maximum(root, 1e-150))

    def between(self, point: Point, other: Point) -> float:
        return float(np.linalg.norm(self.image(point)[0] - self.image(other)[0], self.norm))


def hellinger(model: Model) -> Distance:
    return Distance(functools.partial(_masses, model), 2, rooted=True)


def read_distance(distance: Any, model: Model, k: int) -> Distance:
    if distance == "hellinger":
        return hellinger(model)
    if distance == "total_variation":
        emphasis = 1 / np.sqrt(model.weights @ model.masses(model.atoms) + 1e-14)
        return Distance(lambda atoms: _masses(model, atoms) / 2, 1, emphasis)
    if distance == "kolmogorov_smirnov":
        if model.components.row_shape or model.products is not None:
            raise ValueError('distance="kolmogorov_smirnov" needs a kernel of one column.')
        order = np.argsort(model.sites.x)
        return Distance(lambda atoms: _masses(model, atoms)[..., order].cumsum(-1), np.inf)
    if distance == "moments":
        features = _monomials(model, 2 * k - 1)
    elif callable(distance):
        coordinates = model.coordinates
        fixed = Closure(distance, "distance"), coordinates.domain, coordinates.directions
        features = functools.partial(in_float64, _of_tests, *fixed)
    else:
        raise ValueError(
            f"distance must be one of {NAMES} or a function of an atom, not {distance!r}."
        )
    # Test functions may differ in their units, so each is scaled by its range near G.
    moves = model.units[:, None] * np.eye(model.units.shape[1]) @ model.coordinates.directions
    near = (model.atoms[:, None] + moves / 2).reshape(-1, model.atoms.shape[1])
    sizes = np.nanmax([abs(features(atom[None])[0, 0]) for atom in (*near, *model.atoms)], 0)
    return Distance(features, np.inf, 1 / np.where(sizes > 0, sizes, 1))


def _masses(model: Model, atoms: Atoms) -> Features:
    logs, ratios = model.expand(atoms, 1)
    return np.exp(logs)[:, None] * ratios


def _monomials(model: Model, degree: int) -> Callable[[Atoms], Features]:
    """Of the atom less G's mean."""
    own = model.coordinates.own
    if (count := math.comb(len(own) + degree, degree)) > _MAX_MOMENTS:
        raise ValueError(f"There are {count} moments, and the limit is {_MAX_MOMENTS}.")
    indices = multi_indices(len(own), degree)[1:]
    powers = np.array([np.bincount(index, minlength=len(own)) for index in indices])
    lowered = np.maximum(powers - np.eye(len(own), dtype=int)[:, None], 0)
    exponents, factors = (
        np.vstack([powers[None], lowered]),
        np.vstack([np.ones(count - 1), powers.T]),
    )
    centre = model.weights @ model.atoms
    return lambda atoms: factors * ((atoms - centre)[:, None, None, own] ** exponents).prod(-1)


def _of_tests(tests: Closure, domain: Domain, directions: Array, atoms: Array) -> Array:
    def of_atom(atom: Array) -> Array:
        def at(move: Array) -> Array:
            return jnp.ravel(jnp.asarray(tests(domain.unflatten(atom + matmul(move, directions)))))

        return jnp.vstack(row_slopes(at, jnp.zeros(len(directions))))

    return jax.vmap(of_atom)(atoms)
