import numpy as np
import optax
import pytest
from samples import KEY, assert_close, draw, model

import mixot as mx

METHODS = {"MLE": mx.MLE(), "MMD": mx.MMD(), "Moments": mx.Moments()}
OPTIMIZERS = {
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "chain": optax.chain(optax.clip(1.0), optax.adam(optax.cosine_decay_schedule(0.1, 3000))),
}


def assert_same_optimum(name, method, optimizer):
    kernel, truth = model(name)
    x, options = draw(kernel, truth), {"key": KEY, "method": METHODS[method]}
    found = mx.fit(x, kernel, 2, optimizer=OPTIMIZERS[optimizer], **options)
    assert_close(found.measure, mx.fit(x, kernel, 2, **options).measure, 1e-3)


@pytest.mark.parametrize(
    ("name", "method", "optimizer"),
    [("location", "MMD", "adam"), ("normal", "MLE", "lbfgs"), ("location", "Moments", "momentum")],
)
def test_an_optimizer_reaches_the_default_optimum(name, method, optimizer):
    assert_same_optimum(name, method, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("full", "MLE"),
        ("normal", "MMD"),
        ("binomial", "MLE"),
        ("exponential", "MLE"),
        ("poisson", "Moments"),
    ],
)
def test_every_optimizer_reaches_the_default_optimum(name, method, optimizer, dtype):
    assert_same_optimum(name, method, optimizer)


def test_an_optimizer_lands_on_a_bound():
    kernel, truth = model("location")
    fit = mx.fit(
        draw(kernel, truth), kernel, 2, key=KEY, bounds=(-1, 1), optimizer=OPTIMIZERS["adam"]
    )
    np.testing.assert_array_equal(fit.measure.atoms, [-1, 1])


def test_the_optimizer_does_the_descent_so_a_tiny_step_is_not_convergence():
    kernel, truth = model("location")
    with pytest.warns(mx.ConvergenceWarning):
        fit = mx.fit(draw(kernel, truth), kernel, 2, init=truth, optimizer=optax.sgd(1e-9))
    assert not fit.converged
    assert_close(fit.measure, truth, 1e-4)
