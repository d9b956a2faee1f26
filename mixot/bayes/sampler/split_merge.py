"""Reversible jumps that split one cluster in two, or merge two.

The labels of the two clusters are summed out of the acceptance ratio, and drawn only after a
split. So two atoms that nearly coincide merge in one step, where Gibbs sweeps would have to wait
for one of them to lose all its members by chance.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import betaln, logsumexp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixot._arrays import principal, select
from mixot.bayes._cells import Cells
from mixot.bayes._concentration import Scalar
from mixot.bayes._gaussian import Gaussian
from mixot.bayes._random import accepts, choose, index_below, log_gamma
from mixot.bayes.atoms import ConjugatePrior
from mixot.bayes.atoms._base import Conditional, States
from mixot.bayes.priors import MeasurePrior
from mixot.bayes.sampler.labels import Labels, Members
from mixot.bayes.sampler.model import Model, flatten, places, put, take

_LAUNCH_ROUNDS = 5


class Franchise(NamedTuple):
    """For jumps on the rows of a hierarchy, with its tables summed out and G's weights held.

    Each group then shares its weight between the children in its own way.
    """

    logs: Float[Array, " slots"]
    alpha: Scalar
    groups: Labels
    group_count: int

    def logits(self, key: PRNGKeyArray, slots: Array, pair: "_Pair", logit: Scalar) -> Array:
        """Of each row's share for the first child: from the prior, or in a merge the posterior."""
        held = (pair.members.labels[:, None] == slots) * (pair.inside * ~pair.splitting)[:, None]
        counts = jax.ops.segment_sum(held, self.groups, self.group_count)
        rates = self.alpha * jnp.exp(self._children(slots, pair, logit))
        return -jnp.diff(log_gamma(key, rates + counts))[self.groups, 0]

    def after(self, slots: Array, pair: "_Pair", logit: Scalar) -> Float[Array, " slots"]:
        children = self._children(slots, pair, logit)
        return self.logs.at[slots].set(jnp.where(pair.splitting, children, logsumexp(children)))

    def _children(self, slots: Array, pair: "_Pair", logit: Scalar) -> Float[Array, "2"]:
        divided = self.logs[slots[0]] + log_sigmoid(jnp.stack([logit, -logit]))
        return jnp.where(pair.splitting, divided, self.logs[slots])


class _Pair(NamedTuple):
    """The clusters in question.

    Attributes:
        inside: One for each of their members, and zero for the others.
        states: For a split, the first is the parent. For a merge they are the two children.
        logit: For a merge, that of the first child's share of their weight.
        by_count: Whether the members' numbers tell that share, as rows in a hierarchy do not.
    """

    splitting: Bool[Array, ""]
    members: Members
    inside: Float[Array, " n"]
    states: States
    logit: Scalar
    by_count: bool


class _Proposal(NamedTuple):
    """The parent and its children, with the log density of the split over that of the merge."""

    family: States
    logit: Scalar
    log_density: Scalar


