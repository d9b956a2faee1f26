"""What an accelerator would run, traced and run on a CPU that claims to be one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import KEY, assert_close, model, quickly

import mixot as mx
from mixot._fingerprint import equations
from mixot.batching import regroup
from mixot.batching.traced import trace


@pytest.fixture
def accelerator(monkeypatch):
    """`jit` would otherwise reuse the CPU's traces, and later hand these to other tests."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def experiment(name, method, n):
    kernel, truth = model(name)

    def run(key):
        draw, start = jax.random.split(key)
        x = mx.Mixture(kernel, truth).sample(draw, n)
        fit = mx.fit(x, kernel, truth.k, key=start, method=getattr(mx, method)())
        return mx.wasserstein(fit.measure, truth), fit.objective, fit.status

    return run


def test_a_batch_does_not_wait_on_its_slowest_member(accelerator):
    widths = []

    def counted(values):
        widths.append(values.size)
        return values

    def total(limit, scale):
        def step(state):
            count = jax.pure_callback(counted, state[0], state[0], vmap_method="expand_dims")
            return count + 1, state[1] + scale * count

        return regroup.while_loop(lambda state: state[0] < limit, step, (jnp.int32(0),) * 2)[1]

    limits = np.arange(512, dtype=np.int32) % 7
    limits[[3, 511]] = 300, 200
    found = jax.vmap(total, (0, None))(limits, jnp.int32(2))
    np.testing.assert_array_equal(found, limits * (limits - 1))
    assert sum(widths) == 6 * 512 + 294 * 32
    assert jax.vmap(total, (0, None))(limits[:4], 2).tolist() == found[:4].tolist()


@pytest.mark.unoptimised
@pytest.mark.parametrize("method", quickly(["MLE", "KS"]))
def test_regrouped_fits_are_those_made_one_by_one(method, request, monkeypatch):
    run = experiment("location", method, 700)
    alone = mx.replicate(run, KEY, 40)
    request.getfixturevalue("accelerator")
    monkeypatch.setattr(regroup, "LEAST_WIDTH", 32)
    assert_close(mx.replicate(run, KEY, 40, batch_size=32), alone, 1e-3)


CASES = [("normal", m) for m in ("MLE", "MMD", "KS", "Hellinger", "Sinkhorn")]
CASES += [("full", "MLE"), ("full", "MMD"), ("poisson", "Moments"), ("gamma", "MLE")]


@pytest.mark.parametrize("case", quickly(CASES, CASES[0]), ids="-".join)
def test_the_program_suits_a_gpu(case, accelerator):
    """No callback to the host, no loop over the replicates, and no product in TF32."""
    width, traced = 1237, trace(experiment(*case, 5000), KEY)
    batch = jax.jit(traced.replicates.__call__).trace(traced.constants, KEY, np.arange(width))
    steps = list(equations(batch.jaxpr.jaxpr))
    assert all(e.params["length"] % width for e in steps if e.primitive.name == "scan")
    text = batch.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and "f32" in line]
    assert products and not [line for line in products if "HIGHEST" not in line]
    assert "callback" not in text
