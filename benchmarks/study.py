"""Whole studies, each in a process of its own and timed from the interpreter's start.

This file is also the program of those processes, so each imports only what it uses.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

SIZES, REPLICATES = [1000, 3162, 10_000, 31_623, 100_000], 1000
WEIGHTS, MEANS, VARIANCES = np.array([[0.3, 0.4, 0.3], [-2.5, 0.0, 3.0], [0.64, 1.0, 1.69]])


def experiment(key, n, binned=False):
    """W_1, and the log-likelihood above the truth's, which depends little on the draw."""
    import jax

    import mixot as mx

    kernel = mx.kernels.Normal()
    truth = mx.Mixture(kernel, mx.MixingMeasure(WEIGHTS, {"mean": MEANS, "variance": VARIANCES}))
    draw, start = jax.random.split(key)
    if binned:
        x, counts = mx.sample_binned(truth, draw, n, np.linspace(-7, 9, 63))
    else:
        x, counts = truth.sample(draw, n), None
    fit = mx.fit(x, kernel, 3, key=start, weights=counts)
    gain = fit.log_likelihood - (truth.log_prob(x) * (1 if counts is None else counts)).sum()
    error = mx.wasserstein(fit.measure, truth.measure)
    return {"error": error, "gain": gain, "converged": fit.converged}


def by_mixot(binned=False):
    import jax

    import mixot as mx

    options = {"sizes": SIZES, "replicates": REPLICATES, "key": jax.random.key(0)}
    return _means(mx.study(lambda key, n: experiment(key, n, binned), **options).to_frame())


def by_bins():
    return by_mixot(binned=True)


def one_by_peers(n, replicate):
    import ot
    from sklearn.mixture import GaussianMixture

    rng, scales = np.random.default_rng([n, replicate]), np.sqrt(VARIANCES)
    labels = rng.choice(3, n, p=WEIGHTS)
    x = rng.normal(MEANS[labels], scales[labels])
    fit = GaussianMixture(3, random_state=replicate).fit(x[:, None])
    atoms = np.c_[fit.means_.ravel(), fit.covariances_.ravel()]
    error = ot.emd2(fit.weights_, WEIGHTS, ot.dist(atoms, np.c_[MEANS, VARIANCES], "euclidean"))

    def total(weights, means, scales):
        z = (x - means[:, None]) / scales[:, None]
        return np.log(weights / scales @ np.exp(-(z**2) / 2)).sum()

    gain = total(fit.weights_, atoms[:, 0], np.sqrt(atoms[:, 1])) - total(WEIGHTS, MEANS, scales)
    return {"n": n, "error": error, "gain": gain, "converged": fit.converged_}


def by_peers():
    import pandas as pd
    from joblib import Parallel, delayed

    jobs = (delayed(one_by_peers)(n, i) for n in SIZES for i in range(REPLICATES))
    return _means(pd.DataFrame(Parallel(-1)(jobs)))


def _means(frame):
    return frame.groupby("n")[["error", "gain", "converged"]].mean().to_dict("list")


def throughput(cores):
    """Fits a second at n = 1000, after compilation."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    import jax

    import mixot as mx

    seconds = []
    for count in (1, *[2000 * int(cores)] * 3):
        began = time.perf_counter()
        mx.study(experiment, sizes=[1000], replicates=count, key=jax.random.key(0))
        seconds.append((time.perf_counter() - began) / count)
    return 1 / np.median(seconds[1:])


def million():
    """The peak megabytes of a million small fits, to a checkpoint and a frame."""
    import jax

    import mixot as mx

    kernel, truth = mx.kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])

    def small(key, n):
        draw, start = jax.random.split(key)
        fit = mx.fit(mx.Mixture(kernel, truth).sample(draw, n), kernel, 2, key=start, starts=1)
        return {"error": mx.wasserstein(fit.measure, truth), "converged": fit.converged}

    with tempfile.TemporaryDirectory() as directory:
        options = {"replicates": 10**6, "key": jax.random.key(0), "checkpoint": directory}
        found = mx.study(small, sizes=[50], **options)
    rows = len(found.to_frame())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, rows, found.failed


def in_process(*arguments, **settings):
    """The result of one of the functions above, and the seconds of its whole process."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.study", *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | settings)
    return json.loads(output), time.perf_counter() - began


def report_whole():
    with tempfile.TemporaryDirectory() as cache:
        cached = {"JAX_COMPILATION_CACHE_DIR": cache}
        runs = {
            "scikit-learn, POT and joblib": in_process("by_peers"),
            "mixot": in_process("by_mixot", **cached),
            "mixot again, from JAX's persistent cache": in_process("by_mixot", **cached),
            "mixot on binned counts": in_process("by_bins"),
        }
    print(f"n = {SIZES}, with {REPLICATES} replicates each.\n")
    print("| Study | Time | Ratio | Mean W_1 | Log-likelihood less the truth's | Converged |")
    print("|---" * 6 + "|")
    peer = next(iter(runs.values()))[1]
    for name, (means, seconds) in runs.items():
        errors, gains = (", ".join(f"{v:.3g}" for v in means[n]) for n in ("error", "gain"))
        cells = name, f"{seconds:.1f} s", f"{peer / seconds:.1f}", errors, gains
        print("|", " | ".join(cells), f"| {np.mean(means['converged']):.2%} |", flush=True)


def report_scale():
    one, two = (in_process("throughput", cores, JAX_PLATFORMS="cpu")[0] for cores in (1, 2))
    print(f"\nFits a second: {one:.0f} on one core and {two:.0f} on two, {two / one:.2f}×.")
    (peak, rows, failed), seconds = in_process("million")
    print(
        f"{rows} small fits, of which {failed} failed: {seconds:.0f} s, and {peak:.0f} MB at most."
    )


def report():
    report_whole()
    report_scale()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
