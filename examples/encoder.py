"""Train an encoder through a mixture fit of its outputs.

Ten classes are hidden in noisy inputs. Each step fits ten normals to a minibatch's codes, starting
from the last step's fit, and scores a few labelled rows by the responsibilities of that fit.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import mixot as mx

INPUTS, CODES, CLASSES, BATCH, LABELLED = 48, 16, 10, 256, 64
CENTRES = 0.55 * np.random.default_rng(0).normal(size=(CLASSES, INPUTS))


def minibatch(key):
    choose, noise = jax.random.split(key)
    labels = jax.random.randint(choose, (BATCH,), 0, CLASSES)
    return jnp.asarray(CENTRES)[labels] + jax.random.normal(noise, (BATCH, INPUTS)), labels


def encode(encoder, inputs):
    """The last feature is dead, as a real network's often is."""
    return jax.vmap(encoder)(inputs).at[:, -1].set(0)


def train(steps=2000, covariance="diag"):
    """The loss at each step, and how many times the step was traced."""
    kernel, key = mx.kernels.MultivariateNormal(covariance), jax.random.key(0)
    # A minibatch whose fit is nearly singular has a huge gradient, which would derail Adam.
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))
    encoder = eqx.nn.MLP(INPUTS, CODES, 64, 1, key=key)
    state, traces = adam.init(eqx.filter(encoder, eqx.is_array)), []

    def loss(encoder, measure, inputs, labels):
        codes = encode(encoder, inputs)
        fit = mx.fit(codes, kernel, CLASSES, init=measure, damping=0.1, max_steps=30)
        # Rows of one class should share an atom, and rows of different classes should not.
        shares = fit.mixture.responsibilities(codes[:LABELLED])
        together, same = shares @ shares.T, labels[:LABELLED] == labels[:LABELLED, None]
        return -jnp.log(0.01 + jnp.where(same, together, 1 - together)).mean(), fit.measure

    @eqx.filter_jit
    def step(encoder, state, measure, key):
        traces.append(None)
        gradient_of = eqx.filter_value_and_grad(loss, has_aux=True)
        (value, measure), gradient = gradient_of(encoder, measure, *minibatch(key))
        updates, state = adam.update(gradient, state)
        return eqx.apply_updates(encoder, updates), state, measure, value

    @jax.jit
    def rough_start(codes):
        return mx.fit(codes, kernel, CLASSES, key=key, starts=1, max_steps=30).measure

    measure, losses = rough_start(encode(encoder, minibatch(key)[0])), []
    for own in jax.random.split(key, steps):
        encoder, state, measure, value = step(encoder, state, measure, own)
        losses.append(value)
    return np.array(losses), len(traces)


if __name__ == "__main__":
    losses, traces = train()
    print("Mean loss in each 200 steps:", losses.reshape(10, -1).mean(1).round(3))
    print("Compilations of the step:", traces)
