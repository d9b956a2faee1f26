"""Losses for G and α: the marginal likelihood, MMD on pairs, and moments with a covariance."""
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixot._arrays import diagonal, matmul, replaced, safe_divide
from mixot._taylor import second_order
from mixot.data import GROUPING, Rows
from mixot.domains import Atom, Domain, Record
from mixot.grouped._admixture import ATOM, FRESH, Admixture, base_and_fresh
from mixot.grouped._urn import Urn, log_marginals, most_rows, state_count
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble
from mixot.methods import MLE, MMD, Method, Moments
from mixot.methods._base import Derivatives, Table, measure_of
from mixot.methods._frame import Frame

Scalar = Float[Array, ""]

# The most rows times states in a group, which the Hessian holds for a block of groups at once.
MAX_WORK = 2**18
# The search cuts groups down to this many, if they cost more than the second number in all.
_SEARCH_WORK, _CHEAP = 64, 2**16
# A correlation is aimed this far past its bounds, so that it lands on them.
_OVERSHOOT = 1e-4


class _OnGroups(Method):
    """What the three losses share."""

    takes = frozenset({"groups"})

    def require_pair(self, kernel: Kernel, rows: Rows) -> None:
        if (hindrance := self.hindrance(kernel, rows)) is not None:
            raise NotImplementedError(f"This method does not apply to groups: {hindrance}.")

    def derivatives(self, kernel: Kernel, domain: Domain, table: Table, rows: Rows) -> Derivatives:
        def on_block(block: Rows) -> tuple[Array, Array, Array]:
            return _derivatives(
                lambda G: self.block_loss(kernel, G, block), domain, table, self.is_likelihood
            )

        value, gradient, hessian = self.over_rows(on_block, kernel, rows, table.size)
        return Derivatives(value, gradient, hessian, abs(diagonal(hessian)))


def _derivatives(
    loss: Callable, domain: Domain, table: Table, apart: bool = False
) -> tuple[Array, Array, Array]:
    """In a flattened table, whose last row is read in its first place alone.

    Args:
        apart: Whether the weights and α are much cheaper to differentiate in than the atoms.
    """
    k = table.shape[1]

    def of_parts(urn: Float[Array, " k+1"], atoms: Array) -> Scalar:
        entries = jnp.concatenate([urn[:k], atoms, jnp.pad(urn[k:], (0, k - 1))])
        return loss(measure_of(entries.reshape(table.shape), domain))

    urn, atoms = jnp.append(table[0], table[-1, 0]), table[1:-1].ravel()
    if apart:

        def slopes(atoms: Array) -> tuple[Array, tuple[Array, Array]]:
            value, parts = jax.value_and_grad(of_parts, (0, 1))(urn, atoms)
            return jnp.concatenate(parts), (value, jnp.concatenate(parts))

        right, (value, gradient) = jax.jacfwd(slopes, has_aux=True)(atoms)
        left = jnp.vstack([jax.hessian(of_parts)(urn, atoms), right[: k + 1].T])
        hessian = jnp.hstack([left, right])
    else:
        value, gradient, hessian = second_order(
            lambda a: of_parts(a[: k + 1], a[k + 1 :]), jnp.append(urn, atoms)
        )
    order, padding = np.r_[:k, k + 1 : len(gradient), k], (0, k - 1)
    return value, jnp.pad(gradient[order], padding), jnp.pad(hessian[order][:, order], padding)


def check_length(rows: int, k: int) -> None:
    if k > 1 and rows > (most := most_rows(k, MAX_WORK)):
        raise ValueError(
            f"With k = {k} the likelihood takes groups of at most {most} rows, not {rows}. "
            f"Pass piece={min(most, 20)} to cut them into pieces, or use MMD() or Moments()."
        )


