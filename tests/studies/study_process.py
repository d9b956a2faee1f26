"""A study in a process of its own: `study_process.py ROLE DIRECTORY [ARGUMENT ...]`."""

import resource
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mixot as mx
from mixot.batching import runner

OPTIONS = {"sizes": [20, 50], "replicates": 101, "factors": {"shift": [0.0, 3.0]}}


def waiting(key, n, shift):
    """A loop whose length depends on the draw, as a fit's does."""
    x = shift + jax.random.normal(key, (n,))
    steps, _ = jax.lax.while_loop(
        lambda state: state[1] > 0.01, lambda s: (s[0] + 1, 0.9 * s[1]), (0, abs(x[0]))
    )
    return {"mean_x": x.mean(), "steps": steps, "positive": x[1] > 0}


def slow(key, n):
    def stir(i, total):
        return total + jnp.sin(total + jax.random.normal(key, (n,)))

    return {"value": jax.lax.fori_loop(0, 100, stir, jnp.zeros(n)).mean()}


def fitted(key, n):
    kernel, truth = mx.kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
    draw, start = jax.random.split(key)
    fit = mx.fit(mx.Mixture(kernel, truth).sample(draw, n), kernel, 2, key=start)
    return {"error": mx.wasserstein(fit.measure, truth), "converged": fit.converged}


def values(experiment=waiting, **options):
    found = mx.study(experiment, **{"key": jax.random.key(0)} | OPTIONS | options)
    return found.to_frame().to_numpy(float)


SLOW = {"experiment": slow, "sizes": [200, 300], "replicates": 1500, "factors": None}
FITTED = {"experiment": fitted, "sizes": [200], "replicates": 22, "factors": None}


def killed(directory):
    runner.ROUND_SECONDS = 0.02, 0.02
    values(**SLOW, checkpoint=directory)


def full_disk(directory):
    """No file may pass 3 kB, which the system enforces."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
    found = values(replicates=2000, checkpoint=directory)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    np.save(directory / "found.npy", found)


def devices(directory):
    jax.config.update("jax_num_cpu_devices", 3)
    found = {
        "all": values(),
        "wide": values(batch_size=8),
        "last": values(devices=jax.devices()[2:]),
        "fitted": values(**FITTED),
    }
    np.savez(directory / "found.npz", **found)


def host(directory, port, number):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1 + int(number))
    jax.distributed.initialize(
        address,
        2,
        int(number),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    # Each host sees a directory of its own, as on a cluster without a shared disk.
    own = directory / number
    values(replicates=30, checkpoint=own)
    found = {"study": values(checkpoint=own)}
    found["replicate"] = mx.replicate(jax.random.uniform, jax.random.key(0), 1)
    key = jax.random.key(int(number))
    found["alone"] = mx.replicate(jax.random.uniform, key, 5, devices=jax.local_devices())
    try:
        mx.replicate(jax.random.uniform, key, 5)
    except ValueError as error:
        found["error"] = str(error)
    np.savez(directory / f"{number}.npz", **found)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
