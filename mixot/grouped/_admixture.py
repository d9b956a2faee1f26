"""The hierarchy Q ~ DP(α G), rows ~ Q * f, as a kernel that the shared solver can fit."""
# pyright: reportIncompatibleVariableOverride=false, reportIncompatibleMethodOverride=false

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixot._arrays import is_concrete, replaced
from mixot._grouping import Grouping
from mixot.data import Known, Rows, laid_out, ungrouped
from mixot.domains import Atom, Record, UnitInterval
from mixot.kernels._base import Shape
from mixot.kernels._product import GroupKernel
from mixot.measure import MixingMeasure, assemble

# The fields of an atom: the kernel's own, and α / (1 + α), which all atoms share.
ATOM, FRESH = "atom", "fresh"


class _Chance(UnitInterval):
    """It falls by factors, since the loss may be steep without bound near zero."""

    is_scale = True


class Admixture(GroupKernel):
    """Its bounds on α / (1 + α) are models too: 0 is a mixture of products, and 1 has no groups.

    Attributes:
        in_urns: Whether each strip must be a group, or a piece of one, without repeats.
        piece: The most rows in such a strip.
    """

    in_urns: bool = eqx.field(static=True, default=False)
    piece: int | None = eqx.field(static=True, default=None)

    def arranged(self, rows: Rows, labels: Any, count: int) -> tuple[Rows, Grouping, Any]:
        if not self.in_urns:
            return super().arranged(rows, labels, count)
        once = (rows.weights == 0) | (rows.weights == 1)
        valid = True if is_concrete(once) else once.all()
        return *laid_out(rows, labels, count, self.piece or len(labels)), valid

    def domain(self, shape: Shape) -> Record:
        return Record({ATOM: self.kernel.domain(shape), FRESH: _Chance(shared=True)})

    def columns_of(self, atom: Atom) -> int:
        return self.kernel.columns_of(atom[ATOM])

    def sized_for_atom(self, atom: Atom) -> Self:
        return replaced(self, kernel=self.kernel.sized_for_atom(atom[ATOM]))

    def transform(self, atoms: Atom, shift: Array, scale: Array) -> Atom:
        return atoms | {ATOM: self.kernel.transform(atoms[ATOM], shift, scale)}

    def centred(self, rows: Rows, constrained: frozenset[tuple]) -> Self:
        return super().centred(rows, frozenset(p[1:] for p in constrained if p[0] == ATOM))

    def recentre(self, atoms: Atom, sign: int) -> Atom:
        return atoms | {ATOM: self.kernel.recentre(atoms[ATOM], sign)}

    def log_densities(self, atoms: Atom, x: Array, known: Known) -> Float[Array, "k n"]:
        """Of single rows, each of which has an atom of its own."""
        return self.kernel.log_densities(atoms[ATOM], x, ungrouped(known))

    def positions(self, rows: Rows, ruler: Array) -> Float[Array, "p n"]:
        return self.kernel.positions(rows, ruler)

    def start(self, rows: Rows, weights: Float[Array, "s n"], counts: Float[Array, " s"]) -> Atom:
        return {ATOM: self.kernel.start(rows, weights, counts), FRESH: jnp.full_like(counts, 0.6)}

    def sample(self, *_: Any) -> Array:
        self.lacks("a sampler")


def base_and_fresh(joint: MixingMeasure) -> tuple[MixingMeasure, Array]:
    """G and α / (1 + α), from a measure on the atoms of an `Admixture`."""
    domain = joint.domain.fields[0][1] if isinstance(joint.domain, Record) else None
    return assemble(joint.weights, joint.atoms[ATOM], domain), joint.atoms[FRESH][..., 0]
