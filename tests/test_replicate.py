import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import monitoring

import mixot as mx
from mixot.batching import chunks, progress, runner, widths
from mixot.batching.cluster import Cluster
from mixot.batching.traced import trace

KEY = jax.random.key(0)
SHIFT = 0.0


def draw(key):
    return jax.random.normal(key, (3,))


def by_hand(fn, key, count):
    return np.stack([fn(jax.random.fold_in(key, i)) for i in range(count)])


@pytest.fixture
def compilations():
    seen = []

    def record(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    monitoring.register_event_duration_secs_listener(record)
    yield seen
    monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize("batch_size", [None, 4, 64])
def test_replicate_i_depends_on_the_key_and_i_alone(dtype, batch_size):
    expected = by_hand(draw, KEY, 11)
    for count in (1, 11, 5000):
        result = mx.replicate(draw, KEY, count, batch_size=batch_size)
        assert result.shape == (count, 3) and result.dtype == dtype
        np.testing.assert_array_equal(result[:11], expected[:count])
    np.testing.assert_array_equal(result[-1], draw(jax.random.fold_in(KEY, 4999)))
    assert len(np.unique(result, axis=0)) == 5000


def test_several_workers_give_the_same_result(x64, monkeypatch):
    alone = mx.replicate(draw, KEY, 999)
    monkeypatch.setattr(runner, "cores", lambda: 4)
    np.testing.assert_array_equal(mx.replicate(draw, KEY, 999), alone)


def test_an_accelerator_gets_a_batch_that_fits_its_memory(monkeypatch):
    def mean(key):
        return jax.random.normal(key, (1000,)).mean()

    def width(count):
        return widths.default_width(trace(mean, KEY).replicates, count, 2**22)

    widest = width(10**6)
    assert 16 < widest <= 2**22 // 4000
    # No batch is mostly idle.
    assert width(10) == 10 and widest / 2 < width(widest + 1) < 0.7 * widest
    monkeypatch.setattr(widths, "memory_budget", lambda device: 2**20)
    np.testing.assert_allclose(mx.replicate(mean, KEY, 30), by_hand(mean, KEY, 30), atol=1e-6)


def test_legacy_keys_stay_legacy():
    legacy = jax.random.PRNGKey(3)
    np.testing.assert_array_equal(
        mx.replicate(lambda key: key, legacy, 4), by_hand(lambda key: key, legacy, 4)
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_any_pytree_is_stacked(transform):
    def experiment(key):
        measure = mx.MixingMeasure([0.2, 0.3, 0.5], draw(key))
        return {"measure": measure, "rest": (key, None, 7, [draw(key)[0] > 0])}

    result = transform(lambda key: mx.replicate(experiment, key, 5))(KEY)
    keys, nothing, sevens, [signs] = result["rest"]
    expected = by_hand(draw, KEY, 5)
    assert result["measure"].batch_shape == (5,) and nothing is None
    np.testing.assert_allclose(result["measure"].atoms, expected, rtol=1e-6)
    np.testing.assert_array_equal(sevens, [7] * 5)
    np.testing.assert_array_equal(signs, expected[:, 0] > 0)
    assert keys[4] == jax.random.fold_in(KEY, 4)


def test_leaves_that_are_not_numbers_pass_through():
    label, names, _ = mx.replicate(lambda key: ("label", np.array(["a", "b"]), draw(key)), KEY, 2)
    assert label == "label" and names.tolist() == ["a", "b"]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_derivatives_reach_what_the_function_closes_over(batch_size):
    def total(scale):
        squares = mx.replicate(lambda key: (scale * draw(key)) ** 2, KEY, 7, batch_size=batch_size)
        return squares.sum()

    squares = np.sum(by_hand(draw, KEY, 7) ** 2)
    np.testing.assert_allclose(jax.grad(total)(1.5), 3 * squares, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.hessian(total))(1.5), 2 * squares, rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(total)(jnp.arange(2.0)), [0, squares], rtol=1e-5)


def test_it_nests():
    nested = mx.replicate(lambda key: mx.replicate(draw, key, 2), KEY, 3)
    expected = by_hand(lambda key: by_hand(draw, key, 2), KEY, 3)
    np.testing.assert_allclose(nested, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", [float, np.atleast_1d, jnp.atleast_1d])
@pytest.mark.parametrize("place", ["top", "jit", "loop", "rule"])
def test_a_changed_global_is_seen(monkeypatch, kind, place):
    def shifted(key):
        def shift(x):
            return x + SHIFT

        with_rule = jax.custom_batching.sequential_vmap(shift)
        wrapped = {
            "top": shift,
            "jit": jax.jit(shift),
            "loop": lambda x: jax.lax.fori_loop(0, 1, lambda _, x: shift(x), x),
            "rule": with_rule,
        }
        return wrapped[place](jnp.zeros(1))

    for value in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", kind(value))
        np.testing.assert_array_equal(mx.replicate(shifted, KEY, 2), [[value], [value]])


def test_programs_that_differ_only_in_wiring_or_parameters_are_told_apart():
    def pair(key):
        return tuple(draw(key)[:2])

    for fn in (
        lambda key: (lambda x, y: x - y)(*pair(key)),
        lambda key: (lambda x, y: y - x)(*pair(key)),
        lambda key: draw(key) ** 2,
        lambda key: draw(key) ** 3,
    ):
        np.testing.assert_allclose(mx.replicate(fn, KEY, 2), by_hand(fn, KEY, 2), rtol=1e-5)


def test_a_second_call_does_not_compile(compilations):
    def study(truth, key, count):
        def error(key):
            return mx.wasserstein(mx.MixingMeasure(truth.weights, jax.nn.relu(draw(key))), truth)

        return mx.replicate(error, key, count)

    truths = [mx.MixingMeasure([0.2, 0.3, 0.5], [0, 1, far]) for far in (2, 200)]
    other_key = jax.random.key(1)
    near = study(truths[0], KEY, 10)
    assert compilations
    compilations.clear()
    far = study(truths[1], other_key, 333)
    assert not compilations
    assert near.max() < 5 and far.min() > 90


def test_memory_does_not_grow_with_the_count():
    def workspace(count):
        def total(scale):
            def one(key):
                return jnp.sort(jnp.sin(scale * jax.random.normal(key, (10_000,))))[17]

            return mx.replicate(one, KEY, count).sum()

        compiled = jax.jit(jax.value_and_grad(total)).lower(1.0).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # Keeping each replicate's draws would take 40 kB more for each.
    assert workspace(10_000) - workspace(10) < 100 * 10_000


def test_a_plain_call_returns_large_results_in_small_chunks():
    def wide(key):
        return jax.random.bits(key, (2**19,), np.uint32)

    assert chunks.capacity(trace(wide, KEY).replicates, 1) == 2
    np.testing.assert_array_equal(mx.replicate(wide, KEY, 5), by_hand(wide, KEY, 5))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, KEY, 2), TypeError, "function of one key"),
        ((draw, 0, 2), TypeError, "jax.random.key"),
        ((draw, jax.random.split(KEY), 2), ValueError, "one key"),
        ((draw, KEY, 0), ValueError, "at least 1"),
        ((draw, KEY, 2**31), ValueError, "at most"),
        ((draw, KEY, 1e4), TypeError, "count must be an integer"),
        ((draw, KEY, True), TypeError, "count must be an integer"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.replicate(*arguments)


def test_a_traced_count_and_an_empty_batch_are_refused():
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda count: mx.replicate(draw, KEY, count))(3)
    with pytest.raises(ValueError, match="batch_size"):
        mx.replicate(draw, KEY, 3, batch_size=0)


