"""Long checks over many data sets: calibration, and what the posterior is worth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mixot as mx
from mixot import bayes, kernels

pytestmark = pytest.mark.slow

LEARNED, LOCATIONS = bayes.Gamma(3, 3), bayes.Normal(0, 3)
GAMMAS = bayes.Transformed({"shape": 5, "rate": 2}, 0.7, domain=kernels.Gamma().domain(()))
TOPICS = bayes.Dirichlet(np.full(6, 0.5))
MODELS = {
    "dp": (kernels.NormalLocation(), bayes.DirichletProcess(LEARNED, LOCATIONS)),
    "dp in the plane": (
        kernels.MultivariateNormal(),
        bayes.DirichletProcess(LEARNED, bayes.MeanAndVariance([0, 0], 3, 1, 3)),
    ),
    "dp by the general move": (kernels.Gamma(), bayes.DirichletProcess(LEARNED, GAMMAS)),
    "finite": (kernels.Poisson(), bayes.FiniteDirichlet(3, LEARNED, bayes.Gamma(2, 0.3))),
    "mfm": (
        kernels.Normal(),
        bayes.MixtureOfFiniteMixtures(3, LEARNED, bayes.MeanAndVariance(0, 3, 1, 3)),
    ),
    "hdp": (
        kernels.NormalLocation(),
        bayes.Hierarchy(bayes.DirichletProcess(LEARNED, LOCATIONS), bayes.Gamma(3, 2)),
    ),
    "lda": (
        kernels.Categorical(6),
        bayes.Hierarchy(bayes.FiniteDirichlet(3, LEARNED, TOPICS), bayes.Gamma(3, 2)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_truth_has_a_uniform_rank_among_the_draws(name, record_property):
    """Talts and others (2018), with the likelihood among the quantities, as only it sees x."""
    kernel, prior = MODELS[name]
    grouped = isinstance(prior, bayes.Hierarchy)

    def quantities(G, concentration, own, x):
        first = jax.tree.leaves(G.atoms)[0].reshape(G.k, -1)[:, 0]
        if grouped:
            logs = jax.vmap(lambda Q, x: mx.Mixture(kernel, Q).log_prob(x))(own, x)
        else:
            logs = mx.Mixture(kernel, G).log_prob(x)
        return [logs.sum(), concentration, G.weights @ first, G.weights @ G.weights]

    def ranks(key):
        drawing, sampling, chain, ties = jax.random.split(key, 4)
        truth = prior.sample(drawing, 6) if grouped else prior.sample(drawing)
        G, own = truth[:2] if grouped else (truth.measure, truth.measure)
        x = mx.Mixture(kernel, own).sample(sampling, 8 if grouped else 40)
        found = bayes.sample(x, kernel, prior, key=chain, chains=1, draws=9, warmup=60, thin=20)
        draws = found.measure, found.concentration, found.groups if grouped else None
        drawn = jax.vmap(quantities, (0, 0, 0, None))(*jax.tree.map(lambda a: a[0], draws), x)
        true = quantities(G, truth.concentration, own, x)
        if grouped:
            drawn, true = [*drawn, found.alpha[0]], [*true, truth.alpha]
        # A measure of one atom ties with others in its weights.
        noise = 1e-5 * jax.random.normal(ties, (len(true), 10))
        return (jnp.stack(drawn) + noise[:, 1:] < jnp.stack(true)[:, None] + noise[:, :1]).sum(1)

    found = np.asarray(mx.replicate(ranks, jax.random.key(0), 400))
    chances = [stats.chisquare(np.bincount(own, minlength=10)).pvalue for own in found.T]
    record_property("p", chances)
    assert min(chances) > 0.001


ATOMS, WEIGHTS = np.array([-4.0, 0, 4]), np.array([0.3, 0.3, 0.4])


def hierarchy(seed, sizes):
    """Groups from the HDP with α = 1 and unit noise, and their weights."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(WEIGHTS, len(sizes))
    x = np.concatenate([rng.choice(ATOMS, n, p=p) for n, p in zip(sizes, shares, strict=True)])
    return mx.Groups(x + rng.normal(size=len(x)), np.arange(len(sizes)).repeat(sizes)), shares


def test_the_base_measure_of_200_groups_over_50_data_sets(record_property):
    truth, rows = mx.MixingMeasure(WEIGHTS, ATOMS), []
    for seed in range(50):
        groups, _ = hierarchy(seed, [20] * 200)
        found = bayes.hdp(groups, kernels.NormalLocation(), key=jax.random.key(seed))
        draws = np.column_stack([found.masses(truth).reshape(-1, 3), found.alpha.ravel()])
        lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
        covered = (lower < [*WEIGHTS, 1]) & (upper > [*WEIGHTS, 1])
        error = mx.wasserstein(found.base, truth).mean()
        rows.append([error, max(found.r_hat.values()), *draws.std(0)[:3], *covered])
    (error, r_hat), deviations, covered = np.split(np.transpose(rows), [2, 5])
    record_property("W_1, largest R-hat", [error.mean(), r_hat.max()])
    record_property("deviations", [deviations.mean(1), deviations.min(), deviations.max()])
    record_property("coverage", covered.mean(1))
    assert error.mean() < 0.27 and r_hat.max() < 1.05
    assert np.all((deviations.mean(1) > 0.018) & (deviations.mean(1) < 0.027))
    assert np.all(covered.mean(1) >= 0.86)


def test_a_small_group_borrows_strength(record_property):
    kernel, errors = kernels.NormalLocation(), []
    for seed in range(40):
        groups, shares = hierarchy(seed, [10] + [20] * 200)
        options = {"key": jax.random.key(seed), "chains": 1, "draws": 300, "warmup": 200}
        beside = bayes.hdp(groups, kernel, **options).group(0)
        alone = bayes.dp(groups.x[:10], kernel, **options).measure
        truth = mx.MixingMeasure(shares[0], ATOMS)
        errors.append([mx.wasserstein(Q, truth).mean() for Q in (beside, alone)])
    beside, alone = np.mean(errors, 0)
    record_property("W_1 beside others, and alone", [beside, alone])
    assert alone > 1.3 * beside
