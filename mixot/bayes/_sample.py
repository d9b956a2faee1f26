"""The verbs that draw from a posterior."""

import operator
import warnings
from typing import Any, TypedDict, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mixot._arrays import cast, frozen, is_concrete, replaced
from mixot._programs import bounded_jit
from mixot._replicate import replicate
from mixot.bayes._rows import single_rows
from mixot.bayes.atoms import AtomPrior, default_prior
from mixot.bayes.posterior import OVERFLOW_LIMIT, HierarchicalPosterior, Posterior
from mixot.bayes.priors import (
    DirichletProcess,
    FiniteDirichlet,
    Hierarchy,
    MeasurePrior,
    MixtureOfFiniteMixtures,
)
from mixot.bayes.sampler.chain import Record, Task, run_chain
from mixot.groups import read_groups
from mixot.kernels import Kernel, Product
from mixot.status import ConvergenceWarning, Status, positive_integer

# A default truncation that proves too short gives way to the next.
_TRUNCATIONS = (32, 128, 512)
_DRAWS = 1000
# By default the draws hold at most this many numbers, and they may never hold more than the second.
_DEFAULT_ENTRIES, _MOST_ENTRIES = 2**26, 2**31
# R-hat is noisy, so only a plain disagreement between enough draws is worth a warning.
_ALARMING_R_HAT, _ENOUGH_SWEEPS = 1.2, 400


class Options(TypedDict, total=False):
    """The keywords of `sample` that every verb takes."""

    known: Any
    weights: ArrayLike | None
    truncation: int | None
    chains: int
    draws: int | None
    warmup: int
    thin: int | None


def dp(
    x: Any,
    kernel: Kernel,
    *,
    key: PRNGKeyArray,
    concentration: Any = None,
    atoms: AtomPrior | None = None,
    **options: Unpack[Options],
) -> Posterior:
    """The posterior of G under a `DirichletProcess`. See `sample` for the options."""
    return sample(x, kernel, DirichletProcess(concentration, atoms), key=key, **options)


def finite(
    x: Any,
    kernel: Kernel,
    k: int | None = None,
    *,
    key: PRNGKeyArray,
    concentration: Any = 1.0,
    atoms: AtomPrior | None = None,
    **options: Unpack[Options],
) -> Posterior:
    """The posterior under a `FiniteDirichlet`, or without k a `MixtureOfFiniteMixtures`."""
    if k is None:
        prior = MixtureOfFiniteMixtures(concentration=concentration, atoms=atoms)
    else:
        prior = FiniteDirichlet(k, concentration, atoms)
    return sample(x, kernel, prior, key=key, **options)


def hdp(
    groups: Any,
    kernel: Kernel,
    *,
    key: PRNGKeyArray,
    alpha: Any = None,
    concentration: Any = None,
    atoms: AtomPrior | None = None,
    **options: Unpack[Options],
) -> HierarchicalPosterior:
    """The posterior under G ~ DP(concentration × atoms), and each group's measure ~ DP(alpha G)."""
    prior = Hierarchy(DirichletProcess(concentration, atoms), alpha)
    return sample(groups, kernel, prior, key=key, **options)


def admixture(
    groups: Any,
    kernel: Kernel,
    k: int,
    *,
    key: PRNGKeyArray,
    alpha: Any = None,
    concentration: Any = 1.0,
    atoms: AtomPrior | None = None,
    **options: Unpack[Options],
) -> HierarchicalPosterior:
    """The same with a G of k atoms. With the categorical kernel it is LDA."""
    prior = Hierarchy(FiniteDirichlet(k, concentration, atoms), alpha)
    return sample(groups, kernel, prior, key=key, **options)


