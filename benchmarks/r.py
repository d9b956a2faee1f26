"""Peers that live in R."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def run_r(script: str, **arrays) -> np.ndarray:
    """The numbers that `script` prints. Each array is a CSV file, named in an R variable."""
    with tempfile.TemporaryDirectory() as folder:
        lines = []
        for name, array in arrays.items():
            path = Path(folder, f"{name}.csv")
            np.savetxt(path, array, delimiter=",")
            lines.append(f'{name} <- "{path.as_posix()}"')
        program = Path(folder, "peer.R")
        program.write_text("\n".join([*lines, "options(digits = 15)", script]))
        printed = subprocess.check_output(["Rscript", program], text=True)
    return np.array(printed.split(), float)
