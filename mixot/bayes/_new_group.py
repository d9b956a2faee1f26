"""A group that the chain never saw, given one draw of G and α."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray

from mixot._programs import bounded_jit
from mixot.bayes._random import choose, log_dirichlet
from mixot.bayes._threefry import fast_key
from mixot.bayes.atoms import AtomPrior
from mixot.bayes.sampler.model import log_densities
from mixot.data import Rows
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure

_SWEEPS = 10
_PARTICLES = 4
# The draws that are worked on at once hold about this many numbers.
_BLOCK = 2**18


@bounded_jit
def impute(
    key: PRNGKeyArray, kernel: Kernel, law: AtomPrior, base: MixingMeasure, alpha: Array, rows: Rows
) -> tuple[Float[Array, "draws k"], Float[Array, " draws"]]:
    """For each draw, the group's weights and the log of an unbiased estimate of its density.

    Rows are dealt to the atoms one by one from the Pólya urn, which gives the density. The best of
    a few such deals, by importance, starts Gibbs sweeps for the weights.
    """

    def for_draw(draw: tuple[PRNGKeyArray, MixingMeasure, Array]) -> tuple[Array, Array]:
        key, base, alpha = draw
        dealing, choosing, sweeping, last = jax.random.split(key, 4)
        logs = log_densities(kernel, law, law.to_states(base.atoms), rows).T

        def deal(urn: Array, row: tuple) -> tuple[Array, Array]:
            key, own, weight = row
            joint = jnp.log(urn / urn.sum(1, keepdims=True)) + own
            drawn = jax.nn.one_hot(choose(key, joint), base.k, dtype=urn.dtype)
            return urn + weight * drawn, jnp.where(weight > 0, logsumexp(joint, 1), 0)

        def gibbs(urn: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            first, second = jax.random.split(key)
            labels = choose(second, log_dirichlet(first, urn) + logs)
            return (alpha * base.weights).at[labels].add(rows.weights), None

        urns = jnp.tile(alpha * base.weights, (_PARTICLES, 1))
        keys = jax.random.split(dealing, rows.size)
        urns, terms = jax.lax.scan(deal, urns, (keys, logs, rows.weights))
        urn = urns[choose(choosing, terms.sum(0))]
        urn, _ = jax.lax.scan(gibbs, urn, jax.random.split(sweeping, _SWEEPS))
        return jnp.exp(log_dirichlet(last, urn)), logsumexp(terms.sum(0), b=1 / _PARTICLES)

    keys = jax.random.split(fast_key(key), len(alpha))
    together = max(1, min(len(alpha), _BLOCK // (rows.size * base.k)))
    return jax.lax.map(for_draw, (keys, base, alpha), batch_size=together)
