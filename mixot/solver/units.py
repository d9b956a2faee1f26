"""A change of units that loses no digit, so that the solver sees data of order one."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mixot._arrays import frozen, matmul
from mixot._spread import global_spread
from mixot.data import LOWER, OBSERVED, UPPER, Rows
from mixot.kernels import Kernel


class Units(NamedTuple):
    """The solver works on (x - shift) / scale. Every field has the shape of a row.

    Attributes:
        spread: The data's robust spread in the new units. Floors follow it, so it alone carries
            derivatives: the result does not depend on `shift` and `scale`.
    """

    shift: Array
    scale: Array
    spread: Array

    def standardise(self, rows: Rows) -> Rows:
        known = dict(rows.known)
        for name, shift in {"scale": 0, "offset": 0, LOWER: self.shift, UPPER: self.shift}.items():
            if name in known:
                known[name] = (known[name] - shift) / self.scale
        return Rows((rows.x - self.shift) / self.scale, rows.weights, known)

    def log_jacobian(self, rows: Rows) -> Array:
        """What the change adds to the weighted log densities. A censored row's mass has none."""
        rows = rows.flat()
        cells = rows.known.get(OBSERVED)
        if LOWER in rows.known:
            cells = rows.known[LOWER] == rows.known[UPPER]
        if cells is None:
            return rows.weights.sum() * jnp.log(self.scale).sum()
        return matmul(rows.weights, cells * jnp.log(self.scale)).sum()

    @property
    def zero(self) -> Array:
        """The data's zero in the new units."""
        return -self.shift / self.scale

    @property
    def resolution(self) -> Array:
        """The least standard deviation of a component, for each column."""
        return self.spread * (1e-6 if self.spread.dtype == jnp.float32 else 1e-9)


def choose_units(kernel: Kernel, rows: Rows, changes: bool = True) -> Units:
    """Shift only where that is exact, and scale by a power of two. Or only measure the spread."""
    shape, dtype = rows.x.shape[1:], rows.x.dtype
    symmetry = np.broadcast_to(kernel.symmetry if changes else "none", rows.columns)
    if kernel.discrete:
        return Units(jnp.zeros(shape, dtype), jnp.ones(shape, dtype), jnp.ones(shape, dtype))
    rows = rows.pooled()
    x, counted = rows.x.reshape(rows.size, -1), rows.weights[:, None] > 0
    low = frozen(x).min(0, where=counted, initial=jnp.inf)
    high = frozen(x).max(0, where=counted, initial=-jnp.inf)
    # Sterbenz's lemma: a difference of two numbers within a factor of two is exact.
    exact = (high - low <= jnp.minimum(abs(low), abs(high))) & np.isin(
        symmetry, ("affine", "isotropic")
    )
    shift = jnp.where(exact, low, 0)
    extent = jnp.where(high > low, high - low, jnp.where(low != 0, abs(low), 1))
    unit = jnp.clip((x - low) / extent, -1e9, 1e9)
    spread = extent * global_spread(unit, rows.cell_weights)
    if kernel.symmetry == "isotropic":
        spread = jnp.full_like(spread, spread.max(where=high > low, initial=spread.min()))
    scale = jnp.ldexp(jnp.ones_like(spread), jnp.frexp(frozen(spread))[1] * (symmetry != "none"))
    return Units(shift.reshape(shape), scale.reshape(shape), (spread / scale).reshape(shape))
