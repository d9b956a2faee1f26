"""The survey's f-divergences between mixture densities: h, V and K."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot.mixture import Mixture
from mixot.transport._arguments import as_count
from mixot.transport._densities import normal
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
from mixot.transport._densities.integrals import (
    Integrand,
    by_quadrature,
    by_sampling,
    has_quadrature,
)
from mixot.transport._ground import Scalar, take
from mixot.transport._status import run

Name = Literal["hellinger", "total_variation", "kullback_leibler"]


def hellinger(
    p: Mixture,
    q: Mixture,
    *,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    known: Any = None,
) -> Estimate:
    """h, where h² = ∫ (√p − √q)² / 2.

    Two normals have a closed form. Mixtures on the line, and small normal mixtures in the plane,
    are integrated adaptively. The rest take Monte Carlo.

    Args:
        p: A mixture, or a batch of them.
        q: Another, whose kernel may differ. Batch axes broadcast.
        key: Needed for Monte Carlo, and otherwise unused.
        samples: The number of draws, 65,536 by default. Giving it forces Monte Carlo.
        known: The known values of one row, for both mixtures.
    """
    return _between("hellinger", p, q, key, samples, known)


def total_variation(
    p: Mixture,
    q: Mixture,
    *,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    known: Any = None,
) -> Estimate:
    """V = ∫ |p − q| / 2, with the arguments of `hellinger`. It has first derivatives only."""
    return _between("total_variation", p, q, key, samples, known)


def kullback_leibler(
    p: Mixture,
    q: Mixture,
    *,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    known: Any = None,
) -> Estimate:
    """K = ∫ p log(p / q), with the arguments of `hellinger`. It may be infinite."""
    return _between("kullback_leibler", p, q, key, samples, known)


def _between(name: Name, p: Any, q: Any, key: Any, samples: int | None, known: Any) -> Estimate:
    p, q = as_densities(p, q, known)
    if p.mixture.kernel.discrete != q.mixture.kernel.discrete:
        raise ValueError("A discrete mixture and a continuous one share no mass. Use mmd.")
    if samples is not None or not is_deterministic(p, q):
        samples = DEFAULT_SAMPLES if samples is None else as_count(samples, "samples", least=4)
        require_key(key)
    return run(over_densities, p, q, key, of=divergence, name=name, samples=samples)


def _are_two_normals(p: Density, q: Density) -> bool:
    return all(side.is_normal and side.measure.k == 1 for side in (p, q))


def is_deterministic(p: Density, q: Density) -> bool:
    return _are_two_normals(p, q) or has_quadrature(p, q)


def divergence(p: Density, q: Density, key: Any, name: Name, samples: int | None) -> Estimate:
    integrand, closed_form, greatest = DIVERGENCES[name]
    if samples is not None:
        estimate = by_sampling(integrand, p, q, key, samples)
    elif _are_two_normals(p, q):
        estimate = exactly(closed_form(*take((p.normals(), q.normals()), 0)))
    else:
        estimate = exactly(by_quadrature(integrand, p, q))
    value = estimate.value
    value = jnp.where(value < 0, 0, jnp.where(value > greatest, greatest, value))
    estimate = estimate._replace(value=value)
    return square_root(estimate) if name == "hellinger" else estimate


def _larger_and_ratio(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """max(p, q) and log(min / max), which are finite where either density is zero."""
    floor = -float(jnp.finfo(log_p.dtype).max) / 4
    log_p, log_q = (jnp.where(log < floor, floor, log) for log in (log_p, log_q))
    first = log_p >= log_q
    return jnp.exp(jnp.where(first, log_p, log_q)), jnp.where(first, log_q - log_p, log_p - log_q)


def _hellinger_term(log_p: Array, log_q: Array) -> Array:
    larger, log_ratio = _larger_and_ratio(log_p, log_q)
    return larger * jnp.expm1(log_ratio / 2) ** 2 / 2


def _variation_term(log_p: Array, log_q: Array) -> Array:
    larger, log_ratio = _larger_and_ratio(log_p, log_q)
    return -larger * jnp.expm1(log_ratio) / 2


def _information_term(log_p: Array, log_q: Array) -> Array:
    """p log(p / q) − p + q, which has the same integral and is never negative."""
    larger, t = _larger_and_ratio(log_p, log_q)
    term = larger * jnp.where(log_p >= log_q, jnp.expm1(t) - t, t * jnp.exp(t) - jnp.expm1(t))
    return jnp.where((log_q == -jnp.inf) & (log_p > -jnp.inf), jnp.inf, term)


class _Divergence(NamedTuple):
    integrand: Integrand
    between_normals: Callable[[Normals, Normals], Scalar]
    greatest: float


DIVERGENCES = {
    "hellinger": _Divergence(_hellinger_term, normal.squared_hellinger, 1),
    "total_variation": _Divergence(_variation_term, normal.total_variation, 1),
    "kullback_leibler": _Divergence(_information_term, normal.kullback_leibler, jnp.inf),
}
