"""Kernels and measures that the theory's tests share, and so compile once."""

import jax.numpy as jnp
import numpy as np

import mixot as mx
from mixot import kernels

LOCATION, NORMAL, GAMMA, SKEW = (
    kernels.NormalLocation(),
    kernels.Normal(),
    kernels.Gamma(),
    kernels.SkewNormal(),
)


def equal(*atoms, **fields):
    """Equal weights on these atoms."""
    atoms = fields or atoms[0]
    k = len(next(iter(fields.values())) if fields else atoms)
    return mx.MixingMeasure(np.full(k, 1 / k), atoms)


def apart():
    return mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])


def standard_normal():
    return equal(mean=[0.0], variance=[1.0])


def pathological_gamma():
    return equal(shape=[2.0, 3.0], rate=[1.0, 1.0])


def _widths(x, atom):
    return -0.5 * ((x - atom["centre"]) / atom["width"]) ** 2 - jnp.log(atom["width"])


# A user's normal, in a standard deviation and without its constant.
USERS = kernels.Custom({"centre": mx.domains.Real(), "width": mx.domains.Scale()}, _widths)
