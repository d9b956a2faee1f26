import functools
import itertools
import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mixot import _lapack
from mixot._arrays import as_numbers, cast, matmul, replaced, safe_divide
from mixot._spread import weighted_moments
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.kernels._gaussian import GaussianKernel
from mixot.kernels._means import MeanKernel
from mixot.methods import _denoising
from mixot.methods._contrasts import Contrasts, Norm
from mixot.methods._frame import Frame
from mixot.methods._matching import Expected, Scalar
from mixot.status import require, require_positive

# The weighting is a dense matrix in the moments.
MAX_MOMENTS = 1000


class _View(NamedTuple):
    """The moments are those of basis · (θ - centre) / scale.

    Attributes:
        noise: A typical known variance.
        ends: The least and the greatest value of the data in each column.
    """

    centre: Float[Array, " d"]
    scale: Float[Array, " d"]
    basis: Float[Array, "r d"]
    noise: Scalar
    ends: Float[Array, "2 d"]


class Moments(Contrasts):
    """The generalised method of moments, with atoms inside the data's range.

    It matches the moments of G up to order 2k - 1 to their unbiased estimates. A normal kernel
    with one unknown variance or covariance takes order 2k, as in Lindsay's estimator. On the line
    the search opens with Wu and Yang's denoised moments and their Gauss quadrature.

    Args:
        norm: `"efficient"` is half the squared distance in the inverse covariance of the
            estimates, `"euclidean"` half the plain one, and `"sup"` the survey's largest gap.
        centre: The survey's θ₀, about which moments are taken. By default the data's mean.
        scale: The unit of θ. By default it follows the data's spread.
        project: Whether k atoms in over k - 1 columns are sought among the k - 1 leading
            principal components.
    """

    centre: Any
    scale: Any
    project: bool = eqx.field(static=True)
    view: _View | None = eqx.field(default=None, init=False, repr=False)
    order: int = eqx.field(default=0, init=False, repr=False, static=True)

    is_default = True
    takes = frozenset({"known"})

    def __init__(
        self,
        norm: Norm = "efficient",
        *,
        centre: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        project: bool = True,
    ):
        self.norm, self.project = norm, project
        self.centre = None if centre is None else as_numbers(centre, "centre")
        self.scale = None if scale is None else as_numbers(scale, "scale")
        if self.scale is not None:
            require_positive(self.scale, "scale")

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        if kernel.has_polynomials:
            return None
        lack = f"{kernel.name} lacks unbiased polynomials for the moments of its atoms"
        if isinstance(kernel, GaussianKernel):
            lack += ', which Normal(shared_variance=True) and MultivariateNormal("tied") have'
        return lack

    def _sizes(self, kernel: Kernel, rows: Rows, k: int) -> tuple[int, int]:
        """The dimension and the highest order of the moments."""
        if kernel.collapses:
            return rows.columns, 2 * k
        return min(rows.columns, max(k - 1, 1)) if self.project else rows.columns, 2 * k - 1

    def validate(self, kernel: Kernel, rows: Rows, k: int) -> Any:
        dimension, order = self._sizes(kernel, rows, k)
        if (count := math.comb(dimension + order, order) - 1) > MAX_MOMENTS:
            raise ValueError(
                f"Moments() would need {count} moments in {dimension} dimensions, and its limit "
                f"is {MAX_MOMENTS}. Lower k, or use MLE()."
            )
        for name, value in {"centre": self.centre, "scale": self.scale}.items():
            if value is not None and value.size not in (1, rows.columns):
                raise ValueError(f"{name} has {value.size} entries, for {rows.columns} column(s).")
        return require(
            (kernel.highest_power(rows) >= order) | (rows.weights == 0),
            f"Moments() needs at least 2k - 1 = {order} trials in each row. Lower k.",
        )

    def framed(self, frame: Frame) -> Self:
        centre = None if self.centre is None else (self.centre - frame.shift) / frame.scale
        return replaced(
            self, centre=centre, scale=None if self.scale is None else self.scale / frame.scale
        )

    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        dimension, order = self._sizes(kernel, rows, k)
        d, y = rows.columns, kernel.feature(rows.x, rows.known).reshape(rows.size, -1)
        errors = _known_variances(rows)
        logs = jnp.log(jnp.where(errors > 0, errors, 1))
        noise = jnp.exp(safe_divide(matmul(rows.weights, logs), matmul(rows.weights, errors > 0)))
        weights = _discounted(rows, noise, order)
        weights /= weights.sum()
        (mean,), (covariance,) = weighted_moments(y.T, weights[None])

        # The spread of G, by the polynomials, leaves the kernel's own in each column.
        def signal(direction: Array) -> Scalar:
            direction, centre = (a.reshape(rows.x.shape[1:]) for a in (direction, mean))
            return matmul(kernel.unbiased_powers(rows, direction, centre, 2)[1], weights)

        variances = jnp.diag(covariance)
        own = jnp.maximum(variances - jax.lax.map(signal, jnp.eye(d, dtype=y.dtype)), 0)
        if dimension == d:
            basis, scale = jnp.eye(d, dtype=y.dtype), jnp.sqrt(_positive(variances + own))
        else:
            # Where the kernel's noise is alike in every direction, it leaves the eigenvectors be.
            scale = jnp.sqrt(_positive(own + 1e-3 * own.mean()))
            values, vectors = _lapack.eigh(covariance / scale / scale[:, None])
            basis, scale = vectors[:, -dimension:].T, scale * jnp.sqrt(values[-1] + 1)
        counted = rows.weights[:, None] > 0
        ends = y.min(0, where=counted, initial=jnp.inf), y.max(0, where=counted, initial=-jnp.inf)
        centre, scale = (
            default if given is None else jnp.broadcast_to(given.ravel(), (d,))
            for given, default in ((self.centre, mean), (self.scale, scale))
        )
        view = _View(centre, scale, basis, noise, jnp.stack(ends))
        return replaced(self, view=view, order=order).weighted(kernel, rows, floor=1.0)

    def _monomials(self, powers: Any) -> Array:
        """The monomials in the basis, from `powers(direction)` along enough directions."""
        assert self.view is not None
        _, scale, basis, *_ = self.view
        if len(basis) == 1:
            return powers(basis[0] / scale)
        directions, maps = cast(_polarisation(len(basis), self.order), scale.dtype)
        along = jax.vmap(powers, out_axes=1)(matmul(directions, basis) / scale)
        return jnp.concatenate([matmul(m, a) for m, a in zip(maps, along, strict=True)])

    def _width(self, rows: Rows) -> int:
        assert self.view is not None
        return (self.order + rows.columns) * len(_polarisation(len(self.view.basis), self.order)[0])

    def tests(self, kernel: Kernel, rows: Rows) -> tuple[Float[Array, "m n"], Float[Array, " n"]]:
        view, shape = self.view, rows.x.shape[1:]
        assert view is not None

        def powers(direction: Array) -> Array:
            centre = view.centre.reshape(shape)
            return kernel.unbiased_powers(rows, direction.reshape(shape), centre, self.order)

        return self._monomials(powers), _discounted(rows, view.noise, self.order)

    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        """The monomials, and then the squared distance from the basis's span."""
        assert self.view is not None
        centre, scale, basis, *_ = self.view
        mean, covariance = kernel.latent_normal(atom)
        gap = mean.ravel() - centre

        def powers(direction: Array) -> Array:
            u, values = jnp.sum(direction * gap), [jnp.ones((), gap.dtype)]
            spread = (
                0.0 if covariance is None else jnp.sum(direction * direction[:, None] * covariance)
            )
            for j in range(self.order):
                values.append(u * values[j] + (j * spread * values[j - 1] if j else 0))
            return jnp.stack(values[1:])

        outside = gap / scale - matmul(matmul(basis, gap / scale), basis)
        return jnp.append(self._monomials(powers), jnp.sum(outside**2))

    def discrepancy(self, expected: Expected) -> Scalar:
        return super().discrepancy(expected[:-1]) + expected[-1] / 2

    def gaps(self, expected: Expected) -> Array:
        return super().gaps(expected[:-1])

    def _from_mean(self, kernel: Kernel, mean: Array) -> Array:
        return kernel.from_mean(mean) if isinstance(kernel, MeanKernel) else mean

    def box(self, kernel: Kernel, rows: Rows) -> tuple[Any, Any]:
        assert self.view is not None
        domain = kernel.domain(rows.x.shape[1:])
        if domain.parts[0].simplices:
            return super().box(kernel, rows)
        ends = self._from_mean(kernel, self.view.ends)
        rest = 0, len(domain.marked("shared")) - rows.columns
        return (
            jnp.pad(ends.min(0), rest, constant_values=-jnp.inf),
            jnp.pad(ends.max(0), rest, constant_values=jnp.inf),
        )

    def first_start(self, kernel: Kernel, k: int) -> tuple[Array, Atom] | None:
        assert self.view is not None and self.whitener is not None
        centre, scale, _, _, ends = self.view
        if len(centre) > 1:
            return None
        moments, size = self.estimates, 2 * k - 1
        variance, moments = _denoising.lindsay(moments) if kernel.collapses else (None, moments)
        weights, nodes = _denoising.denoised_quadrature(
            moments[:size], self.whitener[:size, :size], ((ends - centre) / scale).ravel()
        )
        means = (centre + scale * nodes).reshape(k, *kernel.row_shape(1))
        if variance is None:
            return weights, self._from_mean(kernel, means)
        variance = jnp.maximum(variance, 1e-4) * scale[:, None] ** 2
        return weights, jax.vmap(kernel.match_moments, (0, None))(means, variance)


