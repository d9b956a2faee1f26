"""Topic models of large corpora."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mixot._arguments import check_key
from mixot._arrays import cast, frozen, is_concrete
from mixot._fit import read_limits
from mixot._intake import Valid, padded_length, read_rows
from mixot._programs import bounded_jit
from mixot.bayes._variational import ROUND, Corpus, State, Tallies, fold_in, infer
from mixot.bayes.atoms import Dirichlet
from mixot.bayes.priors import DirichletProcess, FiniteDirichlet, Hierarchy
from mixot.groups import Groups
from mixot.kernels import Categorical
from mixot.measure import MixingMeasure, assemble
from mixot.methods import MLE
from mixot.status import ConvergenceWarning, Status

# A default truncation gives way to the next if over this share of its topics stay.
_TRUNCATIONS, _CROWDED = (32, 128, 512), 0.75
# The entries of the corpus times the topics.
MAX_SHARES = 2**30


class Topics(eqx.Module):
    """Approximate posterior means, with the heaviest topic first.

    Attributes:
        base: G. Its atoms are the topics' probabilities of each word.
        group_weights: Each document's weights on them.
        smoothing: The concentration of each word in the topics' Dirichlet prior.
        leftover: The mass that a Dirichlet process keeps for topics not yet seen.
        score: The mean log probability of a word given all the others, as the fit estimates it.
    """

    base: MixingMeasure
    group_weights: Float[Array, "documents k"]
    alpha: Float[Array, ""]
    concentration: Float[Array, ""]
    smoothing: Float[Array, ""]
    leftover: Float[Array, ""]
    score: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED

    def top_words(self, vocabulary: Any = None, count: int = 8) -> list[list[Any]]:
        """The likeliest words of each topic, or without a vocabulary their numbers."""
        topics = np.asarray(self.base.atoms)[np.asarray(self.base.weights) > 0]
        words = np.arange(topics.shape[1]) if vocabulary is None else np.asarray(vocabulary)
        if words.shape != topics.shape[1:]:
            raise ValueError(f"vocabulary has shape {words.shape}, for {topics.shape[1]} words.")
        return words[np.argsort(-topics)[:, :count]].tolist()

    def weights_of(self, documents: Any) -> Float[Array, "documents k"]:
        """The weights of documents that the fit never saw."""
        corpus, count, _, valid = _read_corpus(documents, self.base.atoms.shape[-1])
        if (shares := len(corpus.counts) * self.base.k) > MAX_SHARES:
            raise ValueError(
                f"These documents make {shares} pairs of a count and a topic, over the limit of "
                f"{MAX_SHARES}. Pass fewer at a time: each one's weights depend on no other."
            )
        corpus = cast(corpus, self.alpha.dtype)
        weights = fold_in(corpus, count, self.alpha * self.base.weights, self.base.atoms)
        return jnp.where(valid, weights, jnp.nan)

    def perplexity(self, documents: Any, weights: ArrayLike | None = None) -> Float[Array, ""]:
        """Of further words from the fitted documents, or from documents with these weights."""
        corpus, count, _, valid = _read_corpus(documents, self.base.atoms.shape[-1])
        weights = self.group_weights if weights is None else jnp.asarray(weights)
        if weights.shape != (count, self.base.k):
            raise ValueError(
                f"There are {count} documents, but weights of shape {weights.shape}. For new "
                "documents, give weights=topics.weights_of(other words of theirs)."
            )
        return jnp.where(valid, _perplexity(corpus, weights, self.base.atoms), jnp.nan)


def topics(
    documents: Any,
    k: int | None = None,
    *,
    key: PRNGKeyArray,
    levels: int | None = None,
    alpha: Any = None,
    concentration: Any = None,
    atoms: Dirichlet | None = None,
    truncation: int | None = None,
    max_steps: int = 3000,
    tolerance: float = 2e-5,
) -> Topics:
    """LDA with k topics, or without k the HDP topic model, by collapsed variational inference.

    The models are those of `admixture` and `hdp` with the categorical kernel. It works under `jit`
    and `vmap`, and has no derivatives.

    Args:
        documents: A document-term matrix, dense or sparse, or `Groups` of words coded 0, 1, 2, ...
        levels: The size of the vocabulary. By default the matrix's, or the largest code's.
        alpha: The concentration of a document's weights about G: a number or a `Gamma` prior.
        concentration: That of G's own prior.
        atoms: `Dirichlet(number)`, the prior of a topic. By default the number is learned.
        truncation: Without k, the most topics. By default 32, or outside a transform as many more
            as are needed, up to 512.
        max_steps: The most sweeps over the corpus, which go in rounds of five.
        tolerance: The change of `score` in a sweep under which the fit has converged.
    """
    check_key(key)
    if atoms is not None and (not isinstance(atoms, Dirichlet) or atoms.concentration.ndim):
        raise TypeError("atoms must be bayes.Dirichlet(number), with one number for all words.")
    if k is None:
        top = DirichletProcess(concentration, atoms)
    else:
        top = FiniteDirichlet(k, 1.0 if concentration is None else concentration, atoms)
    prior, fixed = Hierarchy(top, alpha), top.slots(truncation)
    corpus, count, levels, readable = _read_corpus(documents, levels)
    limits, sound = read_limits(tolerance, max_steps, corpus.counts.dtype, MLE(), None)
    sound &= prior.validate()
    prior, corpus, least = frozen(cast((prior, corpus, limits.tolerance), corpus.counts.dtype))
    rounds = jnp.ceil(jnp.minimum(limits.max_steps, 2**30) / ROUND).astype(jnp.int32)

    tried = _TRUNCATIONS if fixed is None else (fixed,)
    if len(corpus.counts) * tried[0] > MAX_SHARES:
        raise ValueError(
            f"{len(corpus.counts)} pairs of a document and a word, times {tried[0]} topics, is "
            f"over the limit of {MAX_SHARES}. Fit a sample of the documents, and use weights_of."
        )
    crowded = False
    for slots in (slots for slots in tried if len(corpus.counts) * slots <= MAX_SHARES):
        found = infer(key, corpus, count, levels, prior, slots, rounds, least)
        result = _result(*found, readable, sound)
        crowded = k is None and is_concrete(result) and result.base.order > _CROWDED * slots
        if not crowded:
            break
    if is_concrete(result) and not result.converged:  # pyright: ignore
        warnings.warn(f"The fit {Status.MAX_STEPS.message}.", ConvergenceWarning, stacklevel=2)
    elif crowded:
        message = "Nearly every slot holds a topic, so the truncation shapes the fit. Raise it."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result  # pyright: ignore


def _read_corpus(documents: Any, levels: int | None) -> tuple[Corpus, int, int, Valid]:
    groups = documents
    if not isinstance(documents, Groups):
        groups = Groups.from_counts(documents)
        levels = np.shape(documents)[1] if levels is None else levels
    kernel = Categorical(levels)
    rows, valid = read_rows(groups.x, kernel, groups.repeats)
    if rows.columns != 1:
        raise ValueError(f"A word is one code, but the rows have {rows.columns} columns.")
    levels = kernel.sized_for_rows(rows.x, {}).domain(()).size
    corpus = Corpus(groups.labels.astype(np.int32), rows.x.astype(np.int32), rows.weights)
    if is_concrete(corpus):
        padding = (0, padded_length(rows.size) - rows.size)
        corpus = jax.tree.map(lambda a: np.pad(a, padding), corpus)
    return corpus, groups.count, levels, valid & groups.valid


@bounded_jit
def _result(state: State, sums: Tallies, readable: Valid, sound: Valid) -> Topics:
    order, levels = jnp.argsort(-state.weights), len(sums.by_word)
    topics = sums.by_word.T[order] + state.smoothing
    weights = (sums.by_document + state.alpha * state.weights)[:, order]
    topics, weights = (a / a.sum(1, keepdims=True) for a in (topics, weights))
    status = jnp.where(state.settled, Status.CONVERGED, Status.MAX_STEPS)
    status = jnp.where(
        readable, jnp.where(sound, status, Status.INVALID_SETTINGS), Status.INVALID_DATA
    )
    base = assemble(state.weights[order], topics, Categorical(levels).domain(()))
    found = Topics(base, weights, *state[2:7], ROUND * state.rounds, status.astype(jnp.int32))  # pyright: ignore
    spoilt = jnp.where(readable & sound, 0, jnp.nan)
    return jax.tree.map(lambda a: a + spoilt if eqx.is_inexact_array(a) else a, found)


@bounded_jit
def _perplexity(corpus: Corpus, weights: Array, topics: Array) -> Float[Array, ""]:
    def of_block(block: Corpus) -> Array:
        chances = (weights[block.documents] * topics.T[block.words]).sum(1)
        return jnp.sum(block.counts * jnp.log(chances))

    logs = jax.lax.map(of_block, corpus.in_blocks(len(topics)))
    return jnp.exp(-logs.sum() / corpus.counts.sum())
