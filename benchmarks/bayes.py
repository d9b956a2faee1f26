"""CPU seconds for an effective draw, beside NumPyro's NUTS on the same truncated models.

The time includes warm-up but not compiling. ArviZ gives each chain's bulk effective size of some
quantities that ignore labels. They are added over chains, which forgives NUTS for chains that stay
in different orders of the sticks, and the least of the quantities counts. The objective is the
posterior mean of -log L for a row, on which the two should agree.
"""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import mixot as mx
from benchmarks.timing import Row

ATOMS, WEIGHTS = np.array([-4.0, 0, 4]), np.array([0.3, 0.3, 0.4])
SLOTS, SCALE, CHAINS, WARMUP, DRAWS = 20, 5.0, 2, 500, 500


def draw(groups: int, rows: int, alpha: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(alpha * WEIGHTS, groups)
    return np.array([rng.choice(ATOMS, rows, p=p) + rng.normal(size=rows) for p in shares])


def model(x):
    """Labels are summed out, and each group's Dirichlet weights are not centred.

    A Gamma(a) draw is a Gamma(a + 1) draw times exp(-E / a), which stays smooth for a small a.
    """
    import numpyro
    from numpyro import distributions as dist

    sticks = numpyro.sample("sticks", dist.Beta(1, 1).expand([SLOTS - 1]))
    logs = jnp.append(jnp.log(sticks), 0) + jnp.append(0, jnp.cumsum(jnp.log1p(-sticks)))
    weights = numpyro.deterministic("weights", jnp.exp(logs))
    atoms = numpyro.sample("atoms", dist.Normal(0, SCALE).expand([SLOTS]))
    if x.ndim == 2:
        shapes = numpyro.sample("alpha", dist.Gamma(1, 0.1)) * weights
        gammas = numpyro.sample("gammas", dist.Gamma(shapes + 1).expand([len(x), SLOTS]))
        waits = numpyro.sample("waits", dist.Exponential().expand([len(x), SLOTS]))
        logs = jax.nn.log_softmax(jnp.log(gammas) - waits / shapes)[:, None]
    total = jax.nn.logsumexp(logs + dist.Normal(atoms, 1).log_prob(x[..., None]), -1).sum()
    numpyro.factor("rows", numpyro.deterministic("log_likelihood", total))


def by_nuts(x: np.ndarray) -> tuple[float, dict]:
    from numpyro.infer import MCMC, NUTS

    def run(key):
        chain = MCMC(NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        chain.run(key, x)
        return {n: a for n, a in chain.get_samples().items() if n not in ("gammas", "waits")}

    keys = jax.random.split(jax.random.key(0), CHAINS)
    compiled = jax.jit(run).lower(keys[0]).compile()
    start = time.process_time()
    chains = jax.block_until_ready([compiled(key) for key in keys])
    return time.process_time() - start, jax.tree.map(lambda *a: np.stack(a), *chains)


def by_mixot(x: np.ndarray) -> tuple[float, dict, float]:
    sampler, seconds = mx.bayes.hdp if x.ndim == 2 else mx.bayes.dp, []
    options = {"atoms": mx.bayes.Normal(0, SCALE), "concentration": 1.0, "truncation": SLOTS}
    for _ in range(2):
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=mx.ConvergenceWarning):
            found = sampler(
                x, mx.kernels.NormalLocation(), key=jax.random.key(0), chains=CHAINS, **options
            )
        seconds.append(time.process_time() - start)
    draws = {"weights": found.measure.weights, "atoms": found.measure.atoms}  # pyright: ignore
    draws |= {n: a for n, a in found.quantities.items() if n in ("log_likelihood", "alpha")}  # pyright: ignore
    return seconds[1], jax.tree.map(np.asarray, draws), seconds[0] - seconds[1]


def effective_sizes(draws: dict) -> dict[str, float]:
    import arviz

    weights, atoms = draws["weights"], draws["atoms"]
    quantities = {
        "mean": (weights * atoms).sum(-1),
        "second moment": (weights * atoms**2).sum(-1),
        "entropy": -(weights * np.log(weights + 1e-30)).sum(-1),
    } | {name: draws[name] for name in ("log_likelihood", "alpha") if name in draws}
    return {n: sum(float(arviz.ess(chain[None])) for chain in a) for n, a in quantities.items()}


def compare(work: str, x: np.ndarray) -> Row:
    (seconds, ours, compiling), (peer_seconds, theirs) = by_mixot(x), by_nuts(x)
    own, peer = (min(effective_sizes(draws).values()) for draws in (ours, theirs))
    return Row(
        work=f"{work}: {own:.0f} and {peer:.0f} effective draws",
        peer="NumPyro's NUTS",
        seconds=seconds / own,
        peer_seconds=peer_seconds / peer,
        compile_seconds=compiling,
        objective=-ours["log_likelihood"].mean() / x.size,
        peer_objective=-theirs["log_likelihood"].mean() / x.size,
        target=10,
    )


def rows() -> list[Row]:
    return [
        compare("DP, 1000 rows", draw(1, 1000, 1e6)[0]),
        compare("HDP, 25 groups of 20", draw(25, 20, 1)),
    ]
