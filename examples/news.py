"""Twenty topics of 395 Reuters news stories.

The stories' word counts ship with the `lda` package, by the lda developers.
"""

import jax
import lda.datasets
import numpy as np

import mixot as mx


def find_topics():
    """The fit, and the perplexity of held-out words under it and under one topic."""
    counts = lda.datasets.load_reuters()
    test = np.random.default_rng(0).binomial(counts, 0.1)
    fit = mx.bayes.topics(counts - test, 20, key=jax.random.key(0))
    frequencies = (counts - test).sum(0) + 1
    plain = np.exp(-np.average(np.log(frequencies / frequencies.sum()), weights=test.sum(0)))
    return fit, float(fit.perplexity(test)), plain


if __name__ == "__main__":
    fit, perplexity, plain = find_topics()
    print(f"{fit.base.order} topics. Held-out perplexity {perplexity:.0f}; with one, {plain:.0f}.")
    words = fit.top_words(lda.datasets.load_reuters_vocab())
    for weight, own in zip(fit.base.weights[:15], words, strict=False):
        print(f"{weight:6.3f}", *own)
