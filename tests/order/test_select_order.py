import jax
import numpy as np
import pytest
from samples import assert_close, draw, known_for, model
from scipy import special, stats

import mixot as mx
from mixot import kernels, order

slow = pytest.mark.slow
KEY, NORMAL, LOCATION = jax.random.key(0), kernels.Normal(), kernels.NormalLocation()


def clusters(k, seed=0, n=1000, apart=4):
    rng = np.random.default_rng([k, seed])
    return apart * rng.integers(k, size=n) + rng.normal(size=n)


def select(x, kernel=NORMAL, max_k=5, **options):
    return mx.select_order(x, kernel, max_k, **{"key": KEY} | options)


def joint_logs(x, measure):
    mean, variance = (np.float64(measure.atoms[name])[:, None] for name in ("mean", "variance"))
    with np.errstate(divide="ignore"):
        return np.log(np.float64(measure.weights))[:, None] + stats.norm.logpdf(
            x, mean, variance**0.5
        )


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("scale, shift", [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e4)])
def test_the_default_finds_the_order_at_any_scale(k, scale, shift):
    found = [select(scale * clusters(k, seed) + shift).k == k for seed in range(60)]
    assert np.mean(found) >= 0.95


@slow
@pytest.mark.parametrize("k", [1, 3])
def test_the_default_finds_the_order_in_many_replicates_of_random_scale(k):
    scales = 10 ** np.random.default_rng(k).uniform(-8, 8, 500)
    found = [select(scale * clusters(k, 100 + i), max_k=9).k for i, scale in enumerate(scales)]
    print("found", np.mean(np.equal(found, k)))
    assert np.mean(np.equal(found, k)) >= 0.95


@slow
def test_the_summary_loses_nothing_that_a_fit_of_each_order_finds():
    rng = np.random.default_rng(1)
    for _ in range(20):
        means, deviations = 6 * rng.normal(size=4), np.exp(rng.normal(size=4) - 0.5)
        labels = rng.choice(4, 1000, p=rng.dirichlet(np.full(4, 2.0)))
        x = rng.normal(means[labels], deviations[labels])
        fits = [mx.fit(x, NORMAL, 5, key=KEY, live=np.arange(5) < k) for k in range(1, 6)]
        assert select(x).fit.bic < min(fit.bic for fit in fits if fit.status == 0) + 0.1


def test_the_path_holds_each_order_with_its_bic():
    x = clusters(3)
    selection = select(x)
    totals = [
        special.logsumexp(joint_logs(x, selection.path.measures[i]), 0).sum() for i in range(5)
    ]
    bic = (3 * selection.path.k - 1) * np.log(1000) - 2 * np.array(totals)
    np.testing.assert_allclose(selection.path.criterion, bic, 1e-5)
    assert (np.diff(totals) > -1e-2).all() and selection.path.searched[2]
    assert selection.fit.converged and selection.fit.bic == selection.path.criterion[2]
    np.testing.assert_allclose(selection.measure.atoms["mean"], [0, 4, 8], atol=0.2)


@slow
def test_the_chosen_fit_has_the_standard_errors_of_a_plain_one():
    x = clusters(3)
    expected = mx.fit(x, NORMAL, 3, key=KEY).standard_errors
    assert_close(select(x).fit.standard_errors, expected, 1e-2)
    batch = jax.vmap(select)(x[None]).fit.standard_errors
    assert_close(jax.tree.map(lambda errors: errors[0, :3], batch), expected, 1e-2)


def test_scouting_chooses_as_the_whole_search_does():
    rng = np.random.default_rng(0)
    for _ in range(8):
        means, deviations = 6 * rng.normal(size=4), np.exp(rng.normal(size=4) - 0.5)
        labels = rng.choice(4, 1000, p=rng.dirichlet(np.full(4, 2.0)))
        x = rng.normal(means[labels], deviations[labels])
        quick, whole = select(x), select(x, exhaustive=True)
        assert whole.path.searched.all() and quick.fit.bic < whole.fit.bic + 0.1


def test_needles_do_not_count_but_far_ties_and_outliers_do():
    assert [select(np.round(2 * clusters(2, seed))).k for seed in range(5)] == [2] * 5
    tied = select(np.r_[clusters(1, n=990), [10] * 10])
    assert tied.k == 2 and tied.measure.atoms["mean"][1] == 10
    for seed in range(5):
        stray = select(np.r_[clusters(2, seed, n=999), 60])
        np.testing.assert_allclose(stray.measure.atoms["mean"], [0, 4, 60], atol=0.3)
        assert np.isfinite(stray.path.criterion).all() and stray.path.fits.converged.all()


