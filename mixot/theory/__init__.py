"""The theory as instruments: whether a kernel, at a given G, can be estimated, and how fast.

They take concrete arguments, and work on the host in float64 whatever JAX's setting.
"""

from mixot.theory._diagnose import Diagnosis, diagnose
from mixot.theory._fisher import FisherInformation, fisher_information
from mixot.theory._hierarchy import GroupBounds, coupled_dirichlet, group_bounds
from mixot.theory._independence import Independence, independence
from mixot.theory._inverse_bound import InverseBound, inverse_bound
from mixot.theory._le_cam import LowerBound, le_cam, matching_pair, minimax_bound
from mixot.theory._polynomial_system import (
    PolynomialSolution,
    polynomial_solution,
    polynomial_system,
    r_bar,
)
from mixot.theory._relation import Relation, Term
from mixot.theory._repeats import Repeats, least_repeats
from mixot.theory._singularity import Singularity, singularity
from mixot.theory._smoothness import Smoothness, smoothness
from mixot.theory._support import Sparsity, covering_number, sparsity

__all__ = [
    "Diagnosis",
    "FisherInformation",
    "GroupBounds",
    "Independence",
    "InverseBound",
    "LowerBound",
    "PolynomialSolution",
    "Relation",
    "Repeats",
    "Singularity",
    "Smoothness",
    "Sparsity",
    "Term",
    "coupled_dirichlet",
    "covering_number",
    "diagnose",
    "fisher_information",
    "group_bounds",
    "independence",
    "inverse_bound",
    "le_cam",
    "least_repeats",
    "matching_pair",
    "minimax_bound",
    "polynomial_solution",
    "polynomial_system",
    "r_bar",
    "singularity",
    "smoothness",
    "sparsity",
]
