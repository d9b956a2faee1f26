"""`select_order`: check the arguments, then let a criterion choose."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from mixot._arrays import as_numbers, is_concrete, replaced, without_derivatives
from mixot._fit import fit
from mixot._intake import (
    compact,
    one_by_one,
    padded_length,
    read_rows,
    read_truncation,
    weighted_as,
)
from mixot._stream import Stream
from mixot.data import LOWER, UPPER, Intervals, Rows
from mixot.groups import Groups
from mixot.kernels import Kernel
from mixot.measure import canonical_order
from mixot.methods import Method
from mixot.order import BIC, Comparison, Criterion, Path, Selection
from mixot.order._base import Choice
from mixot.order._task import Task, pick
from mixot.status import ConvergenceWarning, Status, positive_integer
from mixot.uncertainty.source import Source

# A simulated data set stops growing here: a statistic's null law has long since settled.
_MOST_SIMULATED = 2**16
_NO_DERIVATIVES = (
    "select_order has no derivatives. Stop the gradient of its input, then differentiate "
    "fit(x, kernel, max_k, init=measure, live=measure.weights > 0)."
)
_OWN_ARGUMENTS = {"x", "kernel", "k", "key", "method", "weights", "known", "live", "init"}


@overload
def select_order(x: Any, kernel: Kernel, max_k: int, **options: Any) -> Selection: ...
@overload
def select_order(x: Any, kernel: Sequence[Kernel], max_k: int, **options: Any) -> Comparison: ...
def select_order(  # pyright: ignore[reportInconsistentOverload]
    x: ArrayLike | Intervals | Groups,
    kernel: Kernel | Sequence[Kernel],
    max_k: int,
    *,
    key: PRNGKeyArray,
    criterion: Criterion = BIC(),  # noqa: B008
    method: Method | None = None,
    weights: ArrayLike | None = None,
    known: Any = None,
    exhaustive: bool = False,
    **options: Any,
) -> Selection | Comparison:
    """Choose the number of atoms, from 1 to `max_k`, and fit it.

    It works under `jit` and `vmap`, where the measure has `max_k` slots, the unused ones have zero
    weight, and invalid input gives k = 0. So do traced frequencies that count more observations
    than x has rows, if the criterion simulates. The result has no derivatives.

    Args:
        x: The data, as for `fit`.
        kernel: The family of the components, or a list of families to choose among.
        max_k: The highest order to consider.
        key: Seeds the starts, and the draws or folds of a criterion.
        criterion: One of those in `mixot.order`.
        method: The loss that each fit minimises: by default `MLE()`, or for `Threshold` `MMD()`.
        weights: The frequency of each row.
        known: Known values by row.
        exhaustive: Give every order the whole search of `fit`, not only those that could win.
        options: Passed to `fit`, such as `truncation=`, `bounds=` or `min_weight=`.
    """
    if not isinstance(criterion, Criterion):
        raise TypeError(f"criterion must be an instance such as order.BIC(), not {criterion!r}.")
    if not eqx.is_array(key):
        raise TypeError("select_order needs key=jax.random.key(0) to seed its starts.")
    if unknown := set(options) - (set(inspect.signature(fit).parameters) - _OWN_ARGUMENTS):
        raise TypeError(f"select_order takes no {min(unknown)}=.")
    max_k = positive_integer(max_k, "max_k")
    method = criterion.default_method if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"method must be an instance such as MLE(), not {method!r}.")
    options = {name: value for name, value in options.items() if value is not None}
    if "starts" in options:
        options["starts"] = positive_integer(options["starts"], "starts")

    def select(kernel: Kernel) -> Selection:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be an instance such as kernels.Normal(), not {kernel!r}.")
        given = Task(x, weights, known, kernel, method, options, max_k, np.bool_(exhaustive))  # pyright: ignore
        return _select(given, criterion, key)

    if not isinstance(kernel, list | tuple):
        return select(kernel)  # pyright: ignore[reportArgumentType]
    if not kernel or not criterion.compares_kernels:
        raise ValueError(
            "To choose among kernels, give at least one, and a criterion whose values they share, "
            "such as BIC, ICL or CrossValidation."
        )
    kinds = {tuple(np.unique(getattr(one, "discrete_columns", False))) for one in kernel}
    if len(kinds) > 1:
        raise ValueError("Discrete and continuous kernels have likelihoods on different scales.")
    selections = tuple(map(select, kernel))
    xp: Any = np if is_concrete(selections) else jnp
    scores = xp.stack([xp.asarray(s.path.criterion)[xp.asarray(s.k) - 1] for s in selections])
    index = xp.argmin(xp.where(scores == scores, scores, np.inf)).astype(np.int32)
    return Comparison(jax.device_put(index), selections)


def _select(given: Task, criterion: Criterion, key: PRNGKeyArray) -> Selection:
    task, source = _prepared(given, criterion)
    criterion.validate(task)
    labelled = source.constraints.labelled
    selection = _selection(criterion.run(task, key), labelled)
    k, chosen = selection.k, selection.fit
    if is_concrete(selection):
        k, status = int(k), Status(int(chosen.status))
        if k == 0:
            # Outside the compiled program the same arguments raise, with their cause.
            data = {"method": task.method, "weights": given.weights, "known": given.known}
            fit(given.x, given.kernel, given.max_k, key=key, **data, **given.options)
            raise ValueError(f"select_order met {status.message}.")
        if status > Status.SPURIOUS:
            message = f"The fit of order {k} {status.message}."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
    if isinstance(k, int) and not labelled:
        measure = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)[:k]), chosen.measure)
        chosen = replaced(chosen, mixture=replaced(chosen.mixture, measure=measure))
        constraints = given.constraints(task.kernel.domain(source.rows.x.shape[1:]), k)
    else:
        constraints = replaced(source.constraints, live=np.arange(given.max_k) < k)
    source = replaced(source, constraints=constraints)
    return Selection(selection.k, replaced(chosen, source=source), selection.path)


def _prepared(given: Task, criterion: Criterion) -> tuple[Task, Source]:
    """The task on checked arrays, of one of a few lengths if concrete, and the rows as given."""
    censored = isinstance(given.x, Intervals)
    if isinstance(given.x, Stream):
        raise NotImplementedError(
            "select_order cannot take a Stream. Give it a sample of the rows."
        )
    if censored and criterion.simulates:
        raise NotImplementedError(
            "This criterion simulates data like yours, and cannot tell how rows come to be "
            "censored. Use BIC or CrossValidation."
        )
    window, _ = read_truncation(given.options.get("truncation"))
    data = given.x, given.kernel, given.weights, given.known
    background = given.options.get("background")
    rows, valid = read_rows(*data, window, background, given.method.is_likelihood)
    kernel = given.kernel.sized_for_rows(rows.x, rows.known)
    method, options = given.method.truncated(window), dict(given.options)
    method.require_pair(kernel, rows)
    if is_concrete(rows.known, rows.weights):
        kernel.check_design(rows)
    rows = weighted_as(weighting := options.pop("weighting", "frequency"), rows)
    constraints = given.constraints(kernel.domain(rows.x.shape[1:]), given.max_k)
    source = Source.of(rows, method, constraints, None if given.weights is None else weighting)
    length = rows.size
    if criterion.simulates and rows.grouping is not None and is_concrete(rows):
        rows = one_by_one(rows)
    if is_concrete(rows.weights):
        n = float(rows.weights.sum(dtype=float))
        if n < 1.001 and np.count_nonzero(rows.weights) > 1:
            raise ValueError(
                f"weights are frequencies, and these add up to {n:.3g} observations, from which no "
                "order can be chosen. Multiply them by the size of the sample."
            )
        length = min(round(n), max(rows.size, _MOST_SIMULATED))
    elif criterion.simulates and given.weights is not None and weighting == "frequency":
        length, valid = _room_for_draws(given.weights, rows, valid)
    rows = compact(rows, kernel)
    known = {name: value for name, value in rows.known.items() if name not in (LOWER, UPPER)}
    counts = kernel.discrete and rows.x.ndim == 1 and not rows.known and is_concrete(rows)
    levels = padded_length(2 * int(np.count_nonzero(rows.weights)) + 32) if counts else None
    task = given.replace(
        x=Intervals(rows.known[LOWER], rows.known[UPPER]) if censored else rows.x,
        # Reading tidies the rows, so the weights must tell `fit` if traced ones were invalid.
        weights=rows.weights if valid is True else jnp.where(valid, rows.weights, jnp.nan),
        known=known,
        kernel=kernel,
        options={name: _traceable(value) for name, value in options.items()},
        length=padded_length(length) if criterion.simulates else 0,
        levels=levels if criterion.simulates else None,
    )
    return task if is_concrete(task) else without_derivatives(task, _NO_DERIVATIVES), source


def _room_for_draws(weights: Any, rows: Rows, valid: Any) -> tuple[int, Any]:
    """The length of data simulated like traced rows, and whether it holds all that they count."""
    if rows.grouping is not None:
        return rows.size, valid & jnp.all((rows.weights == 0) | (rows.weights == 1))
    if is_concrete(weights):
        n = round(float(as_numbers(weights, "weights").sum(dtype=float)))
        return min(n, max(rows.size, _MOST_SIMULATED)), valid
    return rows.size, valid & (rows.weights.sum() < padded_length(rows.size) + 0.5)


def _traceable(option: Any) -> Any:
    """Floats as arrays, so that new values need no compilation."""
    return jax.tree.map(lambda a: np.asarray(a) if isinstance(a, float) else a, option)


@eqx.filter_jit
def _selection(choice: Choice, labelled: bool) -> Selection:
    fits = choice.fits
    if not labelled:
        ordered = jax.vmap(lambda measure: pick(measure, canonical_order(measure)))(fits.measure)
        fits = replaced(fits, mixture=replaced(fits.mixture, measure=ordered))
    valid = fits.status[0] < Status.INVALID_DATA
    path = Path(fits, jnp.where(valid, choice.criterion, jnp.nan), choice.searched)
    chosen = pick(fits, choice.k - 1)
    k = choice.k if labelled else jnp.minimum(choice.k, chosen.measure.order).astype(choice.k.dtype)
    return Selection(jnp.where(valid, k, 0), chosen, path)