def _positive(variances: Array) -> Array:
    return jnp.where(variances > 0, variances, 1)


def _known_variances(rows: Rows) -> Float[Array, " n"]:
    errors = rows.known.get("scale", jnp.zeros_like(rows.x))
    return (errors**2).reshape(rows.size, -1).mean(1)


def _discounted(rows: Rows, typical: Scalar, order: int) -> Float[Array, " n"]:
    """A vague row's polynomials have a huge variance. Weighting it by its error adds no bias."""
    if "scale" not in rows.known:
        return rows.weights
    return rows.weights * (1 + _known_variances(rows) / (4 * typical)) ** -order


@functools.cache
def _polarisation(dimension: int, order: int) -> tuple[Any, list[Any]]:
    """Directions u, and for each j the matrix that takes every (u · y)^j to the monomials y^α."""
    count = 1 if dimension == 1 else 2 * math.comb(dimension + order - 1, order)
    directions = np.random.default_rng(0).normal(size=(count, dimension))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def term(factors: tuple[int, ...]) -> np.ndarray:
        repeats = math.prod(map(math.factorial, np.bincount(factors)))
        return math.factorial(len(factors)) / repeats * directions[:, factors].prod(1)

    degrees = (
        itertools.combinations_with_replacement(range(dimension), j + 1) for j in range(order)
    )
    return directions, [np.linalg.pinv(np.stack(list(map(term, own)), 1)) for own in degrees]
