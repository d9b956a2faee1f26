"""The smoothness class of a noise density, from the decay of its Fourier transform."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from mixot.kernels import Kernel
from mixot.measure import MixingMeasure
from mixot.theory._components import repeated
from mixot.theory._model import Model, read_model

_POINTS = 2**16
# In quartile ranges. A smooth window tames heavy tails, and leaves the transform's decay alone.
_WINDOW, _SPAN = 6.0, 100.0
# Below this the transform is rounding. Past this share of the frequencies it is aliased.
_FAINT, _TRUSTED = 1e-12, 1 / 32
_STEP = 1.5


@dataclasses.dataclass(frozen=True, repr=False)
class Smoothness:
    """How fast the Fourier transform of the noise falls.

    Attributes:
        kind: `"ordinary"` if it falls as |ω|^-decay, and `"supersmooth"` if as exp(-c |ω|^decay).
        vanishes: Whether it has zeros, which the deconvolution bound does not allow.
    """

    kind: Literal["ordinary", "supersmooth"]
    decay: float
    vanishes: bool

    @property
    def beta(self) -> float:
        """The papers' β. For ordinary smoothness it is half more than the decay."""
        return self.decay + 0.5 * (self.kind == "ordinary")

    def modulus(self, variation: Any, dimension: int = 1) -> Any:
        """Ψ in W_2 ≲ Ψ(V), on a bounded set. An ordinary one holds at any lower power."""
        if self.vanishes:
            raise ValueError("The Fourier transform has zeros, so the bound does not apply.")
        if self.kind == "ordinary":
            return np.power(variation, 1 / (2 + self.beta * dimension))
        return (-np.log(variation)) ** (-1 / self.beta)

    def __repr__(self) -> str:
        ordinary = self.kind == "ordinary"
        bound = (
            f"W_2 ≲ V^{1 / (2 + self.beta):.2g}"
            if ordinary
            else f"W_2 ≲ log(1/V)^{-1 / self.beta:.2g}"
        )
        bound = "its Fourier transform has zeros" if self.vanishes else bound
        kind = "Ordinary smooth" if ordinary else "Supersmooth"
        return f"{kind}, with β = {self.beta:.2g}: {bound}."


def smoothness(kernel: Kernel, atom: Any = None, *, known: Any = None) -> Smoothness:
    """The class of one component of a continuous kernel on the line, taken as additive noise.

    Args:
        atom: The component. By default locations are zero and positive parameters are one.
        known: The known values of one row.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as kernels.Normal(), not {kernel!r}.")
    if kernel.discrete or kernel.period or kernel.row_shape(kernel.columns):
        raise ValueError(f"{kernel.name} is not a continuous density on the line.")
    if atom is None:
        domain = kernel.domain(())
        atom = domain.atom_at(jnp.zeros(len(domain.marked("shared"))))
    atoms = jax.tree.map(lambda value: np.asarray(value)[None], atom)
    return smoothness_of(read_model(kernel, MixingMeasure([1.0], atoms), known))


def smoothness_of(model: Model) -> Smoothness:
    """That of the first atom, at the first site's known values."""
    if model.components.row_shape:
        raise ValueError("The atom has several columns. Take the noise of each by itself.")
    atom, sites = model.atoms[:1], model.sites
    order = np.argsort(sites.x)
    cdf = model.masses(atom)[0, order].cumsum()
    low, median, high = np.interp([0.25, 0.5, 0.75], cdf / cdf[-1], sites.x[order])
    z = np.linspace(-_SPAN / 2, _SPAN / 2, _POINTS, endpoint=False)
    known = repeated({name: value[0] for name, value in sites.known.items()}, _POINTS)
    (logs,) = model.components.logs(atom, median + (high - low) * z, known)
    transform = abs(np.fft.rfft(np.exp(logs - logs.max() - (z / _WINDOW) ** 2 / 2)))
    transform = transform[: int(_TRUSTED * len(transform))] / transform[0]

    envelope = np.maximum.accumulate(transform[::-1])[::-1]
    top = min(int(np.sum(envelope > _FAINT)) - 1, int(0.9 * len(envelope)))
    frequencies = top / _STEP ** np.arange(3.0, -1, -1)
    logs = np.log(np.maximum(envelope, _FAINT / 10))
    first, second, third = -np.diff(np.interp(frequencies, np.arange(len(logs)), logs))
    vanishes = bool((transform[:top] < 0.05 * envelope[:top]).any())
    # A power falls by equal steps. Differences of the steps ignore a power before an exponential.
    if envelope[top] < 1e-9 and third - second > max(0.15 * second, second - first) > 0:
        power = math.log((third - second) / (second - first), _STEP)
        return Smoothness("supersmooth", power, vanishes)
    decay = (first + second + third) / 3 if vanishes else third
    return Smoothness("ordinary", float(decay / math.log(_STEP)), vanishes)
