import functools

import jax
import numpy as np
import pytest

import mixot as mx


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [mx.MLE(), mx.MMD(), mx.Moments()], ids=["MLE", "MMD", "Moments"]
)
def test_the_error_falls_as_one_over_root_n(method, dtype):
    truth = mx.MixingMeasure(weights=[0.4, 0.6], atoms=[-1.5, 1.5])
    kernel, sizes = mx.kernels.NormalLocation(scale=1.0), [250, 2000, 16_000, 128_000]

    def error(n, key):
        draw, start = jax.random.split(key)
        fit = mx.fit(mx.Mixture(kernel, truth).sample(draw, n), kernel, 2, method=method, key=start)
        return mx.wasserstein(fit.measure, truth), fit.converged

    runs = [mx.replicate(functools.partial(error, n), jax.random.key(n), 400) for n in sizes]
    assert all(converged.all() for _, converged in runs)
    slope, _ = np.polyfit(np.log(sizes), np.log([errors.mean() for errors, _ in runs]), 1)
    assert slope == pytest.approx(-0.5, abs=0.05)
