"""The Bures-Wasserstein distance, W_2 between two normals.

Its square is |μ − ν|² + min ‖A^½ − B^½ U‖² over rotations U. Unlike the usual formula with traces,
this one does not cancel when A is near B. Derivatives solve Sylvester equations, and so stay
finite where eigenvalues repeat.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from mixot._arrays import eps, matmul, safe_divide
from mixot.domains import Covariance
from mixot.transport._ground import pairwise, safe_power

Matrix = Float[Array, "d d"]


def bures_displacements(x: PyTree, y: PyTree) -> Float[Array, "n m size"]:
    fields = set(x) if isinstance(x, Mapping) else set()
    if fields not in ({"mean", "variance"}, {"mean", "covariance"}):
        raise ValueError(
            'cost="bures" needs atoms with the fields "mean" and either "variance" or "covariance".'
        )
    (spread,) = fields - {"mean"}
    d = x["mean"][0].size
    stored = {x[spread].shape[1:], y[spread].shape[1:]}
    if not stored <= {(), (d,), (d, d)}:
        raise ValueError(f"A {spread} of shape {max(stored)} does not fit a mean of length {d}.")
    diagonal = d == 1 or (d, d) not in stored

    def factor(atom: Mapping[str, Array]) -> tuple[Array, Array]:
        if diagonal:
            variance = jnp.broadcast_to(atom[spread].ravel(), (d,))
            return atom["mean"].ravel(), jnp.where(variance < 0, jnp.nan, safe_power(variance, 0.5))
        matrix = Covariance((d, d), dimension=d).embed(atom[spread]).reshape(d, d)
        return atom["mean"].ravel(), _square_root((matrix + matrix.T) / 2)

    def displacement(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        gap = first[1] - second[1] if diagonal else _rotated_gap(first[1], second[1]).ravel()
        return jnp.concatenate([first[0] - second[0], gap])

    return pairwise(displacement, jax.vmap(factor)(x), jax.vmap(factor)(y))


def _rotated_gap(first: Matrix, second: Matrix) -> Matrix:
    gap = first - matmul(second, _rotation(matmul(second, first)))
    # The rotation of a matrix onto itself is the identity only up to rounding.
    return gap - jax.lax.stop_gradient(jnp.where((first == second).all(), gap, 0))


def _sylvester(symmetric: Matrix, target: Matrix) -> Matrix:
    """The X with S X + X S = target, and zero where S is singular."""
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(symmetric))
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
    values, vectors = jnp.linalg.eigh(matrix)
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
    left, _, right = jnp.linalg.svd(jnp.where(finite, matrix, 0))
    return matmul(left, right)


@_rotation.defjvp
def _rotation_jvp(primals, tangents):
    rotation = _rotation(*primals)
    stretch, change = matmul(rotation.T, *primals), matmul(rotation.T, *tangents)
    spin = _sylvester((stretch + stretch.T) / 2, change - change.T)
    return rotation, matmul(rotation, spin)
