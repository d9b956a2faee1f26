"""The posterior of each row's own parameter, with an estimated measure as the prior."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, ArrayLike, Float, PyTree

from mixot import _lapack
from mixot._arrays import as_numbers, cast, eps, is_concrete, matmul, principal, replaced
from mixot._known import read_known
from mixot.data import Intervals
from mixot.domains import Angle, Domain, Real
from mixot.kernels import MultivariateNormal, Normal
from mixot.mixture import Mixture
from mixot.result import Fit
from mixot.status import require
from mixot.transport._pairs import domain_of

Shares = Float[Array, " k"]
Summary = Callable[..., Array]


class Posteriors(eqx.Module):
    """One posterior for each row. Every summary has the atoms' structure, after the rows' axes.

    Each entry of a parameter is summarised by itself, from its marginal posterior. An angle has
    its circular mean, and its variance in the turn about that.

    Attributes:
        shares: The probability of each atom, given each row.
        centres: The atoms, or each row's mean under each of them.
        deviations: Each row's standard deviation under each atom, if there is any.
    """

    shares: Float[Array, "*rows k"]
    centres: PyTree[Array]
    deviations: Array | None
    domain: Domain = eqx.field(static=True, repr=False)

    @property
    def mean(self) -> PyTree[Array]:
        return _summarise(_mean, self)

    @property
    def variance(self) -> PyTree[Array]:
        return _summarise(_variance, self)

    def cdf(self, value: ArrayLike) -> PyTree[Array]:
        """P(θ ≤ value | x)."""
        return _summarise(_at_most, self, _one_number(value, "value"))

    def quantile(self, p: ArrayLike) -> PyTree[Array]:
        """The least value whose cdf is at least p. The axes of p come first."""
        levels = as_numbers(p, "p")
        require((levels >= 0) & (levels <= 1), "p must be between 0 and 1.")
        at_each = jax.lax.map(lambda level: _summarise(_quantile, self, level), levels.ravel())
        return jax.tree.map(lambda a: a.reshape(levels.shape + a.shape[1:]), at_each)

    def false_sign_rate(self, null: ArrayLike = 0.0) -> PyTree[Array]:
        """The local false sign rate: the lesser of P(θ ≤ null | x) and P(θ ≥ null | x)."""
        return _summarise(_false_sign_rate, self, _one_number(null, "null"))


def empirical_bayes(
    prior: Fit | Mixture,
    x: ArrayLike,
    *,
    known: Any = None,
    of: Literal["atom", "signal"] = "atom",
) -> Posteriors:
    """The posteriors of the rows of x, which need not be those that were fitted.

    Args:
        prior: Any fit, or a mixture.
        known: Known values by row, as in the fit.
        of: `"atom"` is the parameter θ that produced a row. `"signal"` is the row without its known
            error, for `Normal` and `MultivariateNormal`, whose atoms are themselves laws of it.
    """
    mixture = prior.mixture if isinstance(prior, Fit) else prior
    if not isinstance(mixture, Mixture):
        raise TypeError(f"prior must be a Fit or a Mixture, not {type(prior).__name__}.")
    if mixture.measure.batch_shape:
        raise ValueError("empirical_bayes takes one fit. For a batch, use jax.vmap or fit[i].")
    if of not in ("atom", "signal"):
        raise ValueError(f'of must be "atom" or "signal", not {of!r}.')
    if mixture.background is not None:
        # A background has no parameter, so the posterior is given that a row is not from it.
        mixture = replaced(mixture, background=None, background_weight=None)
    shares = mixture.responsibilities(x, known=known)
    if is_concrete(shares):
        _require_possible(mixture, x, known)
    if of == "atom":
        return Posteriors(shares, mixture.measure.atoms, None, domain_of(mixture.measure))
    if not isinstance(mixture.kernel, Normal | MultivariateNormal) or "scale" not in (known or {}):
        raise ValueError(
            'of="signal" needs Normal or MultivariateNormal with known={"scale": errors}. With a '
            "location kernel the atom is the signal."
        )
    leading, shape = shares.shape[:-1], mixture.row_shape
    errors = read_known(known, mixture.kernel, leading, shape)["scale"]
    cells = (a.reshape(-1, int(np.prod(shape))) for a in (as_numbers(x, "x"), errors))
    laws = _signals(mixture, *cells)
    means, deviations = (a.reshape(*shares.shape, *shape) for a in laws)
    return Posteriors(shares, means, deviations, Real(shape))


def _require_possible(mixture: Mixture, x: Any, known: Any) -> None:
    possible = np.isfinite(mixture.log_prob(x, known=known)).ravel()
    if (
        not (isinstance(x, Intervals) or mixture.kernel.takes_groups)
        and np.prod(mixture.row_shape) == 1
    ):
        possible &= ~np.isnan(as_numbers(x, "x")).ravel()
    if not possible.all():
        raise ValueError(
            f"Row {np.argmin(possible)} of x is missing, or impossible under the prior, so it has "
            "no posterior."
        )


def _one_number(value: Any, name: str) -> Any:
    value = as_numbers(value, name)
    if value.ndim:
        raise ValueError(f"{name} must be one number, not of shape {value.shape}.")
    return value


@eqx.filter_jit
def _signals(
    mixture: Mixture, x: Float[Array, "n d"], errors: Float[Array, "n d"]
) -> tuple[Float[Array, "n k d"], Float[Array, "n k d"]]:
    """The conditional mean and standard deviation of each noiseless cell, under each atom."""
    mixture, x, errors = cast((mixture, x, errors), mixture.measure.weights.dtype)
    identity = jnp.eye(x.shape[1], dtype=x.dtype)

    def given(row: Array, error: Array, atom: Any) -> tuple[Array, Array]:
        mean, prior = mixture.kernel.mean_and_variance(atom, {})
        mean, prior = mean.ravel(), prior if prior.ndim == 2 else prior * identity
        seen = (row == row) & (error < jnp.inf)
        noise = jnp.where(seen, error, 0) ** 2
        total = jnp.where(seen & seen[:, None], prior + noise * identity, identity)
        gain = _lapack.solve(total, prior * seen[:, None]).T
        # Joseph's form, which stays positive where the error is far smaller than the prior.
        rest = identity - gain
        variance = (matmul(rest, prior) * rest).sum(1) + matmul(gain**2, noise)
        return mean + matmul(gain, jnp.where(seen, row - mean, 0)), jnp.sqrt(variance)

    over_atoms = jax.vmap(given, (None, None, 0))
    return jax.lax.map(
        lambda row: over_atoms(row[0], row[1], mixture.measure.atoms), (x, errors), batch_size=4096
    )


@eqx.filter_jit
def _summarise(summary: Summary, posteriors: Posteriors, *arguments: Array) -> PyTree[Array]:
    """`summary(shares, centres, deviations, *arguments)` for each row and each entry."""
    *leading, k = posteriors.shares.shape
    shares = posteriors.shares.reshape(-1, k)
    arguments = cast(arguments, shares.dtype)

    def of_part(part: Real, centres: Array) -> Array:
        function = _OF_ANGLES.get(summary, summary) if part.period else summary

        def of_entries(shares: Shares, centres: Array, deviations: Array | None) -> Array:
            columns = jax.tree.map(lambda a: a.reshape(k, -1), (centres, deviations))
            values = jax.vmap(lambda *own: function(shares, *own, *arguments), 1)(*columns)
            return values.reshape(centres.shape[1:])

        batch = max(2**20 // (centres.size if posteriors.deviations is None else k), 1)
        if posteriors.deviations is None:
            values = jax.lax.map(
                lambda own: of_entries(own, centres, None), shares, batch_size=batch
            )
        else:
            own = (
                a.reshape(-1, *a.shape[len(leading) :]) for a in (centres, posteriors.deviations)
            )
            values = jax.lax.map(lambda row: of_entries(*row), (shares, *own), batch_size=batch)
        return values.reshape(*leading, *values.shape[1:])

    return posteriors.domain.map(of_part, posteriors.centres)


def _mean(shares: Shares, centres: Array, deviations: Array | None) -> Array:
    # About the likeliest atom, so that a common offset costs no digits.
    origin = centres[jnp.argmax(shares)]
    return origin + jnp.sum(shares * (centres - origin))


def _variance(shares: Shares, centres: Array, deviations: Array | None) -> Array:
    within = 0 if deviations is None else deviations**2
    return jnp.sum(shares * ((centres - _mean(shares, centres, deviations)) ** 2 + within))


def _circular_mean(shares: Shares, centres: Array, deviations: None) -> Array:
    return Angle().average(shares, centres)


def _circular_variance(shares: Shares, centres: Array, deviations: None) -> Array:
    offsets = principal(centres - _circular_mean(shares, centres, deviations), Angle.period)
    return jnp.sum(shares * offsets**2)


_OF_ANGLES: dict[Summary, Summary] = {_mean: _circular_mean, _variance: _circular_variance}


def _at_most(shares: Shares, centres: Array, deviations: Array | None, value: Array) -> Array:
    below = centres <= value
    if deviations is not None:
        spread = jnp.where(deviations > 0, deviations, 1)
        below = jnp.where(deviations > 0, ndtr((value - centres) / spread), below)
    return jnp.minimum(jnp.sum(shares * below), 1)


def _false_sign_rate(
    shares: Shares, centres: Array, deviations: Array | None, null: Array
) -> Array:
    below = _at_most(shares, centres, deviations, null)
    return jnp.minimum(below, _at_most(shares, -centres, deviations, -null))


def _quantile(shares: Shares, centres: Array, deviations: Array | None, p: Array) -> Array:
    poison = jnp.where((p >= 0) & (p <= 1), 0 * shares.sum(), jnp.nan)
    if deviations is None:
        order = jnp.argsort(centres)
        cumulative = jnp.cumsum(shares[order])
        reached = (cumulative >= p * cumulative[-1] * (1 - 4 * eps(p))) & (shares[order] > 0)
        return centres[order][jnp.argmax(reached)] + poison

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        upper_tail = _at_most(shares, -centres, deviations, -middle)
        above = jnp.where(
            p <= 0.5, _at_most(shares, centres, deviations, middle) >= p, upper_tail <= 1 - p
        )
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    # The mixture's quantile lies among those of its components.
    own = centres + jnp.where(deviations > 0, deviations * ndtri(p), 0)
    ends = own.min(where=shares > 0, initial=jnp.inf), own.max(where=shares > 0, initial=-jnp.inf)
    return jax.lax.fori_loop(0, jnp.finfo(p.dtype).bits, halve, ends)[1] + poison
