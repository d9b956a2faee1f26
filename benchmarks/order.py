"""Choosing k beside mclust, with the same model on both sides."""

import time

import jax
import numpy as np

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row

MAX_K, DATA_SETS = 9, 10
READ = """
suppressMessages(library(mclust))
table <- as.matrix(read.csv(x, header = FALSE))
sets <- lapply(split(seq_len(nrow(table)), table[, 1]), function(rows) table[rows, -1])
invisible(mclustBIC(sets[[1]][seq_len(100)], 1:2, verbose = FALSE))
"""
BY_BIC = """
seconds <- system.time(
  fits <- lapply(sets, function(set) Mclust(set, 1:{max_k}, "{model}", verbose = FALSE))
)[3]
cat(seconds / length(sets), -mean(sapply(fits, function(fit) fit$bic)))
"""
BY_BOOTSTRAP = """
seconds <- system.time(tests <- lapply(sets, function(set)
  mclustBootstrapLRT(set, "{model}", nboot = 999, verbose = FALSE)
))[3]
cat(seconds / length(sets), mean(sapply(tests, function(test) length(test$p.value))))
"""


def draw(size: int, columns: int, count: int) -> np.ndarray:
    """Data sets of four normals with their own weights and shapes."""
    rng, sets = np.random.default_rng([size, columns]), []
    for _ in range(count):
        labels = rng.choice(4, size, p=rng.dirichlet(np.full(4, 10.0)))
        means = 5.0 * np.arange(4)[:, None] * np.eye(columns)[0] + rng.normal(size=(4, columns))
        factors = np.eye(columns) + 0.25 * rng.normal(size=(4, columns, columns))
        noise = np.einsum("nij,nj->ni", factors[labels], rng.normal(size=(size, columns)))
        sets.append(means[labels] + noise)
    return np.array(sets)


def compare(work: str, sets: np.ndarray, criterion, script: str, summary, target: float) -> Row:
    count, size, columns = sets.shape
    kernel = mx.kernels.Normal() if columns == 1 else mx.kernels.MultivariateNormal()

    def run() -> tuple[float, list]:
        start = time.perf_counter()
        results = [
            mx.select_order(x, kernel, MAX_K, key=jax.random.key(i), criterion=criterion)
            for i, x in enumerate(sets)
        ]
        return time.perf_counter() - start, results

    (first, _), (warm, results) = run(), run()
    table = np.c_[np.repeat(np.arange(count), size), sets.reshape(-1, columns)]
    script = script.format(max_k=MAX_K, model="V" if columns == 1 else "VVV")
    seconds, objective = run_r(READ + script, x=table)
    return Row(
        work=f"{work}, n = {size}, d = {columns}",
        peer="mclust",
        seconds=warm / count,
        peer_seconds=seconds,
        compile_seconds=first - warm,
        objective=np.mean([summary(result) for result in results]),
        peer_objective=objective,
        target=target,
    )


def rows():
    """The objective is the mean BIC of the choice, or for the bootstrap the mean k."""
    for size, columns in [(300, 1), (1000, 1), (10_000, 1), (500, 2), (2000, 4)]:
        sets = draw(size, columns, DATA_SETS)
        yield compare("BIC, k = 1 to 9", sets, mx.order.BIC(), BY_BIC, lambda s: s.fit.bic, 2)
    for size, columns in [(1000, 1), (500, 2)]:
        sets, criterion = draw(size, columns, 2), mx.order.Bootstrap()
        yield compare("Bootstrap tests", sets, criterion, BY_BOOTSTRAP, lambda s: s.k, 10)
