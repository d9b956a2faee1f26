"""What a kernel must offer, and what it may."""

import abc
from typing import Any, ClassVar, Literal, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot._arrays import eps, frozen
from mixot.data import Known, Rows
from mixot.domains import Atom, Domain
from mixot.rkhs import Gaussian

Shape = tuple[int, ...]
Scalar = Float[Array, ""]
# Which changes of units map the family to itself. "isotropic" scales all columns alike.
Symmetry = Literal["none", "scale", "isotropic", "affine"]


class Kernel(eqx.Module):
    """A family of densities f(x | θ).

    The abstract methods define the family. Each of the others unlocks a method or a faster
    path. An argument named `atom` is one atom, and comes with one row `x` and its known values;
    `atoms` and `rows` have a leading axis.
    """

    known_names: ClassVar[tuple[str, ...]] = ()
    discrete: ClassVar[bool] = False
    # Whether `known["observed"]` is honoured, so that missing cells are marginalised.
    marginalises: ClassVar[bool] = False

    @abc.abstractmethod
    def domain(self, shape: Shape) -> Domain:
        """Where the atoms live, for rows of this shape."""

    @abc.abstractmethod
    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """log f(x | θ), for x in the support."""

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """The same, kept finite on the domain's edge so that f has its derivatives there."""
        return self.log_density(x, atom, known)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        """`smooth_log_density` of every row under every atom."""
        over_rows = jax.vmap(self.smooth_log_density, (0, None, 0))
        return jax.vmap(over_rows, (None, 0, None))(x, atoms, known)

    # Rows

    def row_shape(self, columns: int) -> Shape:
        """The shape of a row, given the number of columns in the data."""
        if columns != 1:
            raise ValueError(
                f"{type(self).__name__} takes one column, but x has {columns}. Choose one, or use "
                "MultivariateNormal or NormalLocation."
            )
        return ()

    def columns_of(self, atom: Atom) -> int:
        """The number of columns in a row that is drawn from `atom`."""
        return 1

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        """Conditions on x, by their description, for NumPy or JAX arrays of rows."""
        return {}

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        """Conditions on each known value, by their description."""
        return {}

    def validate(self) -> Any:
        """Check the kernel's own parameters, with `require`."""
        return True

    def feature(self, x: Array, known: Known) -> Array:
        """Rows on a scale where their known values no longer matter."""
        return x

    # Units

    @property
    def symmetry(self) -> Symmetry:
        return "none"

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        """The atoms of (x - shift) / scale."""
        return atoms

    def rescaled(self, scale: Array) -> Self:
        """The kernel of x / scale."""
        return self

    def noise_scale(self) -> Array | None:
        """The standard deviation of every component, if the kernel fixes it."""
        return None

    # Mixtures

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        """One row from each of `atoms[labels]`."""
        self.lacks("a sampler")

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        """The moments of x, with a covariance matrix only where it is not diagonal."""
        self.lacks("moments")

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        """P(X ≤ x) and P(X > x), each accurate where it is small."""
        self.lacks("a cdf, which needs one column")

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        """The logarithms of `tails`. A kernel that has them directly can reach further out."""
        tails = jnp.stack(self.tails(x, atom, known))
        tails = jnp.maximum(tails, jnp.finfo(tails.dtype).tiny / eps(tails))
        # Rescaling first keeps the square of a small tail out of the second derivative.
        logs = frozen(jnp.log(tails))
        below, above = logs + jnp.log(tails * jnp.exp(-logs))
        return below, above

    def extended_tails(
        self, atoms: Atom, x: Array, known: Known, log: bool = False
    ) -> tuple[Array, Array]:
        """`tails` or `log_tails` under every atom, with finite derivatives where x is infinite."""
        infinite = jnp.isinf(x)
        over_atoms = jax.vmap(self.log_tails if log else self.tails, (None, 0, None))
        below, above = over_atoms(jnp.where(infinite, 0, x), atoms, known)
        nothing, whole = (-jnp.inf, 0.0) if log else (0.0, 1.0)
        return (
            jnp.where(infinite, jnp.where(x > 0, whole, nothing), below),
            jnp.where(infinite, jnp.where(x < 0, whole, nothing), above),
        )

    def extent(self, known: Known) -> tuple[Any, Any]:
        """The ends of the support, on the line."""
        return -jnp.inf, jnp.inf

    # Starts and EM

    def match_moments(self, mean: Array, covariance: Float[Array, "d d"]) -> Atom:
        """An atom whose `feature` has about these moments."""
        self.lacks("`match_moments`, which starts need. Pass `init=`")

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        """Weighted sums over the rows, for `em_update`."""
        self.lacks("an M-step")

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        """The M-step, from one atom's statistics divided by its total weight."""
        self.lacks("an M-step")

    @property
    def has_em(self) -> bool:
        return type(self).em_update is not Kernel.em_update

    def coordinate_units(self, atom: Atom) -> Float[Array, " size"]:
        """A comparable change in each coordinate, which lets EM run without a Hessian."""
        self.lacks("`coordinate_units`")

    # MMD and moments

    def rkhs_mean(
        self, rkhs: Gaussian, bandwidth: Array, x: Array, atom: Atom, known: Known
    ) -> Scalar:
        """The survey's J: E ker(x, Y), for Y from `atom`."""
        self.lacks("expectations of a reproducing kernel. Use MLE()")

    def rkhs_product(
        self, rkhs: Gaussian, bandwidth: Array, atom: Atom, other: Atom, known: Known
    ) -> Scalar:
        """The survey's K: E ker(Y, Y'), for independent draws from two atoms."""
        self.lacks("expectations of a reproducing kernel. Use MLE()")

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        """(v0, v1, v2), where the `feature` has mean θ and variance v0 + v1 θ + v2 θ²."""
        self.lacks("unbiased polynomials for the moments of its atoms. Use MLE() or MMD()")

    def lacks(self, ability: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} lacks {ability}.")


class MeanKernel(Kernel):
    """An exponential family with one parameter to a column, which its mean determines."""

    @abc.abstractmethod
    def from_mean(self, mean: Array) -> Array:
        """The atom whose `feature` has this mean."""

    def precision(self, rows: Rows) -> Array:
        """How much each cell counts towards the mean."""
        return jnp.ones_like(rows.x)

    def match_moments(self, mean: Array, covariance: Array) -> Array:
        return self.from_mean(mean)

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        precision = self.precision(rows)
        weighted = precision * self.feature(rows.x, rows.known)
        return tuple(
            jnp.tensordot(weights, a, 1, precision="highest") for a in (weighted, precision)
        )

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        total, precision = statistics
        return jnp.where(precision > 0, self.from_mean(total / precision), atom)
