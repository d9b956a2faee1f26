"""The NPMLE beside mixsqp on a grid of 300 points, and its memory on ten million rows."""

import subprocess
import sys

import numpy as np
from scipy import special, stats

import mixot as mx
from benchmarks.r import run_r
from benchmarks.timing import Row, clock

SIZE = 100_000
MIXSQP = """
x <- scan(x, quiet = TRUE); s <- scan(s, quiet = TRUE)
seconds <- system.time({
  grid <- seq(min(x), max(x), length = 300)
  L <- dnorm(outer(x, grid, "-") / s) / s
  fit <- mixsqp::mixsqp(L, control = list(verbose = FALSE))
})[3]
cat(seconds, -mean(log(L %*% fit$x)))
"""
LARGE = """
import resource, time, mixot as mx
from benchmarks.npmle import draw
x, _ = draw(10**7, 0)
start = time.perf_counter()
fit = mx.npmle(x, mx.kernels.NormalLocation())
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"n = 1e7: {time.perf_counter() - start:.0f} s, {peak:.2f} GiB at most, gap {fit.gap:.1e}")
"""


def draw(size: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Effects that are mostly zero, seen with errors that range over a factor of exp(2 spread)."""
    rng = np.random.default_rng(7)
    errors = np.exp(rng.uniform(-spread, spread, size)) if spread else np.ones(1)
    effects = np.where(rng.random(size) < 0.7, 0, rng.gamma(2, 1.5, size) - 1)
    return effects + errors * rng.normal(size=size), errors


def compare(work: str, spread: float, target: float) -> Row:
    x, errors = draw(SIZE, spread)
    known = {"scale": errors} if spread else None
    ours = clock(lambda: mx.npmle(x, mx.kernels.NormalLocation(), known=known), 3)
    weights, atoms = np.asarray(ours.result.measure.weights), np.asarray(ours.result.measure.atoms)
    logs = stats.norm.logpdf(x, atoms[:, None], errors)
    seconds, objective = run_r(MIXSQP, x=x, s=errors)
    return Row(
        work=f"NPMLE, n = {SIZE}, {work}, gap {ours.result.gap:.1e}",
        peer="mixsqp",
        seconds=ours.warm,
        peer_seconds=seconds,
        compile_seconds=ours.compile,
        objective=-special.logsumexp(logs, 0, b=weights[:, None]).mean(),
        peer_objective=objective,
        target=target,
    )


def rows() -> list[Row]:
    return [compare("equal errors", 0, 50), compare("errors from 0.5 to 2", np.log(2), 5)]


def report() -> None:
    """In a fresh process, whose peak memory includes the imports and the data."""
    subprocess.run([sys.executable, "-c", LARGE], check=True)