def test_an_outlier_merges_no_clusters_of_different_widths():
    z = np.random.default_rng(0).normal(size=(3, 333))
    found = select(np.r_[z[0], 6 + z[1], 3000 + 300 * z[2], 1e5]).measure
    np.testing.assert_allclose(found.atoms["mean"], [0, 6, 3000, 1e5], rtol=0.02, atol=0.2)


def test_a_few_rounded_values_are_not_a_needle_each():
    for seed in range(4):
        x = np.round(0.7 * np.random.default_rng(seed).normal(size=1000)).clip(-2, 2)
        assert select(x).measure.atoms["variance"].min() > 1e-3


@slow
def test_small_clusters_far_apart_are_counted():
    def order(size, seed):
        x = np.repeat([0, 100, 200], size) + np.random.default_rng(seed).normal(size=3 * size)
        return int(select(x).k)

    # On so few rows BIC sometimes splits a cluster, but it must never merge two.
    orders = np.array([order(size, seed) for size in (5, 8) for seed in range(10)])
    assert orders.min() == 3 and np.mean(orders == 3) >= 0.8


def test_weights_are_frequencies():
    x, weights = clusters(2, apart=2.5), np.full(1000, 50)
    selection = select(x, weights=weights)
    total = 50 * special.logsumexp(joint_logs(x, selection.measure), 0).sum()
    expected = (3 * selection.k - 1) * np.log(50_000) - 2 * total
    np.testing.assert_allclose(selection.fit.bic, expected, 1e-5)


def test_under_vmap_unused_atoms_are_empty_and_a_bad_member_spoils_only_itself():
    sets = np.stack([clusters(k, n=200, apart=6) for k in (1, 2, 2, 3)])
    sets[2, 5] = np.nan
    batch = jax.vmap(lambda x: select(x, LOCATION, 4))(sets)
    assert batch.k.tolist() == [1, 2, 0, 3] and batch.fit.converged.tolist() == [1, 1, 0, 1]
    assert (batch.measure.weights[1, 2:] == 0).all() and np.isnan(batch[2].measure.weights).all()
    np.testing.assert_allclose(batch[3].measure.atoms[:3], [0, 6, 12], atol=0.4)


def test_bad_input_is_refused_with_its_cause():
    x = clusters(2)
    for error, words, options in [
        (ValueError, "max_k must be", {"max_k": 0}),
        (TypeError, "criterion must be", {"criterion": "bic"}),
        (TypeError, "takes no init", {"init": 1}),
        (TypeError, "needs key", {"key": None}),
        (ValueError, "size of the sample", {"weights": np.full(1000, 1e-3)}),
        (ValueError, "needs a distance", {"criterion": order.Threshold(), "method": mx.MLE()}),
        (ValueError, "must be MLE", {"criterion": order.Bootstrap(), "method": mx.MMD()}),
        (ValueError, "among kernels", {"criterion": order.Bootstrap(), "kernel": [NORMAL] * 2}),
    ]:
        with pytest.raises(error, match=words):
            select(x, **options)
    with pytest.raises(ValueError, match="Row 1000"):
        select(np.r_[x, np.inf])
    with pytest.raises(ValueError, match="no test could reject"):
        order.Bootstrap(draws=10)
    with pytest.raises(NotImplementedError, match="no derivatives"):
        jax.grad(lambda x: select(x).fit.bic)(x)


@slow
def test_float64_and_options_of_fit(x64):
    selection = select(clusters(3), bounds={"variance": (1.5, None)})
    assert selection.k == 3 and selection.measure.weights.dtype == np.float64
    np.testing.assert_allclose(selection.measure.atoms["variance"], 1.5)
    with pytest.raises(ValueError, match="lower bound above"):
        select(clusters(3), bounds={"variance": (2.0, 1.0)})


@slow
def test_known_errors_explain_what_looks_like_a_second_atom():
    rng = np.random.default_rng(0)
    errors = rng.choice([0.3, 3.0], 1000)
    x = errors * rng.normal(size=1000)
    assert select(x).k == 2 and select(x, LOCATION, 3, known={"scale": errors}).k == 1


