"""The published data sets with best-known fits, which lie beside a checkout or nowhere."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from oracles import as_float64, full_covariances

from mixot import kernels

FOLDER = Path(__file__).parents[2] / "shared" / "data"

KERNELS = {
    "normal": kernels.Normal(),
    "normal_shared_variance": kernels.Normal(shared_variance=True),
    "normal_known_sd": kernels.NormalLocation(),
    "poisson": kernels.Poisson(),
    "binomial": kernels.Binomial(),
    **{f"mvn_{s}": kernels.MultivariateNormal(s) for s in ("full", "diag", "spherical", "tied")},
}


def cases():
    index = FOLDER / "references.json"
    found = json.loads(index.read_text()) if index.exists() else []
    return [case for case in found if case["family"] in KERNELS]


def load(case):
    """The data, the kernel and the data options of a case."""
    frame = pd.read_csv(FOLDER / case["file"])
    kernel = kernels.Binomial(case["trials"]) if "trials" in case else KERNELS[case["family"]]
    options = {}
    if "weight_column" in case:
        options["weights"] = frame[case["weight_column"]].to_numpy()
    for name, column in {"scale": "sd_column", "trials": "trials_column"}.items():
        if column in case:
            options["known"] = {name: frame[case[column]].to_numpy()}
    return frame[case["columns"]].to_numpy().squeeze(), kernel, options


def is_proper(measure, x):
    """The references' rule: every atom has enough rows, and none is nearly singular."""
    atoms = as_float64(measure.atoms)
    if not isinstance(atoms, dict):
        return True
    x = x.reshape(len(x), -1)
    full = atoms["variance"][:, None, None] if "variance" in atoms else full_covariances(atoms)
    smallest = np.linalg.eigvalsh(full / np.outer(x.std(0), x.std(0))).min()
    return smallest >= 1e-4 and measure.weights.min() * len(x) >= max(5, 2 * (x.shape[1] + 1))
