from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import matmul, safe_divide
from mixot.data import Known, Rows
from mixot.domains import Simplex
from mixot.kernels import _polynomials
from mixot.kernels._base import Scalar, Shape
from mixot.kernels._counts import count_conditions, is_count
from mixot.kernels._family import known_value
from mixot.kernels._tables import TableKernel
from mixot.status import require

_FREQUENCIES = 256


class Multinomial(TableKernel):
    """Counts of d outcomes in each row. Atoms are probabilities, `(k, d)`.

    Args:
        trials: Each row's total, which `known["trials"]` replaces row by row. Draws and the
            methods that smooth the rows need it. The likelihood and the moments read it from x.
    """

    trials: Any = eqx.field(default=None, converter=known_value)

    known_names = ("trials",)

    def __check_init__(self) -> None:
        self.validate()

    def validate(self) -> Any:
        if self.trials is None:
            return True
        holds = is_count(self.trials) & (self.trials > 0) & (self.trials < np.inf)
        return require(holds, "trials must be a positive whole number.")

    def _trials(self, known: Known) -> Array:
        if "trials" not in known and self.trials is None:
            self.lacks('its number of trials here. Give trials=, or known={"trials": ...}')
        return known["trials"][..., 0] if "trials" in known else self.trials

    @property
    def columns(self) -> int:
        return 2

    def row_shape(self, columns: int) -> Shape:
        if columns < 2:
            raise ValueError(
                "Multinomial takes a column of counts for each of two or more outcomes."
            )
        return (columns,)

    def columns_of(self, atom: Array) -> int:
        return jax.tree.leaves(atom)[0].size

    def domain(self, shape: Shape) -> Simplex:
        return Simplex(shape)

    def support(self, x: Any, known: dict[str, Any]) -> dict[str, Any]:
        conditions = count_conditions(x)
        if (trials := known.get("trials", self.trials)) is not None:
            conditions["x must add up to the trials in each row"] = (
                x.sum(-1, keepdims=True) == trials
            )
        return conditions

    def counts(self, x: Array, known: Known) -> Array:
        return x

    def log_arrangements(self, x: Array) -> Array:
        return gammaln(x.sum(-1) + 1) - gammaln(x + 1).sum(-1)

    def feature(self, x: Array, known: Known) -> Array:
        return safe_divide(x, x.sum(-1, keepdims=True))

    def draw(self, key: PRNGKeyArray, atom: Array, known: Known) -> Array:
        return jax.random.multinomial(key, self._trials(known), atom, dtype=atom.dtype)

    def mean_and_variance(self, atom: Array, known: Known) -> tuple[Array, Array]:
        trials = self._trials(known)
        return trials * atom, trials * (jnp.diag(atom) - jnp.outer(atom, atom))

    def characteristic(self, w: Array, atom: Array, known: Known) -> Array:
        one_trial = matmul(jnp.exp(1j * w), atom.astype(jnp.result_type(atom, 1j)))
        return jnp.exp(self._trials(known) * jnp.log(one_trial))

    def cluster_width(self, rows: Rows) -> Array:
        trials = jnp.sum(rows.weights * rows.x.sum(1))
        return jnp.full(rows.columns, jnp.sqrt(trials) / rows.columns + 0.3)

    def rkhs_points(self, bandwidth: Array, x: Array, y: Array, known: Known) -> Scalar:
        return jnp.cos(matmul(_frequencies(bandwidth, x), x - y)).mean()

    def rkhs_mean(self, bandwidth: Array, x: Array, atom: Array, known: Known) -> Scalar:
        w = _frequencies(bandwidth, atom)
        return jnp.real(self.characteristic(w, atom, known) * jnp.exp(-1j * matmul(w, x))).mean()

    def rkhs_product(self, bandwidth: Array, atom: Array, other: Array, known: Known) -> Scalar:
        w = _frequencies(bandwidth, atom)
        first, second = (self.characteristic(w, a, known) for a in (atom, other))
        return jnp.real(first * jnp.conj(second)).mean()

    def unbiased_powers(
        self, rows: Rows, direction: Array, centre: Array, order: int
    ) -> Float[Array, "order n"]:
        return _polynomials.of_draws(rows.x, direction - matmul(direction, centre), order)

    def highest_power(self, rows: Rows) -> Any:
        return rows.x.sum(1)


def _frequencies(bandwidth: Array, atom: Array) -> Float[Array, "m d"]:
    """Fixed draws from the Gaussian's spectrum, which make a reproducing kernel of their own."""
    draws = np.random.default_rng(0).normal(size=(_FREQUENCIES, len(atom)))
    return (draws / np.sqrt(np.mean(draws**2, 0))).astype(atom.dtype) / bandwidth
