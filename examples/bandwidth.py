"""Tune MMD's bandwidth by gradient, on simulated data of which 5% are outliers."""

import jax
import jax.numpy as jnp
import optax

import mixot as mx

kernel, truth = mx.kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
dirty = mx.Mixture(kernel, mx.MixingMeasure([0.38, 0.57, 0.05], [-1.5, 1.5, 8.0]))


def risk(log_bandwidth, key):
    """The mean error of 32 fits."""

    def error(key):
        method = mx.MMD(jnp.exp(log_bandwidth))
        fit = mx.fit(dirty.sample(key, 500), kernel, 2, init=truth, method=method)
        return mx.wasserstein(fit.measure, truth)

    return mx.replicate(error, key, 32).mean()


def tune(bandwidth=5.0, steps=60):
    """The bandwidth and the risk at each step."""
    adam, slope_of = optax.adam(0.1), jax.jit(jax.value_and_grad(risk))
    log_bandwidth, path = jnp.log(jnp.float32(bandwidth)), []
    state = adam.init(log_bandwidth)
    for key in jax.random.split(jax.random.key(0), steps):
        value, slope = slope_of(log_bandwidth, key)
        path.append((float(jnp.exp(log_bandwidth)), float(value)))
        update, state = adam.update(slope, state)
        log_bandwidth += update
    return path


if __name__ == "__main__":
    for bandwidth, error in tune()[::10]:
        print(f"bandwidth {bandwidth:.2f}: mean W_1 error {error:.3f}")
