"""Studies of sample means, whose errors have closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import monitoring
from matplotlib.figure import Figure
from scipy import stats

import mixot as mx

KEY = jax.random.key(0)
SHRINK = {"plain": 1.0, "halved": 0.5}


def error_of_mean(key, n, shrink=1.0):
    return {"error": abs(shrink * jax.random.normal(key) / n**0.5)}


def run(experiment=error_of_mean, **options):
    return mx.study(experiment, **{"sizes": [10, 1000], "replicates": 50, "key": KEY} | options)


@pytest.fixture(scope="module")
def result():
    return run(sizes=[10, 1e2, np.int64(1000)], replicates=4000, factors={"shrink": SHRINK})


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_frame_has_a_row_for_each_cell_and_replicate(result, library):
    frame = result.to_frame(library)
    assert list(frame.columns) == ["shrink", "n", "replicate", "error"] and len(frame) == 24_000
    row = [frame[column][16_007] for column in frame.columns]
    key = jax.random.fold_in(jax.random.fold_in(KEY, 100), 7)
    assert row == ["halved", 100, 7, pytest.approx(float(error_of_mean(key, 100, 0.5)["error"]))]


def test_the_table_matches_the_frame_and_the_half_normal_law(result):
    table = result.table("error")
    by_cell = result.to_frame().groupby(["shrink", "n"], sort=False)["error"]
    np.testing.assert_allclose(table["mean"], by_cell.mean(), 1e-5)
    np.testing.assert_allclose(table["standard_error"], by_cell.sem(), 1e-5)
    law = stats.halfnorm(scale=table["shrink"].map(SHRINK) / np.sqrt(table["n"]))
    assert (abs(table["mean"] - law.mean()) < 4 * table["standard_error"]).all()
    assert (table["replicates"] == 4000).all() and (table["failed"] == 0).all()


def test_factors_share_their_draws_and_sizes_do_not(result):
    errors = result.to_frame()["error"].to_numpy().reshape(2, 3, -1)
    np.testing.assert_allclose(errors[1], errors[0] / 2, 1e-6)
    assert abs(np.corrcoef(errors[0])[0, 1]) < 0.06
    paired = result.table("error", baseline={"shrink": "plain"})
    assert paired["shrink"].tolist() == ["halved"] * 3
    np.testing.assert_allclose(paired["mean"], -errors[1].mean(1), 1e-5)
    np.testing.assert_allclose(paired["standard_error"], stats.sem(errors[1], 1), 1e-5)


def test_a_rate_is_the_regression_of_log_means(result):
    rate, table = result.rate("error", shrink="halved"), result.table("error")[3:]
    line = stats.linregress(np.log(table["n"]), np.log(table["mean"]))
    assert (rate.slope, rate.intercept) == pytest.approx((line.slope, line.intercept))
    assert rate.slope == pytest.approx(-0.5, abs=0.015) and "slope -0." in repr(rate)
    assert result.rate("error", shrink="plain", n=[100, 1000]).sizes == (100, 1000)


@pytest.mark.slow
def test_the_slopes_interval_covers_and_a_bend_is_noticed():
    keys = jax.random.split(KEY, 200)
    rates = [run(sizes=[10, 30, 1000], replicates=200, key=key).rate("error") for key in keys]
    assert 0.9 < np.mean([rate.lower < -0.5 < rate.upper for rate in rates]) < 0.99
    assert stats.kstest([rate.straightness for rate in rates], "uniform").pvalue > 1e-3
    floored = run(lambda key, n: {"e": error_of_mean(key, n)["error"] + 0.1}, sizes=[1, 100, 10**4])
    assert floored.rate("e").straightness < 1e-3


def test_failures_are_counted_and_shown():
    def experiment(key, n):
        u = jax.random.uniform(key)
        return {"value": jnp.where(u < 0.1, jnp.nan, u), "other": u, "converged": u < 0.8}

    with pytest.warns(mx.ConvergenceWarning, match="of 100 replicates failed"):
        found = run(experiment)
    u = found.to_frame()["other"].to_numpy().reshape(2, 50)
    sound = (u >= 0.1) & (u < 0.8)
    assert found.table("value")["failed"].tolist() == (~sound).sum(1).tolist()
    np.testing.assert_allclose(found.table("value")["mean"], u.mean(1, where=sound), 1e-5)
    np.testing.assert_allclose(found.table("other", keep_failed=True)["mean"], u.mean(1), 1e-5)
    np.testing.assert_allclose(found.table("converged")["mean"], (u < 0.8).mean(1))
    assert found.rate("value").failed == found.failed == (~sound).sum()
    assert f"{found.failed} of 100" in repr(found)
    legend = found.plot("value", Figure().subplots()).get_legend()
    assert f"{found.failed} failed" in legend.get_texts()[0].get_text()


def test_the_figure_draws_the_means_and_the_reference(result):
    ax = result.plot("error", Figure().subplots(), slope=-0.5)
    means = np.concatenate([bars[0].get_ydata() for bars in ax.containers])
    np.testing.assert_allclose(means.astype(float), result.table("error")["mean"])
    assert np.diff(np.log(ax.lines[-1].get_data()), axis=1).ravel() @ [0.5, 1] == pytest.approx(0)
    assert ax.get_legend().get_texts()[1].get_text().startswith("halved, slope -0.")


def test_cells_that_differ_only_in_numbers_compile_once():
    seen = []

    def record(event, seconds, **details):
        seen.append(event.endswith("backend_compile_duration"))

    def experiment(key, n, shift):
        return {"value": jnp.tanh(jax.random.normal(key) / n + shift)}

    run(), monitoring.register_event_duration_secs_listener(record)
    found = run(experiment, sizes=range(1, 11), factors={"shift": [0.0, 1.0, 2.0]})
    monitoring.unregister_event_duration_listener(record)
    assert sum(seen) == 1
    np.testing.assert_allclose(found.table("value")["mean"][9::10], np.tanh([0, 1, 2]), atol=0.05)


def test_the_batch_size_changes_nothing(dtype):
    frames = [run(batch_size=size).to_frame() for size in (None, 16)]
    assert frames[0]["error"].dtype == dtype
    np.testing.assert_allclose(*frames, 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sizes": 100}, "list of sample sizes"),
        ({"sizes": [10, 10]}, "each once"),
        ({"sizes": np.geomspace(10, 100, 3)}, "whole number"),
        ({"sizes": [0]}, "at least 1"),
        ({"replicates": 0}, "replicates"),
        ({"key": 0}, "jax.random.key"),
        ({"factors": {"n": [1]}}, "cannot be named 'n'"),
        ({"factors": {"shrink": [mx.MLE()]}}, "label: value"),
        ({"factors": {"shrink": []}}, "at least one label"),
        ({"factors": {"other": [1]}}, "cell n=10, other=1"),
        ({"factors": {name: range(100) for name in "abcdefghijkl"}}, "limit"),
        ({"experiment": lambda key, n: 1.0}, "dict of scalars"),
        ({"experiment": lambda key, n: {"x": jnp.ones(2)}}, "'x' must be one real number"),
        ({"experiment": lambda key, n: {"n": n}}, "cannot be named 'n'"),
        ({"devices": 2}, "jax.devices"),
        ({"checkpoint": 3}, "path"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run(**options)


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("error", {}, "does not pool"),
        ("loss", {}, "no result 'loss'"),
        ("error", {"shrink": "double"}, "no label 'double'"),
        ("error", {"method": "plain"}, "no factor 'method'"),
        ("error", {"shrink": "plain", "n": 10}, "two sizes"),
    ],
)
def test_a_rate_that_means_nothing_is_refused(result, name, labels, cause):
    with pytest.raises(ValueError, match=cause):
        result.rate(name, **labels)


def test_a_transform_is_pointed_to_replicate():
    with pytest.raises(TypeError, match="replicate"):
        jax.jit(lambda key: run(key=key))(KEY)


def test_a_label_is_found_despite_rounding():
    found = run(replicates=1e2, factors={"shrink": np.linspace(0.1, 0.5, 5)})
    means = [own.mean for own in found.estimates("error", shrink=[0.1, 0.3], n=10).values()]
    assert means[1] == pytest.approx(3 * means[0])
