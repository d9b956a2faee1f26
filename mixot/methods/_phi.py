from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import matmul
from mixot._closure import Closure
from mixot.data import Rows
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.methods._contrasts import Contrasts, Norm
from mixot.methods._matching import Expected


class PhiDistance(Contrasts):
    """The survey's minimum Φ-distance over the user's own test functions.

    The loss is sup |G φ - mean t_φ(x)|, or half the square of another norm of those differences.

    Args:
        tests: `tests(x)`: every t_φ at one row, as an array. Known values follow by name.
        expectations: `expectations(atom)`: every φ(θ) = E t_φ(X). On one column the default
            integrates the tests, which must then be smooth.
        norm: `"sup"`, `"euclidean"`, or `"efficient"` for the inverse covariance of the tests.
    """

    function: Closure
    expectations: Closure | None

    standardises = False
    takes = frozenset({"known"})

    def __init__(
        self,
        tests: Callable[..., Array],
        expectations: Callable[[Atom], Array] | None = None,
        *,
        norm: Norm = "sup",
    ):
        self.function, self.norm = Closure(tests, "tests"), norm
        self.expectations = None if expectations is None else Closure(expectations, "expectations")

    def obstacle(self, kernel: Kernel, rows: Rows) -> str | None:
        if kernel.has_background:
            return "it cannot take a background"
        if self.expectations is None and (
            rows.known or rows.columns > 1 or not kernel.has_quadrature
        ):
            return f"{kernel.name} lacks one density on the line to integrate. Give expectations="
        return None

    def _at(self, x: Array, known: dict[str, Array]) -> Expected:
        return jnp.ravel(jnp.asarray(self.function(x, **known), x.dtype))

    def tests(self, kernel: Kernel, rows: Rows) -> tuple[Float[Array, "m n"], Float[Array, " n"]]:
        return jax.vmap(self._at, out_axes=1)(rows.x, rows.known), rows.weights

    def designed(self, kernel: Kernel, rows: Rows, k: int) -> Self:
        method = self.weighted(kernel, rows)
        assert method.whitener is not None
        domain, count = kernel.domain(rows.x.shape[1:]), len(method.whitener)
        shared = domain.marked("shared")
        atom = domain.atom_at(jnp.zeros(len(shared), rows.x.dtype))
        if (found := jax.eval_shape(lambda: self.features(kernel, atom)).size) != count:
            raise ValueError(f"tests returns {count} values, but expectations returns {found}.")
        return method

    def features(self, kernel: Kernel, atom: Atom) -> Expected:
        if self.expectations is not None:
            return jnp.ravel(jnp.asarray(self.expectations(atom), jax.tree.leaves(atom)[0].dtype))
        x, mass = kernel.quadrature(atom, {})
        return matmul(mass, jax.vmap(lambda x: self._at(x, {}))(x))
