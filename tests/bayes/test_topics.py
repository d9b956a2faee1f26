import functools

import jax
import numpy as np
import pytest
from scipy import sparse

import mixot as mx
from mixot import bayes, kernels

KEY = jax.random.key(0)
DISJOINT = np.kron(np.eye(2), np.arange(1, 11) / 55)


def corpus(topics=DISJOINT, documents=100, words=40, alpha=1.0, seed=0):
    """Two halves of each document, and the documents' weights."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(len(topics), alpha / len(topics)), documents)
    return (
        rng.multinomial(words, weights @ topics),
        rng.multinomial(words, weights @ topics),
        weights,
    )


@functools.cache
def fitted(**options):
    return bayes.topics(corpus()[0], key=KEY, **options)


def exact_means(counts):
    """With disjoint topics, every word's topic is known."""
    topics = counts.sum(0) * (DISJOINT > 0)
    return topics / topics.sum(1, keepdims=True), counts @ (DISJOINT > 0).T


def by_first_word(atoms):
    return np.argsort(-np.asarray(atoms)[:2, :10].sum(1))


@pytest.mark.parametrize("truncation", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_two_disjoint_topics_at_any_truncation(truncation):
    found, (topics, counts) = fitted(truncation=truncation), exact_means(corpus()[0])
    assert found.converged and found.base.order == 2 and 0 < found.leftover < 0.005
    order = by_first_word(found.base.atoms)
    np.testing.assert_allclose(found.base.atoms[order], topics, atol=0.01)
    np.testing.assert_allclose(found.base.weights[order], 0.5, atol=0.08)
    means = (counts + found.alpha * found.base.weights[order]) / (40 + found.alpha)
    # The topics are not known to be disjoint, so a stray word or two may change sides.
    np.testing.assert_allclose(found.group_weights[:, order], means, atol=2 / 40)
    assert 0.7 < found.alpha < 1.4


def test_perplexity_new_documents_and_top_words():
    found, (train, test, _) = fitted(truncation=20), corpus()
    chances = np.float64(found.group_weights) @ np.float64(found.base.atoms)
    exact = np.exp(-np.average(np.log(chances), weights=test))
    assert found.perplexity(sparse.csr_array(test)) == pytest.approx(exact, rel=1e-4)
    np.testing.assert_allclose(found.weights_of(train), found.group_weights, atol=0.01)
    firsts = {words[0] for words in found.top_words(list("abcdefghijklmnopqrst"))}
    assert len(firsts & set("hij")) == len(firsts & set("rst")) == 1


def test_sparse_matrices_are_the_same_corpus_and_a_short_fit_warns():
    found = bayes.topics(sparse.csc_array(corpus()[0]), key=KEY, truncation=20)
    np.testing.assert_array_equal(found.base.atoms, fitted(truncation=20).base.atoms)
    with pytest.warns(mx.ConvergenceWarning, match="max_steps"):
        assert not bayes.topics(corpus()[0], key=KEY, truncation=20, max_steps=5).converged


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"documents": [[1, -2]]}, ValueError, "Document 0 has -2"),
        ({"documents": mx.Groups([0, 1.5], [0, 0])}, ValueError, "must be a code"),
        ({"k": 2, "truncation": 5}, ValueError, "takes no truncation"),
        ({"k": 10**8}, ValueError, "over the limit"),
        ({"atoms": bayes.Normal(0, 1)}, TypeError, "Dirichlet"),
        ({"tolerance": -1}, ValueError, "tolerance"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        bayes.topics(**{"documents": [[1, 2]], "key": KEY} | options)


@pytest.mark.slow
@pytest.mark.parametrize("truncation", [20, 150])
def test_the_sampler_finds_two_disjoint_topics_at_any_truncation(truncation):
    counts = corpus()[0]
    found = bayes.hdp(
        mx.Groups.from_counts(counts),
        kernels.Categorical(),
        key=KEY,
        truncation=truncation,
        chains=2,
        draws=400,
    )
    masses = found.masses(DISJOINT)
    assert found.leftover.max() < 1e-4 and np.median((found.base.weights > 0.1).sum(-1)) == 2
    weights = fitted(truncation=20).base.weights[by_first_word(fitted(truncation=20).base.atoms)]
    np.testing.assert_allclose(masses.mean((0, 1)), weights, atol=0.02)
    assert abs(found.alpha.mean() - fitted(truncation=20).alpha) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("k", [8, None])
def test_overlapping_topics_are_recovered(k, dtype):
    topics = np.random.default_rng(1).dirichlet(np.full(300, 0.1), 8)
    train, test, weights = corpus(topics, 500, 80, 2)
    found = bayes.topics(train, k, key=KEY)
    assert found.alpha.dtype == dtype and found.base.order == 8
    assert mx.wasserstein(found.base, mx.MixingMeasure(np.full(8, 1 / 8), topics)) < 0.03
    assert found.perplexity(test) < 1.06 * np.exp(
        -np.average(np.log(weights @ topics), weights=test)
    )
    # The approximation spreads each word over topics, which raises both.
    assert 1.8 < found.alpha < 2.8 and 0.09 < found.smoothing < 0.16


@pytest.mark.slow
def test_corpora_under_vmap_and_one_bad_one():
    counts = np.stack([corpus()[0], -corpus()[0]])
    found = jax.vmap(lambda own: bayes.topics(own, 2, key=KEY))(counts)
    assert list(found.status) == [0, mx.Status.INVALID_DATA] and np.isnan(found.base.atoms[1]).all()
    atoms = found.base.atoms[0]
    np.testing.assert_allclose(atoms[by_first_word(atoms)], exact_means(counts[0])[0], atol=0.01)