def split_or_merge(
    key: PRNGKeyArray,
    model: Model,
    prior: MeasurePrior,
    concentration: Scalar,
    members: Members,
    states: States,
    franchise: Franchise | None = None,
) -> tuple[Labels, States, Float[Array, " slots"] | None]:
    """The new labels and states, and the franchise's new log weights."""
    kind, first, second, share, proposing, dealing, decision = jax.random.split(key, 7)
    where = places(model.law, states) / model.ruler
    counts = members.counts(len(where), where.dtype)
    occupied, splitting = counts > 0, jax.random.bernoulli(kind)
    a = choose(first, jnp.log(occupied))
    others = occupied.at[a].set(False)
    b = jnp.where(splitting, occupied.argmin(), choose(second, _nearness(where, a, others)))
    b = b.astype(jnp.int32)
    possible = jnp.where(splitting, ~occupied[b], others[b])
    slots = jnp.stack([a, b])
    inside = members.live & ((members.labels == a) | (members.labels == b))
    pseudocount = prior.pseudocount(concentration)
    if franchise is None:
        logit = -jnp.diff(log_gamma(share, counts[slots] + pseudocount))[0]
    else:
        logit = franchise.logs[a] - franchise.logs[b]

    held = inside.astype(where.dtype), take(states, slots)
    pair = _Pair(splitting, members, *held, logit, by_count=franchise is None)
    # Random directions find the splits of small atoms. Larger ones need to be shown the way.
    is_small = model.law.flat and where.shape[1] <= 2
    propose = _by_moments if is_small or model.conjugacy is None else _by_launch
    family, logit, log_proposal = propose(proposing, model, pair)

    logs = model.log_densities(family)
    own = logit[None] if franchise is None else franchise.logits(share, slots, pair, logit)
    gains = members.pool(logs[1:] - logs[0]) + log_sigmoid(jnp.stack([own, -own]))
    log_priors, merged = model.law.log_density(family), occupied.sum(dtype=where.dtype) - ~splitting
    split_places = where.at[slots].set(places(model.law, family)[1:] / model.ruler)
    log_ratio = (
        jnp.sum(jnp.logaddexp(*gains), where=inside)
        + (log_priors[1] + log_priors[2] - log_priors[0])
        + prior.log_split(concentration, counts, merged, counts[slots].sum())
        + pseudocount * (log_sigmoid(logit) + log_sigmoid(-logit))
        + _nearness(split_places, a, others.at[b].set(True))[b]
        - jnp.log1p(1 / merged)
        - log_proposal
    )

    leaves = splitting & (
        jax.random.logistic(dealing, inside.shape, where.dtype) < gains[1] - gains[0]
    )
    possible &= ~splitting | (jnp.any(inside & leaves) & jnp.any(inside & ~leaves))
    possible &= jnp.isfinite(log_priors.sum())
    taken = possible & accepts(decision, jnp.where(splitting, log_ratio, -log_ratio))
    labels = jnp.where(taken & inside, jnp.where(leaves, b, a), members.labels)
    moved = take(family, jnp.stack([splitting.astype(jnp.int32), 2]))
    states = put(states, slots, select(taken, moved, pair.states))
    if franchise is None:
        return labels, states, None
    return labels, states, jnp.where(taken, franchise.after(slots, pair, logit), franchise.logs)


def _nearness(where: Float[Array, "k p"], a: Array, others: Array) -> Float[Array, " k"]:
    """The log probability of each partner for a merge with atom `a`."""
    squares = jnp.clip(jnp.sum((where - where[a]) ** 2, 1), 1e-20, 1e20)
    return jax.nn.log_softmax(jnp.where(others, -jnp.log(squares), -jnp.inf))


