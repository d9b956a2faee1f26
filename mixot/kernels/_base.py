"""What a kernel must offer, and what it may."""

import abc
import math
from typing import Any, ClassVar, Literal, NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, PRNGKeyArray, PyTree

from mixot import _bumps
from mixot._arrays import eps, frozen, principal
from mixot._spread import local_spread
from mixot.data import LOWER, UPPER, Known, Rows, observed_only
from mixot.domains import Atom, Domain, Record
from mixot.kernels import _expectations, _guesses, _masses, _polynomials
from mixot.kernels._line import Chart, Line, locate
from mixot.kernels._sufficient import Sufficient

Shape = tuple[int, ...]
Scalar = Float[Array, ""]
# Which changes of units map the family to itself. "isotropic" scales all columns alike.
Symmetry = Literal["none", "scale", "isotropic", "affine"]


def delegate(name: str) -> Any:
    """The attribute of the kernel that this one wraps."""
    return property(lambda self: getattr(self.kernel, name))


class Kernel(eqx.Module):
    """A family of densities f(x | θ).

    `domain` and `log_density` define the family. Each other method has a numerical default, or
    unlocks a method or a faster path. An argument named `atom` is one atom, and comes with one
    row `x` and its known values; `atoms` and `rows` have a leading axis.
    """

    known_names: ClassVar[tuple[str, ...]] = ()
    discrete: ClassVar[bool] = False
    # Whether `known["observed"]` is honoured, so that missing cells are marginalised.
    marginalises: ClassVar[bool] = False
    # Whether that costs so little that traced rows can always carry it.
    masks_freely: ClassVar[bool] = False
    # Whether far rows are to be expected, so that the starts should not chase them.
    heavy_tailed: ClassVar[bool] = False
    has_variance: ClassVar[bool] = True
    has_background: ClassVar[bool] = False
    # Whether an observation is a group of rows, and whether they all come from one atom.
    takes_groups: ClassVar[bool] = False
    shares_atom: ClassVar[bool] = False
    # Rows that differ by a multiple of this are the same point.
    period: ClassVar[float | None] = None

    @abc.abstractmethod
    def domain(self, shape: Shape) -> Domain:
        """Where the atoms live, for rows of this shape."""

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """log f(x | θ), for x in the support."""
        self.lacks("a density")

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """The same, kept finite on the domain's edge so that f has its derivatives there."""
        return self.log_density(x, atom, known)

    def log_likelihood(self, x: Array, atom: Atom, known: Known) -> Scalar:
        """`smooth_log_density`, or the log of the mass of a censored row."""
        if LOWER in known:
            return self.log_mass(known[LOWER], known[UPPER], atom, known)
        return self.smooth_log_density(x, atom, known)

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        """`log_likelihood` of every row under every atom. Only starts ask it of a simulator."""
        if not self.has_density:
            return _guesses.synthetic_log_densities(self, atoms, x, known)
        over_rows = jax.vmap(self.log_likelihood, (0, None, 0))
        return jax.vmap(over_rows, (None, 0, None))(x, atoms, known)

    # Abilities

    def overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Kernel, name) for name in names)

    @property
    def has_density(self) -> bool:
        return self.overrides("log_density")

    @property
    def integrable(self) -> bool:
        """Whether it has a density on the line, which quadrature can work on."""
        return self.has_density and not self.discrete and self.columns == 1

    @property
    def has_cdf(self) -> bool:
        return self.overrides("tails", "log_tails") or self.integrable

    @property
    def has_conditionals(self) -> bool:
        return self.overrides("conditionals") or (self.has_cdf and self.has_density)

    @property
    def has_quadrature(self) -> bool:
        counts = self.discrete and self.columns == 1 and self.overrides("mean_and_variance")
        return self.integrable or counts

    @property
    def has_rkhs(self) -> bool:
        """Whether MMD's expectations need no draws."""
        return self.overrides("rkhs_mean") or self.has_quadrature

    @property
    def has_draws(self) -> bool:
        """Whether it has draws that move smoothly with the atom."""
        return self.overrides("draw") and not self.discrete

    @property
    def has_polynomials(self) -> bool:
        return self.overrides("variance_function", "unbiased_powers")

    @property
    def has_em(self) -> bool:
        return self.overrides("em_update")

    @property
    def collapses(self) -> bool:
        """Whether an atom can shrink onto a row, so that the likelihood has no bound."""
        domain = self.domain(self.row_shape(self.columns))
        return not self.discrete and bool(domain.marked("is_width").any())

    @property
    def interpolates(self) -> bool:
        """Whether the density is smooth between rows, so that a few nodes can stand for many."""
        return not self.discrete

    @property
    def sufficient(self) -> Sufficient | None:
        """The moments of some rows that determine their likelihood, if any do."""
        return None

    def condensed(self, rows: Rows) -> Rows | None:
        """Fewer rows with the same likelihood, but for a constant, if there are such."""
        return None

    @property
    def discrete_columns(self) -> bool | tuple[bool, ...]:
        return self.discrete

    @property
    def name(self) -> str:
        return type(self).__name__

    def lacks(self, ability: str) -> NoReturn:
        raise NotImplementedError(f"{self.name} lacks {ability}.")

    # Rows

    @property
    def columns(self) -> int:
        """The columns of a row, or their least number if `row_shape` takes any."""
        return 1

    def row_shape(self, columns: int) -> Shape:
        """The shape of a row, given the number of columns in the data."""
        if columns != self.columns:
            wanted = "one column" if self.columns == 1 else f"{self.columns} columns"
            raise ValueError(
                f"{self.name} takes {wanted}, but x has {columns}. Choose among them, or use "
                "Independent, MultivariateNormal or NormalLocation."
            )
        return (columns,) if columns > 1 else ()

    def check_labels(self, labels: list[Any]) -> None:
        """Raise if a frame's column names show that its columns are in the wrong order."""

    def check_design(self, rows: Rows) -> None:
        """Raise if the concrete known values of a whole data set leave a parameter open."""

    @property
    def unseen_outcomes(self) -> int:
        """The probabilities in an atom that are no parameters, as their codes never occur."""
        return 0

    def columns_of(self, atom: Atom) -> int:
        """The number of columns in a row that is drawn from `atom`."""
        return self.columns

    def sized_for_rows(self, x: Any, known: dict[str, Any]) -> Self:
        """The kernel with the sizes that the user left open, such as levels, read from data."""
        return self

    def sized_for_atom(self, atom: Atom) -> Self:
        """The same, from the shapes of an atom."""
        return self

    def extent(self, known: Known) -> tuple[Any, Any]:
        """The ends of the support, on the line."""
        return -math.inf, math.inf

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        """Conditions on x, by their description, for NumPy or JAX arrays of rows."""
        lower, upper = self.extent(known)
        if (lower, upper) == (-math.inf, math.inf) or self.period:
            return {}
        if self.discrete:
            return {f"x must be from {lower:g} to {upper:g}": (x >= lower) & (x <= upper)}
        where = "positive" if (lower, upper) == (0, math.inf) else f"inside ({lower:g}, {upper:g})"
        remedy = "Intervals or background= can take rows on or past the edge"
        return {f"x must be {where} for {self.name}. {remedy}": (x > lower) & (x < upper)}

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        """Conditions on each known value, by their description."""
        return {}

    def validate(self) -> Any:
        """Check the kernel's own parameters, with `require`."""
        return True

    def feature(self, x: Array, known: Known) -> Array:
        """Rows on the scale of the atoms' means, where their known values no longer matter."""
        return self.chart().to_line(x) if self.logarithmic else x

    @property
    def logarithmic(self) -> bool:
        """Whether the `feature` is log x."""
        return False

    # Units

    @property
    def symmetry(self) -> Symmetry | tuple[Symmetry, ...]:
        """For all columns, or for each."""
        return "none"

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        """The atoms of (x - shift) / scale."""
        return atoms

    def rescaled(self, scale: Array) -> Self:
        """The kernel of x / scale."""
        return self

    def centred(self, rows: Rows, constrained: frozenset[tuple]) -> Self:
        """The kernel in better conditioned parameters, which leave the constrained fields be."""
        return self

    def recentre(self, atoms: Atom, sign: int) -> Atom:
        """Atoms into a `centred` kernel's parameters, or out of them if `sign` is -1."""
        return atoms

    def noise_scale(self) -> Array | None:
        """The standard deviation of every component, if the kernel fixes it."""
        return None

    def deviations(self, rows: Rows) -> Array:
        """The `feature` of each row, less any trend in its known values."""
        return self.feature(rows.x, rows.known)

    def cluster_width(self, rows: Rows) -> Array:
        """A length in each column over which the density changes, to set bandwidths."""
        if "scale" not in rows.known and (noise := self.noise_scale()) is not None:
            return 2 * noise
        columns = principal(rows.x, self.period).reshape(rows.size, -1)
        weights = jnp.broadcast_to(rows.cell_weights, columns.shape)
        width = jax.vmap(local_spread, 1)(columns, weights).reshape(rows.x.shape[1:])
        # Counts are at least one apart, however many are tied.
        return jnp.hypot(width, 1) if self.discrete else width

    # The law of one component

    def chart(self) -> Chart:
        return Chart(*self.extent({}))

    def line(self, atom: Atom, known: Known) -> Line:
        """The density on its `chart`, which must have one mode there."""
        chart = self.chart()

        def log_density(z: Scalar) -> Scalar:
            return self.log_density(chart.from_line(z), atom, known) + chart.log_slope(z)

        return locate(log_density, chart.to_line(self.domain(()).embed(atom)))

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        """One row."""
        self.lacks("a sampler")

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        """One row from each of `atoms[labels]`."""
        if not self.overrides("draw"):
            return _expectations.sample_by_inversion(self, key, atoms, labels, known)
        chosen = jax.tree.map(lambda leaf: leaf[labels], atoms)
        return jax.vmap(self.draw)(jax.random.split(key, len(labels)), chosen, known)

    def quadrature(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        """Rows and their masses, for the expectation of a smooth function."""
        return _expectations.quadrature(self, atom, known)

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        """The moments of x, with a covariance matrix only where it is not diagonal."""
        x, mass = self.quadrature(atom, known)
        mean = jnp.sum(mass * x)
        return mean, jnp.sum(mass * (x - mean) ** 2)

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Complex[Array, ""]:
        """E exp(i w·X). The default holds while w is within a few over the standard deviation."""
        x, mass = self.quadrature(atom, known)
        return jnp.sum(mass * jnp.exp(1j * w * x))

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        """P(X ≤ x) and P(X > x), each accurate where it is small."""
        below, above = self.log_tails(x, atom, known)
        return jnp.exp(below), jnp.exp(above)

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        """The logarithms of `tails`. A kernel that has them directly can reach further out."""
        if not self.overrides("tails"):
            return _masses.log_tails_by_quadrature(self, x, atom, known)
        tails = jnp.stack(self.tails(x, atom, known))
        tails = jnp.maximum(tails, jnp.finfo(tails.dtype).tiny / eps(tails))
        # Rescaling first keeps the square of a small tail out of the second derivative.
        logs = frozen(jnp.log(tails))
        below, above = logs + jnp.log(tails * jnp.exp(-logs))
        return below, above

    def extended_tails(
        self, x: Array, atom: Atom, known: Known, log: bool = False
    ) -> tuple[Scalar, Scalar]:
        """`tails` or `log_tails`, with finite derivatives where x is infinite."""
        infinite = jnp.isinf(x).reshape(())
        tails = self.log_tails if log else self.tails
        below, above = tails(jnp.where(infinite, 0.5, x), atom, known)
        nothing, whole = (_masses.LOG_ZERO, 0.0) if log else (0.0, 1.0)
        right = (x > 0).reshape(())
        return (
            jnp.where(infinite, jnp.where(right, whole, nothing), below),
            jnp.where(infinite, jnp.where(right, nothing, whole), above),
        )

    def conditionals(self, x: Array, atom: Atom, known: Known) -> tuple[Array, Array, Array]:
        """Each cell's log density and `tails`, given those before. The last density is unused."""
        if x.size > 1:
            self.lacks("conditional cdfs, which derivatives of draws in the weights need")
        below, above = self.tails(x, atom, known)
        return jnp.zeros(1, x.dtype), below.reshape(1), above.reshape(1)

    def before(self, x: Array) -> Array | None:
        """A point whose cdf is P(X < x), or None if that is always x itself."""
        return jnp.ceil(x) - 1 if self.discrete else None

    def log_mass(self, lower: Array, upper: Array, atom: Atom, known: Known) -> Scalar:
        """log P(lower ≤ X ≤ upper), or the log density if the ends are equal."""
        return _masses.log_mass(self, lower, upper, atom, known)

    # Starts and EM

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "m n"]:
        """Rows as points, which are close if one atom would explain them alike."""
        return self.feature(rows.x, rows.known).reshape(rows.size, -1).T / ruler.reshape(-1, 1)

    def explicable(self, rows: Rows) -> Float[Array, " n"]:
        """The weights of the rows from which an atom may start."""
        return rows.weights

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        """Atoms that roughly fit m sets of rows, each with weights that sum to one."""
        if not self.overrides("match_moments"):
            return _guesses.by_search(self, rows, weights, counts)
        return jax.vmap(self.match_moments)(*_guesses.set_moments(self, rows, weights, counts))

    def match_moments(self, mean: Array, covariance: Float[Array, "d d"]) -> Atom:
        """An atom whose `feature` has about these moments."""
        self.lacks("`match_moments`")

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        """Weighted sums over the rows, for `em_update`."""
        self.lacks("an M-step")

    def em_rows(self, statistics: PyTree) -> Float[Array, " k"] | None:
        """The weight of the single rows behind those sums, if it is not the observations'."""
        return None

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        """The M-step, from one atom's statistics divided by its total weight."""
        self.lacks("an M-step")

    def coordinate_units(self, atom: Atom) -> Float[Array, " size"]:
        """A comparable change in each coordinate, which lets EM run without a Hessian."""
        self.lacks("`coordinate_units`")

    # Regression

    def centre_and_rest(self) -> tuple[Domain, dict[str, Domain]]:
        """The domain of the parameter that covariates set, and those of the others."""
        domain = self.domain(())
        if not isinstance(domain, Record):
            return domain, {}
        return domain.fields[0][1], dict(domain.fields[1:])

    def join_centre(self, centre: Array, rest: dict[str, Array]) -> Atom:
        domain = self.domain(())
        return {domain.names[0]: centre, **rest} if isinstance(domain, Record) else centre

    def split_centre(self, atom: Atom) -> tuple[Array, dict[str, Array]]:
        """The inverse of `join_centre`."""
        return self.domain(()).split(atom)[0], {n: atom[n] for n in self.centre_and_rest()[1]}

    # MMD and moments

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        """The Gaussian reproducing kernel between two rows, in the distance that suits them."""
        return _bumps.of_point(observed_only(x - y, known), bandwidth)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        """The survey's J: E ker(x, Y), for Y from `atom`."""
        return _expectations.rkhs_mean(self, bandwidth, x, atom, known)

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        """The survey's K: E ker(Y, Y'), for independent draws from two atoms."""
        return _expectations.rkhs_product(self, bandwidth, atom, other, known)

    def variance_function(self, known: Known) -> tuple[Any, Any, Any]:
        """(v0, v1, v2), where the `feature` has mean θ and variance v0 + v1 θ + v2 θ²."""
        self.lacks("a quadratic variance function")

    def unbiased_powers(
        self, rows: Rows, direction: Array, centre: Array, order: int
    ) -> Float[Array, "order n"]:
        """Polynomials in each row whose means are the powers of direction · (θ - centre)."""
        return _polynomials.of_quadratic_variance(self, rows, direction, centre, order)

    def highest_power(self, rows: Rows) -> Any:
        """The highest order of `unbiased_powers`, for all rows or for each."""
        return math.inf

    def latent_normal(self, atom: Atom) -> tuple[Array, Array | None]:
        """The θ of `unbiased_powers`, and its covariance if the atom blurs it by a normal."""
        return atom, None
