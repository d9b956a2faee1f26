import equinox as eqx
from jaxtyping import Array, Bool, Float

from mixot._joint import separate
from mixot.domains import Atom
from mixot.kernels import Kernel
from mixot.measure import MixingMeasure, assemble


class Frame(eqx.Module):
    """How the solver's problem stands to the user's.

    Attributes:
        kernel: The kernel of (x - shift) / scale, without any background.
        count: The sum of the weights.
        live: The atoms in use.
    """

    kernel: Kernel
    shift: Array
    scale: Array
    count: Float[Array, ""]
    live: Bool[Array, " k"]

    def standardise(self, atoms: Atom) -> Atom:
        return self.kernel.recentre(self.kernel.transform(atoms, self.shift, self.scale), 1)

    def restore(self, measure: MixingMeasure) -> tuple[MixingMeasure, Array | None]:
        """The user's measure, and the weight of the background if the solver's has one."""
        measure, weight = (measure, None) if measure.k == len(self.live) else separate(measure)
        atoms = self.kernel.recentre(measure.atoms, -1)
        atoms = self.kernel.transform(atoms, -self.shift / self.scale, 1 / self.scale)
        return assemble(measure.weights, atoms, measure.domain), weight
