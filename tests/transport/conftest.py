import jax
import numpy as np
import pytest


@pytest.fixture(
    params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)],
    ids=["float32", "float64"],
)
def dtype(request):
    """Each dtype compiles afresh, so the easier one waits for the slow run, unless a test asks."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
