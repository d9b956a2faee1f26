"""Which methods fit which kernels, as the code says. Run it to print the manual's table."""

import numpy as np
from samples import known_for, model

import mixot as mx
from mixot.data import Rows
from mixot.methods._base import default_methods

METHODS = {type(method).__name__: method for method in default_methods()}
LABELS = {
    "location": "`NormalLocation`, one column",
    "location in the plane": "`NormalLocation`, several",
    "laplace": "`LaplaceLocation`, one column",
    "laplace in the plane": "`LaplaceLocation`, several",
    "normal": "`Normal()`",
    "shared": "`Normal(shared_variance=True)`",
    "full": "`MultivariateNormal()`",
    "tied": '`MultivariateNormal("tied")`',
    "skew normal": "`SkewNormal`",
    "student": "`StudentT`",
    "cauchy": "`Cauchy`",
    "ghs": "`GHS`",
    "exponential": "`Exponential`",
    "gamma": "`Gamma()`",
    "gamma of known shape": "`Gamma(shape)`",
    "log-normal": "`LogNormal`",
    "weibull": "`Weibull`",
    "beta": "`Beta`",
    "von mises": "`VonMises`",
    "poisson": "`Poisson`",
    "binomial": "`Binomial`",
    "negative binomial": "`NegativeBinomial()`",
    "negative binomial of known size": "`NegativeBinomial(size)`",
    "bernoulli": "`Bernoulli`, several columns",
    "categorical": "`Categorical`, several columns",
    "multinomial": "`Multinomial`",
    "independent": "`Independent`",
    "linear regression": "`Regression()`",
    "poisson regression": "`Regression(Poisson())`",
    "custom": "`Custom`, a density on the line",
    "simulator": "`Custom`, only draws",
}


def supports(name, method):
    mixture = mx.Mixture(*model(name))
    rows = Rows(np.zeros((1, *mixture.row_shape)), np.ones(1), known_for(mixture.kernel, 1) or {})
    return METHODS[method].hindrance(mixture.kernel, rows) is None


def table():
    lines = [["Kernel", *(f"`{method}`" for method in METHODS)], ["---"] * (1 + len(METHODS))]
    for name, label in LABELS.items():
        lines.append([label, *("✓" if supports(name, method) else "" for method in METHODS)])
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


if __name__ == "__main__":
    print(table())
