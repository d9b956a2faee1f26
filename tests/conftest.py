import jax
import numpy as np
import pytest


def pytest_configure(config):
    """Compiling is most of the tests' time, so files, workers and runs share their programs."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run a test under JAX's default, and again with x64."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Compiled programs would otherwise pile up to the system's limit on memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def unoptimised(request):
    """Compiling is most of the quick tests' time. The slow ones run the fully optimised code."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    marks = {mark.name for mark in request.node.iter_markers()}
    jax.config.update(name, "slow" not in marks or "unoptimised" in marks)
    yield
    jax.config.update(name, before)
