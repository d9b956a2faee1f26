"""The moment distance: the Φ-distance whose test functions are monomials."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mixot._arrays import matmul
from mixot.measure import MixingMeasure
from mixot.transport._arguments import as_count, as_fields, check_measures
from mixot.transport._costs import Euclidean, by_coordinate
from mixot.transport._ground import Scalar, lengths, longest, take
from mixot.transport._pairs import Pair, compare
from mixot.transport._status import Code, TransportStatus, first_trouble, unless

MAX_MONOMIALS = 200_000


def moment_distance(
    G: MixingMeasure, H: MixingMeasure, degree: int | None = None, *, center: Any = 0.0
) -> Float[Array, "*batch"]:
    """The largest |m_α(G − θ₀) − m_α(H − θ₀)| over the monomials of degree |α| ≤ `degree`.

    Args:
        degree: By default 2k − 1, where k is the larger number of atoms that are not empty. It is
            the least degree that tells all such measures apart.
        center: θ₀: a number, one for each coordinate, or a dict of these by field.
    """
    check_measures(G=G, H=H)
    degree = None if degree is None else as_count(degree, "degree")
    return compare(_moment_distance, G, H, as_fields(center, "center"), degree=degree)


def _moment_distance(pair: Pair, center: PyTree, degree: int | None) -> tuple[Scalar, Code]:
    if not Euclidean().is_flat(pair.domain):
        raise ValueError("Angles have no polynomial moments. Use wasserstein.")
    fields = Euclidean().differences(pair.domain, *take(pair.atoms, 0))
    origin = by_coordinate(center, pair.domain, fields, "center", default=0.0)
    highest = degree or 2 * max(map(len, pair.weights)) - 1
    wanted = degree or 2 * jnp.maximum(*(jnp.sum(weights > 0) for weights in pair.weights)) - 1
    exponents = _exponents(len(origin), highest)
    # Past the wanted degree, a monomial becomes the constant, whose moments cancel.
    exponents = jnp.where(exponents.sum(1, keepdims=True) <= wanted, exponents, 0)

    def moments(weights: Float[Array, " k"], x: Float[Array, "k d"]) -> Float[Array, " monomials"]:
        x = x - origin[None]
        overflows = abs(x) ** wanted == jnp.inf
        x = jnp.where(overflows & (weights[:, None] == 0), 0, x)
        factors = jnp.where(np.arange(highest)[:, None, None] < wanted, x[None], 1)
        table = jnp.concatenate([jnp.ones_like(x)[None], jnp.cumprod(factors, 0)])
        monomials = math.prod(table[exponents[:, i], :, i] for i in range(len(origin)))
        return matmul(jnp.asarray(monomials), weights)

    ours, theirs = map(moments, pair.weights, pair.coordinates())
    finite = unless(jnp.isfinite(ours - theirs).all(), TransportStatus.OVERFLOW)
    distance = longest(exponents.sum(1), lengths((ours - theirs)[:, None]))
    return distance, first_trouble(pair.status, finite)


def _exponents(d: int, degree: int) -> Int[np.ndarray, "monomials d"]:
    count = math.comb(d + degree, d)
    if count > MAX_MONOMIALS:
        raise ValueError(
            f"There are {count} monomials of degree up to {degree} in {d} coordinates, and at most "
            f"{MAX_MONOMIALS} are allowed. Pass a lower degree."
        )
    # Stars and bars: the gaps between d chosen places.
    places = np.array(list(itertools.combinations(range(d + degree), d)))
    return np.diff(places, prepend=-1) - 1
