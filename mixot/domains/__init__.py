"""Where an atom's parameters live.

A domain is static, and its methods act on one atom. It says which values are valid, how far
apart two of them are, and how the solver sees them: as a vector of coordinates within bounds.
"""

from mixot.domains._base import Atom, Columns, Domain, Real, Record
from mixot.domains._covariance import Covariance, FullCovariance
from mixot.domains._numbers import (
    Angle,
    Between,
    Concentration,
    NonNegative,
    Positive,
    Rate,
    Scale,
    Shape,
    UnitInterval,
    Variance,
)
from mixot.domains._simplex import Simplex

__all__ = [
    "Angle",
    "Atom",
    "Between",
    "Columns",
    "Concentration",
    "Covariance",
    "Domain",
    "FullCovariance",
    "NonNegative",
    "Positive",
    "Rate",
    "Real",
    "Record",
    "Scale",
    "Shape",
    "Simplex",
    "UnitInterval",
    "Variance",
]
