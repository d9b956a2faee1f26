"""Which law is conjugate to which kernel, and the default of each at the data's scale."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot import kernels
from mixot._arrays import matmul, replaced, weighted_quantile_rows
from mixot.bayes._cells import Cells
from mixot.bayes._starts import nearest_seeds
from mixot.bayes.atoms._base import AtomPrior, ConjugatePrior, States
from mixot.bayes.atoms._columns import Columns
from mixot.bayes.atoms._elementary import Beta, Dirichlet, Gamma, Normal
from mixot.bayes.atoms._mean_and_variance import MeanAndVariance
from mixot.bayes.atoms._transformed import spanning
from mixot.data import LOWER, OBSERVED, Rows, observed_only
from mixot.kernels import Kernel

_REGIONS = 32


@dataclasses.dataclass(frozen=True)
class Conjugacy:
    """How the rows of a kernel update a law.

    Attributes:
        law: The class of the conjugate prior.
        default: `default(kernel, rows)` is such a prior at the data's scale, or None.
        statistics: `statistics(kernel, prior, rows, cells)` is what the law's `given` takes, for
            each cluster. `cells.sum(values)` adds a value for each row within clusters.
        holds: `holds(kernel, prior, rows)` says whether the update is right for such rows.
        log_densities: `log_densities(kernel, states, rows)`, where that beats the kernel's own.
    """

    law: type[ConjugatePrior]
    default: Callable[[Any, Rows], AtomPrior | None]
    statistics: Callable[[Any, Any, Rows, Cells], PyTree]
    holds: Callable[[Any, Any, Rows], bool] = lambda kernel, prior, rows: True
    log_densities: Callable[[Any, States, Rows], Float[Array, "k n"]] | None = None


_REGISTRY: dict[type[Kernel], Conjugacy] = {}


def register(kernel: type[Kernel], conjugacy: Conjugacy) -> None:
    """Give a class of kernel conjugate updates. Its subclasses may differ, and do not get them."""
    if not (isinstance(kernel, type) and issubclass(kernel, Kernel)):
        raise TypeError(f"register takes a class of kernel, not {kernel!r}.")
    _REGISTRY[kernel] = conjugacy


def conjugacy_of(kernel: Kernel, prior: AtomPrior, rows: Rows) -> Conjugacy | None:
    found = _REGISTRY.get(type(kernel))
    if found is None or not isinstance(prior, found.law) or LOWER in rows.known:
        return None
    return found if found.holds(kernel, prior, rows) else None


def default_prior(kernel: Kernel, rows: Rows) -> AtomPrior:
    """The conjugate prior if some move can update it, and otherwise a `Transformed` one."""
    prior = _registered_default(kernel, rows)
    usable = prior is not None and (prior.flat or conjugacy_of(kernel, prior, rows))
    return prior if prior is not None and usable else spanning(kernel, rows)


def _registered_default(kernel: Kernel, rows: Rows) -> AtomPrior | None:
    found = _REGISTRY.get(type(kernel))
    prior = None if found is None else found.default(kernel, rows)
    return None if prior is None else prior.on(kernel.domain(rows.x.shape[1:]))


# Normal kernels


def _middle_and_reach(rows: Rows, width: Array) -> tuple[Array, Array]:
    """The midrange and half the range, so that a draw from the prior can land on any row."""
    counted = (rows.weights > 0).reshape(-1, *(1,) * (rows.x.ndim - 1))
    low = rows.x.min(0, where=counted, initial=jnp.inf)
    high = rows.x.max(0, where=counted, initial=-jnp.inf)
    return low / 2 + high / 2, jnp.maximum(high / 2 - low / 2, width)


def _locations(kernel: kernels.NormalLocation, rows: Rows) -> Normal:
    noise = rows.known["scale"].min(0) if "scale" in rows.known else kernel.scale
    return Normal(*_middle_and_reach(rows, noise))


def _means_and_variances(kernel: Kernel, rows: Rows) -> MeanAndVariance:
    width = kernel.cluster_width(rows.normalised())
    variance = width**2 if rows.columns == 1 else _narrowed(kernel, rows, width**2)
    return MeanAndVariance(*_middle_and_reach(rows, width), variance / 2)


def _narrowed(kernel: Kernel, rows: Rows, variance: Array) -> Array:
    """Many clusters overlap in each column, and only regions of the whole space show their width.

    Cutting one cluster into R regions would shrink its variance by about R^(2/d).
    """
    cells = Cells(nearest_seeds(kernel, rows, _REGIONS), rows.weights, _REGIONS)
    squares = cells.sum((rows.x - cells.by_row(cells.mean(rows.x)[1])) ** 2).sum(0)
    spare = rows.weights.sum() - _REGIONS
    within = jnp.clip(squares / spare * _REGIONS ** (2 / rows.columns), variance / 100, variance)
    return jnp.where(spare > _REGIONS, within, variance)


def _precision_and_mean(kernel: Any, prior: Any, rows: Rows, cells: Cells) -> tuple[Array, Array]:
    return cells.mean(kernel.feature(rows.x, rows.known), kernel.precision(rows))


register(kernels.NormalLocation, Conjugacy(Normal, _locations, _precision_and_mean))
for _kernel in (kernels.Normal, kernels.MultivariateNormal):
    register(
        _kernel,
        Conjugacy(
            MeanAndVariance,
            _means_and_variances,
            lambda kernel, prior, rows, cells: prior.moments(rows.x, cells),
            lambda kernel, prior, rows: not rows.known,
        ),
    )


# Rates


def _count_rates(kernel: Kernel, rows: Rows) -> Gamma:
    middle, reach = _middle_and_reach(rows, jnp.ones((), rows.x.dtype))
    middle = jnp.maximum(middle, 1)
    shape = jnp.maximum((middle / jnp.maximum(reach, jnp.sqrt(middle))) ** 2, 1)
    return Gamma(shape, shape / middle)


def _events(kernel: Kernel, prior: Gamma, rows: Rows, cells: Cells) -> tuple[Array, Array]:
    count, mean = cells.mean(rows.x)
    return count * mean, count


def _waiting_rates(kernel: Any, rows: Rows) -> Gamma | None:
    """Half an event, in a time too short to matter to the fastest sizeable cluster."""
    shape = getattr(kernel, "shape", 1.0)
    if shape is None:
        return None
    order = jnp.argsort(rows.x)
    positive = (rows.weights * (rows.x > 0))[order]
    short = rows.x[order][weighted_quantile_rows(positive, jnp.full(1, 0.1, rows.x.dtype))[0]]
    return Gamma(0.5, jnp.where(short > 0, short, 1) / jnp.maximum(shape, 1))


def _waits(kernel: Any, prior: Gamma, rows: Rows, cells: Cells) -> tuple[Array, Array]:
    count, mean = cells.mean(rows.x)
    return count * getattr(kernel, "shape", 1), count * mean


register(kernels.Poisson, Conjugacy(Gamma, _count_rates, _events))
register(kernels.Exponential, Conjugacy(Gamma, _waiting_rates, _waits))
register(kernels.Gamma, Conjugacy(Gamma, _waiting_rates, _waits))


# Probabilities


def _chances(kernel: kernels.Binomial, rows: Rows) -> Beta:
    """About the midrange of the rows' proportions, and uniform if they span all."""
    trials = jnp.broadcast_to(rows.known.get("trials", kernel.trials), rows.x.shape)
    shares = replaced(rows, x=(rows.x + 0.5) / (trials + 1))
    middle, reach = _middle_and_reach(shares, jnp.zeros((), rows.x.dtype))
    strength = jnp.minimum(middle * (1 - middle) / reach**2, trials.max(0)) - 1
    strength = jnp.maximum(strength, 1 / jnp.minimum(middle, 1 - middle))
    return Beta(strength * middle, strength * (1 - middle))


