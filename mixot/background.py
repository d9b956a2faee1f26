"""Components of fixed density, for the rows that no atom should explain."""
# pyright: reportIncompatibleVariableOverride=false

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mixot._arrays import as_numbers, eps, is_concrete, principal, replaced
from mixot._closure import Closure
from mixot.data import LOWER, UPPER, Known, Rows, observed_only
from mixot.domains import Atom, Real
from mixot.kernels._base import Kernel, Scalar, Shape
from mixot.kernels._masses import LOG_ZERO
from mixot.status import require


class Background(Kernel):
    """A kernel with no parameters. It takes its kind of rows from the kernel beside it."""

    _shape: Shape = eqx.field(static=True, default=(), init=False, repr=False)
    _whole: tuple[bool, ...] = eqx.field(static=True, default=(False,), init=False, repr=False)
    _period: float | None = eqx.field(static=True, default=None, init=False, repr=False)

    marginalises = True
    discrete = property(lambda self: all(self._whole))  # pyright: ignore
    integrable = False  # pyright: ignore

    def domain(self, shape: Shape) -> Real:
        return Real((0,))

    def beside(self, kernel: Kernel, shape: Shape) -> Self:
        for value in self._cell_values():
            if value.shape not in ((), shape):
                raise ValueError(f"The background has shape {value.shape}, but a row has {shape}.")
        whole = tuple(np.ravel(kernel.discrete_columns).tolist())
        return replaced(self, _shape=shape, _whole=whole, _period=kernel.period)

    def _cell_values(self) -> list[Array]:
        return []

    def calibrated(self, rows: Rows) -> Self:
        """The background with its defaults taken from the data."""
        return self

    @abc.abstractmethod
    def in_units(self, shift: Array, scale: Array) -> Self:
        """The background of (x - shift) / scale."""

    def covers(self, x: Any) -> Any:
        """The cells that it could have produced, for NumPy or JAX arrays."""
        return x == x

    def claims(self, x: Array, known: Known) -> Array | bool:
        """Whether this row has positive probability, which outweighs any density."""
        return False


class Uniform(Background):
    """The uniform law on a box, or on its whole numbers in a discrete column.

    Args:
        lower: One number, or one for each column. By default the least value in the data.
        upper: Likewise the greatest. For angles the default is the whole circle.
    """

    lower: Any
    upper: Any

    def __init__(self, lower: ArrayLike | None = None, upper: ArrayLike | None = None):
        self.lower = None if lower is None else as_numbers(lower, "lower")
        self.upper = None if upper is None else as_numbers(upper, "upper")
        self.validate()

    def _cell_values(self) -> list[Array]:
        return [end for end in (self.lower, self.upper) if end is not None]

    def validate(self) -> Any:
        ends, valid = self._cell_values(), True
        for end in ends:
            valid &= require(
                abs(end) < np.inf,
                "A uniform background needs finite ends. Give them if any interval is open.",
            )
        if len(ends) == 2:
            wide = ends[0] < ends[1] + np.squeeze(self._whole)
            valid &= require(wide, "A uniform background needs lower < upper in every column.")
        return valid

    def beside(self, kernel: Kernel, shape: Shape) -> Self:
        if kernel.period and not self._cell_values():
            return type(self)(-kernel.period / 2, kernel.period / 2).beside(kernel, shape)
        return super().beside(kernel, shape)._on_lattice()

    def calibrated(self, rows: Rows) -> Self:
        xp: Any = np if isinstance(rows.x, np.ndarray) else jnp
        counted = (rows.weights > 0).reshape(-1, *(1,) * len(self._shape))
        lower, upper = self.lower, self.upper
        if lower is None:
            lower = xp.min(rows.known.get(LOWER, rows.x), 0, where=counted, initial=np.inf)
        if upper is None:
            upper = xp.max(rows.known.get(UPPER, rows.x), 0, where=counted, initial=-np.inf)
        return replaced(self, lower=xp.asarray(lower), upper=xp.asarray(upper))._on_lattice()

    def _on_lattice(self) -> Self:
        """The ends of discrete columns, moved inwards to whole numbers."""
        if not np.any(self._whole) or self.lower is None or self.upper is None:
            return self
        xp: Any = np if is_concrete(self.lower, self.upper) else jnp
        whole = np.squeeze(self._whole)
        lower = xp.where(whole, xp.ceil(self.lower), self.lower)
        return replaced(self, lower=lower, upper=xp.where(whole, xp.floor(self.upper), self.upper))

    def in_units(self, shift: Array, scale: Array) -> Self:
        return replaced(
            self, lower=(self.lower - shift) / scale, upper=(self.upper - shift) / scale
        )

    def covers(self, x: Any) -> Any:
        lower = -np.inf if self.lower is None else self.lower
        upper = np.inf if self.upper is None else self.upper
        if self._period:
            return (x - lower) % self._period <= upper - lower + 1e-6
        return (x >= lower) & (x <= upper) & ((x == x.round()) | ~np.squeeze(self._whole))

    @property
    def _width(self) -> Array:
        if self.lower is None or self.upper is None:
            raise ValueError("Outside fit, a uniform background needs both of its ends.")
        return jnp.broadcast_to(self.upper - self.lower + np.squeeze(self._whole), self._shape)

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return observed_only(
            jnp.where(self.covers(x), -jnp.log(self._width), LOG_ZERO), known
        ).sum()

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        passed = (jnp.floor(x) + 1 if self.discrete else x) - self.lower
        below = jnp.clip(passed / self._width, 0, 1).reshape(())
        return below, 1 - below

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        x = self.lower + self._width * jax.random.uniform(key, self._shape, self._width.dtype)
        return principal(jnp.where(np.squeeze(self._whole), jnp.floor(x), x), self._period)


