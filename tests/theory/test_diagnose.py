import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import KEY, normals
from theory_cases import GAMMA, LOCATION, NORMAL, SKEW, apart, equal

import mixot as mx
from mixot import kernels
from mixot.theory import diagnose


def fitted(kernel, G, n, status=mx.Status.CONVERGED):
    """A fit that ended at G, which costs no compilation."""
    zero = jnp.zeros(())
    return mx.Fit(mx.Mixture(kernel, G), jnp.array(status), zero, zero, jnp.array(n), *4 * [zero])


def summary(fit):
    found = diagnose(fit)
    return found.kind, found.order, found.r, found.slope


def test_real_fits_of_two_normals():
    two, one = normals((100, 0, 1), (140, 5, 1)), normals((240, 0, 1))
    regular, overfitted = (mx.fit(x, NORMAL, 2, key=KEY) for x in (two, one))
    assert summary(regular) == ("regular", 2, 1, -1 / 2)
    assert summary(overfitted) == ("overfitted", 1, 4, -1 / 8)
    assert "W_4 falls as n^(-1/8)" in str(diagnose(overfitted))
    assert "Refit with k=1" in str(diagnose(overfitted))


def test_close_atoms_are_told_apart_by_enough_rows():
    G = mx.MixingMeasure([0.2, 0.2, 0.6], [-1.9, -1.1, 1.5])
    assert summary(fitted(LOCATION, G, 500)) == ("overfitted", 2, 2, -1 / 4)
    assert summary(fitted(LOCATION, G, 1e7)) == ("regular", 3, 1, -1 / 2)
    empty = mx.MixingMeasure([0.4, 0.6, 0], [-1.5, 1.5, 0])
    assert summary(fitted(LOCATION, empty, 1e7)) == ("overfitted", 2, 2, -1 / 4)


def test_a_fit_within_sampling_error_of_a_singular_measure():
    G = equal(location=[-0.3], squared_scale=[1.1], shape=[0.4])
    assert summary(fitted(SKEW, G, 1000)) == ("singular", 1, 3, -1 / 6)
    assert summary(fitted(SKEW, G, 1e7)) == ("regular", 1, 1, -1 / 2)


@pytest.mark.parametrize("least", [0.2, 0])
def test_a_binomial_with_too_few_trials_is_not_identified(least):
    found = diagnose(fitted(kernels.Binomial(2), equal([least, 0.8]), 1000))
    assert (found.kind, found.slope) == ("singular", 0)
    assert "not identified" in str(found) and "2 rows of each unit" in str(found)


def test_a_small_cluster_far_away_is_real():
    G = mx.MixingMeasure([0.9996, 0.0004], [0, 1000])
    assert summary(fitted(LOCATION, G, 1e4)) == ("regular", 2, 1, -1 / 2)


def test_an_overfitted_gamma_is_not_promised_the_usual_rate():
    """A spare atom can sit one shape higher."""
    found = diagnose(fitted(GAMMA, equal(shape=[2, 2.01], rate=[1, 1]), 1000))
    assert found.kind == "overfitted" and math.isnan(found.slope) and "min_weight" in str(found)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_spherical_variance_cannot_hide_a_split():
    G = equal(mean=[[0, 0], [0.01, 0]], covariance=[1, 1])
    found = summary(fitted(kernels.MultivariateNormal("spherical"), G, 1000))
    assert found == ("overfitted", 1, 2, -1 / 4)


def test_an_atom_on_the_edge():
    G = mx.MixingMeasure([0.4, 0.3, 0.3], [0, 4, 4.5])
    assert summary(fitted(kernels.Poisson(), G, 500)) == ("overfitted", 2, 2, -1 / 4)


def test_a_status_is_passed_on_and_bad_input_is_named():
    assert "max_steps" in diagnose(fitted(LOCATION, apart(), 500, mx.Status.MAX_STEPS)).sentences[0]
    with pytest.raises(ValueError, match="invalid data"):
        diagnose(fitted(LOCATION, apart(), 500, mx.Status.INVALID_DATA))
    with pytest.raises(TypeError, match="what fit returns"):
        diagnose(apart())
    with pytest.raises(ValueError, match="batch"):
        diagnose(jax.tree.map(lambda a: a[None], fitted(LOCATION, apart(), 500)))


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("seed", range(3))
def test_real_gamma_fits(seed):
    def fit(shapes):
        rng = np.random.default_rng(seed)
        return mx.fit(rng.gamma(rng.choice(shapes, 200_000)), GAMMA, 2, key=KEY)

    assert summary(fit([2, 9])) == ("regular", 2, 1, -1 / 2)
    assert diagnose(fit([2, 3])).kind != "regular"
    near = equal(shape=[2.0, 3.0], rate=[1.02, 1.0])
    assert summary(fitted(GAMMA, near, 1e8)) == ("singular", 2, 1, -1 / 6)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_constraints_groups_and_designs_are_taken_from_the_fit():
    rng = np.random.default_rng(0)
    held = mx.fit(normals((240, 0, 1)), NORMAL, 2, key=KEY, fixed={"variance": 1.0})
    assert summary(held) == ("overfitted", 1, 2, -1 / 4)

    chances = rng.choice([0.15, 0.8], (2000, 1))
    product = kernels.Product(kernels.Binomial(1))
    for size, kind in [(2, "singular"), (6, "regular")]:
        x = rng.random((2000, size)) < chances
        assert diagnose(mx.fit(x, product, 2, key=KEY)).kind == kind

    z = rng.normal(size=240)
    y = rng.choice([-2, 2], 240) * z + rng.normal(size=240) / 2
    lines = mx.fit(y, kernels.Regression(), 2, key=KEY, known={"covariates": z})
    assert summary(lines) == ("regular", 2, 1, -1 / 2)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_normals_in_three_columns_and_the_npmle():
    x = normals((300, np.zeros(3), 1), (300, np.full(3, 4), 1))
    fits = (mx.fit(x, kernels.MultivariateNormal(), k, key=KEY) for k in (2, 3))
    assert list(map(summary, fits)) == [("regular", 2, 1, -1 / 2), ("overfitted", 2, 4, -1 / 8)]
    found = diagnose(mx.npmle(x[:, 0], LOCATION))
    assert found.kind == "nonparametric" and found.slope == 0
