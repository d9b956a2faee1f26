"""Fits under `jit` and `vmap`."""

import jax
import numpy as np
import pytest
from samples import KEY, assert_close, draw, model

import mixot as mx
from mixot import Status, kernels

KERNEL, TRUTH = model("location")
BATCH = np.array([draw(KERNEL, TRUTH, seed=seed) for seed in range(4)])


@pytest.mark.parametrize("backend", ["cpu", "gpu"], ids=["one by one", "all at once"])
def test_a_bad_replicate_spoils_only_itself(backend, monkeypatch):
    """An accelerator's way of batching runs on a CPU too, if it is chosen."""
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    x, scales = BATCH.copy(), np.array([0.8, 0.8, -1, 0.8])
    x[1, 5] = np.nan
    # Each way gets shapes of its own, or the second would reuse the first's compilation.
    x = x if backend == "cpu" else x[:, :-1]
    fits = jax.vmap(lambda x, scale: mx.fit(x, kernels.NormalLocation(scale), 2, key=KEY))(
        x, scales
    )
    monkeypatch.undo()
    assert fits.status.tolist() == [0, Status.INVALID_DATA, Status.INVALID_SETTINGS, 0]
    assert np.isnan(fits.measure.weights[1:3]).all() and np.isnan(fits.bic[1:3]).all()
    for member in (0, 3):
        assert_close(fits[member].measure, mx.fit(x[member], KERNEL, 2, key=KEY).measure, 1e-5)


def test_nested_batches_of_gradients():
    def mean(x):
        G = mx.fit(x, KERNEL, 2, init=TRUTH).measure
        return G.weights @ G.atoms

    # At a maximum of the likelihood, the mean of G is the mean of the data.
    slopes = jax.jit(jax.vmap(jax.vmap(jax.grad(mean))))(BATCH.reshape(2, 2, -1))
    np.testing.assert_allclose(slopes, 1 / 240, rtol=1e-4)


def test_new_values_and_nearby_sizes_do_not_compile(caplog):
    mx.fit(BATCH[0], KERNEL, 2, key=KEY)
    key = jax.random.PRNGKey(1)
    with jax.log_compiles():
        mx.fit(
            BATCH[1, :200], kernels.NormalLocation(1.1), 2, key=key, tolerance=1e-4, max_steps=99
        )
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1)
        assert caplog.records


def test_the_fit_has_the_datas_dtype(x64):
    fit = mx.fit(BATCH[0].astype(np.float32), KERNEL, 2, key=KEY)
    assert fit.measure.atoms.dtype == fit.objective.dtype == np.float32
