"""Groups of independent rows from one atom, as sites of the product kernel."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixot.theory._components import Logs, Ratios, multi_indices

# Besides the components, this many laws that favour one site each give a quarter of the groups.
_FAVOURITES = 32


class Products(NamedTuple):
    """An importance sample of groups.

    Attributes:
        counts: How often each group holds each site, as a sparse matrix.
    """

    counts: Any
    log_weights: Float[np.ndarray, " m"]

    @staticmethod
    def draw(
        masses: Float[np.ndarray, "k n"], sizes: Int[np.ndarray, " s"], count: int
    ) -> "Products":
        """The favourites reach outcomes, such as all successes, that the components seldom give."""
        from scipy import sparse
        from scipy.special import logsumexp

        rng, (k, n) = np.random.default_rng(0), masses.shape
        components, appeal = masses / masses.sum(1, keepdims=True), np.sqrt(masses.sum(0))
        favoured = rng.choice(n, _FAVOURITES, p=appeal / appeal.sum())[:, None] == np.arange(n)
        pull = rng.uniform(0.1, 0.95, (_FAVOURITES, 1))
        laws = np.vstack([components, (1 - pull) * components.mean(0) + pull * favoured])
        numbers = np.repeat(
            [3 * count // (4 * k) + 1, count // (4 * _FAVOURITES) + 1], [k, _FAVOURITES]
        )
        drawn = (
            rng.multinomial(rng.choice(sizes, m), law) for law, m in zip(laws, numbers, strict=True)
        )
        counts: Any = sparse.vstack([sparse.csr_array(own.astype(float)) for own in drawn], "csr")
        proposal: Any = logsumexp(counts @ np.log(laws + 1e-300).T, 1, numbers)
        return Products(counts, -proposal)

    def of(self, logs: Logs, ratios: Ratios, q: int, order: int) -> tuple[Logs, Ratios]:
        """From the sites' expansion to the groups', up to order 2. Derivatives of log f add."""
        first, second = slice(1, 1 + q), slice(1 + q, None)
        a, b = 1 + np.array(multi_indices(q, order)[second], int).reshape(-1, 2).T
        terms = [np.maximum(logs, -1e30)[:, None], ratios[:, first]]
        terms = np.hstack([*terms, ratios[:, second] - ratios[:, a] * ratios[:, b]])
        sums = (self.counts @ terms.reshape(-1, terms.shape[-1]).T).T.reshape(*terms.shape[:2], -1)
        logs = sums[:, 0] + self.log_weights
        sums[:, second] += sums[:, a] * sums[:, b]
        sums[:, 0] = 1
        return logs, sums
