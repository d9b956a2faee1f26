import jax
import numpy as np
import pytest

import mixot as mx


def test_lists_become_arrays_of_the_default_dtype(dtype):
    G = mx.MixingMeasure([0.5, 0.5, 0], {"mean": [0, 1, 2], "variance": [1, 1, 1]})
    assert {leaf.dtype for leaf in jax.tree.leaves(G)} == {np.dtype(dtype)}
    assert (G.k, G.order, G.batch_shape) == (3, 2, ())


def test_batch_axes_come_before_the_atoms():
    atoms = np.arange(24.0).reshape(4, 3, 2)
    G = jax.vmap(mx.MixingMeasure)(np.full((4, 3), 1 / 3), atoms)
    assert G.batch_shape == (4,)
    np.testing.assert_array_equal(G[2].atoms, atoms[2])
    np.testing.assert_array_equal(G[1:].atoms, atoms[1:])


def test_a_measure_prints_its_numbers():
    text = repr(mx.MixingMeasure([0.25, 0.75], {"mean": [-1.5, 7], "variance": [2, 3]}))
    assert all(word in text for word in ("0.25", "mean", "-1.5", "variance"))


@pytest.mark.parametrize(
    ("weights", "atoms", "cause"),
    [
        ([0.5, 0.4], [0, 1], "sum to one"),
        ([1.5, -0.5], [0, 1], "negative"),
        ([0.5, np.nan], [0, 1], "NaN"),
        ([0.5, 0.5], [0, 1, 2], "one atom for each weight"),
        ([0.5, 0.5], {"mean": [0, 1], "variance": [1]}, "variance"),
        ([0.5, 0.5], [0, np.inf], "finite"),
        ([], [], "k ≥ 1"),
    ],
)
def test_a_bad_measure_names_its_cause(weights, atoms, cause):
    with pytest.raises(ValueError, match=cause):
        mx.MixingMeasure(weights, atoms)
