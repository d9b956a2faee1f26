# pyright: reportIncompatibleVariableOverride=false
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mixot._closure import Closure
from mixot.data import LOWER, OBSERVED, SEEDS, UPPER, Known
from mixot.domains import Atom, Domain, Record
from mixot.kernels import _expectations, _masses
from mixot.kernels._base import Kernel, Scalar, Shape

_RESERVED = {LOWER, UPPER, OBSERVED, SEEDS, "scale", "offset"}


class Custom(Kernel):
    """A kernel from a domain and a log density, or a sampler, or both.

    The functions take one row and one atom, and then the known values by name. Each may be an
    equinox module such as a network, in whose arrays a fit has derivatives.

    Args:
        domain: Where an atom lives: a domain, or a dict of them.
        log_density: `log_density(x, atom)`.
        draw: `draw(key, atom)`, one row. Without a density it must be differentiable in the atom.
        cdf: `cdf(x, atom)`. On the line the default integrates a density that has one mode.
        columns: The number in a row, which is a scalar if there is one.
        support: The ends between which every cell lies, excluded unless `discrete`.
        discrete: Whether the cells are whole numbers.
        known: The names of the known values.
    """

    atoms: Domain = eqx.field(static=True)
    functions: dict[str, Closure]
    width: int = eqx.field(static=True)
    ends: tuple[float, float] = eqx.field(static=True)
    whole: bool = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        domain: Domain | Mapping[str, Domain],
        log_density: Callable[..., Array] | None = None,
        *,
        draw: Callable[..., Array] | None = None,
        cdf: Callable[..., Array] | None = None,
        columns: int = 1,
        support: tuple[float, float] = (-math.inf, math.inf),
        discrete: bool = False,
        known: tuple[str, ...] = (),
    ):
        if not isinstance(domain, Domain | Mapping):
            raise TypeError(
                f"domain must be one such as domains.Real(), or a dict, not {domain!r}."
            )
        if log_density is None and draw is None:
            raise ValueError("A kernel needs log_density, or draw= if it can only be simulated.")
        if not support[0] < support[1]:
            raise ValueError(f"support must have lower < upper, not {support}.")
        given = {"log_density": log_density, "draw": draw, "cdf": cdf}
        self.atoms = Record(domain) if isinstance(domain, Mapping) else domain
        self.functions = {name: Closure(f, name) for name, f in given.items() if f is not None}
        self.width, self.whole = columns, discrete
        self.ends = float(support[0]), float(support[1])
        self.names = (known,) if isinstance(known, str) else tuple(known)
        if taken := sorted(set(self.names) & _RESERVED):
            raise ValueError(
                f"The names {taken} have a meaning of their own in known=. Use others."
            )

    heavy_tailed = True
    discrete = property(lambda self: self.whole)  # pyright: ignore
    known_names = property(lambda self: self.names)  # pyright: ignore

    @property
    def columns(self) -> int:
        return self.width

    @property
    def has_density(self) -> bool:
        return "log_density" in self.functions

    @property
    def has_cdf(self) -> bool:
        return "cdf" in self.functions or self.integrable

    @property
    def has_draws(self) -> bool:
        return "draw" in self.functions and not self.discrete

    def domain(self, shape: Shape) -> Domain:
        return self.atoms

    def extent(self, known: Known) -> tuple[Any, Any]:
        return self.ends

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        whole = {"x must be a whole number (an integer)": x == x.round()} if self.discrete else {}
        return super().support(x, known) | whole

    def _call(self, name: str, first: Array, atom: Atom, known: Known, shape: Shape = ()) -> Array:
        if name not in self.functions:
            self.lacks(f"{name}=")
        own = {name: known[name] for name in self.names if name in known}
        value = jnp.asarray(self.functions[name](first, atom, **own))
        if value.size != math.prod(shape):
            raise ValueError(f"{name} must return shape {shape} for one row, not {value.shape}.")
        return value.reshape(shape).astype(self.atoms.split(atom)[0].dtype)

    def log_density(self, x: Array, atom: Atom, known: Known) -> Scalar:
        return self._call("log_density", x, atom, known)

    def draw(self, key: PRNGKeyArray, atom: Atom, known: Known) -> Array:
        return self._call("draw", key, atom, known, self.row_shape(self.columns))

    def sample(self, key: PRNGKeyArray, atoms: Atom, labels: Array, known: Known) -> Array:
        if "draw" in self.functions:
            return super().sample(key, atoms, labels, known)
        return _expectations.sample_by_inversion(self, key, atoms, labels, known)

    def tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        if "cdf" not in self.functions:
            return super().tails(x, atom, known)
        early = x < self.ends[0] if self.discrete else x <= self.ends[0]
        outside = early | (x >= self.ends[1])
        inner = self.chart().from_line(jnp.zeros_like(x))
        below = self._call("cdf", jnp.where(outside, inner, x), atom, known)
        below = jnp.where(outside, ~early, below)
        return below, 1 - below

    def log_tails(self, x: Array, atom: Atom, known: Known) -> tuple[Scalar, Scalar]:
        if "cdf" in self.functions:
            return super().log_tails(x, atom, known)
        return _masses.log_tails_by_quadrature(self, x, atom, known)
