"""Every kernel's density is SciPy's, and all else that it offers agrees with that density."""

import itertools

import jax
import jax.numpy as jnp
import laws
import numpy as np
import oracles
import pytest
from samples import EVERY_MODEL, KEY, assert_close, draw, known_for, model
from scipy import integrate, special, stats

import mixot as mx
from mixot import kernels

WITH_DENSITY = [name for name in EVERY_MODEL if name != "simulator"]
ON_THE_LINE = [name for name in WITH_DENSITY if not mx.Mixture(*model(name)).row_shape]


class Component:
    """The second atom of a model, for one row's known values, with a rule that integrates it."""

    def __init__(self, name):
        kernel, G = model(name)
        self.mixture = mx.Mixture(
            kernel, mx.MixingMeasure([1], jax.tree.map(lambda a: a[1:], G.atoms))
        )
        self.kernel, self.given = self.mixture.kernel, known_for(kernel, 1)
        self.atom, self.other = (jax.tree.map(lambda a, j=j: a[j], G.atoms) for j in (1, 0))
        self.known = {name: value[0] for name, value in (self.given or {}).items()}
        self.law, self.other_law = oracles.components(kernel, G.atoms, self.known)[::-1]

    def known_for(self, n):
        return self.given and {name: value.repeat(n, 0) for name, value in self.given.items()}

    def rule(self, law=None):
        """Points and SciPy's masses on them."""
        x, cell = grid(law or self.law, self.kernel)
        return x, cell * np.exp(laws.log_density(law or self.law, x)), cell


