"""The least of a convex quadratic whose leading variables cannot be negative."""

import numpy as np
from jaxtyping import Float
from scipy import linalg, optimize

_MOST_EXCHANGES = 30
# Up to this size Lawson and Hanson's method, one variable at a time, is the faster.
_FEW = 150


def constrained_move(
    hessian: Float[np.ndarray, "p p"],
    descent: Float[np.ndarray, " p"],
    weights: Float[np.ndarray, " m"],
) -> Float[np.ndarray, " p"]:
    """The z that minimises zᵀ H z / 2 - descentᵀ z, with weights + z[:m] ≥ 0."""
    m, unit = len(weights), np.maximum(np.diag(hessian), 1e-200) ** -0.5
    # Reversed, the free variables come first, and the factor's last block eliminates them.
    scaled = (hessian * unit * unit[:, None])[::-1, ::-1]
    factor = _cholesky(scaled)
    target = linalg.solve_triangular(factor, (descent * unit)[::-1], trans=1, check_finite=False)
    held, own = (weights / unit[:m])[::-1], factor[-m:, -m:]
    reached = _nonnegative_least_squares(own, target[-m:] + own @ held)
    rest = target[:-m] - factor[:-m, -m:] @ (reached - held)
    free = linalg.solve_triangular(factor[:-m, :-m], rest, check_finite=False)
    move = np.concatenate([free, reached - held])[::-1] * unit
    move[:m] = np.where(reached[::-1] > 0, move[:m], -weights)
    return move


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """The upper factor of a matrix with a unit diagonal, after the least ridge that allows one."""
    for ridge in (1e-13, 1e-11, 1e-8, 1e-4):
        try:
            return linalg.cholesky(matrix + ridge * np.eye(len(matrix)), check_finite=False)
        except linalg.LinAlgError:
            continue
    return np.eye(len(matrix)) * np.sqrt(len(matrix))


def _nonnegative_least_squares(factor: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Large problems first try exchanging all wrong variables at once, which may cycle."""
    if len(target) > _FEW:
        gram, pull, free = factor.T @ factor, target @ factor, np.ones(len(target), bool)
        for _ in range(_MOST_EXCHANGES):
            solution = np.zeros(len(target))
            solution[free] = linalg.cho_solve((_cholesky(gram[free][:, free]), False), pull[free])
            negative = solution < 0
            wanted = ~free & (pull - gram @ solution > 1e-12 * abs(pull))
            if not (negative.any() or wanted.any()):
                return solution
            # Variables enter only at a feasible point, or near twins would swap for ever.
            free ^= negative if negative.any() else wanted
    return optimize.nnls(factor, target, maxiter=50 * len(target))[0]
