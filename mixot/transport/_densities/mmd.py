"""The maximum mean discrepancy between two mixtures."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot import _bumps
from mixot._arrays import as_numbers, frozen, is_concrete
from mixot.mixture import Mixture
from mixot.rkhs import Gaussian, ReproducingKernel
from mixot.status import require_positive
from mixot.transport._arguments import as_count
from mixot.transport._densities.density import (
    DEFAULT_SAMPLES,
    Density,
    Estimate,
    Normals,
    as_densities,
    exactly,
    over_densities,
    require_key,
    square_root,
)
from mixot.transport._ground import Scalar, all_pairs
from mixot.transport._status import run


def mmd(
    p: Mixture,
    q: Mixture,
    bandwidth: Any,
    *,
    rkhs: ReproducingKernel | None = None,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    known: Any = None,
) -> Estimate:
    """The root of E ker(X, X') − 2 E ker(X, Y) + E ker(Y, Y'), for X from p and Y from q.

    It has a closed form for normal mixtures, and for two of one kernel that `MMD` can fit. The
    rest take Monte Carlo. The other arguments are those of `hellinger`.

    Args:
        bandwidth: γ in the data's units: one number, or one for each column.
        rkhs: The reproducing kernel, which is Gaussian by default.
    """
    ours, theirs = as_densities(p, q, known)
    bandwidth = as_numbers(bandwidth, "bandwidth")
    if bandwidth.ndim > 1 or bandwidth.size not in (1, ours.columns):
        raise ValueError(f"bandwidth has shape {bandwidth.shape}, for {ours.columns} column(s).")
    require_positive(bandwidth, "bandwidth")
    arguments = ours, theirs, rkhs or Gaussian(), bandwidth.squeeze()
    if samples is None and ((ours.is_normal and theirs.is_normal) or _share_products(p, q)):
        return run(over_densities, *arguments, of=_closed_form)
    samples = DEFAULT_SAMPLES if samples is None else as_count(samples, "samples", least=8)
    require_key(key)
    return run(over_densities, *arguments, key, of=_sampled, samples=samples)


def _share_products(p: Mixture, q: Mixture) -> bool:
    """Whether both have one kernel with a known K. Traced kernels are compared as they run."""
    same = eqx.tree_equal(p.kernel, q.kernel)
    has_products = p.joint().kernel.has_rkhs and q.joint().kernel.has_rkhs
    return has_products and (not is_concrete(same) or bool(same))


def _closed_form(p: Density, q: Density, rkhs: ReproducingKernel, bandwidth: Array) -> Estimate:
    normal = p.is_normal and q.is_normal

    def product(x: Any, y: Any) -> Scalar:
        if isinstance(x, Normals):
            return rkhs.mix(
                functools.partial(_bumps.of_normal, x.mean - y.mean, x.covariance + y.covariance),
                bandwidth,
            )
        return rkhs.mix(
            lambda width: p.mixture.kernel.rkhs_product(width, x, y, p.known), bandwidth
        )

    def expectation(first: Density, second: Density) -> Scalar:
        atoms = (side.normals() if normal else side.measure.atoms for side in (first, second))
        weights = jnp.outer(first.measure.weights, second.measure.weights)
        return jnp.sum(weights * all_pairs(product, *atoms))

    across = expectation(p, q)
    square = (expectation(p, p) - across) + (expectation(q, q) - across)
    valid = (bandwidth > 0).all() & (normal or eqx.tree_equal(p.mixture.kernel, q.mixture.kernel))
    return square_root(exactly(jnp.where(valid, square, jnp.nan)))


def _sampled(
    p: Density,
    q: Density,
    rkhs: ReproducingKernel,
    bandwidth: Array,
    key: PRNGKeyArray,
    samples: int,
) -> Estimate:
    """Independent unbiased terms, each from two draws of each side."""
    count = samples // 4

    def draw(side: Density, key: PRNGKeyArray) -> list[tuple[Array, Array]]:
        x = side.draw(key, 2 * count)
        log = side.log(x)
        # A likelihood ratio of one, which carries the derivatives in weights and atoms alike.
        ratio = jnp.exp(log - frozen(log))
        return [(x[:count], ratio[:count]), (x[count:], ratio[count:])]

    def ker(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        def at(x: Array, y: Array) -> Scalar:
            x, y = (row.reshape(p.mixture.row_shape) for row in (x, y))
            return rkhs.mix(lambda width: p.mixture.kernel.rkhs_points(width, x, y, {}), bandwidth)

        return jax.vmap(at)(first[0], second[0]) * first[1] * second[1]

    (x, other_x), (y, other_y) = map(draw, (p, q), jax.random.split(key))
    terms = ker(x, other_x) + ker(y, other_y) - ker(x, other_y) - ker(other_x, y)
    return square_root(Estimate(terms.mean(), frozen(terms).std(ddof=1) / count**0.5))
