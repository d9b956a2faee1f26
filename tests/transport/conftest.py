import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of these tests' time. The slow ones run the fully optimised code."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, request.node.get_closest_marker("slow") is None)
    yield
    jax.config.update(name, before)