@slow
def test_missing_cells_censored_rows_and_a_background():
    rng = np.random.default_rng(0)
    x = 6 * rng.integers(2, size=(300, 1)) + rng.normal(size=(300, 2))
    binned = mx.Intervals(np.floor(x[:, 0]), np.floor(x[:, 0]) + 1)
    cluttered = np.r_[x[:, 0], rng.uniform(-40, 40, 60)]
    x[:60, 0] = np.nan
    assert select(x, LOCATION, 3).k == select(binned, LOCATION, 3).k == 2
    assert select(cluttered, LOCATION, 4, background=mx.background.Uniform()).k == 2


@slow
def test_every_key_finds_four_clusters_in_four_columns():
    rng = np.random.default_rng(2)
    for _ in range(6):
        labels, means = rng.integers(4, size=2000), rng.normal(size=(4, 4))
        means[:, 0] += 5 * np.arange(4)
        factors = np.eye(4) + 0.25 * rng.normal(size=(4, 4, 4))
        x = means[labels] + np.einsum("nij,nj->ni", factors[labels], rng.normal(size=(2000, 4)))
        for key in jax.random.split(KEY, 10):
            assert select(x, kernels.MultivariateNormal(), 9, key=key).k == 4


@slow
def test_it_chooses_among_covariance_structures():
    rng = np.random.default_rng(0)
    centres, noise = np.array([[0, 0], [7, 0], [0, 7]]), rng.normal(size=(2, 500, 2))
    labels = rng.integers(3, size=500)
    tied = centres[labels] + noise[0] @ [[1, 0.8], [0, 0.6]]
    spherical = centres[labels] + noise[1] * np.array([0.5, 1, 1.5])[labels, None]
    options = [kernels.MultivariateNormal(name) for name in ("tied", "spherical")]
    result = select(spherical, options, 4)
    assert result.kernel.covariance == "spherical" and result.k == 3
    assert result.fit.bic == result.criteria.min() and result.measure.k == 3
    batch = jax.vmap(lambda x: select(x, options, 4))(np.stack([tied, spherical]))
    assert batch.index.tolist() == [0, 1] and batch.k.tolist() == [3, 3]
    np.testing.assert_allclose(
        batch.measure.atoms["covariance"][0, 0], [[1, 0.8], [0.8, 1]], atol=0.2
    )
    assert batch.measure.atoms["covariance"][1, 0, 0, 1] == 0


@slow
def test_aic_and_icl_are_their_formulas():
    x = clusters(2, apart=2.2)
    aic, icl = (select(x, max_k=3, criterion=criterion) for criterion in (order.AIC(), order.ICL()))
    logs = joint_logs(x, aic.path.measures[1])
    np.testing.assert_allclose(
        aic.path.criterion[1], 10 - 2 * special.logsumexp(logs, 0).sum(), 1e-5
    )
    complete = joint_logs(x, icl.path.measures[1]).max(0).sum()
    np.testing.assert_allclose(icl.path.criterion[1], 5 * np.log(1000) - 2 * complete, 1e-5)
    assert aic.k >= 2 and icl.k == 1


OTHERS = {
    "bootstrap": {"criterion": order.Bootstrap()},
    "cross-validation": {"criterion": order.CrossValidation()},
    "dendrogram": {"criterion": order.Dendrogram()},
    "scad": {"criterion": order.GroupSortFuse()},
    "mcp": {"criterion": order.GroupSortFuse("mcp")},
    "adaptive lasso": {"criterion": order.GroupSortFuse("adaptive lasso")},
    "mmd": {"criterion": order.Threshold(), "method": mx.MMD()},
    "ks": {"criterion": order.Threshold(), "method": mx.KS()},
    "hellinger": {"criterion": order.Threshold(), "method": mx.Hellinger()},
    "moments": {"criterion": order.Threshold(), "method": mx.Moments(), "max_k": 4},
}


@pytest.mark.parametrize(
    "name", [n if n == "scad" else pytest.param(n, marks=slow) for n in OTHERS]
)
def test_every_criterion_finds_one_and_three_at_any_scale(name):
    for k in (1, 3):
        found = [
            select(scale * clusters(k, seed), kernels.NormalLocation(scale), **OTHERS[name]).k
            for seed, scale in enumerate([1e-6, 1, 1e6] * 5)
        ]
        assert np.mean(np.equal(found, k)) >= 0.8


@slow
def test_the_published_dendrogram_criterion_prefers_two_far_groups_to_three():
    rng = np.random.default_rng(0)
    x = rng.choice([0, 10, 1000], 1000) + rng.normal(size=1000)
    assert select(x, LOCATION, criterion=order.Dendrogram(published=True)).k == 2


