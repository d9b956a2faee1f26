import jax
import numpy as np

from mixot._programs import KEPT_PROGRAMS, bounded_jit


def test_old_programs_are_freed():
    scaled = bounded_jit(lambda x, factor: (x * factor, "label"))
    before = len(jax.devices()[0].client.live_executables())
    for factor in range(2 * KEPT_PROGRAMS):
        assert scaled(np.float32(3), factor) == (3 * factor, "label")
    assert len(jax.devices()[0].client.live_executables()) - before < KEPT_PROGRAMS + 5
