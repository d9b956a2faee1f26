"""Data as users hold it, and the errors that bad input gets."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import KEY, assert_close, normals

import mixot as mx
from mixot import kernels

X = (10 * normals((100, 0, 1), (100, 5, 1))).round()
NORMAL, FULL = kernels.Normal(), kernels.MultivariateNormal()


def read_only(x):
    return np.frombuffer(x.tobytes())


@pytest.mark.parametrize(
    "hold",
    [
        list,
        read_only,
        pd.Series,
        pd.DataFrame,
        pl.Series,
        pl.DataFrame,
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f8"),
        lambda x: x[:, None],
        lambda x: np.repeat(x, 2)[::2],
        lambda x: pd.Series(x, index=range(500, 300, -1)).astype("Int64"),
    ],
)
def test_any_container_gives_the_fit_of_a_clean_array(hold):
    assert_close(mx.fit(hold(X), NORMAL, 2, key=KEY), mx.fit(X, NORMAL, 2, key=KEY), 0)


def test_booleans_are_counts():
    fit = mx.fit(np.arange(10) < 3, kernels.Binomial(), 1, key=KEY)
    assert fit.measure.atoms[0] == pytest.approx(0.3)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_text_column_is_named(frame):
    with pytest.raises(TypeError, match="column 'species'"):
        mx.fit(frame({"mass": [1.0, 2.0], "species": ["a", "b"]}), FULL, 1, key=KEY)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "cause"),
    [
        ([], NORMAL, {}, "no rows"),
        ([1, np.nan, 2], NORMAL, {}, r"NaN.*Row 1"),
        ([1, None, 2], NORMAL, {}, r"NaN.*Row 1"),
        ([1, 2, np.inf], NORMAL, {}, r"inf.*Row 2"),
        ([[1, np.nan], [2, np.nan]], FULL, {}, "every row"),
        ([1, 2, 3, 9.97e36], NORMAL, {}, "Row 3 .* missing value"),
        (np.append(1.7e9 + X, 0), NORMAL, {}, "jax_enable_x64"),
        (X * 1e-22, NORMAL, {}, "do not fit in float32"),
        ([1, 4], NORMAL, {"weights": [1e-50, 1e-50]}, "Rescale"),
        (np.ones((2, 2, 2)), FULL, {}, "vmap"),
        (np.ones((5, 2)), NORMAL, {}, "one column"),
        ([1, -1], kernels.Poisson(), {}, r"negative.*Row 1"),
        ([1.5, 1], kernels.Poisson(), {}, r"whole.*Row 0"),
        ([1, -1], kernels.Exponential(), {}, r"negative.*Row 1"),
        ([1, 4], kernels.Binomial(3), {}, r"exceed the trials.*Row 1"),
        ([1, 4], kernels.Binomial(9), {"known": {"trials": [5, 3]}}, r"Row 1 is 4.0 with trials 3"),
        ([1, 4], kernels.NormalLocation(), {"known": {"scale": [1, 0]}}, r"positive.*Row 1"),
        ([1, 4], NORMAL, {"known": {"scale": [1, np.nan]}}, r"scale.*Row 1"),
        ([1, 4], NORMAL, {"known": {"sd": [1, 1]}}, "'sd'.*takes 'scale'"),
        ([1, 4], NORMAL, {"known": {"scale": [1, 1, 1]}}, "each row"),
        ([1, 4], NORMAL, {"weights": [1]}, "2 rows"),
        ([1, 4], NORMAL, {"weights": [1, -1]}, r"negative.*Row 1"),
        ([1, 4], NORMAL, {"weights": [0, 0]}, "all weights are zero"),
        ([1, 4], NORMAL, {"truncation": (2, None)}, r"truncation.*Row 0"),
        ([1, 4], NORMAL, {"truncation": (5, 0)}, "lower < upper"),
        ([1, 4], NORMAL, {"k": 0}, "k must be"),
        ([1, 4], NORMAL, {"k": 2.5}, "k must be"),
        ([1, 4], NORMAL, {"starts": 0}, "starts must be"),
        ([1, 4], NORMAL, {"key": None}, "key="),
        ([1, 4], NORMAL, {"key": 0}, "jax.random.key"),
        ([1, 4], kernels.Normal, {}, "instance"),
        ([1, 4], NORMAL, {"method": "mle"}, "instance"),
        ([1, 4], NORMAL, {"tolerance": -1}, "tolerance"),
        ([1, 4], NORMAL, {"fixed": {"sd": 1}}, "keys among"),
        ([1, 4], NORMAL, {"fixed": {"variance": 0}}, "positive"),
        ([1, 4], NORMAL, {"fixed": {"mean": [1, 2, 3]}}, "shape"),
        ([1, 4], NORMAL, {"bounds": {"mean": (2, 1)}}, "above its upper"),
        ([1, 4], NORMAL, {"bounds": {"mean": (0, 1)}, "fixed": {"mean": 2}}, "outside"),
        ([1, 4], NORMAL, {"min_weight": 0.6}, "cannot sum to one"),
        ([1, 4], kernels.Poisson(), {"init": mx.MixingMeasure([1], [1])}, "k is 2"),
        ([1, 4], kernels.Poisson(), {"init": mx.MixingMeasure([1, 0], [1, -1])}, "init must be"),
    ],
)
def test_bad_input_names_its_cause(x, kernel, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mx.fit(x, kernel, **{"k": 2, "key": KEY} | options)


def test_a_fit_that_runs_out_of_steps_warns():
    with pytest.warns(mx.ConvergenceWarning, match="max_steps"):
        fit = mx.fit(X, NORMAL, 2, key=KEY, max_steps=1)
    assert not fit.converged and fit.status == mx.Status.MAX_STEPS