@slow
def test_the_threshold_path_is_the_distance_itself(x64):
    x = clusters(2, n=200)
    options = {"criterion": order.Threshold(0.08), "method": mx.MMD(1.0)}
    selection = select(x, kernels.NormalLocation(), 3, **options)

    def between(a, b, variance):
        return np.exp(-((a[:, None] - b) ** 2) / (2 + 2 * variance)) / np.sqrt(1 + variance)

    for i, distance in enumerate(selection.path.criterion):
        p, atoms = map(np.asarray, jax.tree.leaves(selection.path.measures[i]))
        model, data = p @ between(atoms, atoms, 2) @ p, between(x, x, 0).mean()
        np.testing.assert_allclose(
            distance**2, model + data - 2 * (p @ between(atoms, x, 1)).mean(), 1e-5
        )
    assert selection.k == 2 == 1 + np.argmax(selection.path.criterion <= 0.08)


@slow
def test_the_threshold_takes_test_functions_of_the_user():
    method = mx.PhiDistance(lambda x: jax.nn.sigmoid(x - jax.numpy.linspace(-2, 10, 13)))
    options = {"criterion": order.Threshold(), "method": method}
    found = [[select(clusters(k, i), LOCATION, 4, **options).k for i in range(10)] for k in (1, 3)]
    assert np.mean(np.equal(found, [[1], [3]])) >= 0.85


@slow
@pytest.mark.parametrize(
    "name", ["laplace", "gamma", "von mises", "bernoulli", "linear regression"]
)
def test_the_default_finds_two_atoms_of_other_kernels(name):
    kernel, truth = model(name)
    known = known_for(kernel, 600)
    found = [
        select(draw(kernel, truth, 600, i, known), kernel, 4, known=known).k for i in range(10)
    ]
    assert np.mean(np.equal(found, 2)) >= 0.9


@slow
def test_the_bootstrap_simulates_a_frequency_table_at_its_full_size():
    counts = np.arange(12)
    for rates, k in [([2.0], 1), ([1.3, 2.7], 2)]:
        table = np.round(2000 * stats.poisson.pmf(counts[:, None], rates).mean(1))
        selection = select(counts, kernels.Poisson(), 3, weights=table, criterion=order.Bootstrap())
        assert selection.k == k and selection.path.criterion[k - 1] > 0.2


@slow
@pytest.mark.parametrize("kernel, n", [(LOCATION, 200), (NORMAL, 500)], ids=["location", "normal"])
def test_the_bootstrap_test_has_its_level(kernel, n):
    def rejects(key):
        drawing, testing = jax.random.split(key)
        x = jax.random.normal(drawing, (n,))
        return select(x, kernel, 2, key=testing, criterion=order.Bootstrap()).k == 2

    rate = mx.replicate(rejects, KEY, 1000).mean()
    print("rejected", rate)
    assert 0.03 <= rate <= 0.07


@slow
@pytest.mark.parametrize("criterion", [order.BIC(), order.Threshold()], ids=["bic", "two-step"])
def test_after_selection_the_error_falls_at_the_root_n_rate(criterion):
    truth = mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
    # One length for all sizes, so that one compilation serves them.
    sizes, length = np.array([250, 1000, 4000, 16_000]), 16_000

    def error(key, n):
        drawing, choosing = jax.random.split(key)
        x = mx.Mixture(LOCATION, truth).sample(drawing, length)
        weights = jax.numpy.arange(length) < n
        chosen = select(x, LOCATION, 4, key=choosing, weights=weights, criterion=criterion)
        return mx.wasserstein(chosen.measure, truth)

    errors = mx.replicate(lambda key: jax.lax.map(lambda n: error(key, n), sizes), KEY, 200)
    slope = np.polyfit(np.log(sizes), np.log(errors.mean(0)), 1)[0]
    print("slope", slope)
    assert abs(slope + 0.5) < 0.05


@pytest.mark.slow
@pytest.mark.unoptimised
def test_traced_frequencies_that_cannot_be_simulated_are_refused():
    x = np.random.default_rng(0).poisson(np.repeat([1, 20], 30))

    def chosen(weights):
        options = {"criterion": mx.order.Bootstrap(draws=19), "weights": weights}
        return mx.select_order(x, mx.kernels.Poisson(), 2, key=jax.random.key(0), **options).k

    assert jax.vmap(chosen)(np.array([[1.0] * 60, [50.0] * 60])).tolist() == [2, 0]
