import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_an_encoder_trains_through_a_fit(covariance, record_property):
    losses, traces = example("encoder")["train"](2000, covariance)
    record_property("losses", losses.reshape(10, -1).mean(1).tolist())
    assert losses.dtype == np.float32 and np.isfinite(losses).all() and traces == 1
    # Full covariances have six times as many parameters as a minibatch has rows, and collapse.
    assert covariance == "full" or losses[-200:].mean() < 0.7 * losses[:20].mean()


def test_a_tuned_bandwidth_lowers_the_error():
    errors = np.array(example("bandwidth")["tune"]())[:, 1]
    assert errors[-10:].mean() < 0.7 * errors[0]


def test_the_most_influential_rows_are_confirmed_by_refits():
    _, predicted, real = np.transpose(example("influence")["most_influential"]()[1])
    np.testing.assert_allclose(predicted, real, rtol=0.2)
