"""Collapsed variational inference for the categorical kernel, to zero order (CVB0).

A word's share in each topic is the collapsed Gibbs probability, with expected counts in place of
counts. The normaliser is then the word's leave-one-out predictive probability, which judges
convergence. Under a Dirichlet process, topics merge or go if that raises the evidence bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, digamma, gammaln
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mixot._arrays import matmul, safe_divide, select
from mixot._platform import on_cpu
from mixot._programs import bounded_jit
from mixot.bayes._concentration import Concentration, Scalar
from mixot.bayes._threefry import fast_key
from mixot.bayes.atoms import Dirichlet, Gamma
from mixot.bayes.priors import DirichletProcess, Hierarchy

View = Callable[[Array], Array]
ByTopic = Float[Array, " k"]

# The sweeps in a round, after which the concentrations are updated.
ROUND = 5
# A block's shares fit in the cache.
_BLOCK = 2**15
# Topics start alike, so they may merge only after this many rounds.
_SETTLING = 6
# The score is flat in α, so α has a tolerance of its own: this many times the score's.
_ALPHA_SLACK = 20
_ALPHA_STEPS = 4
# The rounds in which a fit without some topics must catch up.
_TRIAL_ROUNDS = 8
_FOLDING_SWEEPS = 50


class Corpus(NamedTuple):
    """How often each word occurs in each document, one pair to an entry."""

    documents: Int[Array, "*entries"]
    words: Int[Array, "*entries"]
    counts: Float[Array, "*entries"]

    def in_blocks(self, k: int) -> "Corpus":
        """Each block has some words of every document, and so gains from the last one's work."""
        size = len(self.counts)
        count = -(-size * k // (_BLOCK if on_cpu() else 2**26))
        return jax.tree.map(lambda a: jnp.pad(a, (0, -size % count)).reshape(-1, count).T, self)


class Tallies(NamedTuple):
    """Sums over entries, for each topic."""

    by_document: Float[Array, "documents k"]
    by_word: Float[Array, "words k"]
    total: ByTopic

    def plus(self, block: Corpus, shares: Float[Array, "entries k"]) -> "Tallies":
        added = block.counts[:, None] * shares
        return Tallies(
            self.by_document.at[block.documents].add(added),
            self.by_word.at[block.words].add(added),
            self.total + added.sum(0),
        )


class Moments(NamedTuple):
    """Of the counts, which are sums of independent choices."""

    mean: Tallies
    variance: Tallies
    log_absent: Tallies

    def expect(self, table: str, function: Callable, curvature: Callable) -> Array:
        """E function(n) for a function that is zero at zero, to second order elsewhere."""
        mean, variance, log_absent = (getattr(sums, table) for sums in self)
        present = -jnp.expm1(log_absent)
        given = jnp.maximum(safe_divide(mean, present), 1)
        spread = jnp.maximum(variance - (1 - present) * mean * given, 0)
        return present * function(given) + spread * curvature(given) / 2

    def tables(self, table: str, rate: Array) -> Array:
        return self.expect(table, lambda n: _tables(rate, n), lambda n: -rate / (rate + n) ** 2)

    def log_rising(self, table: str, rate: Array) -> Array:
        rate = jnp.maximum(rate, 1e-30)
        return self.expect(
            table, lambda n: gammaln(rate + n) - gammaln(rate), lambda n: 1 / (rate + n - 0.4)
        )


class State(NamedTuple):
    """`score` is the mean leave-one-out log probability, and `weights` those of G."""

    shares: Float[Array, "blocks entries k"]
    weights: ByTopic
    alpha: Scalar
    concentration: Scalar
    smoothing: Scalar
    leftover: Scalar
    score: Scalar
    rounds: Int[Array, ""]
    settled: Bool[Array, ""]


class _Problem(NamedTuple):
    corpus: Corpus
    sizes: Float[Array, " documents"]
    levels: int
    prior: Hierarchy

    def tally(self, shares: Array, view: View = lambda a: a) -> tuple[Moments, ByTopic]:
        """The moments of the counts and each topic's entropy, with shares seen through `view`."""

        def add(carry: tuple[Moments, ByTopic], entries: tuple[Corpus, Array]) -> tuple:
            block, own = entries[0], view(entries[1])
            below = jnp.clip(own, 1e-30, 1 - 1e-6)
            terms = own, own * (1 - below), jnp.log1p(-below) * (own > 0)
            sums = (sums.plus(block, term) for sums, term in zip(carry[0], terms, strict=True))
            return (Moments(*sums), carry[1] - matmul(block.counts, own * jnp.log(below))), None

        k = shares.shape[-1]
        shapes = (len(self.sizes), k), (self.levels, k), (k,)
        zeros = Tallies(*(jnp.zeros(shape, shares.dtype) for shape in shapes))
        start = Moments(zeros, zeros, zeros), zeros.total
        return jax.lax.scan(add, start, (self.corpus, shares))[0]

    def odds(self, state: State, sums: Tallies, block: Corpus, own: Array) -> Array:
        """Of each topic, from the counts without one occurrence of the entry."""
        own = own * jnp.minimum(block.counts, 1)[:, None]
        counts = sums.by_document[block.documents], sums.by_word[block.words], sums.total
        document, word, total = (jnp.maximum(count - own, 0) for count in counts)
        document += state.alpha * state.weights
        return document * (word + state.smoothing) / (total + self.levels * state.smoothing)


@bounded_jit
def infer(
    key: PRNGKeyArray,
    corpus: Corpus,
    documents: int,
    levels: int,
    prior: Hierarchy,
    k: int,
    max_rounds: Int[Array, ""],
    tolerance: Scalar,
) -> tuple[State, Tallies]:
    sizes = jax.ops.segment_sum(corpus.counts, corpus.documents, documents)
    problem = _Problem(corpus.in_blocks(k), sizes, levels, prior)

    first = _start(fast_key(key), problem, k)
    if isinstance(prior.base, DirichletProcess):
        state = _search(problem, first, max_rounds, tolerance)
    else:
        state = _descend(problem, first, max_rounds, tolerance)
    return state._replace(shares=state.shares[:0]), problem.tally(state.shares)[0].mean


def _descend(problem: _Problem, state: State, last_round: Array, tolerance: Scalar) -> State:
    def advance(carry: tuple[State, Tallies]) -> tuple[State, Tallies]:
        state = carry[0]
        swept = jax.lax.fori_loop(0, ROUND, lambda _, a: _sweep(problem, *a), carry)
        moved, settled = swept[0], abs(swept[0].score - state.score) < ROUND * tolerance
        if isinstance(problem.prior.base, DirichletProcess):
            due = (state.rounds >= _SETTLING) & (settled | (state.rounds % 3 == 0))
            moved = jax.lax.cond(due, lambda: _merge(problem, *swept), lambda: swept[0])
            settled &= jnp.all((moved.weights > 0) == (state.weights > 0))
            settled &= state.rounds >= 2 * _TRIAL_ROUNDS
        # Afresh, since the sweeps' running sums gather rounding errors.
        moments, _ = problem.tally(moved.shares)
        moved = _update_concentrations(problem, moved, moments)
        if isinstance(problem.prior.base, DirichletProcess):
            # Learned among spare topics, they would grow until all topics looked alike.
            room = jnp.where(state.rounds < 2 * _TRIAL_ROUNDS, 1, jnp.inf)
            moved = moved._replace(
                alpha=jnp.minimum(moved.alpha, room * state.alpha),
                smoothing=jnp.minimum(moved.smoothing, room * state.smoothing),
            )
        steady = abs(jnp.log(moved.alpha / state.alpha)) < _ALPHA_SLACK * ROUND * tolerance
        settled &= steady | (jnp.sum(moved.weights > 0) == 1)
        return moved._replace(rounds=state.rounds + 1, settled=settled), moments.mean

    def unfinished(carry: tuple[State, Tallies]) -> Array:
        return ~carry[0].settled & (carry[0].rounds < last_round) & ~jnp.isnan(carry[0].score)

    start = state._replace(settled=jnp.array(False)), problem.tally(state.shares)[0].mean
    return jax.lax.while_loop(unfinished, advance, start)[0]


def _search(problem: _Problem, first: State, max_rounds: Array, tolerance: Scalar) -> State:
    """Try without the lightest topics, half of them at first and fewer after each failure.

    Spare topics that fit noise are not alike, so no merge removes them. The first and the last
    descent drop none, and share the trials' compiled program.
    """

    def trial(carry: tuple[State, Scalar, Array, Array]) -> tuple[State, Scalar, Array, Array]:
        best, height, count, _ = carry
        is_first = height == -jnp.inf
        rank = jnp.argsort(jnp.argsort(-best.weights))
        kept = rank < jnp.sum(best.weights > 0) - count
        weights, shares = best.weights * kept, (best.shares + 1e-6 * best.weights) * kept
        start = best._replace(
            weights=weights / weights.sum(), shares=shares / shares.sum(-1, keepdims=True)
        )
        is_last = ~is_first & (count == 0)
        patience = jnp.where(is_last, max_rounds, _TRIAL_ROUNDS * (1 + is_first))
        found = _descend(problem, start, jnp.minimum(best.rounds + patience, max_rounds), tolerance)
        own = _bound(problem, found).sum()
        own += jnp.sum(betaln(found.alpha, problem.sizes), where=problem.sizes > 0)
        better = (count == 0) | (own > height - count)
        best = select(better, found, best)._replace(rounds=found.rounds)
        half = jnp.sum(best.weights > 0, dtype=jnp.int32) // 2
        count = jnp.minimum(jnp.where(is_first, half, jnp.where(better, count, count // 2)), half)
        done = is_last | (best.rounds >= max_rounds) | ~jnp.isfinite(own)
        best = best._replace(settled=best.settled & is_last)
        return best, jnp.where(better, own, height), count, done

    start = first, first.score, jnp.int32(0), jnp.array(False)
    return jax.lax.while_loop(lambda carry: ~carry[3], trial, start)[0]


def _start(key: PRNGKeyArray, problem: _Problem, k: int) -> State:
    dtype, prior = problem.sizes.dtype, problem.prior
    leanings = jax.nn.softmax(2 * jax.random.normal(key, (len(problem.sizes), k), dtype))
    atoms, top = prior.base.atoms, prior.base.concentration
    values = [
        1 + 0.1 * min(k, 20) if isinstance(prior.alpha, Gamma) else prior.alpha,
        top.typical() if isinstance(top, Gamma) else top,
        atoms.concentration if isinstance(atoms, Dirichlet) else 0.1,
        0,
        -jnp.inf,
    ]
    scalars = (jnp.asarray(value, dtype) for value in values)
    shares = leanings[problem.corpus.documents]
    return State(shares, jnp.full(k, 1 / k, dtype), *scalars, jnp.int32(0), jnp.array(False))  # pyright: ignore


def _sweep(problem: _Problem, state: State, sums: Tallies) -> tuple[State, Tallies]:
    def fetch(number: Array | int, shares: Array, sums: Tallies) -> tuple[Corpus, Array, Array]:
        block, old = jax.tree.map(lambda a: a[number], (problem.corpus, shares))
        return block, old, problem.odds(state, sums, block, old)

    def visit(number: Array, carry: tuple) -> tuple:
        shares, sums, score, (block, old, odds) = carry
        total = odds.sum(1)
        new = odds / total[:, None]
        rest = jnp.maximum(problem.sizes[block.documents] - 1, 0) + state.alpha
        score += jnp.sum(block.counts * jnp.log(total / rest))
        shares, sums = shares.at[number].set(new), sums.plus(block, new - old)
        # Reading only after writing lets XLA update in place, where it would copy every table.
        return shares, sums, score, fetch(number + 1, shares, sums)

    start = state.shares, sums, jnp.zeros_like(state.score), fetch(0, state.shares, sums)
    shares, sums, score, _ = jax.lax.fori_loop(0, len(state.shares), visit, start)
    return state._replace(shares=shares, score=score / problem.sizes.sum()), sums


def _update_concentrations(problem: _Problem, state: State, moments: Moments) -> State:
    """EM steps, with the expected numbers of tables of Teh, Kurihara and Welling."""
    prior, live = problem.prior, state.weights > 0

    def refit(alpha: Scalar, _: None) -> tuple[Scalar, ByTopic]:
        dishes = moments.tables("by_document", alpha * state.weights).sum(0)
        return _refitted(prior.alpha, alpha, dishes.sum(), problem.sizes), dishes

    alpha, dishes = jax.lax.scan(refit, state.alpha, length=_ALPHA_STEPS)
    dishes = jnp.maximum(dishes[-1], 0)
    total, top = dishes.sum(), state.concentration
    smoothing = state.smoothing
    if prior.base.atoms is None:
        seen = moments.tables("by_word", smoothing).sum()
        mass = _refitted(Gamma(1, 1e-3), problem.levels * smoothing, seen, moments.mean.total)
        smoothing = mass / problem.levels
    if isinstance(prior.base, DirichletProcess):
        top = _refitted(prior.base.concentration, top, live.sum(dtype=total.dtype), total[None])
        dishes, leftover = jnp.where(live, dishes + 1e-6, 0), top / (top + total)
    else:
        seen = (jnp.minimum(dishes, 1) * _tables(top, jnp.maximum(dishes, 1))).sum()
        top = _refitted(prior.base.concentration, top, seen, total[None], len(dishes))
        dishes, leftover = dishes + top, state.leftover
    return state._replace(
        weights=dishes / dishes.sum(),
        alpha=alpha,
        concentration=top,
        smoothing=smoothing,
        leftover=leftover,
    )


def _tables(rate: Array, customers: Array) -> Array:
    """Their expected number in a Chinese restaurant with a customer or more."""
    return 1 + rate * (digamma(rate + customers) - digamma(rate + 1))


def _refitted(
    prior: Concentration, value: Scalar, tables: Scalar, customers: Array, copies: int = 1
) -> Scalar:
    """Towards the mode, in its logarithm, of a rate of which each restaurant has `copies`."""
    if not isinstance(prior, Gamma):
        return value
    expected = jnp.minimum(customers, 1) * _tables(copies * value, jnp.maximum(customers, 1))
    return (value * (prior.shape + tables) / (value * prior.rate + expected.sum())).astype(
        value.dtype
    )


def _bound(problem: _Problem, state: State, view: View = lambda a: a) -> ByTopic:
    """Each topic's terms in the lower bound on the evidence."""
    moments, entropy = problem.tally(state.shares, view)
    documents = moments.log_rising("by_document", state.alpha * view(state.weights)).sum(0)
    words = moments.log_rising("by_word", state.smoothing).sum(0)
    totals = moments.log_rising("total", problem.levels * state.smoothing)
    return entropy + documents + words - totals


def _merge(problem: _Problem, state: State, sums: Tallies) -> State:
    """Pair off the most alike topics, and merge each pair that raises the bound on the evidence."""
    slot, live = jnp.arange(len(state.weights)), state.weights > 0
    roots = jnp.sqrt(safe_divide(jnp.maximum(sums.by_word, 0), jnp.maximum(sums.total, 0)))
    likeness = jnp.where(live & live[:, None] & (slot != slot[:, None]), matmul(roots.T, roots), -1)

    def pair(_: Array, partners: Array) -> Array:
        single = partners == slot
        among = jnp.where(single & single[:, None], likeness, -1)
        a, b = jnp.unravel_index(among.argmax(), among.shape)
        return jnp.where(among[a, b] >= 0, partners.at[a].set(b).at[b].set(a), partners)

    def pooled(values: Array) -> Array:
        return values + values[..., partners]

    partners = jax.lax.fori_loop(0, len(slot) // 2, pair, slot)
    # One compiled pass gives the bound for the topics as they are, and for each with its partner.
    apart, together = jax.lax.map(
        lambda added: _bound(problem, state, lambda a: a + added * a[..., partners]),
        jnp.arange(2, dtype=roots.dtype),
    )
    # A topic must be worth a nat, here as in `_search`.
    gains = together - pooled(apart) + 1
    merges = (partners != slot) & (gains[jnp.minimum(slot, partners)] > 0)

    def merged(values: Array) -> Array:
        return jnp.where(merges, pooled(values) * (slot < partners), values)

    return state._replace(shares=merged(state.shares), weights=merged(state.weights))


@bounded_jit
def fold_in(
    corpus: Corpus, documents: int, rates: ByTopic, topics: Float[Array, "k words"]
) -> Float[Array, "documents k"]:
    """The mean weights of new documents, with the topics held and the prior Dirichlet(rates)."""
    likelihoods, counts = topics.T[corpus.words], corpus.counts[:, None]

    def tally(shares: Array) -> Array:
        return jax.ops.segment_sum(counts * shares, corpus.documents, documents)

    def sweep(_: Array, shares: Array) -> Array:
        others = tally(shares)[corpus.documents] - jnp.minimum(counts, 1) * shares
        odds = (jnp.maximum(others, 0) + rates) * likelihoods
        # Half steps, or the two words of a short document could swap topics for ever.
        return (shares + odds / odds.sum(1, keepdims=True)) / 2

    totals = rates + tally(jax.lax.fori_loop(0, _FOLDING_SWEEPS, sweep, 0 * likelihoods))
    return totals / totals.sum(1, keepdims=True)
