"""The density of whole groups under Q ~ DP(α G), and each group's own measure."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot._arrays import as_numbers, cast, is_concrete, replaced
from mixot._grouping import SizeClass, in_group_order, lay_out, size_classes
from mixot._programs import bounded_jit
from mixot.data import Known
from mixot.grouped._urn import Urn, log_marginals, most_rows, posterior, state_count
from mixot.groups import Groups, read_groups, without_repeats
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.mixture import Mixture, component_logs
from mixot.status import positive_integer, require

# The most rows times states in one group, and about how many a block of groups holds.
MAX_WORK, _BLOCK = 2**27, 2**19


def log_density(
    groups: Groups | ArrayLike,
    kernel: Kernel,
    measure: MixingMeasure,
    alpha: ArrayLike,
    *,
    known: Any = None,
    longest: int | None = None,
) -> Float[Array, " m"]:
    """The exact log density of each group, which is the HDP paper's (11).

    It has derivatives in the rows, the kernel, G and α. Invalid traced input gives NaN.

    Args:
        groups: `Groups`, or an array of shape `(m, N)` or `(m, N, d)`.
        measure: The base measure G.
        alpha: The concentration, from 0 (a mixture of products) to infinity (independent rows).
        longest: The most rows in a group, which traced labels need.
    """
    return _evaluate(_read(groups, kernel, measure, alpha, known, longest), False)


def group_measures(
    groups: Groups | ArrayLike,
    kernel: Kernel,
    measure: MixingMeasure,
    alpha: ArrayLike,
    *,
    known: Any = None,
    longest: int | None = None,
) -> MixingMeasure:
    """The exact posterior mean of each group's own measure, as a batch on the atoms of G.

    The arguments are those of `log_density`.
    """
    query = _read(groups, kernel, measure, alpha, known, longest)
    weights, G = _evaluate(query, True), query.mixture.measure
    atoms = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(weights), *a.shape)), G.atoms)
    return assemble(weights, atoms, G.domain)


def read_alpha(alpha: ArrayLike) -> tuple[Any, Any, Any]:
    """α, α / (1 + α) and 1 / (1 + α)."""
    value = as_numbers(alpha, "alpha")
    if value.ndim:
        raise ValueError(f"alpha must be one number, not of shape {value.shape}.")
    require(value >= 0, "alpha must be zero or more. It may be infinite.")
    xp: Any = np if is_concrete(value) else jnp
    finite = xp.where(value == np.inf, 0, value)
    return value, xp.where(value == np.inf, 1, finite / (1 + finite)), 1 / (1 + value)


class _Query(NamedTuple):
    mixture: Mixture
    x: Array
    known: Known
    counted: Any
    classes: list[SizeClass]
    urn: tuple[Any, Any]
    valid: Any


def _read(x: Any, kernel: Kernel, G: MixingMeasure, alpha: Any, known: Any, longest: Any) -> _Query:
    mixture = Mixture(kernel, G)
    if kernel.takes_groups or G.batch_shape:
        raise ValueError("Give the kernel of one row, and one measure. For a batch, use jax.vmap.")
    groups, known = without_repeats(*read_groups(x, known))
    x, known, counted = mixture.read_groups(groups, known)
    alpha, *urn = read_alpha(alpha)
    if is_concrete(groups.labels):
        classes, valid = size_classes(np.asarray(groups.labels), groups.count), True
    elif longest is None:
        raise TypeError("Traced labels need longest=, the most rows in a group.")
    else:
        longest = positive_integer(longest, "longest")
        grouping, cells = lay_out(groups.labels, counted, groups.count, longest)
        first = jnp.arange(groups.count)
        cells, filled = (a[:, : groups.count] for a in (grouping.places(cells), grouping.repeats))
        classes, valid = [SizeClass(first, cells, filled > 0)], jnp.all(groups.sizes <= longest)
    width = max(len(own.cells) for own in classes)
    if G.k > 1 and width * state_count(width, G.k) > MAX_WORK:
        raise ValueError(
            f"With {G.k} atoms the exact density takes groups of at most "
            f"{most_rows(G.k, MAX_WORK)} rows, not {width}."
        )
    valid = valid & (alpha >= 0) & ((counted == 0) | (counted == 1)).all()
    return _Query(mixture, x, known, counted, classes, (urn[0], urn[1]), valid)


@bounded_jit
def _evaluate(query: _Query, wants_weights: bool) -> Array:
    query = cast(query, jnp.result_type(query.x, *jax.tree.leaves(query.mixture.measure)))
    kernel, G, (fresh, copied) = query.mixture.kernel, query.mixture.measure, query.urn
    # Padding integrates out only under weights that sum to one exactly.
    G = replaced(G, weights=G.weights / G.weights.sum())
    counted = query.counted > 0
    # A row that does not count may be NaN, which would reach the derivatives.
    index = jnp.where(counted, jnp.arange(len(counted)), jnp.argmax(counted))
    x, known = jax.tree.map(lambda a: a[index], (query.x, query.known))
    logs = jax.vmap(component_logs, (None, None, 0, 0), 1)(kernel, G, x, known)
    impossible = ((logs == -jnp.inf) | (G.weights[:, None] == 0)).all(0)
    logs = jnp.where(impossible, 0, logs)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def of_block(block: tuple[Array, Array]) -> Array:
        cells, present = (a.T for a in block)
        present &= counted[cells]
        lost = (impossible[cells] & present).any(0)
        urn, own = Urn(G.weights, fresh, copied), jnp.where(present, logs[:, cells], 0)
        if not wants_weights:
            return jnp.where(lost, -jnp.inf, log_marginals(urn, own))
        counts = posterior(urn, jnp.where(G.weights[:, None, None] > 0, own, -jnp.inf))[0].sum(1)
        weights = fresh * G.weights[:, None] + copied * counts
        return jnp.where(lost, jnp.nan, weights / weights.sum(0)).T

    def of_class(own: SizeClass) -> Array:
        width, count = own.cells.shape
        blocks = min(-(-count * width * state_count(width, G.k) // _BLOCK), count)
        index = np.arange(blocks * -(-count // blocks)).reshape(blocks, -1) % count
        found = jax.lax.map(of_block, (own.cells.T[index], own.filled.T[index]))
        return jax.lax.collapse(found, 0, 2)[:count]

    result = in_group_order(query.classes, [of_class(own) for own in query.classes])
    return result * jnp.where(query.valid, 1, jnp.nan).astype(result.dtype)