def _by_moments(key: PRNGKeyArray, model: Model, pair: _Pair) -> _Proposal:
    """Children a random gap apart, which keep the parent's moments. The Jacobian is one."""
    law, (current, unflatten) = model.law, flatten(pair.states)
    free, angles = np.flatnonzero(~law.marked("shared")), law.marked("period")
    ruler, dtype = model.ruler[free], current.dtype
    sharing, scaling, jitter = jax.random.split(key, 3)
    logit = jnp.where(pair.splitting, 2 * jax.random.logistic(sharing, (), dtype), pair.logit)
    share, rest = sigmoid(logit), sigmoid(-logit)

    def offset(gap: Array) -> Array:
        """From the first child to the parent."""
        between = jax.vmap(law.between)(unflatten(gap[None]))
        return rest * gap + share * rest * flatten(between)[0][0]

    def wrapped(gap: Array) -> Array:
        return jnp.where(angles, principal(gap, 2 * math.pi), gap) if angles.any() else gap

    gap = wrapped(current[1] - current[0])
    parent = jnp.where(pair.splitting, current[0], current[0] + offset(gap))

    def logs(step: Array) -> Float[Array, " n"]:
        return model.log_densities(unflatten(parent.at[free].add(step * ruler)[None]))[0]

    scores = jax.jacfwd(logs)(jnp.zeros_like(ruler)).T
    scores, identity = (
        jnp.where(pair.inside, pair.members.pool(scores), 0),
        np.eye(len(free), dtype=dtype),
    )
    information = (scores[:, None] * scores).sum(2) * (1 + 1e-4 * identity) + identity
    unit = Gaussian.centred(information[None] / pair.inside.sum())
    # The data cannot tell children within about `unseen` from their parent. Real splits are wider.
    unseen = (pair.inside.sum() * (share * rest) ** 2 + 0.02) ** -0.25
    scales = jnp.stack([0.6 * unseen, unseen, 1.6 * unseen, 1.5, 5]).astype(dtype)
    scale = scales[index_below(scaling, len(scales))]
    drawn = scale * unit.draw(jitter)[0] * ruler
    gap = jnp.where(pair.splitting, jnp.zeros_like(gap).at[free].set(drawn), gap)
    children = parent - offset(gap) + jnp.stack([jnp.zeros_like(gap), gap])
    family = jnp.concatenate([parent[None], jnp.where(pair.splitting, children, current)])

    by_scale = unit.log_density(gap[free] / ruler / scales[:, None]) - len(free) * jnp.log(scales)
    log_density = logsumexp(by_scale) - jnp.log(ruler).sum()
    log_density += log_sigmoid(logit / 2) + log_sigmoid(-logit / 2) - math.log(2 * len(scales))
    # A gap of over half a turn would merge the other way round.
    reversible = jnp.all(~angles | (abs(gap) <= math.pi))
    return _Proposal(unflatten(family), logit, jnp.where(reversible, log_density, jnp.nan))


def _by_launch(key: PRNGKeyArray, model: Model, pair: _Pair) -> _Proposal:
    """Children from their posteriors under a division of the members that ignores their labels.

    Half the time it comes from EM, started at two random members, which finds real splits.
    Otherwise each child gets a fraction of every member, which covers children that overlap.
    """
    law, members, inside = model.law, pair.members, pair.inside
    assert isinstance(law, ConjugatePrior)
    kind, anchoring, tempering, sharing, drawing = jax.random.split(key, 5)
    dtype, size = inside.dtype, inside.sum()

    def posteriors(sets: Float[Array, "m n"]) -> Conditional:
        weights = members.by_row(sets) * model.rows.weights
        statistics = jax.vmap(lambda own: take(model.statistics(Cells.single(own)), 0))(weights)
        return law.given(statistics, take(pair.states, jnp.zeros(len(sets), int)))

    def improve(_: Array, sets: Array) -> Array:
        logs = members.pool(model.log_densities(posteriors(sets).typical()))
        return inside * jax.nn.softmax(logs + jnp.log1p(sets.sum(1, keepdims=True)), 0)

    lots = jax.random.uniform(anchoring, inside.shape, dtype) + inside
    first = lots.argmax()
    anchors = jnp.stack([first, lots.at[first].set(0).argmax()])
    launched = jax.random.bernoulli(kind)
    sets = (jnp.arange(len(inside)) == anchors[:, None]) * inside
    sets = jax.lax.fori_loop(0, launched * _LAUNCH_ROUNDS, improve, sets)
    fraction = size ** jax.random.uniform(tempering, (), dtype, -0.6, 0) / 2
    sets = jnp.where(launched, sets, fraction * inside)

    laws, shapes = (
        posteriors(jnp.concatenate([inside[None], sets])),
        1 + launched * sets.sum(1) * pair.by_count,
    )
    logit = jnp.where(pair.splitting, -jnp.diff(log_gamma(sharing, shapes))[0], pair.logit)
    pool = jax.tree.map(lambda *a: jnp.concatenate(a), laws.draw(drawing), pair.states)
    family = take(pool, jnp.where(pair.splitting, np.array([3, 1, 2]), np.array([0, 3, 4])))
    logs = laws.log_density(family)
    log_share = shapes[0] * log_sigmoid(logit) + shapes[1] * log_sigmoid(-logit) - betaln(*shapes)
    return _Proposal(family, logit, logs[1] + logs[2] - logs[0] + log_share)
