import jax
import numpy as np
import oracles
import pytest
from samples import KEY, assert_close, draw, model
from scipy import stats

import mixot as mx
from mixot import kernels

ON_THE_LINE = ["location", "normal", "poisson", "binomial", "exponential"]


@pytest.mark.parametrize(
    ("name", "known"),
    [("location", "scale"), ("normal", "scale"), ("binomial", "trials")],
)
def test_known_values_apply_row_by_row(name, known, x64):
    kernel, G = model(name)
    known = {known: np.arange(1.0, 51)}
    x = draw(kernel, G, 50, known=known)
    assert_close(
        mx.Mixture(kernel, G).log_prob(x, known), oracles.log_prob(kernel, G, x, known), 1e-13
    )


def test_large_counts_keep_their_digits_in_float32():
    x = np.array([999_000, 1_000_000, 1_002_000])
    found = mx.Mixture(kernels.Poisson(), mx.MixingMeasure([1], [1e6])).log_prob(x)
    np.testing.assert_allclose(found, stats.poisson(1e6).logpmf(x), atol=1e-3)


def test_missing_cells_are_marginalised(x64):
    kernel, G = model("full")
    second = {"mean": G.atoms["mean"][:, 1], "variance": G.atoms["covariance"][:, 1, 1]}
    expected = oracles.log_prob(kernels.Normal(), mx.MixingMeasure(G.weights, second), [0.3])
    found = mx.Mixture(kernel, G).log_prob([[np.nan, 0.3], [np.nan, np.nan]])
    np.testing.assert_allclose(found, [expected[0], 0], atol=1e-13)


def test_responsibilities_and_posterior_means_follow_bayes_rule(x64):
    kernel, G = model("normal")
    x, mixture = np.array([-1.0, 0.2, 3.0]), mx.Mixture(kernel, G)
    joint = np.array([law.pdf(x) for law in oracles.components(kernel, G.atoms)]).T * [0.4, 0.6]
    shares = joint / joint.sum(1, keepdims=True)
    assert_close(mixture.responsibilities(x), shares, 1e-13)
    assert_close(mixture.posterior_mean(x), jax.tree.map(lambda a: shares @ a, G.atoms), 1e-13)


@pytest.mark.parametrize("name", ON_THE_LINE)
def test_the_cdf_agrees_with_scipy_and_the_quantile_inverts_it(name, x64):
    kernel, G = model(name)
    mixture, levels = mx.Mixture(kernel, G), np.array([1e-6, 0.1, 0.5, 0.9, 1 - 1e-6])

    def cdf(x):
        return np.array([0.4, 0.6]) @ [law.cdf(x) for law in oracles.components(kernel, G.atoms)]

    x = np.array([-np.inf, -1, 0, 2.5, np.inf])
    np.testing.assert_allclose(mixture.cdf(x), cdf(x), atol=1e-12)
    quantiles = np.asarray(mixture.quantile(levels))
    if kernel.discrete:
        assert ((cdf(quantiles - 1) < levels) & (levels <= cdf(quantiles))).all()
        np.testing.assert_array_equal(quantiles, quantiles.round())
    else:
        np.testing.assert_allclose(cdf(quantiles), levels, rtol=1e-9)


def test_sampling_holds_no_array_of_rows_by_atoms():
    size = 100_000
    G = mx.MixingMeasure(np.full(size, 1 / size), np.arange(size))
    sample = jax.jit(lambda G: mx.Mixture(kernels.NormalLocation(), G).sample(KEY, size))
    compiled = sample.lower(G).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * size
    assert stats.kstest(compiled(G), stats.uniform(0, size).cdf).pvalue > 1e-4


def test_a_batch_of_measures_gives_a_batch_of_densities(x64):
    G = mx.MixingMeasure([[0.4, 0.6], [1, 0], [0.5, 0.5]], [[0, 1], [2, 3], [4, 5]])
    kernel, x = kernels.NormalLocation(), np.array([0.5, 2.0])
    expected = np.array([oracles.log_prob(kernel, G[i], x) for i in range(3)])
    assert_close(mx.Mixture(kernel, G).log_prob(x), expected, 1e-13)


def test_a_zero_weight_has_its_gradient(dtype):
    G = mx.MixingMeasure([0, 0.5, 0.5], [0, 1, 2])
    value, slope = jax.value_and_grad(
        lambda G: mx.Mixture(kernels.NormalLocation(), G).log_prob(0.3)
    )(G)
    assert value == pytest.approx(-1.593803, abs=1e-6)
    np.testing.assert_allclose(slope.weights, [1.877357, 1.537050, 0.462950], atol=2e-6)


@pytest.mark.parametrize(
    ("x", "expected"), [(2, 0.0), (1, 1 / (3 * np.exp(-3))), (0, -1 / (1 + np.exp(-3)))]
)
def test_a_rate_of_zero_has_its_gradient(x, expected, dtype):
    G = mx.MixingMeasure([0.5, 0.5], [0, 3])
    value, slope = jax.value_and_grad(lambda G: mx.Mixture(kernels.Poisson(), G).log_prob(x))(G)
    assert value == pytest.approx(np.log(stats.poisson([0, 3]).pmf(x).mean()), abs=1e-6)
    assert slope.atoms[0] == pytest.approx(expected, abs=2e-4)


def test_rows_outside_the_support_are_impossible():
    np.testing.assert_array_equal(mx.Mixture(*model("binomial")).log_prob([-1, 0.5, 13]), -np.inf)


@pytest.mark.parametrize(
    ("kernel", "atoms", "cause"),
    [
        (kernels.Normal(), [0.0], "dict of"),
        (kernels.Normal(), {"mean": [0], "variance": [-1]}, "variance .* positive"),
        (kernels.Binomial(3), [1.5], "between 0 and 1"),
        (
            kernels.MultivariateNormal(),
            {"mean": [[0, 0]], "covariance": [[[1, 2], [2, 1]]]},
            "definite",
        ),
        (kernels.MultivariateNormal("diag"), {"mean": [[0, 0]], "covariance": [1]}, "shape"),
    ],
)
def test_atoms_outside_the_kernels_domain_are_refused(kernel, atoms, cause):
    with pytest.raises(ValueError, match=cause):
        mx.Mixture(kernel, mx.MixingMeasure([1], atoms))


def test_many_rows_of_full_normals_are_compiled_right(x64):
    """Some releases of jaxlib return garbage for a large product that is summed at once."""
    kernel, truth = model("full")
    means, covariances = (np.asarray(truth.atoms[name]) for name in ("mean", "covariance"))
    x = np.random.default_rng(0).normal(size=(20_000, 2))

    def logs(shift):
        atoms = {"mean": means + shift, "covariance": covariances * (1 + shift)}
        return kernel.log_densities(atoms, x, {})

    def expected(shift):
        laws = zip(means + shift, covariances * (1 + shift), strict=True)
        return np.array([stats.multivariate_normal(*law).logpdf(x) for law in laws])

    values, slopes = jax.jit(lambda shift: jax.jvp(logs, (shift,), (1.0,)))(0.0)
    np.testing.assert_allclose(values, expected(0), atol=1e-9)
    np.testing.assert_allclose(slopes, (expected(1e-6) - expected(-1e-6)) / 2e-6, atol=1e-5)
