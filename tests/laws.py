"""SciPy's laws for the kernels beyond the classical six."""

import jax
import numpy as np
from scipy import special, stats

from mixot import kernels


class Ghs(stats.rv_continuous):
    def _argcheck(self, mean, r):
        return r > 0

    def _logpdf(self, x, mean, r):
        u = np.arctan(mean / r)
        tilt = u * x + r * np.log(np.cos(u)) + (r - 2) * np.log(2) - special.gammaln(r)
        return 2 * special.loggamma((r + 1j * x) / 2).real + tilt - np.log(np.pi)

    def _pdf(self, x, mean, r):
        return np.exp(self._logpdf(x, mean, r))

    def _stats(self, mean, r):
        return mean, r + mean**2 / r, None, None

    def _rvs(self, mean, r, size=None, random_state=None):
        x = mean + np.sqrt(r + mean**2 / r) * np.linspace(-25, 25, 20_001)
        cdf = np.cumsum(density := self._pdf(x, mean, r)) - density / 2
        return np.interp(random_state.random(size), cdf / cdf[-1], x)


class Columns:
    """Independent columns."""

    def __init__(self, laws):
        self.laws = list(laws)

    def logpdf(self, x):
        pairs = zip(self.laws, np.transpose(x), strict=True)
        return sum(np.where(np.isnan(cells), 0, log_density(law, cells)) for law, cells in pairs)

    def rvs(self, n, random_state):
        return np.column_stack([law.rvs(size=n, random_state=random_state) for law in self.laws])


def log_density(law, x):
    return law.logpmf(x) if hasattr(law, "logpmf") and not _is_continuous(law) else law.logpdf(x)


def _is_continuous(law):
    return isinstance(getattr(law, "dist", None), stats.rv_continuous)


def _regression(kernel, atom, known):
    eta = known["covariates"] @ atom["slopes"] + atom.get("intercept", 0) + known.get("offset", 0)
    match kernel.family:
        case kernels.Normal():
            return stats.norm(eta, np.sqrt(atom["variance"]))
        case kernels.Poisson():
            return stats.poisson(np.exp(eta))
        case kernels.Binomial():
            inverse = {"logit": special.expit, "probit": special.ndtr}[kernel.link]
            return stats.binom(int(kernel.family.trials), inverse(eta))
        case kernels.Gamma():
            return stats.gamma(atom["shape"], scale=np.exp(eta) / atom["shape"])
        case kernels.Weibull():
            return stats.weibull_min(atom["shape"], scale=np.exp(eta))
    raise TypeError(kernel)


def _law(kernel, atom, known):
    def get(name):
        given = getattr(kernel, name, None)
        return float(given) if given is not None else atom[name] if isinstance(atom, dict) else atom

    match kernel:
        case kernels.Gamma():
            return stats.gamma(get("shape"), scale=1 / get("rate"))
        case kernels.SkewNormal():
            return stats.skewnorm(get("shape"), get("location"), np.sqrt(get("squared_scale")))
        case kernels.LaplaceLocation() if np.ndim(atom):
            return Columns(map(stats.laplace, atom, np.broadcast_to(kernel.scale, atom.shape)))
        case kernels.LaplaceLocation():
            return stats.laplace(atom, known.get("scale", kernel.scale))
        case kernels.StudentT():
            return stats.t(get("df"), get("location"), get("scale"))
        case kernels.LogNormal():
            return stats.lognorm(np.sqrt(get("log_variance")), scale=np.exp(get("log_mean")))
        case kernels.Weibull():
            return stats.weibull_min(get("shape"), scale=get("scale"))
        case kernels.Beta():
            return stats.beta(get("alpha"), get("beta"))
        case kernels.NegativeBinomial():
            return stats.nbinom(get("size"), get("size") / (get("size") + get("mean")))
        case kernels.GHS():
            return Ghs()(get("mean"), get("shape"))
        case kernels.VonMises():
            return stats.vonmises(get("concentration"), get("location"))
        case kernels.Bernoulli():
            return Columns(map(stats.bernoulli, atom))
        case kernels.Categorical():
            tables = (stats.rv_discrete(values=(range(len(p)), p / p.sum())) for p in atom)
            return Columns(tables)
        case kernels.Multinomial():
            return stats.multinomial(int(kernel.trials), atom / atom.sum())
        case kernels.Regression():
            return _regression(kernel, atom, known)
        case kernels.Custom():
            return stats.gumbel_r(atom["location"], atom["scale"])
    raise TypeError(kernel)


def components(kernel, atoms, known, of_column):
    if isinstance(kernel, kernels.Independent):
        columns = (
            of_column(own, atoms[name])
            for name, own in zip(kernel.names, kernel.kernels, strict=True)
        )
        return [Columns(laws) for laws in zip(*columns, strict=True)]
    k = len(jax.tree.leaves(atoms)[0])
    return [_law(kernel, jax.tree.map(lambda a, j=j: a[j], atoms), known) for j in range(k)]