def _successes(kernel: Any, prior: Beta, rows: Rows, cells: Cells) -> tuple[Array, Array]:
    trials = rows.known.get("trials", getattr(kernel, "trials", 1))
    successes, failures = (observed_only(a, rows.known) for a in (rows.x, trials - rows.x))
    return cells.sum(successes), cells.sum(failures)


def _sparse_dirichlet(kernel: Kernel, rows: Rows) -> Dirichlet:
    """Flat for two outcomes, and sparse for a vocabulary."""
    outcomes = kernel.domain(rows.x.shape[1:]).parts[0].shape[-1]
    return Dirichlet(min(1.0, (2 / outcomes) ** 0.5))


def _code_counts(kernel: Kernel, prior: Dirichlet, rows: Rows, cells: Cells) -> Array:
    codes = rows.x.reshape(rows.size, -1).astype(jnp.int32)
    weights = observed_only(jnp.broadcast_to(cells.weights[:, None], codes.shape), rows.known)
    counts = jnp.zeros((cells.count, rows.columns, prior.concentration.shape[-1]), weights.dtype)
    counts = counts.at[cells.labels[:, None], jnp.arange(rows.columns), codes].add(weights)
    return counts.reshape(cells.count, *prior.concentration.shape)


def _look_up(kernel: Kernel, states: Array, rows: Rows) -> Float[Array, "k n"]:
    codes = rows.x.astype(jnp.int32)
    if codes.ndim == 1:
        return states[:, codes]
    return observed_only(states[:, jnp.arange(rows.columns), codes], rows.known).sum(2)


