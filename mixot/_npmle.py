"""`npmle`: check the arguments, then solve on the host."""

import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, is_concrete
from mixot._intake import read_rows
from mixot.data import Intervals, Known, Rows
from mixot.groups import Groups
from mixot.kernels import Kernel, NormalLocation, Product
from mixot.kernels._gaussian import GaussianKernel
from mixot.measure import assemble
from mixot.mixture import Mixture
from mixot.nonparametric.ascent import TooManyAtoms
from mixot.nonparametric.correlated import COVARIANCE, CorrelatedMixture, CorrelatedNormal
from mixot.nonparametric.products import all_vary
from mixot.nonparametric.solve import Solution, in_float64, solve
from mixot.result import Fit
from mixot.status import ConvergenceWarning, Status, positive_integer
from mixot.transport._callback import on_host, one_by_one

MAX_COORDINATES = 10
# The default `max_atoms` of a plain call, and of a traced one, whose result has that many slots.
_MAX_ATOMS, _TRACED_ATOMS = 4096, 128


class NonparametricFit(Fit):
    """A `Fit` over all measures.

    Attributes:
        gap: A bound on the total log-likelihood that any measure could still gain: n log max D,
            where D(θ) is the mean of f(x | θ) / p_G(x). For the built-in kernels on the line the
            maximum is bounded rigorously. Elsewhere it is the highest peak that a search found.
    """

    gap: Float[Array, "*batch"]

    def __repr__(self) -> str:
        head, _, rest = super().__repr__().partition("\n")
        return f"{head}, with a gap of {self.gap:.2g}\n{rest}" if rest else head


def npmle(
    x: ArrayLike | Intervals | Groups,
    kernel: Kernel,
    *,
    weights: ArrayLike | None = None,
    known: Any = None,
    tolerance: float = 1e-3,
    max_atoms: int | None = None,
) -> NonparametricFit:
    """The measure of highest likelihood among all, with as many atoms as that takes.

    It works under `jit` and `vmap`, where the measure has `max_atoms` slots and trouble becomes
    the result's `status`. It has no derivatives.

    Args:
        x: The data, as for `fit`, but not a `Stream`. The result has its dtype.
        kernel: A family whose likelihood is bounded, such as `NormalLocation` or `Poisson`.
        weights: The frequency of each row.
        known: Known values by row: `{"scale": errors}`, `{"trials": counts}`, or for
            `NormalLocation` in several columns `{"covariance": matrices}`.
        tolerance: The gap, in total log-likelihood, at which to stop.
        max_atoms: The most atoms to allow: by default 4096, or 128 under a transform.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as kernels.Poisson(), not {kernel!r}.")
    if not (is_concrete(tolerance) and np.ndim(tolerance) == 0 and 0 < tolerance < np.inf):
        raise ValueError(f"tolerance must be a positive number, not traced, but is {tolerance!r}.")
    concrete = is_concrete(x, kernel, weights, known)
    if max_atoms is None:
        max_atoms = _MAX_ATOMS if concrete else _TRACED_ATOMS
    max_atoms = positive_integer(max_atoms, "max_atoms")
    x = x if isinstance(x, Intervals | Groups) else as_numbers(x, "x")
    dtype = jax.dtypes.canonicalize_dtype(jax.tree.leaves(x)[0].dtype)
    if isinstance(known, Mapping) and COVARIANCE in known:
        kernel, known = _with_covariances(x, kernel, known)
    if concrete:
        # The rows keep all their digits, so that the gap is that of the data as given.
        with in_float64():
            x = jax.tree.map(lambda a: a.astype(float, copy=False) if a.dtype.kind == "f" else a, x)
            kernel, rows, _ = _read(x, kernel, weights, known)
        solution = _solve_now(kernel, rows, float(tolerance), max_atoms, dtype)
    else:
        kernel, rows, valid = _read(x, kernel, weights, known)
        solution = _solve_later(kernel, rows, valid, float(tolerance), max_atoms)

    domain = kernel.domain(rows.x.shape[1:])
    order = (solution.weights > 0).sum()
    size = sum(part.size - len(part.simplices) for part in domain.parts)
    atoms = jax.tree.map(jnp.asarray, solution.atoms)
    measure = assemble(jnp.asarray(solution.weights), atoms, domain)
    mixture: Any = CorrelatedMixture if isinstance(kernel, CorrelatedNormal) else Mixture
    return NonparametricFit(
        mixture=mixture(kernel, measure, tuple(sorted(set(rows.known) & set(kernel.known_names)))),
        status=_scalar(solution.status, np.int32),
        objective=_scalar(-solution.log_likelihood / solution.n, dtype),
        log_likelihood=_scalar(solution.log_likelihood, dtype),
        n=_scalar(solution.n, dtype),
        parameter_count=_scalar(order * (1 + size) - 1, np.int32),
        stationarity=_scalar(solution.gap / solution.n, dtype),
        steps=_scalar(solution.steps, np.int32),
        starts=_scalar(1, np.int32),
        gap=_scalar(solution.gap, dtype),
    )


def _scalar(value: Any, dtype: Any) -> Array:
    return jax.device_put(np.asarray(value, dtype)) if is_concrete(value) else value.astype(dtype)


def _with_covariances(x: Any, kernel: Kernel, known: Any) -> tuple[Kernel, Known]:
    if not isinstance(kernel, NormalLocation) or np.ndim(x) != 2 or x.shape[1] < 2:
        raise ValueError(
            'known["covariance"] is for NormalLocation on two or more columns. For one column, '
            'pass known={"scale": errors}.'
        )
    correlated = CorrelatedNormal(x.shape[1])
    return correlated, correlated.read_covariances(known, x.shape[:1])


def _read(x: Any, kernel: Kernel, weights: Any, known: Any) -> tuple[Kernel, Rows, Any]:
    """The kernel at the data's size, the rows, and whether traced ones are valid."""
    rows, valid = read_rows(x, kernel, weights, known)
    kernel = kernel.sized_for_rows(rows.x, rows.known)
    _require_bounded(kernel, rows)
    return kernel, rows, valid