def sample(
    x: Any,
    kernel: Kernel,
    prior: MeasurePrior | Hierarchy,
    *,
    key: PRNGKeyArray,
    known: Any = None,
    weights: ArrayLike | None = None,
    truncation: int | None = None,
    chains: int = 4,
    draws: int | None = None,
    warmup: int = 500,
    thin: int | None = None,
) -> Any:
    """Draw from the posterior of a mixing measure by MCMC.

    It works under `jit` and `vmap`, and has no derivatives. Concrete bad input raises, and chains
    that plainly disagree warn. Under a transform, bad input gives a `status` and draws of NaN.

    Args:
        x: Rows as `fit` takes them. For a `Hierarchy` or a `Product`, `Groups` or an array
            of shape `(groups, rows, ...)`.
        prior: If it has no `atoms`, they follow the data's scale.
        known: Known values by row.
        weights: Whole frequencies. Traced ones must be zero or one.
        truncation: The most atoms in a draw. By default 32, or outside a transform as many more as
            are needed, up to 512.
        draws: How many each chain keeps. By default 1000, or fewer if they are very large.
        warmup: The sweeps before the first draw.
        thin: The sweeps from one draw to the next. By default 2, or more where draws are fewer.

    Returns:
        A `Posterior`, or for a `Hierarchy` a `HierarchicalPosterior`.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as kernels.Normal(), not {kernel!r}.")
    if not isinstance(prior, MeasurePrior | Hierarchy):
        raise TypeError(f"prior must be one such as bayes.DirichletProcess(), not {prior!r}.")
    if not kernel.has_density:
        kernel.lacks("the density that a posterior needs")
    chains = positive_integer(chains, "chains")
    draws = None if draws is None else positive_integer(draws, "draws")
    thin = None if thin is None else positive_integer(thin, "thin")
    if operator.index(warmup) < 0:
        raise ValueError(f"warmup must not be negative, but it is {warmup}.")

    task, readable, names = _read(x, kernel, prior, weights, known)
    fixed, sound = task.top.slots(truncation), kernel.validate() & task.prior.validate()
    for slots in _TRUNCATIONS if fixed is None else (fixed,):
        kept, gap = _schedule(task, slots, chains, draws, thin)
        steps = jnp.asarray(warmup, jnp.int32), jnp.asarray(gap, jnp.int32)
        record = replicate(lambda key: run_chain(key, task, slots, kept, *steps), key, chains)  # noqa: B023
        if not is_concrete(record) or record.overflow.mean() < OVERFLOW_LIMIT:
            break
    result = _posterior(task, record, readable, sound, names)  # pyright: ignore
    if is_concrete(result):
        _warn(result, gap)  # pyright: ignore[reportPossiblyUnboundVariable]
    return result


def _read(
    x: Any, kernel: Kernel, prior: MeasurePrior | Hierarchy, weights: Any, known: Any
) -> tuple[Task, Any, tuple | None]:
    """The task, whether traced data passed, and the groups' names if they have any."""
    labels, count, names = None, 0, None
    if kernel.takes_groups and (not isinstance(kernel, Product) or isinstance(prior, Hierarchy)):
        raise TypeError(f"This posterior takes the kernel of single rows, not {kernel.name}.")
    if isinstance(prior, Hierarchy) or isinstance(kernel, Product):
        kernel = kernel.kernel if isinstance(kernel, Product) else kernel
        if weights is not None:
            raise TypeError("Groups carry their own frequencies: give Groups(..., repeats=).")
        groups, known = read_groups(x, known)
        kernel.check_labels(list(groups.columns))
        repeats = groups.repeats * ~groups.absent
        rows, index, valid = single_rows(groups.x, kernel, repeats, known, "repeats")
        labels, count, valid = groups.labels[index], groups.count, valid & groups.valid
        names = None if groups.names == tuple(range(count)) else groups.names
    else:
        rows, _, valid = single_rows(x, kernel, weights, known, "weights")
    kernel = kernel.sized_for_rows(rows.x, rows.known)
    task = Task(rows, kernel, prior, labels, count)
    if isinstance(law := task.top.atoms, AtomPrior):
        task = _with_atoms(task, law.on(kernel.domain(rows.x.shape[1:])))
        task.top.validate()
    elif law is not None:
        raise TypeError("A posterior needs atoms= to be a law such as bayes.Normal(0, 1).")
    return _complete(task), valid, names


