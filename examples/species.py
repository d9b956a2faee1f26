"""Do three species of penguin share body sizes? An HDP, with each species as a group."""

from pathlib import Path

import jax
import numpy as np

import mixot as mx

COLUMNS = "flipper_length_mm", "body_mass_g"


def compare_species():
    """The posterior, and each pair of species' mean weight on atoms that they have in common."""
    path = Path(__file__).with_name("penguins.csv")
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=None)
    groups = mx.Groups(np.column_stack([table[name] for name in COLUMNS]), table["species"])
    posterior = mx.bayes.hdp(groups, mx.kernels.MultivariateNormal(), key=jax.random.key(0))
    weights = np.asarray(posterior.group_weights)
    return posterior, np.minimum(weights[:, :, None], weights[:, :, :, None]).sum(-1).mean((0, 1))


if __name__ == "__main__":
    posterior, shared = compare_species()
    print(posterior.summary(), "\n\nWeight in common:")
    for name, row in zip(posterior.names, shared, strict=True):
        print(f"  {name:<10}", *(f"{value:5.2f}" for value in row))
    birds = [[188, 3500], [192, 3900], [195, 3650]]
    colony = posterior.new_group(jax.random.key(1), birds)
    mass = (colony.weights * colony.atoms["mean"][..., 1]).sum(-1)
    lower, middle, upper = np.quantile(mass, [0.1, 0.5, 0.9])
    print(f"\nMean mass where three small birds live: {middle:.0f} g ({lower:.0f} to {upper:.0f})")
