"""The time to reach tomotopy's held-out perplexity, on one core and in float32.

A tenth of each document's words are held out, and one function scores both libraries' topics and
weights on them. The goal is within 1% of tomotopy's best over 1000 sweeps. Each library's time is
the CPU time that it needs to get there first, or the median over several seeds.
"""

import statistics
import time
import warnings

import jax
import numpy as np
from scipy import sparse

import mixot as mx
from benchmarks.timing import Row

SWEEPS, EVERY, SLACK = 1000, 10, 1.01
SMOOTHING = 0.01


def reuters() -> np.ndarray:
    import lda.datasets

    return lda.datasets.load_reuters()


def simulated(documents: int = 4000, words: int = 5000, topics: int = 40) -> np.ndarray:
    rng = np.random.default_rng(0)
    common = 1 / np.arange(10, 10 + words)
    atoms = rng.dirichlet(200 * common / common.sum(), topics)
    return rng.multinomial(150, rng.dirichlet(np.full(topics, 0.08), documents) @ atoms)


def held_out(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Only words that occur in training are kept, since tomotopy knows no others."""
    test = np.random.default_rng(0).binomial(counts, 0.1)
    seen = (counts - test).any(0)
    return (counts - test)[:, seen], test[:, seen]


def perplexity(test: np.ndarray, weights, topics) -> float:
    documents, words = np.nonzero(test)
    weights, topics = np.asarray(weights, float), np.asarray(topics, float)
    chances = (weights[documents] * topics.T[words]).sum(1)
    return float(np.exp(-np.average(np.log(chances), weights=test[documents, words])))


def tomotopy_path(train: np.ndarray, test: np.ndarray, k: int | None, seed: int) -> np.ndarray:
    """Seconds and perplexity along one run, with the library's default priors and tuning."""
    import tomotopy

    model = tomotopy.LDAModel(k=k, seed=seed) if k else tomotopy.HDPModel(initial_k=32, seed=seed)
    for row in train:
        model.add_doc([str(word) for word in np.flatnonzero(row).repeat(row[row > 0])])
    model.train(0, workers=1)
    order, seconds, path = np.argsort(np.array(list(model.used_vocabs), int)), 0.0, []
    for sweeps in range(EVERY, SWEEPS + 1, EVERY):
        start = time.process_time()
        model.train(EVERY, workers=1)
        seconds += time.process_time() - start
        if sweeps <= 200 or sweeps % 50 == 0:
            live = [j for j in range(model.k) if k or model.is_live_topic(j)]
            topics = np.array([model.get_topic_word_dist(j) for j in live])[:, order]
            weights = np.array([document.get_topic_dist() for document in model.docs])[:, live]
            if not k:
                # Its HDP leaves the prior out of a document's weights, which would be unfair.
                counts = np.array(model.get_count_by_topics())[live]
                weights = weights * train.sum(1)[:, None] + model.alpha * counts / counts.sum()
            path.append((seconds, perplexity(test, weights / weights.sum(1)[:, None], topics)))
    return np.array(path)


def time_to_reach(goal: float, train, test: np.ndarray, k: int | None, seed: int) -> tuple:
    """Seconds, the perplexity reached, and what compiling added to the first call."""
    options = {"key": jax.random.key(seed), "atoms": mx.bayes.Dirichlet(SMOOTHING)}
    options |= {"k": k} if k else {"truncation": 32}

    def run(steps: int) -> tuple[float, float]:
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=mx.ConvergenceWarning):
            fit = jax.block_until_ready(mx.bayes.topics(train, max_steps=steps, **options))
        return time.process_time() - start, perplexity(test, fit.group_weights, fit.base.atoms)

    compiling = max(run(5)[0] - run(5)[0], 0)
    for steps in (5, 10, 15, 20, 30, 40, 60, 80, 120, 200, 400, 1000):
        seconds, reached = run(steps)
        if reached <= goal:
            return seconds, reached, compiling
    return np.inf, reached, compiling  # pyright: ignore


def compare(name: str, counts: np.ndarray, k: int | None, seeds: int = 1) -> Row:
    train, test = held_out(counts)
    paths = [tomotopy_path(train, test, k, seed) for seed in range(1, 1 + seeds)]
    goal = SLACK * statistics.median(path[:, 1].min() for path in paths)
    peer = statistics.median(path[path[:, 1] <= goal, 0].min(initial=np.inf) for path in paths)
    with jax.enable_x64(False):
        runs = [time_to_reach(goal, sparse.csr_array(train), test, k, s) for s in range(seeds)]
    return Row(
        work=f"{f'LDA of {k} topics' if k else 'HDP'}, {name}, {train.sum()} words",
        peer="tomotopy",
        seconds=statistics.median(run[0] for run in runs),
        peer_seconds=peer,
        compile_seconds=runs[0][2],
        objective=statistics.median(run[1] for run in runs),
        peer_objective=goal,
        target=0.5,
    )


def rows() -> list[Row]:
    news = reuters()
    return [
        compare("Reuters", news, 20, seeds=3),
        compare("Reuters", news, None),
        compare("simulated", simulated(), 40),
    ]