def _require_bounded(kernel: Kernel, rows: Rows) -> None:
    name, parts = kernel.name, kernel.domain(rows.x.shape[1:]).parts
    if not kernel.has_density:
        kernel.lacks("a density, which npmle needs")
    if kernel.collapses and isinstance(kernel, GaussianKernel) and "scale" in rows.known:
        raise ValueError(
            f"With known errors every mixture of {name} is a mixture of locations, so their NPMLE "
            "is the same. Use NormalLocation()."
        )
    if kernel.collapses and isinstance(kernel, Product) and not all_vary(kernel, rows):
        raise ValueError(
            f"The likelihood of {name} is unbounded, so there is no NPMLE. With a free width it "
            "needs Normal(), and two different values in every group. Use select_order."
        )
    if kernel.collapses and not isinstance(kernel, Product):
        raise ValueError(
            f"The likelihood of {name} is unbounded, since an atom can collapse onto one row, so "
            "there is no NPMLE. Use a kernel of known width, such as NormalLocation, or choose k "
            "with select_order. In a Custom kernel, domains.Shape marks a positive number that "
            "cannot collapse it."
        )
    if any(part.shared for part in parts):
        raise ValueError(f"npmle cannot take {name}, whose atoms share a parameter. Use fit.")
    if (size := sum(part.size for part in parts)) > MAX_COORDINATES:
        raise ValueError(
            f"npmle takes atoms of at most {MAX_COORDINATES} dimensions, but these have {size}. "
            "Project the data, or use fit or select_order."
        )


def _solve_now(
    kernel: Kernel, rows: Rows, tolerance: float, max_atoms: int, dtype: Any
) -> Solution:
    try:
        solution = solve(kernel, rows, tolerance, max_atoms, dtype)
    except TooManyAtoms:
        raise ValueError(
            f"The NPMLE needs more than max_atoms = {max_atoms} atoms: the noise is small beside "
            "the spread of the rows. Check the kernel's scale, or raise max_atoms."
        ) from None
    if solution.status != Status.CONVERGED:
        message = f"npmle did not converge: it stopped with a gap of {solution.gap:.3g}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return solution


def _solve_later(
    kernel: Kernel, rows: Rows, valid: Any, tolerance: float, max_atoms: int
) -> Solution:
    """The same through a callback, with a fixed number of slots."""
    dtype, domain = rows.x.dtype, kernel.domain(rows.x.shape[1:])
    slots, sound = min(max_atoms, rows.size), kernel.validate()
    arrays, static = eqx.partition(
        (kernel, rows, jnp.asarray(valid), jnp.asarray(sound)), eqx.is_array
    )
    leaves, tree = jax.tree.flatten(arrays)
    atoms = domain.join([np.full((slots, *part.shape), np.nan, dtype) for part in domain.parts])
    nan, zero = np.full((), np.nan, dtype), np.int32(0)
    failure = Solution(np.full(slots, nan), atoms, nan, nan, nan, zero, zero)

    def on_member(_: np.ndarray, *values: np.ndarray) -> Solution:
        kernel, rows, valid, sound = eqx.combine(tree.unflatten(values), static)
        try:
            if valid and sound:
                found = solve(kernel, rows, tolerance, slots, dtype)
                index = np.minimum(np.arange(slots), len(found.weights) - 1)
                weights = np.where(index == np.arange(slots), found.weights[index], 0)
                atoms = jax.tree.map(lambda leaf: leaf[index], found.atoms)
                return found._replace(weights=weights, atoms=atoms)
        except TooManyAtoms:
            sound = False
        except ValueError:
            pass
        return failure._replace(status=Status.INVALID_DATA if sound else Status.INVALID_SETTINGS)

    blanks, structure = jax.tree.flatten(failure)
    over_batch = one_by_one(lambda *values: jax.tree.leaves(on_member(*values)))

    @jax.custom_jvp
    def call(*values: Array) -> list[Array]:
        return on_host(over_batch, [(a.shape, a.dtype) for a in blanks], *values)

    @call.defjvp
    def refuse(*_: Any) -> Any:
        raise NotImplementedError(
            "npmle has no derivatives, since its atoms come and go. Differentiate "
            "fit(x, kernel, k, init=measure) from its measure instead."
        )

    return structure.unflatten(call(rows.weights, *leaves))
