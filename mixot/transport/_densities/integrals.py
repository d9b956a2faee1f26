"""∫ F(p, q), for an F that is homogeneous of degree one and is given the two log densities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._arrays import eps, frozen
from mixot.measure import assemble
from mixot.transport._densities.density import Density, Estimate
from mixot.transport._densities.quadrature import integrate
from mixot.transport._ground import Scalar, take

Integrand = Callable[[Array, Array], Array]

# The work in the plane grows as the cube of the number of components.
PLANE_COMPONENTS = 16
# Panels end at these standard scores of every component.
_LINE_SCORES = np.linspace(-8, 8, 33)
_PLANE_SCORES = np.linspace(-7.5, 7.5, 11)


def has_quadrature(p: Density, q: Density) -> bool:
    if p.columns == 1:
        return all(side.mixture.kernel.has_cdf for side in (p, q))
    few = p.measure.k + q.measure.k <= PLANE_COMPONENTS
    return p.columns == 2 and p.is_normal and q.is_normal and few


def by_quadrature(integrand: Integrand, p: Density, q: Density) -> Scalar:
    def at(x: Float[Array, "n d"]) -> Float[Array, " n"]:
        return integrand(p.log(x), q.log(x))

    components = p.measure.k + q.measure.k
    if p.columns == 1:
        edges = jnp.concatenate([_edges(side) for side in frozen((p, q))])
        discrete = p.mixture.kernel.discrete
        # Two mixtures cross up to twice for each component, and |p − q| has a kink each time.
        splits = 2 * components
        return integrate(
            lambda x: at(x[:, None]), edges, rounds=24, splits=splits, discrete=discrete
        )

    both = frozen((p.normals(), q.normals()))
    mean, covariance = jax.tree.map(lambda *sides: jnp.concatenate(sides), *both)
    slope = covariance[:, 0, 1] / covariance[:, 0, 0]
    residual = covariance[:, 1, 1] - slope * covariance[:, 0, 1]

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def across(first: Scalar) -> Scalar:
        edges = _scores(mean[:, 1] + slope * (first - mean[:, 0]), abs(residual), _PLANE_SCORES)

        def along(second: Array) -> Array:
            return at(jnp.stack([jnp.full_like(second, first), second], 1))

        return integrate(along, edges, rounds=8, splits=components)

    edges = _scores(mean[:, 0], covariance[:, 0, 0], _PLANE_SCORES)
    return integrate(lambda x: jax.lax.map(across, x), edges, rounds=6, splits=components)


def _scores(mean: Float[Array, " k"], variance: Float[Array, " k"], scores: np.ndarray) -> Array:
    return (mean[:, None] + jnp.sqrt(variance)[:, None] * scores.astype(mean.dtype)[None]).ravel()


def _edges(density: Density) -> Float[Array, " edges"]:
    """Quantiles of each component, and a margin for the tails beyond the dtype's last level."""
    if density.is_normal:
        mean, covariance = density.normals()
        return _scores(mean[:, 0], covariance[:, 0, 0], _LINE_SCORES)
    G, kernel = density.measure, density.mixture.kernel
    singles = take(assemble(jnp.ones_like(G.weights), G.atoms, G.domain), np.s_[:, None])
    least = 8 * eps(G.weights)
    levels = jnp.clip(ndtr(_LINE_SCORES.astype(G.weights.dtype)), least**2, 1 - least)
    components = density.with_measure(singles).mixture
    quantiles = components.quantile(levels, density.known_for(len(levels)))
    low, high = quantiles[:, :1], quantiles[:, -1:]
    margins = (high - low + 16 * kernel.discrete) * np.array([[0.1, 0.5, 2]], G.weights.dtype)
    edges = jnp.hstack([low - margins, quantiles, high + margins])
    lowest, highest = kernel.extent(density.known)
    if kernel.discrete:
        return jnp.clip(jnp.floor(edges), lowest, highest + 1).ravel()
    # A density may be infinite at the very end of its support.
    return jnp.where(edges <= lowest, low, jnp.where(edges >= highest, high, edges)).ravel()


def by_sampling(
    integrand: Integrand, p: Density, q: Density, key: PRNGKeyArray, samples: int
) -> Estimate:
    """Half the draws from each side. Against (p + q) / 2, no term has a heavy tail."""
    half = samples // 2
    keys = jax.random.split(key)
    x = jnp.concatenate([p.draw(keys[0], half), q.draw(keys[1], half)])
    log_p, log_q = p.log(x), q.log(x)
    log_proposal = frozen(jnp.logaddexp(log_p, log_q) - np.log(2).item())
    terms = integrand(log_p - log_proposal, log_q - log_proposal).reshape(2, half)
    variance = jnp.nan_to_num(frozen(terms).var(1, ddof=1).mean(), nan=jnp.inf, posinf=jnp.inf)
    return Estimate(terms.mean(), jnp.sqrt(variance / terms.size))