class PointMass(Background):
    """All mass at one value, as in zero inflation.

    Beside a continuous kernel, the rows at that value belong to the background alone.
    """

    value: Array
    # The solver's change of units multiplies every row's density by one factor.
    _log_height: Any = eqx.field(repr=False)

    interpolates = False  # pyright: ignore

    def __init__(self, value: ArrayLike = 0.0):
        self.value, self._log_height = as_numbers(value, "value"), None
        require(abs(self.value) < np.inf, "A point mass needs a finite value.")

    def _cell_values(self) -> list[Array]:
        return [self.value]

    def in_units(self, shift: Array, scale: Array) -> Self:
        return replaced(self, value=(self.value - shift) / scale, _log_height=jnp.log(scale))

    def covers(self, x: Any) -> Any:
        return x == self.value

    def claims(self, x: Array, known: Known) -> Array | bool:
        return False if self.discrete else observed_only(x != self.value, known).sum() == 0

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        height = jnp.zeros_like(x) if self._log_height is None else self._log_height
        return observed_only(jnp.where(self.covers(x), height, LOG_ZERO), known).sum()

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        below = (x >= self.value).astype(x.dtype).reshape(())
        return below, 1 - below

    def before(self, x: Array) -> Array | None:
        if self.discrete:
            return super().before(x)
        return jnp.where(x == self.value, x - eps(x) * (abs(x) + eps(x) ** 2), x)

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        return jnp.broadcast_to(self.value, self._shape)


class Density(Background):
    """The user's own law. Each function takes one row, in the data's units.

    Args:
        log_density: `log_density(x)`.
        cdf: `cdf(x)`, for intervals, truncation and the methods that compare cdfs.
        draw: `draw(key)`, for `Mixture.sample`.
    """

    functions: dict[str, Closure]
    _units: tuple[Array, Array] | None = eqx.field(repr=False)

    marginalises = False

    def __init__(
        self,
        log_density: Callable[[Array], Array],
        cdf: Callable[[Array], Array] | None = None,
        draw: Callable[[PRNGKeyArray], Array] | None = None,
    ):
        given = {"log_density": log_density, "cdf": cdf, "draw": draw}
        self.functions = {name: Closure(f, name) for name, f in given.items() if f is not None}
        self._units = None

    @property
    def has_cdf(self) -> bool:
        return "cdf" in self.functions

    def in_units(self, shift: Array, scale: Array) -> Self:
        return replaced(self, _units=(shift, scale))

    def _function(self, name: str) -> Closure:
        if name not in self.functions:
            raise NotImplementedError(f"The background lacks {name}=.")
        return self.functions[name]

    def _at(self, name: str, x: Array) -> Scalar:
        shift, scale = self._units or (0, 1)
        return jnp.reshape(self._function(name)(x * scale + shift), ()).astype(x.dtype)

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        value = self._at("log_density", x) + (jnp.log(self._units[1]).sum() if self._units else 0)
        return jnp.where(value == -math.inf, LOG_ZERO, value)

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        below = self._at("cdf", x)
        return below, 1 - below

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        return jnp.reshape(self._function("draw")(key), self._shape)
