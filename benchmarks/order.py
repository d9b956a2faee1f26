"""Choosing k beside mclust, with the same model on both sides."""

import jax
import numpy as np

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row, clock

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


def compare(sets: np.ndarray, criteria: dict, script: str, summary, target: float):
    count, size, columns = sets.shape
    kernel = mx.kernels.Normal() if columns == 1 else mx.kernels.MultivariateNormal()
    table = np.c_[np.repeat(np.arange(count), size), sets.reshape(-1, columns)]
    script = script.format(max_k=MAX_K, model="V" if columns == 1 else "VVV")
    seconds, objective = run_r(READ + script, x=table)
    for work, criterion in criteria.items():

        def choose(criterion=criterion) -> list:
            return [
                mx.select_order(x, kernel, MAX_K, key=jax.random.key(i), criterion=criterion)
                for i, x in enumerate(sets)
            ]

        ours = clock(choose, 1 if criterion.simulates else 3)
        yield Row(
            work=f"{work}, n = {size}, d = {columns}",
            peer="mclust",
            seconds=ours.warm / count,
            peer_seconds=seconds,
            compile_seconds=ours.compile,
            objective=np.mean([summary(result) for result in ours.result]),
            peer_objective=objective,
            target=target,
        )
    jax.clear_caches()


def rows():
    """The objective is the mean BIC of the choice, or for the bootstrap the mean k."""
    for size, columns in [(300, 1), (1000, 1), (3000, 1), (10_000, 1), (500, 2), (2000, 4)]:
        sets, criteria = draw(size, columns, DATA_SETS), {"BIC, k = 1 to 9": mx.order.BIC()}
        yield from compare(sets, criteria, BY_BIC, lambda chosen: chosen.fit.bic, 2)
    tests = {"Bootstrap": mx.order.Bootstrap(), "Bootstrap, risk=0": mx.order.Bootstrap(risk=0)}
    yield from compare(draw(1000, 1, 2), tests, BY_BOOTSTRAP, lambda chosen: chosen.k, 10)