def test_a_batch_that_the_compiler_finds_too_large_is_narrowed(monkeypatch):
    def median(key):
        return jnp.sort(jax.random.normal(key, (1000,)))[500]

    monkeypatch.setattr(widths, "memory_budget", lambda device: 2**16)
    monkeypatch.setattr(widths, "default_width", lambda *_: 256)
    run = runner.Runner(trace(median, KEY), KEY, 40, None, Cluster.of(None))
    np.testing.assert_allclose(run.run(0, 40, print)[0], by_hand(median, KEY, 40), atol=1e-6)
    assert run.width <= 2**16 // 4000


def test_a_changed_number_does_not_compile(compilations):
    mx.replicate(lambda key: draw(key) * 2.5 + 7, KEY, 3)
    expected = by_hand(draw, KEY, 3) * 0.5 - 1
    compilations.clear()
    np.testing.assert_allclose(
        mx.replicate(lambda key: draw(key) * 0.5 + -1, KEY, 3), expected, 1e-6
    )
    assert not compilations


def test_the_bar_is_quiet_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    mx.replicate(draw, KEY, 50)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    mx.replicate(draw, KEY, 50, progress=False)
    assert capsys.readouterr() == ("", "")
    mx.replicate(draw, KEY, 50)
    assert "/50" in capsys.readouterr().err


def test_keys_whose_draws_depend_on_the_batch_are_refused():
    with pytest.raises(ValueError, match="threefry"):
        mx.replicate(draw, jax.random.key(0, impl="rbg"), 4, batch_size=2)
