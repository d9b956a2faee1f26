"""Standard errors, influence, intervals and the bootstrap, against formulas and refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import KEY, assert_close, draw, known_for, model, normals, quickly
from scipy import special, stats

import mixot as mx
from mixot import kernels

slow = pytest.mark.slow
NORMAL, TRUTH = model("normal")
X = draw(NORMAL, TRUTH)


def fit_normals(x=X, **options):
    return mx.fit(x, NORMAL, 2, key=KEY, **options)


def flat(estimates):
    return np.concatenate(
        [np.ravel(a) for a in jax.tree.leaves((estimates.weights, estimates.atoms))]
    )


def test_the_covariance_is_hubers_sandwich(x64):
    def logs(v):
        laws = stats.norm(v[1:3], np.sqrt(v[3:]))
        return np.log(laws.pdf(X[:, None]) @ [v[0], 1 - v[0]])

    def slopes(function, v):
        return np.array([(function(v + h) - function(v - h)) / 2e-4 for h in 1e-4 * np.eye(5)])

    fit = fit_normals()
    at = np.delete(flat(fit.measure), 1)
    scores, bread = slopes(logs, at), np.linalg.inv(slopes(lambda v: slopes(logs, v).sum(1), at))
    expected, kept = bread @ scores @ scores.T @ bread, [0, 2, 3, 4, 5]
    assert_close(fit.covariance[np.ix_(kept, kept)], expected, 1e-5)
    assert_close(flat(fit.standard_errors)[kept], np.sqrt(np.diag(expected)), 1e-5)
    assert fit.parameter_names[1:3] == [("weight", 1), ("mean", 0)]

    counts = np.arange(240) % 3
    repeated, weighted = fit_normals(np.repeat(X, counts)), fit_normals(weights=counts)
    assert_close(weighted.standard_errors, repeated.standard_errors, 1e-6)


@pytest.mark.parametrize("method", quickly(["MLE", "MMD", "Moments"], "MLE"))
def test_influence_predicts_leaving_a_row_out(method, x64):
    kernel, truth = model("normal" if method == "MLE" else "location")
    x = draw(kernel, truth)

    def fit(weights):
        return mx.fit(x, kernel, 2, key=KEY, method=getattr(mx, method)(), weights=weights)

    whole = fit(np.ones(240))
    rows, influence = np.arange(0, 240, 8), whole.influence()
    changes = np.array([flat(whole.measure) - flat(fit(np.arange(240) != i).measure) for i in rows])
    predicted = np.array([flat(jax.tree.map(lambda a, i=i: a[i], influence)) for i in rows])
    assert np.linalg.norm(predicted - changes) < 0.15 * np.linalg.norm(changes)


def test_intervals_stay_in_their_domains_and_fill_the_summary(x64):
    fit = fit_normals()
    (lower, upper), errors, G = fit.intervals(0.9), fit.standard_errors, fit.measure
    reach = stats.norm.ppf(0.95) * flat(errors)
    assert_close(upper.atoms["mean"], G.atoms["mean"] + reach[2:4], 1e-9)
    variance, p = G.atoms["variance"], G.weights
    assert_close(lower.atoms["variance"], variance * np.exp(-reach[4:] / variance), 1e-9)
    assert_close(upper.weights, special.expit(special.logit(p) + reach[:2] / p / (1 - p)), 1e-9)

    table = fit.summary(0.9)
    assert table.columns["Parameter"][:3] == ["weight", "mean", "variance"]
    assert table.columns["95%"][1] == pytest.approx(float(upper.atoms["mean"][0]))
    assert f"{G.atoms['mean'][0]:.3f}" in str(table) and r"95\% \\" in table.to_latex()


def test_intervals_are_withheld_where_components_overlap_or_a_variance_collapses(x64):
    overlapping = fit_normals(normals((120, -0.8, 1), (120, 0.8, 1)))
    assert np.isnan(flat(overlapping.intervals()[0])).all()
    assert "withheld" in str(overlapping.summary())
    collapsed = fit_normals(normals((200, 0, 1), (10, 10, 0)))
    assert np.isnan(flat(collapsed.intervals()[0])).all()
    assert "No intervals" in str(collapsed.summary())
    assert np.isnan(collapsed.standard_errors.atoms["variance"]).tolist() == [False, True]


@slow
def test_a_fit_with_an_empty_atom_is_singular(x64):
    fit = mx.fit(normals((200, 0, 0.7)), kernels.NormalLocation(), 2, key=KEY)
    assert fit.measure.order == 1 and np.isnan(fit.standard_errors.atoms[1])
    assert np.isnan(fit.intervals()[0].atoms).all() and "singular" in str(fit.summary())


@slow
def test_sampling_weights_give_the_survey_variance_in_any_scale(x64):
    x, w = normals((200, 3, 2)), np.random.default_rng(1).lognormal(size=200)
    expected = np.linalg.norm(w * (x - np.average(x, weights=w))) / w.sum()
    for scale in (1, 1000):
        options = {"weights": scale * w, "weighting": "sampling"}
        fit = mx.fit(x, kernels.NormalLocation(), 1, key=KEY, **options)
        assert_close((fit.standard_errors.atoms[0], fit.n), (expected, 200), 1e-9)
    assert_close(mx.bootstrap(fit, KEY, 2000).standard_errors.atoms[0], expected, 0.1)


@slow
def test_a_regressions_errors_are_whites(x64):
    z = 50 + known_for(kernels.Regression(), 300)["covariates"]
    y = z @ [1, -2] + normals((300, 0, 1)) * (z[:, 0] - 50)
    design = np.c_[np.ones(300), z]
    pulls = np.linalg.pinv(design) * (y - design @ np.linalg.lstsq(design, y)[0])
    errors = mx.fit(y, kernels.Regression(), 1, key=KEY, known={"covariates": z}).standard_errors
    found = np.append(errors.atoms["intercept"], errors.atoms["slopes"])
    np.testing.assert_allclose(found, np.linalg.norm(pulls, axis=1), 1e-6)


@slow
def test_a_medians_error_is_not_that_of_its_kink():
    x = np.random.default_rng(0).laplace(size=10_000)
    errors = mx.fit(x, kernels.LaplaceLocation(), 1, key=KEY).standard_errors
    assert float(errors.atoms[0]) == pytest.approx(0.01, rel=0.2)


@slow
def test_fixed_values_are_certain_and_bounded_ones_are_not(x64):
    options = {"fixed": {"mean": [-2, np.nan]}, "bounds": {"variance": (0.7, None)}}
    fit = fit_normals(**options)
    errors = fit.standard_errors.atoms
    assert errors["mean"][0] == 0 < errors["mean"][1] and np.isnan(errors["variance"][0])
    assert "fixed" in str(fit.summary())
    refits = mx.bootstrap(fit_normals(bounds={"mean": (-1, None)}), KEY, 50)
    assert np.isnan(refits.standard_errors.atoms["mean"]).tolist() == [True, False]


@slow
def test_a_least_weight_beside_a_background_binds_the_errors_too():
    x = np.append(normals((30, -3, 1), (200, 3, 1)), np.linspace(-20, 20, 20))
    options = {"key": KEY, "background": mx.background.Uniform()}
    for least in np.linspace(0.2, 0.33, 14):
        fit = mx.fit(x, kernels.NormalLocation(), 2, min_weight=least, **options)
        errors, rest = fit.standard_errors, 1 - fit.background_weight
        # The first weight is least / rest, so only the background's moves it.
        assert_close(errors.weights[0], least / rest**2 * errors.background, 1e-3)


@slow
def test_an_offset_withholds_no_interval_in_float32():
    fit = fit_normals(X + 1e4, weights=np.full(240, 4000))
    assert np.isfinite(flat(fit.intervals()[0])).all()


@slow
def test_a_users_names_stay_text():
    kernel = kernels.Independent({"<b>a_1": kernels.Poisson(), "b": kernels.Poisson()})
    table = mx.fit(np.arange(40).reshape(20, 2), kernel, 1, key=KEY).summary()
    assert "&lt;b&gt;a_1" in table._repr_html_() and "<b>" not in table._repr_html_()
    assert r"a\_1" in table.to_latex()


@slow
def test_a_batch_of_fits_has_each_members_errors():
    x = np.stack([X, 1e4 * X[::-1]]).astype(np.float32)
    fits = jax.jit(jax.vmap(fit_normals))(x)
    assert_close(
        fits.standard_errors.weights, np.tile(fit_normals().standard_errors.weights, (2, 1)), 1e-3
    )
    assert_close(fits.influence().weights[1], fits[0].influence().weights[::-1], 1e-3)


AGREEMENTS = [
    *((name, "MLE") for name in ("normal", "tied", "full", "poisson", "gamma", "von mises")),
    *((name, "MLE") for name in ("categorical", "linear regression")),
    ("normal", "MMD"),
    ("poisson", "Moments"),
    ("normal", "Hellinger"),
]


@pytest.mark.parametrize("pair", quickly(AGREEMENTS, ("normal", "MLE")), ids="-".join)
def test_the_bootstrap_agrees_with_the_sandwich(pair, x64):
    (kernel, truth), n = model(pair[0]), 240 if pair == ("normal", "MLE") else 3000
    known = known_for(kernel, n)
    x = draw(kernel, truth, n, known=known)
    fit = mx.fit(x, kernel, 2, key=KEY, method=getattr(mx, pair[1])(), known=known)
    refits = mx.bootstrap(fit, KEY, 300)
    np.testing.assert_allclose(flat(refits.standard_errors), flat(fit.standard_errors), 0.2)
    ours, normal = (
        flat(upper) - flat(lower) for lower, upper in (refits.intervals(), fit.intervals())
    )
    np.testing.assert_allclose(ours, normal, 0.25)
    assert "300 refits" in str(refits.summary())
    moved = mx.MixingMeasure(fit.measure.weights[::-1], fit.measure.atoms)
    assert refits.contains(truth, 0.99) and not refits.contains(moved, 0.5)


@slow
def test_label_switching_cannot_disturb_a_bootstrap():
    fit = mx.fit(
        normals((100, -3, 1), (100, 3, 1)),
        NORMAL,
        2,
        init=mx.MixingMeasure([0.5, 0.5], {"mean": [3, -3], "variance": [1, 1]}),
    )
    refits = mx.bootstrap(fit, KEY, 200, search=True)
    assert (refits.measures.atoms["mean"][:, 0] > 2).all()


@slow
def test_groups_widen_the_errors_of_repeated_rows():
    x, kernel = normals((100, 0, 1)), kernels.NormalLocation()
    fit = mx.fit(np.repeat(x, 9), kernel, 1, key=KEY)
    refits = mx.bootstrap(fit, KEY, groups=np.repeat([f"g{i}" for i in range(100)], 9))
    assert_close(refits.standard_errors.atoms[0], x.std() / 10, 0.1)
    assert_close(fit.standard_errors.atoms[0], x.std() / 30, 1e-4)


@slow
@pytest.mark.parametrize("case", ["frequencies", "truncation"])
def test_a_parametric_bootstrap_has_the_models_own_variance(case):
    if case == "frequencies":
        fit = mx.fit([0, 8], kernels.Poisson(), 1, key=KEY, weights=[50, 50])
        expected = np.sqrt(4 / 100)
    else:
        x = abs(normals((400, 0, 1)))
        fit = mx.fit(x, kernels.NormalLocation(), 1, key=KEY, truncation=(0, None))
        expected = 1 / stats.truncnorm(-float(fit.measure.atoms[0]), np.inf).std() / 20
    refits = mx.bootstrap(fit, KEY, kind="parametric")
    assert_close(refits.standard_errors.atoms[0], expected, 0.1)


@slow
def test_a_supremum_has_a_bootstrap_but_no_sandwich():
    fit = mx.fit(normals((400, 0, 1)), kernels.NormalLocation(), 1, key=KEY, method=mx.KS())
    with pytest.raises(NotImplementedError, match="bootstrap"):
        _ = fit.standard_errors
    assert "not normal" in str(fit.summary())
    assert 0.04 < mx.bootstrap(fit, KEY, 300).standard_errors.atoms[0] < 0.08


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fit: fit.intervals(95), "between 0 and 1"),
        (lambda fit: mx.bootstrap(fit, KEY, kind="jackknife"), "kind must be"),
        (lambda fit: mx.bootstrap(fit, KEY, groups=[1, 2]), "240 rows"),
        (lambda fit: mx.bootstrap(fit, KEY, groups=[1.0] * 239 + [np.nan]), "row 239"),
        (lambda fit: fit_normals(weighting="survey"), "weighting must be"),
        (lambda fit: fit_normals(damping=-1), "damping must be positive"),
    ],
)
def test_bad_input_names_its_cause(call, cause, x64):
    with pytest.raises(ValueError, match=cause):
        call(fit_normals())


def covers(fit, truth):
    lower, upper, truth = (
        jnp.concatenate(jax.tree.leaves((e.weights, e.atoms))) for e in (*fit.intervals(), truth)
    )
    return jnp.isfinite(lower), (lower < truth) & (truth < upper)


@slow
@pytest.mark.parametrize("method", ["MLE", "MMD", "Moments"])
def test_intervals_and_the_ball_cover_the_truth(method, record_property):
    kernel, truth = kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
    mixture, grid = mx.Mixture(kernel, truth), np.linspace(-4, 4, 17)

    def experiment(key):
        keys = jax.random.split(key, 3)
        x = mixture.sample(keys[0], 2000)
        fit = mx.fit(x, kernel, 2, key=keys[1], method=getattr(mx, method)())
        refits = mx.bootstrap(fit, keys[2], 200)
        (lower, upper), density = refits.density_band(grid), jnp.exp(mixture.log_prob(grid))
        band = ((lower < density) & (density < upper)).all()
        return covers(fit, truth)[1], refits.contains(truth), band

    intervals, ball, band = (a.mean(0) for a in mx.replicate(experiment, jax.random.key(0), 2000))
    record_property("coverage", (intervals.tolist(), float(ball), float(band)))
    np.testing.assert_allclose(intervals, 0.95, atol=0.02)
    assert 0.93 <= ball <= 0.98 and 0.92 <= band <= 0.98


@slow
def test_overlapping_normals_get_no_interval_that_fails(record_property):
    truth = mx.MixingMeasure(np.ones(3) / 3, {"mean": [-2.5, 0, 2.5], "variance": [1, 1, 1]})

    def experiment(key):
        x = mx.Mixture(NORMAL, truth).sample(key, 1000)
        return covers(mx.fit(x, NORMAL, 3, key=jax.random.fold_in(key, 1)), truth)

    given, covered = mx.replicate(experiment, jax.random.key(0), 2000)
    record_property("given and missed", (float(given.mean()), float((given & ~covered).mean())))
    assert given.mean() < 0.1 and (given & ~covered).mean(0).max() < 0.025
