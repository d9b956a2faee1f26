import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mixot as mx
from mixot import kernels

KEY = jax.random.key(0)


def test_a_frame_with_its_columns_in_another_order_is_refused():
    kernel = kernels.Independent({"a": kernels.Poisson(), "b": kernels.Poisson()})
    groups = mx.Groups(pd.DataFrame({"b": [1, 2, 3, 4], "a": [9, 8, 7, 9]}), [0, 0, 1, 1])
    G = mx.MixingMeasure([1], {"a": [8], "b": [2]})
    for call in (
        lambda: mx.fit(groups, kernels.Product(kernel), 1, key=KEY),
        lambda: mx.grouped.fit(groups, kernel, 2, key=KEY),
        lambda: mx.grouped.log_density(groups, kernel, G, 1),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()


def test_one_long_group_is_refused_before_the_rest_are_padded_to_it():
    labels = np.append(np.arange(2000).repeat(5), np.full(5000, 2000))
    groups = mx.Groups(np.random.default_rng(0).normal(size=len(labels)), labels)
    tracemalloc.start()
    with pytest.raises(ValueError, match="piece="):
        mx.grouped.fit(groups, kernels.NormalLocation(), 2, key=KEY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_a_group_that_straddles_far_atoms_has_the_density_of_a_product():
    x, G = np.array([[-8.0, 8, 8]]), mx.MixingMeasure([0.5, 0.5], [-8, 8])
    expected = special.logsumexp(stats.norm.logpdf(x, [[-8], [8]]).sum(1), b=0.5)
    np.testing.assert_allclose(
        mx.grouped.log_density(x, kernels.NormalLocation(), G, 0), expected, 1e-6
    )


@pytest.mark.slow
@pytest.mark.unoptimised
def test_one_atom_takes_groups_of_any_length():
    x, labels = np.random.default_rng(0).normal(size=1003), np.append([0, 1, 1], np.full(1000, 2))
    fit = mx.grouped.fit(mx.Groups(x, labels), kernels.NormalLocation(), 1, key=KEY)
    np.testing.assert_allclose(fit.log_likelihood, stats.norm.logpdf(x, x.mean()).sum(), 1e-5)
