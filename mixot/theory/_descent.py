"""Least squares along narrow, curved valleys, where the residual may be 1e-12 of its slopes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " v"]

# A residual this small is rounding.
ROUNDING = 1e-15
# A step leaves the valley's floor, and this many more may be needed to return to it.
_PATIENCE = 5


class Linear(NamedTuple):
    """Residuals and their slopes at a point, and a miss that should be near zero.

    Attributes:
        cap: The largest miss that one step tries to make up.
    """

    residuals: Float[np.ndarray, " m"]
    jacobian: Float[np.ndarray, "v m"]
    miss: float = 0.0
    miss_slope: Vector | float = 0.0
    cap: float = np.inf

    @property
    def length(self) -> float:
        return float(np.linalg.norm(self.residuals)) + ROUNDING

    @property
    def merit(self) -> float:
        return np.log(self.length) + self.miss**2 / 2


def descend(
    linearise: Callable[[Vector], Linear | None],
    start: Vector,
    scale: Vector | float,
    steps: int = 80,
    tolerance: float = 2e-4,
) -> Vector:
    """Minimise log |residuals| + miss² / 2. `linearise` gives None outside the domain.

    The steps are Levenberg and Marquardt's, damped in proportion to the present residual. They may
    rise for a while, since far from the floor they move only across the valley.
    """
    best, at_best = start, linearise(start)
    if at_best is None:
        return start
    point, here, damping, rises = best, at_best, 1.0, 0
    for _ in range(steps):
        slopes = np.c_[here.jacobian / here.length, here.miss_slope + np.zeros(len(point))]
        values = np.r_[here.residuals / here.length, np.clip(here.miss, -here.cap, here.cap)]
        left, singular, right = np.linalg.svd(slopes.T * scale, full_matrices=False)
        pulls = left.T @ values
        gain = np.sum((singular * pulls) ** 2 / (singular**2 + damping))
        if not rises and (gain < tolerance or at_best.length < 4 * ROUNDING):
            break
        point = point - scale * (singular * pulls / (singular**2 + damping) @ right)
        there, rises = linearise(point), rises + 1
        if there is not None and there.merit < at_best.merit:
            damping = max(damping / 3, 1e-3) if rises < 3 else damping
            best, at_best, here, rises = point, there, there, 0
        elif there is None or rises == _PATIENCE or gain < tolerance:
            point, here, damping, rises = best, at_best, 8 * damping, 0
        else:
            here = there
    return best