def grid(law, kernel, panels=400):
    """Points that span a law, and the volume of each."""
    if isinstance(kernel, kernels.Multinomial):
        x = np.array([p for p in itertools.product(range(11), repeat=3) if sum(p) == 10], float)
        return x, np.ones(len(x))
    if hasattr(law, "laws") or hasattr(law, "cov"):
        own = getattr(law, "laws", None) or map(stats.norm, law.mean, np.sqrt(np.diag(law.cov)))
        x, cells = zip(*(grid(column, None, 12) for column in own), strict=True)
        x, cells = (np.stack(np.meshgrid(*a), -1).reshape(-1, len(a)) for a in (x, cells))
        return x, cells.prod(1)
    if not laws._is_continuous(law):
        x = np.arange(law.ppf(1 - 1e-14) + 1)
        return x, np.ones(len(x))
    if isinstance(kernel, kernels.VonMises):
        edges = np.linspace(-np.pi, np.pi, panels + 1)
    elif isinstance(kernel, kernels.GHS):
        edges = law.mean() + law.std() * np.linspace(-30, 30, panels + 1)
    else:
        levels = special.ndtr(np.linspace(-7, 0, panels // 2 + 1))
        edges = np.append(law.ppf(levels), law.isf(levels[-2::-1]))
    nodes, weights = special.roots_legendre(8)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


@pytest.mark.parametrize("name", WITH_DENSITY)
def test_the_density_is_scipys(name, dtype):
    kernel, G = model(name)
    known = known_for(kernel, 50)
    x = draw(kernel, G, 50, known=known)
    found = mx.Mixture(kernel, G).log_prob(x, known)
    assert found.dtype == dtype
    assert_close(found, oracles.log_prob(kernel, G, x, known), 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", WITH_DENSITY)
def test_the_density_sums_to_one_and_gives_the_moments_and_characteristic_function(name, x64):
    own = Component(name)
    x, _, cell = own.rule()
    mass = cell * np.exp(own.mixture.log_prob(x, own.known_for(len(x))))
    assert mass.sum() == pytest.approx(1, abs=1e-7)

    w = np.linspace(0.3, -0.2, x[0].size).reshape(x.shape[1:]) / (10 if "negative" in name else 1)
    w = np.array(2.0) if name == "von mises" else w

    @jax.jit
    def offered():
        moments = own.kernel.mean_and_variance(own.atom, own.known)
        return *moments, own.kernel.characteristic(jnp.asarray(w), own.atom, own.known)

    mean, variance, characteristic = offered()
    phases = (x * w).reshape(len(x), -1).sum(1)
    heavy = name in ("cauchy", "student", "student of known df")
    np.testing.assert_allclose(
        characteristic, mass @ np.exp(1j * phases), atol=5e-3 if heavy else 1e-5
    )
    if name == "cauchy":
        assert np.isnan(mean) and variance == np.inf
        return
    deviations = (x - mean).reshape(len(x), -1)
    if name == "von mises":
        deviations = np.angle(np.exp(1j * deviations))
    covariance = deviations.T * mass @ deviations
    np.testing.assert_allclose(mass @ deviations, 0, atol=1e-5)
    expected = covariance if np.ndim(variance) == 2 else np.diag(covariance)
    np.testing.assert_allclose(np.broadcast_to(variance, expected.shape), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("name", ON_THE_LINE)
def test_the_cdf_accumulates_the_density(name, dtype):
    own = Component(name)
    x, mass, _ = own.rule()
    if own.kernel.discrete:
        points, expected = x + 0.5, np.cumsum(mass)
    else:
        # Gauss's nodes are symmetric in each panel, so its first and last give its ends.
        panels = x.reshape(-1, 8)
        node = special.roots_legendre(8)[0][-1]
        points = panels.mean(1) + (panels[:, -1] - panels.mean(1)) / node
        expected = np.cumsum(mass.reshape(-1, 8).sum(1))
    points, expected = np.append(points, [-np.inf, np.inf]), np.append(expected, [0, 1])
    found = own.mixture.cdf(points, own.known_for(len(points)))
    np.testing.assert_allclose(found, expected, atol=3e-5 if dtype is np.float32 else 1e-8)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_draws_follow_scipys_law(name):
    kernel, G = model(name)
    known = known_for(kernel, 10_000)
    ours = np.asarray(mx.Mixture(kernel, G).sample(KEY, 10_000, known)).reshape(10_000, -1)
    theirs = draw(kernel, G, 10_000, known=known).reshape(10_000, -1)
    if known:
        ours, theirs = (np.column_stack([a, known["covariates"]]) for a in (ours, theirs))
    for direction in [*np.eye(ours.shape[1]), np.arange(ours.shape[1]) * 2 - 1]:
        assert stats.ks_2samp(ours @ direction, theirs @ direction).pvalue > 1e-4


SMOOTHED = [name for name in ON_THE_LINE if name not in ("cauchy", "von mises")]


@pytest.mark.parametrize("name", SMOOTHED)
def test_the_terms_of_mmd_are_integrals_of_the_density(name, x64):
    own = Component(name)
    (x, mass, _), (y, other_mass, _) = own.rule(), own.rule(own.other_law)
    centre = x[np.searchsorted(np.cumsum(mass), [0.05, 0.5, 0.9])]
    bandwidth = (centre[2] - centre[0]) / 4 + 0.5 * own.kernel.discrete

    def ker(a, b):
        return np.exp(-0.5 * ((a[:, None] - b) / bandwidth) ** 2)

    @jax.jit
    def terms(bandwidth, centre):
        means = jax.vmap(lambda c: own.kernel.rkhs_mean(bandwidth, c, own.atom, own.known))(centre)
        return means, own.kernel.rkhs_product(bandwidth, own.atom, own.other, own.known)

    means, product = terms(bandwidth, centre)
    np.testing.assert_allclose(means, ker(centre, x) @ mass, atol=1e-6)
    np.testing.assert_allclose(product, mass @ ker(x, y) @ other_mass, atol=1e-5)


def test_mmd_measures_angles_by_their_chord(x64):
    own = Component("von mises")
    (x, mass, _), (_, other_mass, _) = own.rule(), own.rule(own.other_law)
    ker = np.exp(-0.5 * abs(np.exp(1j * x[:, None]) - np.exp(1j * x)) ** 2 / 0.4**2)
    width = jnp.array(0.4)
    assert_close(own.kernel.rkhs_mean(width, x[7], own.atom, {}), ker[7] @ mass, 1e-9)
    assert_close(
        own.kernel.rkhs_product(width, own.atom, own.other, {}), mass @ ker @ other_mass, 1e-9
    )


EXTREMES = {
    "a gamma of small shape": (kernels.Gamma(0.05), 2.0, [1e-30, 1e-5, 1.0, 20.0]),
    "a gamma of large shape": (kernels.Gamma(1e5), 1.0, [98_500, 1e5, 102_000]),
    "a beta with two poles": (
        kernels.Beta(),
        {"alpha": 0.2, "beta": 0.1},
        [2**-40, 0.5, 1 - 2**-20],
    ),
    "a t with no mean": (kernels.StudentT(0.7, 1.0), 0.0, [-1e4, 0.1, 30.0]),
    "a t that is nearly normal": (kernels.StudentT(1e4, 1.0), 0.0, [-12.0, 0.1, 7.0]),
    "nearly a poisson": (kernels.NegativeBinomial(1e5), 20.0, [0.0, 20.0, 60.0]),
    "a very wide count": (kernels.NegativeBinomial(0.2), 500.0, [0.0, 100.0, 30_000.0]),
    "nearly a half-normal": (
        kernels.SkewNormal(),
        {"location": 0.0, "squared_scale": 1.0, "shape": 40.0},
        [-0.1, 0.01, 4.0],
    ),
}


@pytest.mark.parametrize("case", EXTREMES)
def test_densities_and_tails_keep_their_digits_at_the_extremes(case, dtype):
    kernel, atom, x = EXTREMES[case]
    atom, x = jax.tree.map(dtype, atom), np.array(x, dtype)
    (law,) = oracles.components(kernel, jax.tree.map(np.atleast_1d, atom))

    @jax.jit
    @jax.vmap
    def offered(x):
        return kernel.log_density(x, atom, {}), *kernel.log_tails(x, atom, {})

    exact = x.astype(float)
    expected = laws.log_density(law, exact), np.log(law.cdf(exact)), np.log(law.sf(exact))
    np.testing.assert_allclose(offered(x), expected, 1e-5, 3e-3 if dtype is np.float32 else 1e-5)


def test_the_cdf_has_two_derivatives_in_a_shape(x64):
    def cdf(shape):
        G = mx.MixingMeasure([1.0], {"shape": shape[None], "rate": jnp.ones(1)})
        return mx.Mixture(kernels.Gamma(), G).cdf(2.0)

    def weighted(power):
        return integrate.quad(
            lambda x: (np.log(x) - special.psi(3)) ** power * stats.gamma(3).pdf(x), 0, 2
        )[0]

    found = jax.jit(jax.value_and_grad(jax.grad(cdf)))(3.0)
    expected = weighted(1), weighted(2) - special.polygamma(1, 3) * weighted(0)
    np.testing.assert_allclose(found, expected, rtol=1e-7)
