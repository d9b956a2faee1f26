"""Censoring, backgrounds, penalties, richer constraints, and kernels of several parts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pandas as pd
import pytest
from samples import KEY, assert_close, draw, known_for, model, normals, quickly
from scipy import special, stats

import mixot as mx
from mixot import background, domains, kernels, penalties

slow = pytest.mark.slow


def assert_maximises(fit, log_likelihood, **options):
    assert float(fit.log_likelihood) == pytest.approx(
        log_likelihood(oracles.as_float64(fit.measure)), rel=1e-7
    )
    oracles.assert_local_minimum(lambda G: -log_likelihood(G), fit.measure, **options)


NEW = [
    "gamma",
    "skew normal",
    "student",
    "cauchy",
    "log-normal",
    "weibull",
    "beta",
    "negative binomial",
    "ghs",
    "von mises",
    "bernoulli",
    "independent",
    "linear regression",
    "poisson regression",
    "binomial regression",
    "gamma regression",
    "custom",
]


@pytest.mark.parametrize(
    "name", quickly(NEW, "gamma", "independent", "linear regression", "custom")
)
def test_mle_maximises_scipys_likelihood(name, x64):
    kernel, truth = model(name)
    known = known_for(kernel, 1000)
    x = draw(kernel, truth, 1000, known=known)
    fit = mx.fit(x, kernel, 2, key=KEY, known=known)
    assert_maximises(fit, lambda G: oracles.log_likelihood(kernel, G, x, known=known))
    assert fit.log_likelihood > oracles.log_likelihood(kernel, truth, x, known=known)


def test_one_laplace_location_is_the_median(dtype):
    x = normals((201, 3, 2))
    fit = mx.fit(x, kernels.LaplaceLocation(), 1, init=mx.MixingMeasure([1], [0]))
    assert float(fit.measure.atoms[0]) == pytest.approx(
        np.median(x), abs=2e-5 if dtype is np.float32 else 1e-7
    )


@pytest.mark.parametrize(
    "name",
    quickly(["weibull", "normal", "gamma", "negative binomial", "von mises", "custom"], "weibull"),
)
def test_censored_and_binned_rows_contribute_their_mass(name, x64):
    kernel, truth = model(name)
    x = draw(kernel, truth, 600)
    # A third are exact, a third binned, and a third known only to exceed a time of their own.
    kind, limit = np.arange(600) % 3, np.quantile(x, 0.7).round()
    lower = np.choose(kind, [x, np.floor(x / 2) * 2, np.minimum(x, limit)])
    upper = np.choose(
        kind,
        [
            x,
            lower + 2 - kernel.discrete,
            np.where(x < limit, x, np.pi if name == "von mises" else np.inf),
        ],
    )

    def log_likelihood(G):
        masses = [
            law.cdf(upper) - law.cdf(lower - kernel.discrete)
            for law in oracles.components(kernel, G.atoms)
        ]
        wide = lower < upper
        return np.log(G.weights @ np.array(masses)[:, wide]).sum() + oracles.log_likelihood(
            kernel, G, x[~wide]
        )

    rows = mx.Intervals(lower, upper)
    fit = mx.fit(rows, kernel, 2, key=KEY)
    assert_maximises(fit, log_likelihood, step=1e-3)
    assert_close(fit.mixture.log_prob(rows).sum(), fit.log_likelihood, 1e-9)


@slow
@pytest.mark.parametrize("name", ["gamma", "student", "negative binomial"])
def test_truncation_works_through_a_numerical_cdf(name, x64):
    kernel, truth = model(name)
    x = draw(kernel, truth, 2000)
    ends = np.quantile(x, [0.1, 0.97], method="nearest")
    x = x[(x >= ends[0]) & (x <= ends[1])]

    def log_likelihood(G):
        seen = [
            law.cdf(ends[1]) - law.cdf(ends[0] - kernel.discrete)
            for law in oracles.components(kernel, G.atoms)
        ]
        return oracles.log_likelihood(kernel, G, x) - len(x) * np.log(G.weights @ seen)

    fit = mx.fit(x, kernel, 2, init=truth, truncation=tuple(ends))
    assert_close(fit.log_likelihood, log_likelihood(oracles.as_float64(fit.measure)), 1e-8)
    assert fit.log_likelihood > log_likelihood(oracles.as_float64(truth))


def test_narrow_intervals_keep_their_digits_in_float32():
    mixture, lower = mx.Mixture(*model("normal")), np.float32([-2.5, 0.25, 7])
    upper = lower + np.float32(2**-14)
    expected = oracles.log_prob(*model("normal"), lower + 2.0**-15) - 14 * np.log(2)
    np.testing.assert_allclose(mixture.log_prob(mx.Intervals(lower, upper)), expected, atol=2e-5)


def test_zero_inflation_has_its_closed_form(x64):
    x = np.append(np.zeros(60), np.random.default_rng(0).poisson(2.5, 180))
    fit = mx.fit(x, kernels.Poisson(), 1, key=KEY, background=background.PointMass(0))
    mean = x[x > 0].mean()
    rate = mean + special.lambertw(-mean * np.exp(-mean)).real
    assert_close((fit.measure.atoms[0], fit.background_weight), (rate, 1 - x.mean() / rate), 1e-7)
    assert fit.measure.k == 1 and fit.parameter_count == 2
    share = fit.background_weight / np.mean(x == 0)
    assert_close(fit.mixture.responsibilities([0, 3]), np.array([[1 - share, share], [1, 0]]), 1e-7)


@slow
def test_a_point_mass_takes_the_rows_that_a_density_cannot(x64):
    kernel, truth = model("gamma")
    x = 1000 * draw(kernel, truth)
    plain = mx.fit(x, kernel, 2, key=KEY)
    fit = mx.fit(np.append(x, np.zeros(60)), kernel, 2, key=KEY, background=background.PointMass())
    assert_close((fit.measure, fit.background_weight), (plain.measure, 0.2), 1e-6)
    assert_close(
        fit.log_likelihood, plain.log_likelihood + 60 * np.log(0.2) + 240 * np.log(0.8), 1e-10
    )
    draws = fit.mixture.sample(KEY, 4000)
    assert np.mean(draws == 0) == pytest.approx(0.2, abs=0.03) and fit.mixture.cdf(
        0.0
    ) == pytest.approx(0.2)


@pytest.mark.parametrize(
    "case", quickly(["uniform", "uniform in the plane", "own"], "uniform in the plane")
)
def test_a_background_absorbs_the_noise(case, x64):
    kernel, truth = model("tied" if "plane" in case else "normal")
    x = draw(kernel, truth, 900)
    x = np.concatenate([x, np.random.default_rng(1).uniform(-30, 30, (100, *x.shape[1:]))])
    if case == "own":
        noise, density = (
            background.Density(lambda x: jax.scipy.stats.norm.logpdf(x, 0, 20)),
            stats.norm(0, 20).pdf(x),
        )
    else:
        noise, density = background.Uniform(), 1 / np.prod(np.ptp(x, axis=0))
    fit = mx.fit(x, kernel, 2, key=KEY, background=noise)

    def log_likelihood(G, share=float(fit.background_weight)):
        return np.log((1 - share) * np.exp(oracles.log_prob(kernel, G, x)) + share * density).sum()

    assert_maximises(fit, log_likelihood, shared=["covariance"])
    assert_close(fit.mixture.responsibilities(x)[:, 2].mean(), fit.background_weight, 1e-6)
    assert mx.wasserstein(fit.measure, truth) < 0.35
    assert fit.parameter_count == (9 if "plane" in case else 6)


@pytest.mark.parametrize("method", quickly([mx.MLE(), mx.KS(), mx.MMD()], mx.MLE()))
def test_fixed_weights_find_the_atoms_that_suit_them(method):
    kernel, truth = model("normal")
    x = draw(kernel, mx.MixingMeasure([0.25, 0.75], truth.atoms))
    for seed in range(8):
        fit = mx.fit(
            x, kernel, 2, key=jax.random.key(seed), method=method, fixed={"weights": [0.75, 0.25]}
        )
        np.testing.assert_array_equal(fit.measure.weights, [0.75, 0.25])
        np.testing.assert_allclose(fit.measure.atoms["mean"], [2, -2], atol=0.4)
    assert fit.parameter_count == 4


@pytest.mark.parametrize("optimizer", quickly([None, optax.lbfgs()], None))
def test_bounded_weights_reach_scipys_constrained_optimum(optimizer, x64):
    x, atoms = normals((150, -3, 1), (60, 0, 1), (30, 3, 1)), np.array([-3.0, 0, 3])
    start = mx.MixingMeasure(np.ones(3) / 3, atoms)
    options = {"init": start, "fixed": {"atoms": atoms}, "optimizer": optimizer}
    for upper, lower in [
        ([0.5, 1, 1], 0),
        ([0.5, 0.3, 1], 0),
        ([0.5, 1, 1], [0, 0, 0.4]),
        ([0.4, 0.35, 0.25], 0),
    ]:
        lower = np.broadcast_to(lower, 3)
        fit = mx.fit(x, kernels.NormalLocation(), 3, bounds={"weights": (lower, upper)}, **options)
        expected = oracles.optimize.minimize(
            lambda w: -np.log(stats.norm.pdf(x[:, None], atoms) @ w).mean(),
            np.ones(3) / 3,
            bounds=list(zip(lower, upper, strict=True)),
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-14,
        )
        np.testing.assert_allclose(fit.measure.weights, expected.x, atol=1e-5)


def test_any_field_or_entry_can_be_shared(x64):
    kernel, truth = model("linear regression")
    known = known_for(kernel, 240)
    x = draw(kernel, truth, known=known)
    shared = {"slopes": [False, True], "variance": True, "weights": True}
    fit = mx.fit(x, kernel, 2, init=truth, known=known, shared=shared)

    def loss(v):
        atoms = {"intercept": v[:2], "slopes": np.c_[v[2:4], v[[4, 4]]], "variance": v[[5, 5]]}
        return -oracles.log_likelihood(
            kernel, mx.measure.assemble(np.full(2, 0.5), atoms, None), x, known=known
        )

    G = oracles.as_float64(fit.measure)
    found = np.r_[
        G.atoms["intercept"],
        G.atoms["slopes"][:, 0],
        G.atoms["slopes"][0, 1],
        G.atoms["variance"][0],
    ]
    assert_close(-fit.log_likelihood, loss(found), 1e-10)
    assert oracles.optimize.minimize(loss, found).fun > loss(found) - 1e-8
    assert fit.parameter_count == 6


@pytest.mark.slow
def test_a_regression_does_not_depend_on_where_its_covariates_lie():
    kernel, truth = model("linear regression")
    z = known_for(kernel, 240)["covariates"]
    x = draw(kernel, truth, known={"covariates": z})
    plain, moved = (
        mx.fit(x, kernel, 2, key=KEY, known={"covariates": a})
        for a in (z, z * [1, 1e4] + [2000, 0])
    )
    assert_close(moved.log_likelihood, plain.log_likelihood, 1e-4)
    assert_close(
        np.sort(moved.measure.atoms["slopes"] * np.array([1, 1e4]), 0),
        np.sort(plain.measure.atoms["slopes"], 0),
        1e-3,
    )


def test_categorical_columns_count_their_own_levels(x64):
    x = np.random.default_rng(0).integers(0, [2, 4], (200, 2))
    fit = mx.fit(x, kernels.Categorical(), 3, key=KEY)
    assert fit.parameter_count == 14 and fit.measure.atoms.shape == (3, 2, 4)
    # Three classes can fit this table exactly.
    _, counts = np.unique(x, axis=0, return_counts=True)
    assert_close(fit.log_likelihood, counts @ np.log(counts / 200), 1e-9)


@slow
def test_codes_that_start_at_one_add_no_parameters():
    x = np.random.default_rng(0).integers(1, [3, 5], (200, 2))
    assert mx.fit(x, kernels.Categorical(), 3, key=KEY, starts=1).parameter_count == 14


def test_two_patterns_are_two_classes():
    x = np.repeat([[0, 0, 0], [1, 1, 1]], 50, 0)
    G = mx.fit(x, kernels.Bernoulli(), 4, key=KEY).measure
    np.testing.assert_allclose(G.weights, [0.5, 0.5, 0, 0], atol=1e-6)
    np.testing.assert_array_equal(G.atoms[:2], [[0, 0, 0], [1, 1, 1]])


@slow
def test_a_fixed_probability_leaves_the_others_in_proportion(x64):
    x = np.repeat([0, 1, 2, 3], [10, 20, 30, 40])
    options = {"fixed": [0.4, np.nan, np.nan, np.nan], "bounds": (None, [1, 1, 1, 0.2])}
    fit = mx.fit(x, kernels.Categorical(), 1, key=KEY, **options)
    assert_close(fit.measure.atoms[0], np.array([0.4, 0.16, 0.24, 0.2]), 1e-7)
    assert fit.parameter_count == 2


@pytest.mark.parametrize(
    "name",
    quickly(["independent", "bernoulli", "categorical", "laplace in the plane"], "bernoulli"),
)
def test_missing_cells_are_marginalised_in_traced_data_too(name, x64):
    kernel, truth = model(name)
    x = draw(kernel, truth, 500)
    x[np.random.default_rng(1).random(x.shape) < 0.2] = np.nan
    known = None if kernel.masks_freely else {"observed": ~np.isnan(x)}
    fit = jax.jit(lambda x: mx.fit(x, kernel, 2, init=truth, known=known))(x)
    assert_close(fit.log_likelihood, oracles.log_likelihood(kernel, fit.measure, x), 1e-7)
    assert fit.converged and fit.log_likelihood > oracles.log_likelihood(kernel, truth, x)
    assert_close(fit.mixture.log_prob(x).sum(), fit.log_likelihood, 1e-7)


def test_a_loss_takes_traced_columns_of_different_families():
    kernel, truth = model("independent")
    x, loss = draw(kernel, truth, 20), mx.MMD(1.0).loss
    assert_close(jax.jit(lambda x: loss(kernel, truth, x))(x), loss(kernel, truth, x), 1e-5)


@pytest.mark.slow
def test_angles_keep_their_order_and_distances_under_rotation():
    kernel, truth = model("von mises")
    x = draw(kernel, truth)
    fits = [mx.fit(x + turn, kernel, 2, key=KEY).measure for turn in (0, 1.0, 2 * np.pi)]
    assert_close(fits[1].weights, fits[0].weights, 1e-4)
    assert fits[1].atoms["location"][1] < -2 and mx.wasserstein(fits[0], fits[2]) < 1e-3
    assert float(mx.wasserstein(*fits[:2])) == pytest.approx(1, abs=1e-3)


def test_penalties_are_subtracted_from_the_total_likelihood(x64):
    kernel, truth = model("normal")
    x = 10 * draw(kernel, truth)
    own = [
        penalties.Weights(5.0),
        penalties.Variances(2.0, 40.0),
        lambda G: 0.3 * G.atoms["mean"].var(),
    ]

    def penalised(G):
        ratios = G.atoms["variance"] / 40
        rest = 5 * np.log(G.weights).sum() - 2 * (1 / ratios + np.log(ratios) - 1).sum()
        return oracles.log_likelihood(kernel, G, x) + rest - 0.3 * G.atoms["mean"].var()

    fit = mx.fit(x, kernel, 2, key=KEY, method=mx.MLE(own))
    assert_close(-240 * fit.objective, penalised(oracles.as_float64(fit.measure)), 1e-11)
    assert_close(fit.log_likelihood, oracles.log_likelihood(kernel, fit.measure, x), 1e-11)
    oracles.assert_local_minimum(lambda G: -penalised(G), fit.measure, step=1e-3)


@slow
@pytest.mark.parametrize("name", ["normal", "full"])
def test_the_default_penalty_on_variances_stops_a_collapse_and_no_more(name):
    kernel, _ = model(name)
    zero = np.zeros(2) if name == "full" else 0
    x = normals((100, zero, 1), (100, zero + 5000, 1), (10, zero + 20, 0))
    fit = mx.fit(x, kernel, 3, key=KEY, method=mx.MLE(penalties.Variances()))
    spread = jax.tree.leaves(fit.measure.atoms)[1 if name == "normal" else 0].reshape(3, -1)[:, 0]
    assert fit.status == mx.Status.CONVERGED and 1e-3 < spread[1] < 0.2
    np.testing.assert_allclose(spread[::2], 1, atol=0.35)


@slow
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e4, 100), (0, 1e-5)])
def test_a_users_kernel_needs_no_hint_of_the_units(shift, scale):
    kernel, truth = model("custom")
    x = draw(kernel, truth)
    plain = kernels.Custom(
        {"location": domains.Real(), "scale": domains.Positive()}, kernel.functions["log_density"]
    )
    G = mx.fit(shift + scale * x, plain, 2, key=KEY).measure
    np.testing.assert_allclose((G.atoms["location"] - shift) / scale, [-3, 3], atol=0.25)


class Decoder(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, x, code):
        return jax.scipy.stats.norm.logpdf(x, 3 * code[0] + self.network(code)).sum()


@slow
def test_a_density_with_a_network_is_fitted_batched_and_differentiated(x64):
    decoder = Decoder(eqx.nn.MLP(1, 2, 8, 1, jnp.tanh, key=jax.random.key(0)))
    x = normals((100, [-3, -3], 1), (100, [3, 3], 1))

    def fit(decoder, x):
        return mx.fit(x, kernels.Custom(domains.Real((1,)), decoder, columns=2), 2, key=KEY)

    batch = jax.vmap(lambda x: fit(decoder, x))(np.stack([x, x + 1]))
    assert batch.converged.all() and np.allclose(batch.measure.weights, 0.5, atol=0.01)

    def code(step):
        moved = jax.tree.map(lambda a: a * (1 + step) if eqx.is_array(a) else a, decoder)
        return fit(moved, x).measure.atoms[1, 0]

    assert_close(jax.grad(code)(0.0), (code(1e-5) - code(-1e-5)) / 2e-5, 1e-4)


def test_a_simulator_whose_draws_ignore_a_parameter_is_refused():
    kernel = kernels.Custom(
        domains.Positive(), draw=lambda key, rate: jax.random.poisson(key, rate)
    )
    with pytest.raises(ValueError, match="no derivative"):
        mx.fit([1.0, 2.0, 5.0], kernel, 1, key=KEY, method=mx.MMD())


@pytest.mark.parametrize(
    "name", ["shared", "full", "categorical", "independent", "binomial", "linear regression"]
)
def test_unconstrained_arrays_map_to_valid_measures_and_back(name):
    kernel, truth = model(name)
    free, rng = mx.Unconstrained(kernel, truth), np.random.default_rng(0)
    assert_close(free.measure, truth, 1e-6)
    moved = jax.tree.map(lambda a: a + rng.normal(size=a.shape), free).measure
    mx.Mixture(kernel, mx.MixingMeasure(moved.weights, moved.atoms))
    if name == "shared":
        assert np.ptp(moved.atoms["variance"]) == 0


@slow
@pytest.mark.parametrize("method", [mx.MLE(penalties.Weights(100.0)), mx.MMD(1.0)])
def test_minibatches_train_a_measure_to_the_fit(method):
    kernel, truth = model("normal")
    x, adam = (
        jnp.asarray(draw(kernel, truth, 2000)),
        optax.adam(optax.cosine_decay_schedule(0.1, 1500)),
    )

    def step(carry, key):
        free, state = carry
        batch = jax.random.choice(key, x, (128,))
        gradient = jax.grad(lambda free: method.loss(kernel, free.measure, batch, n=2000))(free)
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(free, updates), state), None

    free = mx.Unconstrained(
        kernel, mx.MixingMeasure([0.5, 0.5], {"mean": [-1, 1], "variance": [2, 2]})
    )
    (free, _), _ = jax.lax.scan(
        step, (free, adam.init(free)), jax.random.split(jax.random.key(0), 1500)
    )
    assert mx.wasserstein(free.measure, mx.fit(x, kernel, 2, key=KEY, method=method).measure) < 0.05


STREAMS = {
    "normal": ("normal", mx.MLE()),
    "missing cells": ("full", mx.MLE()),
    "kinks": ("laplace", mx.MLE()),
    "regression": ("poisson regression", mx.MLE(penalties.Weights(50.0))),
    "MMD": ("location", mx.MMD(1.0)),
    "moments": ("poisson", mx.Moments()),
}


@pytest.mark.parametrize("case", quickly(STREAMS, "normal"))
def test_a_stream_gives_the_fit_of_all_its_rows(case, x64):
    name, method = STREAMS[case]
    kernel, truth = model(name)
    known = known_for(kernel, 3000)
    x, weights = draw(kernel, truth, 3000, known=known), np.arange(3000) % 3
    if case == "missing cells":
        x[2000:, 1] = np.nan
    cuts = [slice(start, start + 1000) for start in (0, 1000, 2000)]
    blocks = [
        jax.tree.map(lambda a, cut=cut: a[cut], {"x": x, "weights": weights, "known": known})
        for cut in cuts
    ]
    streamed = mx.fit(mx.Stream(blocks, sample=200), kernel, 2, key=KEY, method=method)
    whole = mx.fit(x, kernel, 2, init=truth, method=method, weights=weights, known=known)
    assert_close(streamed.measure, whole.measure, 1e-3 if case == "kinks" else 1e-5)
    assert_close((streamed.log_likelihood, streamed.n), (whole.log_likelihood, whole.n), 1e-7)


@slow
@pytest.mark.parametrize("method", [mx.MMD(), mx.MLE(penalties.Variances())], ids=["MMD", "MLE"])
@pytest.mark.parametrize("slopes", [(3, 5), (-2, 2)])
def test_a_regressions_defaults_follow_its_noise_and_not_its_responses(method, slopes):
    rng = np.random.default_rng(0)
    z, first = rng.uniform(-20, 80, (500, 2)), np.arange(500) < 200
    y = np.where(first, 10 + slopes[0] * z[:, 0], 50 + slopes[1] * z[:, 0]) + rng.normal(size=500)
    G = mx.fit(y, kernels.Regression(), 2, key=KEY, method=method, known={"covariates": z}).measure
    np.testing.assert_allclose(G.atoms["slopes"], np.c_[slopes, [0, 0]], atol=0.02)
    np.testing.assert_allclose(G.atoms["variance"], 1, atol=0.35)


@slow
def test_a_uniform_background_spans_the_intervals():
    counts, edges = np.histogram(np.append(normals((700, 5, 1)), np.arange(300) / 15), 10, (0, 20))
    rows, options = mx.Intervals(edges[:-1], edges[1:]), {"key": KEY, "weights": counts}
    fit = mx.fit(rows, kernels.Normal(), 1, background=background.Uniform(), **options)
    assert float(fit.background_weight) == pytest.approx(0.3, abs=0.01)
    assert (fit.mixture.background.lower, fit.mixture.background.upper) == (0, 20)


def test_a_uniform_background_on_counts_sums_to_one():
    options = {"background": background.Uniform(-0.5, 10.5), "background_weight": 0.5}
    mixture = mx.Mixture(*model("poisson"), **options)
    assert np.exp(mixture.log_prob(np.arange(50))).sum() == pytest.approx(1, abs=1e-5)


def test_a_users_known_values_cannot_pose_as_censoring():
    with pytest.raises(ValueError, match="meaning of their own"):
        kernels.Custom(domains.Real(), lambda x, atom, lower: 0.0, known="lower")


GAMMA, COUNTS = kernels.Gamma(), kernels.Poisson()


@pytest.mark.parametrize(
    ("x", "kernel", "options", "cause"),
    [
        ([1.0, 0.0], GAMMA, {}, "positive for Gamma.*Row 1"),
        ([0.5, 1 - 1e-12, 0.2], kernels.Beta(), {}, "row 1 .*edge.*jax_enable_x64"),
        ([[0, 2]], kernels.Bernoulli(), {}, "0 or 1"),
        ([[0, 3]], kernels.Categorical(3), {}, "below the levels"),
        ([[4, 5]], kernels.Multinomial(10), {}, "add up to the trials"),
        (
            [[1.0, 2.5]],
            kernels.Independent({"size": GAMMA, "visits": COUNTS}),
            {},
            "'visits'.*whole",
        ),
        ([1.0, 2.0], kernels.Regression(), {}, "covariates"),
        ([1.0, 2.0], kernels.Regression(), {"known": {"covariates": [1, np.nan]}}, "finite. Row 1"),
        (mx.Intervals([0, 3], [1, 2]), GAMMA, {}, "lower <= upper.*Row 1"),
        (mx.Intervals([1, -3], [2, -2]), GAMMA, {}, "positive.*Row 1"),
        (mx.Intervals([1.2], [1.8]), COUNTS, {}, "whole number"),
        (mx.Intervals([1], [2]), GAMMA, {"method": mx.KS()}, r"Intervals. Use MLE\(\)\."),
        ([1, 2], COUNTS, {"fixed": {"weights": [0.5, 0.6]}}, "cannot sum to one"),
        ([1, 2], COUNTS, {"shared": "rate"}, "keys among"),
        ([1, 2], COUNTS, {"method": mx.MLE(penalties.Variances())}, "variance or a scale"),
        ([1, 2], COUNTS, {"background": background.Uniform(), "method": mx.MMD()}, "background"),
        ([3.0, 3.0], GAMMA, {"background": background.Uniform()}, "lower < upper"),
        (mx.Intervals([1, 2], [1, np.inf]), GAMMA, {"background": background.Uniform()}, "open"),
        (
            [[1.0, 2], [0, 0], [0, 3]],
            kernels.Independent([GAMMA, GAMMA]),
            {"background": background.PointMass()},
            "positive.*Row 2",
        ),
        (
            pd.DataFrame({"age": [30, 50], "visits": [1, 2]}),
            kernels.Independent({"visits": COUNTS, "age": GAMMA}),
            {},
            "same order",
        ),
        (
            [1.0, 2, 4, 3],
            kernels.Regression(),
            {"known": {"covariates": [[0, 1], [1, 1], [2, 1], [5, 1]]}},
            "Covariate 1 is constant",
        ),
        (mx.Stream([[1, 2], [3, -1]]), COUNTS, {}, "block 1.*negative"),
    ],
)
def test_bad_input_names_its_cause(x, kernel, options, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        mx.fit(x, kernel, 2, key=KEY, **options)
