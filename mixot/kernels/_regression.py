# pyright: reportIncompatibleVariableOverride=false
from typing import Any, Literal, Self, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, ndtr, ndtri
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mixot._arrays import diagonal, frozen, matmul, replaced, safe_divide
from mixot._linalg import solve_definite
from mixot._spread import local_spread
from mixot.data import COVARIATES, LOWER, UPPER, Known, Rows
from mixot.domains import Atom, Between, NonNegative, Positive, Real, Record
from mixot.kernels._base import Kernel, Scalar, Shape, Symmetry
from mixot.kernels._categorical import Categorical
from mixot.kernels._gaussian import GaussianKernel
from mixot.kernels._line import Line
from mixot.kernels._means import MeanKernel
from mixot.kernels._normal import Normal
from mixot.kernels._pilot import LINES, pilot_residuals
from mixot.kernels._special import capped
from mixot.kernels._sufficient import Sufficient

Link = Literal["identity", "log", "logit", "probit", "cloglog"]
# Each link, and its inverse.
_LINKS = {
    "identity": (lambda mean: mean, lambda eta: eta),
    "log": (jnp.log, lambda eta: jnp.exp(-capped(-capped(eta / 2)) * 2)),
    "logit": (logit, jax.nn.sigmoid),
    "probit": (ndtri, ndtr),
    "cloglog": (lambda p: jnp.log(-jnp.log1p(-p)), lambda eta: -jnp.expm1(-jnp.exp(capped(eta)))),
}


