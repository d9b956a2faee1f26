"""The polynomial system whose first insoluble order, r̄, sets the rate of overfitted normals."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mixot.transport._arguments import as_count

Unknowns = Float[np.ndarray, " J"]

MAX_SPARE = 6
_STARTS = 6


class PolynomialSolution(NamedTuple):
    """Atoms with weights c², means ε a and variances 1 + 2 ε² b look like N(0, 1)."""

    a: Unknowns
    b: Unknowns
    c: Unknowns


def polynomial_system(a: Any, b: Any, c: Any, r: int) -> Float[np.ndarray, " r"]:
    """Σ_j Σ c_j² a_j^n₁ b_j^n₂ / (n₁! n₂!), over n₁ + 2n₂ = α, for α from 1 to r."""
    a, b, c = (np.asarray(value, float) for value in (a, b, c))
    if not (a.ndim == 1 and a.shape == b.shape == c.shape):
        raise ValueError("a, b and c must be vectors of one length.")
    return _coefficients(a, b, as_count(r, "r"))[2:] @ c**2


def polynomial_solution(spare: int, r: int) -> PolynomialSolution | None:
    """A nontrivial solution of the first r equations for k - k₀ spare atoms, if a search finds one.

    It is scaled so that Σ c² = Σ c² a² = 1. None is evidence that there is none, not proof.
    """
    from scipy.optimize import least_squares

    if (spare := as_count(spare, "spare")) > MAX_SPARE:
        raise ValueError(f"spare is {spare}, and the limit is {MAX_SPARE}.")
    if as_count(r, "r") > 64:
        raise ValueError(f"r is {r}, and the limit is 64.")
    count, rng = spare + 1, np.random.default_rng(0)
    nodes, masses = np.polynomial.hermite_e.hermegauss(count)
    masses /= masses.sum()
    # The equations are coefficients of Hermite polynomials, whose lengths are √α!.
    lengths = np.sqrt([float(math.factorial(alpha)) for alpha in range(r + 1)])

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        a, b, weights = unknowns.reshape(3, count)
        equations = lengths * (_coefficients(a, b, r)[1:] @ weights)
        return np.r_[equations[0] - 1, equations[1:], weights @ a**2 - 1]

    def jacobian(unknowns: np.ndarray) -> np.ndarray:
        a, b, weights = unknowns.reshape(3, count)
        table = np.pad(_coefficients(a, b, r), [(1, 0), (0, 0)])
        slopes = np.hstack([table[1:-1] * weights, table[:-2] * weights, table[2:]])
        return np.vstack([lengths[:, None] * slopes, np.r_[2 * weights * a, 0 * b, a**2]])

    # Without a floor, a vanishing weight far away would solve any number of equations.
    lower = np.repeat([-np.inf, -np.inf, masses.min() / 4], count)
    for attempt in range(_STARTS):
        start = np.r_[nodes, np.full(count, -0.5), masses]
        if attempt:
            start = np.r_[rng.normal(size=count), rng.normal(-0.5, 0.3, count), [1 / count] * count]
        limits = {"ftol": 1e-6, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 100}
        found = least_squares(residuals, start, jacobian, (lower, np.inf), **limits)  # pyright: ignore
        if abs(found.fun).max() < 1e-10:
            a, b, weights = found.x.reshape(3, count)
            return PolynomialSolution(a, b, np.sqrt(weights))
    return None


def r_bar(spare: int) -> int:
    """The least r without a `polynomial_solution`. Then W_r̄ falls as n^(-1/(2r̄))."""
    return next(r for r in itertools.count(1) if polynomial_solution(spare, r) is None)


def _coefficients(a: Unknowns, b: Unknowns, r: int) -> Float[np.ndarray, "r+2 J"]:
    """Those of t^-1 to t^r in exp(a t + b t²)."""
    rows = [np.zeros_like(a), np.ones_like(a)]
    for alpha in range(1, r + 1):
        rows.append((a * rows[-1] + 2 * b * rows[-2]) / alpha)
    return np.array(rows)
