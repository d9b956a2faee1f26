"""A kernel's log densities, and its derivatives in the atom, at any rows."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import frozen, matmul
from mixot._taylor import row_slopes
from mixot.domains import Domain
from mixot.kernels import Kernel
from mixot.theory._coordinates import Atoms, Coordinates
from mixot.theory._host import over_tiles

Known = dict[str, np.ndarray]
Logs = Float[np.ndarray, "k n"]
Ratios = Float[np.ndarray, "k terms n"]

# Atoms are evaluated this many at a time.
_GROUP = 4


def multi_indices(q: int, order: int) -> list[tuple[int, ...]]:
    """The directions of each derivative up to this order, from f itself upwards."""
    choose = itertools.combinations_with_replacement
    return [index for degree in range(order + 1) for index in choose(range(q), degree)]


class Components(NamedTuple):
    kernel: Kernel
    coordinates: Coordinates
    row_shape: tuple[int, ...]

    def expand(self, atoms: Atoms, x: np.ndarray, known: Known, order: int) -> tuple[Logs, Ratios]:
        """log f, and D^α f / f for the `multi_indices` α."""

        def on_group(first: int) -> tuple[Logs, Ratios]:
            group = atoms[np.minimum(first + np.arange(_GROUP), len(atoms) - 1)]
            fixed = self.kernel, self.coordinates.domain, self.coordinates.directions, order, group
            return over_tiles(_expand, fixed, (x, known))

        groups = map(on_group, range(0, len(atoms), _GROUP))
        logs, ratios = (np.concatenate(parts)[: len(atoms)] for parts in zip(*groups, strict=True))
        return logs, ratios

    def logs(self, atoms: Atoms, x: np.ndarray, known: Known) -> Logs:
        """log f, which is -inf off the support."""
        logs = self.expand(atoms, x, known, 0)[0]
        return np.where(self.supports(x, known) & (logs < np.inf), logs, -np.inf)

    def supports(self, x: np.ndarray, known: Known) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            conditions = np.isfinite(x), *self.kernel.support(x, known).values()
        return np.all([np.reshape(holds, (len(x), -1)).all(1) for holds in conditions], 0)


def repeated(row: Known, count: int) -> Known:
    return {name: np.broadcast_to(value, (count, *value.shape)) for name, value in row.items()}


def _expand(
    kernel: Kernel, domain: Domain, directions: Array, order: int, atoms: Array, rows: tuple
) -> tuple[Array, Array]:
    def of_atom(atom: Array) -> tuple[Array, Array]:
        def terms(move: Array) -> tuple[Array, ...]:
            moved = domain.unflatten(atom + matmul(move, directions))
            logs = jax.vmap(kernel.smooth_log_density, (0, None, 0))(rows[0], moved, rows[1])
            return frozen(logs), jnp.exp(logs - frozen(logs))

        for _ in range(order):
            terms = _one_order_higher(terms)  # pyright: ignore[reportAssignmentType]
        logs, *tensors = terms(jnp.zeros(len(directions)))
        indices = multi_indices(len(directions), order)
        distinct = [
            tensor[tuple(np.transpose([i for i in indices if len(i) == degree]))]
            for degree, tensor in enumerate(tensors)
        ]
        return logs, jnp.vstack(distinct)

    return jax.vmap(of_atom)(atoms)


def _one_order_higher(terms: Callable) -> Callable:
    def higher(move: Array) -> tuple[Array, ...]:
        values, slopes = row_slopes(terms, move)
        return *values, slopes[-1]

    return higher
