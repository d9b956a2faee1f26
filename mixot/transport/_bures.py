"""The Bures-Wasserstein distance, W_2 between two normals.

Its square is |μ − ν|² + min ‖A^½ − B^½ U‖² over rotations U. Unlike the usual formula with traces,
this one does not cancel when A is near B. Derivatives solve Sylvester equations, and so stay
finite where eigenvalues repeat.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot import _lapack
from mixot._arrays import eps, matmul, safe_divide
from mixot.domains import Atom, Covariance, Domain, Real, Record
from mixot.transport._costs import Cost, Plan, Vector, mean_by_row
from mixot.transport._ground import all_pairs, safe_power

Matrix = Float[Array, "d d"]


def spread_field(domain: Domain) -> str | None:
    """The name of the variance or covariance, if the atoms are those of normals."""
    fields = set(domain.names) if isinstance(domain, Record) else set()
    return next((name for name in ("variance", "covariance") if fields == {"mean", name}), None)


class Bures(Cost):
    """W_2 between normal components, which is in the data's units."""

    def displacement(self, domain: Domain, x: Atom, y: Atom) -> Vector:
        spread, d = _checked_field(domain), x["mean"].size
        stored = {x[spread].shape, y[spread].shape}
        if not stored <= {(), (d,), (d, d)}:
            raise ValueError(
                f"A {spread} of shape {max(stored)} does not fit a mean of length {d}."
            )
        if d == 1 or (d, d) not in stored:
            gap = jnp.broadcast_to(_deviations(x[spread]) - _deviations(y[spread]), (d,))
        else:
            gap = _rotated_gap(_factor(x[spread], d), _factor(y[spread], d)).ravel()
        return jnp.concatenate([(x["mean"] - y["mean"]).ravel(), gap])

    def centres(self, domain: Domain, x: PyTree, y: PyTree, plan: Plan) -> PyTree:
        """A step of generalised Procrustes analysis: average the roots, once rotated into line."""
        spread, d = _checked_field(domain), x["mean"][0].size

        def centre(part: Real, ours: Array, theirs: Array, gap: Callable) -> Array:
            gaps = all_pairs(lambda a, b: gap(a, b).ravel(), ours, theirs)
            return ours - mean_by_row(plan, gaps, part).reshape(ours.shape)

        parts = domain.join(list(domain.parts))
        mean = centre(parts["mean"], x["mean"], y["mean"], jnp.subtract)
        if x[spread].ndim < 3:
            ours, theirs = (jax.vmap(_deviations)(atoms[spread]) for atoms in (x, y))
            variance = centre(parts[spread], ours, theirs, jnp.subtract) ** 2
            return {"mean": mean, spread: variance.reshape(x[spread].shape)}
        ours, theirs = (
            jax.vmap(lambda matrix: _factor(matrix, d))(atoms[spread]) for atoms in (x, y)
        )
        root = centre(parts[spread], ours, theirs, _rotated_gap)
        return {"mean": mean, spread: matmul(root, root.mT)}


def _checked_field(domain: Domain) -> str:
    if (spread := spread_field(domain)) is None:
        raise ValueError(
            'cost="bures" needs atoms with the fields "mean" and either "variance" or "covariance".'
        )
    return spread


def _deviations(variance: Array) -> Vector:
    return safe_power(variance.ravel(), 0.5)


def _factor(covariance: Array, d: int) -> Matrix:
    matrix = Covariance((d, d), dimension=d).embed(covariance).reshape(d, d)
    return _square_root((matrix + matrix.T) / 2)


def _rotated_gap(first: Matrix, second: Matrix) -> Matrix:
    gap = first - matmul(second, _rotation(matmul(second, first)))
    # The rotation of a matrix onto itself is the identity only up to rounding.
    return gap - jax.lax.stop_gradient(jnp.where((first == second).all(), gap, 0))


def _sylvester(symmetric: Matrix, target: Matrix) -> Matrix:
    """The X with S X + X S = target, and zero where S is singular."""
    values, vectors = _lapack.eigh(jax.lax.stop_gradient(symmetric))
    sums = values[:, None] + values[None]
    inverse = safe_divide(jnp.ones_like(sums), jnp.where(sums > eps(sums) * sums.max(), sums, 0))

    def solve(_, target: Matrix) -> Matrix:
        rotated = matmul(matmul(vectors.T, target), vectors)
        return matmul(matmul(vectors, inverse * rotated), vectors.T)

    return jax.lax.custom_linear_solve(
        lambda X: matmul(symmetric, X) + matmul(X, symmetric), target, solve, symmetric=True
    )


@jax.custom_jvp
def _square_root(matrix: Matrix) -> Matrix:
    """The symmetric root, or NaN if an eigenvalue is negative beyond rounding."""
    values, vectors = _lapack.eigh(matrix)
    root = matmul(vectors * jnp.sqrt(jnp.maximum(values, 0))[None], vectors.T)
    return jnp.where(values[0] >= -(eps(matrix) ** 0.5) * values[-1], root, jnp.nan)


@_square_root.defjvp
def _square_root_jvp(primals, tangents):
    root = _square_root(*primals)
    return root, _sylvester(root, *tangents)


@jax.custom_jvp
def _rotation(matrix: Matrix) -> Matrix:
    """The orthogonal factor of the polar decomposition."""
    finite = jnp.isfinite(matrix).all()  # LAPACK's SVD may not return from an infinity.
    left, _, right = _lapack.in_pieces(
        jnp.linalg.svd, jnp.where(finite, matrix, 0), cost=2 * _lapack.ITERATIVE
    )
    return matmul(left, right)


@_rotation.defjvp
def _rotation_jvp(primals, tangents):
    rotation = _rotation(*primals)
    stretch, change = matmul(rotation.T, *primals), matmul(rotation.T, *tangents)
    spin = _sylvester((stretch + stretch.T) / 2, change - change.T)
    return rotation, matmul(rotation, spin)