class MarginalLikelihood(_OnGroups):
    """The mean of -log (11). The pieces of a group that was cut count as independent."""

    is_likelihood = True
    takes = frozenset({"groups", "known", "missing"})
    admits_needles = True  # pyright: ignore

    def obstacle(self, kernel: Admixture, rows: Rows) -> str | None:
        return MLE().obstacle(kernel.kernel, rows)

    def validate(self, kernel: Admixture, rows: Rows, k: int) -> Any:
        check_length(rows.known[GROUPING].width, k)
        return True

    def over_rows(self, function: Callable, kernel: Kernel, rows: Rows, copies: int) -> Any:
        if (grouping := rows.grouping) is None:
            return super().over_rows(function, kernel, rows, copies)
        # The states are the bulk, and too many for any cache, so the blocks are the shortest.
        return _pieces(rows, 1).sum_over_blocks(function, copies * grouping.width)

    def block_loss(self, kernel: Admixture, measure: MixingMeasure, rows: Rows) -> Scalar:
        present, fresh = rows.known[GROUPING].repeats > 0, base_and_fresh(measure)[1]
        logs = kernel.log_densities(measure.atoms, rows.x, rows.known).reshape(-1, *present.shape)
        logs = log_marginals(Urn(measure.weights, fresh, 1 - fresh), jnp.where(present, logs, 0))
        return -matmul(logs, rows.weights)

    def shortened(self, rows: Rows, k: int) -> Rows | None:
        """Short pieces, whose likelihood estimates the same G and α."""
        grouping = rows.known[GROUPING]
        parts = -(-grouping.width // max(most_rows(k, _SEARCH_WORK), 2))
        if parts == 1 or len(rows.x) * state_count(grouping.width, k) < _CHEAP:
            return None
        return _pieces(rows, parts)


def _pieces(rows: Rows, parts: int) -> Rows:
    """Each strip dealt into some parts, each a group with the weight of the one it came from."""
    grouping = rows.known[GROUPING]
    weights = grouping.unpicked(rows.weights)
    weights = jnp.tile(weights if grouping.owners is None else weights[grouping.owners], parts)
    spare = -grouping.width % parts

    def dealt(places: Array, mode: str = "edge") -> Array:
        places = jnp.pad(places, [(0, spare)] + [(0, 0)] * (places.ndim - 1), mode)
        return places.reshape(-1, len(weights), *places.shape[2:])

    pieces, select = grouping.on_strips(dealt, None, len(weights))
    pieces = replaced(pieces, repeats=dealt(grouping.repeats, "constant"))
    return rows.regrouped(pieces, select, weights)


class PairMMD(_OnGroups):
    """MMD between the law of two rows of a group and the pairs within each group.

    Two rows come from atoms l and l' with chance w = (diag β + α β βᵀ) / (1 + α). Under the
    product of two reproducing kernels the loss is trace(w K w K) - 2 mean(J(y)ᵀ w J(y')). A
    group's rows are paired with replacement, and one that is drawn twice counts as a single row.
    """

    single: MMD

    is_robust = True

    def obstacle(self, kernel: Admixture, rows: Rows) -> str | None:
        return None if kernel.kernel.has_rkhs else f"MMD() needs a density for {kernel.kernel.name}"

    def validate(self, kernel: Admixture, rows: Rows, k: int) -> Any:
        return self.single.validate(kernel.kernel, rows, k)

    def framed(self, frame: Frame) -> Self:
        return replaced(self, single=self.single.framed(frame))

    def calibrated(self, kernel: Admixture, rows: Rows, k: int) -> Self:
        return replaced(self, single=self.single.calibrated(kernel.kernel, rows.pooled(), k))

    def width(self, kernel: Admixture, rows: Rows, k: int) -> int:
        return self.single.width(kernel.kernel, rows, k)

    def block_loss(self, kernel: Admixture, measure: MixingMeasure, rows: Rows) -> Scalar:
        (G, fresh), grouping, own = base_and_fresh(measure), rows.known[GROUPING], kernel.kernel
        beta, flat = G.weights, rows.flat()
        J = jax.vmap(lambda atom: self.single.means(own, atom, flat))(G.atoms)
        K = self.single.products(own, G.atoms, {})
        wK = matmul((1 - fresh) * jnp.diag(beta) + fresh * jnp.outer(beta, beta), K)

        # The sum over pairs is the square of the sum, less the sum of the squares.
        sums = grouping.total(J)
        mixed = matmul(beta, sums)
        squares = (1 - fresh) * matmul(beta, J**2) + fresh * matmul(beta, J) ** 2
        pairs = (1 - fresh) * matmul(beta, sums**2) + fresh * mixed**2 - grouping.total(squares)
        alone = safe_divide(jnp.ones_like(mixed), grouping.sizes)
        model = (1 - alone) * jnp.sum(wK * wK.T) + alone * matmul(beta, matmul(K, beta))
        return matmul(model - 2 * (pairs + mixed) * alone**2, rows.weights)


class PairMoments(_OnGroups):
    """G from the moments of the pooled rows, and α from Cov(t(y), t(y')) = Var_G θ / (1 + α).

    α can always meet its equation or rest on a bound, so it leaves G as `Moments` finds it.
    """

    pooled: Moments
    covariance: Scalar | None = None

    reads_rows = False
    takes = frozenset({"groups", "known"})
    tolerances = Moments.tolerances

    def obstacle(self, kernel: Admixture, rows: Rows) -> str | None:
        if self.pooled.is_supremum:
            return 'Moments needs a smooth norm, not "sup"'
        return self.pooled.obstacle(kernel.kernel, rows)

    def validate(self, kernel: Admixture, rows: Rows, k: int) -> Any:
        return self.pooled.validate(kernel.kernel, rows.flat(), k)

    def framed(self, frame: Frame) -> Self:
        return replaced(self, pooled=self.pooled.framed(frame))

    def calibrated(self, kernel: Admixture, rows: Rows, k: int) -> Self:
        grouping, shape = rows.known[GROUPING], rows.x.shape[1:]
        # However long a group is, it shows one draw of Q. These weights are best where α is 1.
        sizes = grouping.sizes
        weights = rows.weights / (sizes + 1)
        single = replaced(rows, weights=weights).pooled()
        pooled = self.pooled.calibrated(kernel.kernel, single, k)
        assert pooled.view is not None

        def deviations(direction: Array) -> Float[Array, " n"]:
            at = direction.reshape(shape), pooled.view.centre.reshape(shape)  # pyright: ignore
            own = kernel.kernel.unbiased_powers(single, *at, 1)[0]
            return own - matmul(own, single.weights)

        y = jax.vmap(deviations)(jnp.diag(1 / pooled.view.scale))
        products = safe_divide((grouping.total(y) ** 2 - grouping.total(y**2)).sum(0), sizes)
        covariance = matmul(products, weights) / matmul(sizes - 1, weights)
        return replaced(self, pooled=pooled, covariance=covariance)

    @property
    def unit(self) -> Array | float:
        return self.pooled.unit

    def box(self, kernel: Admixture, rows: Rows) -> tuple[Any, Any]:
        lower, upper = self.pooled.box(kernel.kernel, rows)
        return (jnp.append(lower, 0), jnp.append(upper, 1)) if jnp.ndim(lower) else (lower, upper)

    def first_start(self, kernel: Admixture, k: int) -> tuple[Array, Atom] | None:
        if (start := self.pooled.first_start(kernel.kernel, k)) is None:
            return None
        fresh = self._fresh(kernel, assemble(*start, None))
        return start[0], {ATOM: start[1], FRESH: jnp.full(k, jnp.clip(fresh, 0.01, 1))}

    def _fresh(self, kernel: Admixture, G: MixingMeasure) -> Scalar:
        assert self.pooled.view is not None and self.covariance is not None
        means = jax.vmap(lambda atom: kernel.kernel.latent_normal(atom)[0].ravel())(G.atoms)
        means /= self.pooled.view.scale
        variance = matmul(G.weights, (means - matmul(G.weights, means)) ** 2).sum()
        return jnp.clip(1 - safe_divide(self.covariance, variance), -_OVERSHOOT, 1 + _OVERSHOOT)

    def _mismatch(self, kernel: Admixture, measure: MixingMeasure) -> Scalar:
        G, fresh = base_and_fresh(measure)
        return (fresh - self._fresh(kernel, G)) ** 2 / 2

    def block_loss(self, kernel: Admixture, measure: MixingMeasure, rows: Rows) -> Scalar:
        own = self.pooled.block_loss(kernel.kernel, base_and_fresh(measure)[0], rows)
        return own + self._mismatch(kernel, measure)

    def derivatives(
        self, kernel: Admixture, domain: Domain, table: Table, rows: Rows
    ) -> Derivatives:
        assert isinstance(domain, Record)
        own = self.pooled.derivatives(kernel.kernel, domain.fields[0][1], table[:-1], rows)
        own = (jnp.pad(a, (0, table.shape[1])) if a.ndim else a for a in own)
        *rest, hessian = _derivatives(lambda G: self._mismatch(kernel, G), domain, table)
        return Derivatives(*map(jnp.add, own, (*rest, hessian, abs(diagonal(hessian)))))


def on_groups(method: Method) -> Method:
    """The loss for G and α that stands for one of the plain methods."""
    if type(method) is MLE and not method.penalty:
        return MarginalLikelihood()
    if type(method) is MMD:
        return PairMMD(method)
    if type(method) is Moments:
        return PairMoments(method)
    raise TypeError(f"method must be MLE() without a penalty, MMD() or Moments(), not {method!r}.")
