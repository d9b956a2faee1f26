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


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of these tests' time. The slow ones run the fully optimised code."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, request.node.get_closest_marker("slow") is None)
    yield
    jax.config.update(name, before)
