"""Exact posteriors of a few rows, by summing over every partition. Nothing here uses mixot."""

import functools
import itertools
from collections import defaultdict

import numpy as np
from scipy import special, stats

LEVELS = (np.arange(4000) + 0.5) / 4000


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [(items[0],), *rest]
        for j, block in enumerate(rest):
            yield [*rest[:j], (items[0], *block), *rest[j + 1 :]]


def values_of(concentration):
    """Equally likely values of a number, or of a (shape, rate) prior."""
    if np.ndim(concentration) == 0:
        return np.array([concentration], float)
    return stats.gamma(concentration[0], scale=1 / concentration[1]).ppf(LEVELS)


def restaurant(value, sizes):
    """The probability of a partition with these sizes under a Dirichlet process."""
    return value ** len(sizes) * special.gamma(sizes).prod() / special.poch(value, sum(sizes))


def finite(orders):
    """The same under symmetric Dirichlet weights, with {k: its probability}."""

    def probability(value, sizes):
        within = special.poch(value[:, None], sizes).prod(1)
        return within * sum(
            p * special.perm(k, len(sizes)) / special.poch(k * value, sum(sizes))
            for k, p in orders.items()
        )

    return probability


def by_averaging(densities):
    """A cluster's marginal density, from each row's densities under equally likely atoms.

    Their shape is (rows, shared values, atoms): the clusters of a partition share the second axis.
    """
    densities = densities.reshape(len(densities), -1, densities.shape[-1])
    return functools.cache(lambda block: densities[list(block)].prod(0).mean(-1))


def posterior(marginal, labels, law, concentration, alpha=None, tied=False):
    """The evidence, the law of the number of clusters, and the mean concentrations.

    Args:
        labels: Each row's group, which matters if there is an `alpha` or groups are `tied`.
    """
    groups = [tuple(np.flatnonzero(np.equal(labels, g))) for g in np.unique(labels)]
    gammas, alphas = values_of(concentration), values_of(1 if alpha is None else alpha)
    law = functools.cache(functools.partial(law, gammas))
    seatings = [[[(i,) for i in range(len(labels))]]]
    if alpha is not None:
        seatings = itertools.product(*(list(partitions(group)) for group in groups))
    elif tied:
        seatings = [[groups]]
    clusters, moments = defaultdict(float), np.zeros(2)
    for seating in seatings:
        tables, below = sum(seating, []), np.ones_like(alphas)  # noqa: RUF017
        for own in seating if alpha is not None else ():
            below = below * restaurant(alphas, tuple(map(len, own)))
        for dishes in partitions(tables):
            above = law(tuple(sorted(map(len, dishes))))
            density = np.prod([marginal(tuple(sorted(sum(d, ())))) for d in dishes], 0).mean()
            clusters[len(dishes)] += density * above.mean() * below.mean()
            moments += density * np.array(
                [(above * gammas).mean() * below.mean(), above.mean() * (below * alphas).mean()]
            )
    evidence = sum(clusters.values())
    shares = np.array([clusters[t] for t in range(1, len(labels) + 1)]) / evidence
    return evidence, shares, *(moments / evidence)
