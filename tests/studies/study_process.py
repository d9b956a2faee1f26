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
        "fitted": values(**FITTED, checkpoint=directory / "fits"),
    }
    np.savez(directory / "found.npz", **found)


def huge_fit(x, weights):
    def located(x):
        fit = mx.fit(x, mx.kernels.MultivariateNormal(), 2, key=jax.random.key(0), weights=weights)
        return fit.measure.atoms["mean"][0, 1], (fit.measure.weights, fit.objective, fit.status)

    (mean, rest), slopes = jax.value_and_grad(located, has_aux=True)(x)
    return jnp.hstack([mean, *rest, 1e3 * slopes[-5:].ravel()])


def huge_rows(n=29_997):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 5)) + 2 * (rng.uniform(size=(n, 1)) < 0.3)
    return x.astype(np.float32), rng.integers(0, 3, n).astype(np.float32)


def plain_fit():
    x = huge_rows(140_001)[0][:, 0]
    fit = mx.fit(x, mx.kernels.NormalLocation(), 2, key=jax.random.key(0))
    return np.hstack([fit.measure.weights, fit.measure.atoms, fit.objective])


def shared_rows(directory):
    jax.config.update("jax_disable_most_optimizations", False)
    jax.config.update("jax_num_cpu_devices", 3)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("rows",))):
        data = jax.device_put(huge_rows(), jax.P("rows"))
        compiled = jax.jit(huge_fit).lower(*data).compile()
        found = {"traced": compiled(*data), "program": compiled.as_text(), "plain": plain_fit()}
        found["draws"] = mx.replicate(jax.random.uniform, jax.random.key(0), 5)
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