def _by_counts(kernel: kernels.Multinomial, states: Array, rows: Rows) -> Float[Array, "k n"]:
    """The kernel's own would round up the small probabilities of a large vocabulary."""
    return matmul(states, rows.x.T) + kernel.log_arrangements(rows.x)


register(kernels.Binomial, Conjugacy(Beta, _chances, _successes))
register(kernels.Bernoulli, Conjugacy(Beta, lambda kernel, rows: Beta(1.0, 1.0), _successes))
register(
    kernels.Categorical,
    Conjugacy(Dirichlet, _sparse_dirichlet, _code_counts, log_densities=_look_up),
)
register(
    kernels.Multinomial,
    Conjugacy(
        Dirichlet,
        _sparse_dirichlet,
        lambda kernel, prior, rows, cells: cells.sum(rows.x),
        log_densities=_by_counts,
    ),
)


# Columns of different families


def _columns(kernel: kernels.Independent, rows: Rows) -> list[tuple[Any, Kernel, Rows]]:
    """Each column's name, kernel and rows, whose weight is zero where its cell is missing."""
    columns = []
    for j, (name, own) in enumerate(zip(kernel.names, kernel.kernels, strict=True)):
        known = {n: rows.known[n][:, j] for n in own.known_names if n in rows.known}
        seen = rows.known[OBSERVED][:, j] if OBSERVED in rows.known else True
        columns.append((name, own, Rows(rows.x[:, j], rows.weights * seen, known)))
    return columns


def _column_priors(kernel: kernels.Independent, rows: Rows) -> Columns | None:
    priors: Any = {name: _registered_default(*own) for name, *own in _columns(kernel, rows)}  # pyright: ignore
    return None if any(prior is None for prior in priors.values()) else Columns(priors)


def _column_statistics(kernel: Any, prior: Columns, rows: Rows, cells: Cells) -> dict:
    statistics = {}
    for name, own, column in _columns(kernel, Rows(rows.x, cells.weights, rows.known)):
        seen = Cells(cells.labels, column.weights, cells.count)
        statistics[name] = _REGISTRY[type(own)].statistics(own, prior.priors[name], column, seen)
    return statistics


def _all_columns_hold(kernel: Any, prior: Columns, rows: Rows) -> bool:
    return all(conjugacy_of(f, prior.priors[name], own) for name, f, own in _columns(kernel, rows))


register(
    kernels.Independent, Conjugacy(Columns, _column_priors, _column_statistics, _all_columns_hold)
)