def _with_atoms(task: Task, law: AtomPrior) -> Task:
    top = replaced(task.top, atoms=law)
    prior = replaced(task.prior, base=top) if isinstance(task.prior, Hierarchy) else top
    return task._replace(prior=prior)


@bounded_jit
def _complete(task: Task) -> Task:
    """The task in the rows' dtype, with its default prior, and its rows sorted by group."""
    # Under an outer `jit` these may be constants, which XLA would fold row by row.
    rows = jax.lax.optimization_barrier(task.rows)
    task = frozen(cast(task._replace(rows=rows), rows.x.dtype))
    if task.groups is not None:
        groups = jnp.clip(task.groups, 0, task.group_count - 1).astype(jnp.int32)
        order = jnp.argsort(groups)
        task = task._replace(rows=jax.tree.map(lambda a: a[order], task.rows), groups=groups[order])
    if task.top.atoms is None:
        task = _with_atoms(task, cast(default_prior(task.kernel, task.rows), rows.x.dtype))
    return task


def _schedule(
    task: Task, slots: int, chains: int, draws: int | None, thin: int | None
) -> tuple[int, int]:
    """The draws that a chain keeps, and the sweeps between them."""
    domain = task.kernel.domain(task.rows.x.shape[1:])
    entries = (
        chains
        * slots
        * (
            1
            + task.group_count * isinstance(task.prior, Hierarchy)
            + sum(part.size for part in domain.parts)
        )
    )
    if draws is None:
        draws = int(np.clip(_DEFAULT_ENTRIES // entries, 10, _DRAWS))
        thin = thin or 2 * _DRAWS // draws
    if draws * entries > _MOST_ENTRIES:
        raise ValueError(
            f"The draws would hold {draws * entries:.2g} numbers. Lower draws= and raise thin=, or "
            "for a large corpus use bayes.topics."
        )
    return draws, thin or 2


def _posterior(
    task: Task, record: Record, readable: Any, sound: Any, names: tuple | None
) -> Posterior:
    status = jnp.zeros((), jnp.int32)
    if readable is not True or sound is not True:
        status = jnp.where(sound, status, Status.INVALID_SETTINGS)
        status = jnp.where(readable, status, Status.INVALID_DATA).astype(jnp.int32)
        record = jax.tree.map(lambda a: _unless_failed(status, a), record)
    requires = tuple(name for name in task.kernel.known_names if name in task.rows.known)
    if record.alpha is None or record.group_weights is None:
        kernel = task.kernel if task.groups is None else Product(task.kernel)
        return Posterior(*record[:6], status, kernel, task.prior, requires)
    shared = *record[:6], status, task.kernel, task.prior, requires
    return HierarchicalPosterior(*shared, record.alpha, record.group_weights, names)


def _unless_failed(status: Array, draws: Array) -> Array:
    return jnp.where(status == 0, draws, jnp.nan if eqx.is_inexact_array(draws) else 0)


def _warn(posterior: Posterior, thin: int) -> None:
    chains, draws, slots = posterior.measure.weights.shape
    if not posterior.overflow.mean() < OVERFLOW_LIMIT:
        message = (
            f"A truncation of {slots} atoms is too short for this posterior. Raise truncation."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    elif chains > 1 and draws >= 10 and draws * thin >= _ENOUGH_SWEEPS:
        name, worst = max(posterior.r_hat.items(), key=lambda entry: entry[1])
        # Few draws raise R-hat by chance.
        if not worst < max(_ALARMING_R_HAT, 1 + 8 / draws):
            message = f"The chains disagree: R-hat of {name} is {worst:.2f}. Raise warmup and thin."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
