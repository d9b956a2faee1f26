"""What a fit keeps, so that its uncertainty costs nothing until it is asked for."""

from typing import Literal

import equinox as eqx
import jax
import numpy as np

from mixot._arrays import is_concrete
from mixot.data import Rows
from mixot.methods import Method
from mixot.solver.constraints import Constraints


class Source(eqx.Module):
    """The rows in the user's order, and what defines the estimate on them.

    Attributes:
        weighting: What the weights stand for, or None if there were none.
    """

    rows: Rows
    method: Method
    constraints: Constraints
    weighting: Literal["frequency", "sampling"] | None = eqx.field(static=True)

    @staticmethod
    def of(
        rows: Rows,
        method: Method,
        constraints: Constraints,
        weighting: Literal["frequency", "sampling"] | None,
    ) -> "Source":
        # The user may go on to change an array in place.
        rows = jax.tree.map(lambda a: np.array(a) if is_concrete(a) else a, rows)
        return Source(rows, method, constraints, weighting)