class Regression(Kernel):
    """A linear or generalised linear regression: link(centre) = intercept + slopes · covariates.

    x is the response and `known["covariates"]` is `(n, p)`. `known["offset"]` adds to the linear
    predictor. Atoms are `{"intercept", "slopes"}` and the family's other parameters.

    Args:
        family: A kernel of one column. Its centre is its mean, or else its first parameter.
        link: By default the identity, `"log"` for a positive centre and `"logit"` for a
            probability, which may also take `"probit"` or `"cloglog"`.
        intercept: Whether to have one.
    """

    family: Kernel
    link: Link = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)
    covariates: int | None = eqx.field(static=True)
    # The solver measures the covariates from here, which decouples intercept and slopes.
    origin: Array | None = eqx.field(repr=False)

    def __init__(
        self, family: Kernel | None = None, link: Link | None = None, intercept: bool = True
    ):
        self.family = Normal() if family is None else family
        if not isinstance(self.family, Kernel):
            raise TypeError(f"family must be a kernel such as kernels.Poisson(), not {family!r}.")
        if self.family.takes_groups:
            raise TypeError("For a regression in groups, use Product(Regression(family)).")
        plain = COVARIATES not in self.family.known_names and self.family.has_density
        plain &= not isinstance(self.family, Categorical)
        centre = plain and not self.family.row_shape(1) and self.family.centre_and_rest()[0]
        if not isinstance(centre, Real) or centre.shape or centre.period:
            raise ValueError(f"{self.family.name} has no centre on the line for covariates to set.")
        if isinstance(centre, Between):
            links = get_args(Link)[2:]
        else:
            links = ("log",) if isinstance(centre, NonNegative | Positive) else ("identity", "log")
        if link not in (None, *links):
            raise ValueError(f"The link of {self.family.name} is one of {links}, not {link!r}.")
        self.link, self.intercept = link or links[0], bool(intercept)
        self.covariates = self.origin = None

    discrete = property(lambda self: self.family.discrete)  # pyright: ignore
    heavy_tailed = property(lambda self: self.family.heavy_tailed)  # pyright: ignore
    has_cdf = property(lambda self: self.family.has_cdf)  # pyright: ignore
    has_rkhs = property(lambda self: self.family.has_rkhs)  # pyright: ignore
    collapses = property(lambda self: self.family.collapses)  # pyright: ignore

    @property
    def known_names(self) -> tuple[str, ...]:
        return COVARIATES, "offset", *self.family.known_names

    @property
    def name(self) -> str:
        return f"Regression({self.family.name})"

    def sized_for_rows(self, x: Any, known: dict[str, Any]) -> Self:
        if COVARIATES not in known:
            raise ValueError(
                'Regression needs known={"covariates": ...}, with one row for each of x.'
            )
        count = known[COVARIATES].shape[-1]
        if self.covariates not in (None, count):
            raise ValueError(
                f"There are {count} covariates, but the kernel has {self.covariates} slopes."
            )
        return replaced(self, covariates=count)

    def check_design(self, rows: Rows) -> None:
        counted = np.asarray(rows.known[COVARIATES], float)[rows.weights > 0]
        design = counted - counted[0] if self.intercept else counted
        lengths = np.linalg.norm(design, axis=0)
        gains = abs(np.diagonal(np.linalg.qr(design, "r")))
        redundant = np.pad(gains, (0, len(lengths) - len(gains))) <= 1e-6 * lengths
        if redundant.any():
            raise ValueError(
                f"Covariate {np.argmax(redundant)} is constant, or a combination of those before "
                "it, so its slope cannot be estimated. Drop it, or pass intercept=False if the "
                "covariates hold an intercept of their own."
            )

    def sized_for_atom(self, atom: Atom) -> Self:
        slopes = atom.get("slopes") if isinstance(atom, dict) else None
        return replaced(self, covariates=1 if slopes is None else slopes.size)

    def domain(self, shape: Shape) -> Record:
        assert self.covariates is not None
        own = {"intercept": Real()} if self.intercept else {}
        return Record(own | {"slopes": Real((self.covariates,))} | self.family.centre_and_rest()[1])

    # One row's component

    def _rest(self, atom: Atom) -> dict[str, Array]:
        return {name: atom[name] for name in self.family.centre_and_rest()[1]}

    def _design(self, known: Known) -> Array:
        return known[COVARIATES] if self.origin is None else known[COVARIATES] - self.origin

    def _predictor(self, atoms: Atom, known: Known) -> Array:
        """For one atom and one row, or with an axis for each."""
        linear = matmul(atoms["slopes"], self._design(known).T)
        intercept = atoms.get("intercept", 0)
        if self.intercept and linear.ndim == 2:
            intercept = intercept[:, None]
        return linear + intercept + known.get("offset", 0)

    def _own(self, known: Known) -> Known:
        return {name: known[name] for name in self.family.known_names if name in known}

    def component(self, atom: Atom, known: Known) -> tuple[Atom, Known]:
        """The family's atom and known values for a row."""
        return self._at(self._predictor(atom, known), atom), self._own(known)

    def _at(self, predictor: Scalar, atom: Atom) -> Atom:
        return self.family.join_centre(_LINKS[self.link][1](predictor), self._rest(atom))

    def validate(self) -> Any:
        return self.family.validate()

    def extent(self, known: Known) -> tuple[Any, Any]:
        return self.family.extent(known)

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        return self.family.support(x, known)

    def known_conditions(self, known: dict[str, Any]) -> dict[str, Any]:
        return self.family.known_conditions(known)

    def feature(self, x: Array, known: Known) -> Array:
        return self.family.feature(x, known)

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self.family.log_density(x, *self.component(atom, known))

    def smooth_log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self.family.smooth_log_density(x, *self.component(atom, known))

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        """The predictors as one product, whose derivatives are products too."""
        ends = {name: known[name] for name in (LOWER, UPPER) if name in known}

        def of_row(x: Array, predictor: Scalar, atom: Atom, known: Known) -> Scalar:
            return self.family.log_likelihood(x, self._at(predictor, atom), known)

        over_both = jax.vmap(jax.vmap(of_row, (0, 0, None, 0)), (None, 0, 0, None))
        return over_both(x, self._predictor(atoms, known), atoms, self._own(known) | ends)

    def line(self, atom: Atom, known: Known) -> Line:
        return self.family.line(*self.component(atom, known))

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        return self.family.tails(x, *self.component(atom, known))

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        return self.family.log_tails(x, *self.component(atom, known))

    def mean_and_variance(self, atom: Atom, known: Known) -> tuple[Array, Array]:
        return self.family.mean_and_variance(*self.component(atom, known))

    def characteristic(self, w: Array, atom: Atom, known: Known) -> Array:
        return self.family.characteristic(w, *self.component(atom, known))

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        chosen = jax.tree.map(lambda leaf: leaf[labels], atoms)
        components, own = jax.vmap(self.component)(chosen, known)
        return self.family.sample(key, components, jnp.arange(len(labels)), own)

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        return self.family.rkhs_points(bandwidth, x, y, known)

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Atom, known: Known) -> Scalar:
        return self.family.rkhs_mean(bandwidth, x, *self.component(atom, known))

    def rkhs_product(self, bandwidth: Array, atom: Atom, other: Atom, known: Known) -> Scalar:
        first, _ = self.component(atom, known)
        return self.family.rkhs_product(bandwidth, first, *self.component(other, known))

    # Units

    @property
    def symmetry(self) -> Symmetry:
        if self.link != "identity" or self.family.symmetry != "affine":
            return "none"
        return "affine" if self.intercept else "scale"

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        if self.symmetry == "none":
            return atoms
        own = self.family.join_centre(
            atoms.get("intercept", atoms["slopes"][..., 0]), self._rest(atoms)
        )
        intercept, rest = self.family.split_centre(self.family.transform(own, shift, scale))
        return rest | {"slopes": atoms["slopes"] / scale} | self._intercept(intercept)

    def _intercept(self, value: Array) -> dict[str, Array]:
        return {"intercept": value} if self.intercept else {}

    def rescaled(self, scale: Array) -> Self:
        return replaced(self, family=self.family.rescaled(scale))

    def noise_scale(self) -> Array | None:
        return self.family.noise_scale()

    def centred(self, rows: Rows, constrained: frozenset[tuple]) -> Self:
        if not self.intercept or ("intercept",) in constrained:
            return self
        return replaced(self, origin=frozen(matmul(rows.weights, rows.known[COVARIATES])))

    def recentre(self, atoms: Atom, sign: int) -> Atom:
        if self.origin is None:
            return atoms
        return atoms | {
            "intercept": atoms["intercept"] + sign * (atoms["slopes"] * self.origin).sum(-1)
        }

    # Starts and EM

    def _columns(self, rows: Rows) -> Float[Array, "p n"]:
        design = self._design(rows.known).T
        return jnp.vstack([jnp.ones_like(rows.x), design]) if self.intercept else design

    def _coefficients(self, vector: Array) -> Atom:
        return {"slopes": vector[..., int(self.intercept) :]} | self._intercept(vector[..., 0])

    def _working(self, rows: Rows) -> Float[Array, " n"]:
        """The responses on the link's scale, moved off the edges where that is infinite."""
        y = self.feature(rows.x, rows.known)
        if self.link not in ("identity", "log"):
            # The more trials a share rests on, the less it may be moved.
            trials = self.family.precision(rows) if isinstance(self.family, MeanKernel) else 1
            edge = jnp.maximum(1 / (8 * trials + 2), 1e-6)
            y = _LINKS[self.link][0](edge + (1 - 2 * edge) * y)
        elif self.link == "log" and not self.family.logarithmic:
            least = 0.5 if self.discrete else 1e-3 * matmul(rows.weights, abs(y))
            y = jnp.log(jnp.maximum(y, least))
        return y - rows.known.get("offset", 0)

    def _least_squares(self, rows: Rows, weights: Float[Array, "m n"]) -> tuple[Array, Array]:
        """The coefficients and residuals of the working responses, under each set of weights."""
        columns, y = self._columns(rows), self._working(rows)
        weighted = weights[:, None] * columns
        coefficients = jax.vmap(_solve)(matmul(weighted, columns.T), matmul(weighted, y))
        return coefficients, y - matmul(coefficients, columns)

    def deviations(self, rows: Rows) -> Float[Array, " n"]:
        if self.link != "identity":
            return super().deviations(rows)
        return pilot_residuals(lambda weights: self._least_squares(rows, weights)[1], rows)

    def cluster_width(self, rows: Rows) -> Array:
        if self.link != "identity" or self.family.logarithmic or self.noise_scale() is not None:
            return super().cluster_width(rows)
        # A pilot with parameters to spare would fit a few rows exactly.
        spare = (LINES * (1 + rows.covariates) / jnp.sum(rows.weights > 0)).astype(rows.x.dtype)
        least = jnp.minimum(spare, 1) ** 2 * super().cluster_width(rows)
        return jnp.maximum(2 * local_spread(self.deviations(rows), rows.weights), least)

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "p n"]:
        """Each row's pull on one regression of them all, which tells crossing lines apart."""
        pulls = self._least_squares(rows, rows.weights[None])[1] * self._columns(rows)
        return safe_divide(pulls, matmul(abs(pulls), rows.weights)[:, None])

    def start(self, rows: Rows, weights: Float[Array, "m n"], counts: Float[Array, " m"]) -> Atom:
        # A little of all the rows determines the slopes of a set that is too small to.
        blended = weights + rows.weights / (1 + counts[:, None]) ** 2
        coefficients, residuals = self._least_squares(rows, blended)
        if not self.family.centre_and_rest()[1]:
            return self._coefficients(coefficients)

        def rest(residual: Array, weights: Array, count: Array) -> dict[str, Array]:
            """The family's own start, on responses moved to a common centre."""
            x = residual + matmul(weights, self._working(rows) + rows.known.get("offset", 0))
            logged = self.link == "identity" and self.family.logarithmic
            x = jnp.exp(x) if logged else _LINKS[self.link][1](x)
            own = self.family.start(Rows(x, rows.weights, {}), weights[None], count[None])
            return self.family.split_centre(jax.tree.map(lambda a: a[0], own))[1]

        blended /= blended.sum(1, keepdims=True)
        return self._coefficients(coefficients) | jax.vmap(rest)(residuals, blended, counts)

    @property
    def has_em(self) -> bool:
        return self.link == "identity" and isinstance(self.family, GaussianKernel)

    @property
    def sufficient(self) -> Sufficient | None:
        return "covariances" if self.has_em else None

    def em_statistics(self, atoms: Atom, rows: Rows, weights: Float[Array, "k n"]) -> PyTree:
        columns = self._columns(rows)
        residuals = rows.x - self._predictor(atoms, rows.known)
        pulls = weights * residuals
        gram = matmul(weights[:, None] * columns, columns.T)
        return gram, matmul(pulls, columns.T), (pulls * residuals).sum(1)

    def em_update(self, atom: Atom, statistics: PyTree) -> Atom:
        gram, pull, square = statistics
        move = _solve(gram, pull)
        updated = {name: atom[name] + step for name, step in self._coefficients(move).items()}
        return updated | {name: square - matmul(move, pull) for name in self._rest(atom)}


def _solve(gram: Float[Array, "p p"], vector: Float[Array, " p"]) -> Float[Array, " p"]:
    """The normal equations, with a ridge that covers collinear covariates."""
    unit = safe_divide(jnp.ones_like(vector), jnp.sqrt(diagonal(gram)))
    ridge = 100 * jnp.finfo(gram.dtype).eps * jnp.eye(len(gram), dtype=gram.dtype)
    return unit * solve_definite(gram * unit * unit[:, None] + ridge, vector * unit)[0]
