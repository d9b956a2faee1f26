"""Find the penguins that move an estimate most, and check by leaving each one out."""

from pathlib import Path

import jax
import numpy as np

import mixot as mx


def most_influential(count=5):
    """The fit, and for a few rows their flipper length and their predicted and real effect."""
    table = np.genfromtxt(Path(__file__).with_name("penguins.csv"), delimiter=",", names=True)
    x, kernel = table["flipper_length_mm"], mx.kernels.Normal()
    fit = mx.fit(x, kernel, 2, key=jax.random.key(0))
    influence, rows = fit.influence().atoms["mean"][:, 0], []
    for row in np.argsort(-abs(influence))[:count]:
        without = mx.fit(np.delete(x, row), kernel, 2, key=jax.random.key(0))
        change = fit.measure.atoms["mean"][0] - without.measure.atoms["mean"][0]
        rows.append((x[row], float(influence[row]), float(change)))
    return fit, rows


if __name__ == "__main__":
    fit, rows = most_influential()
    print(fit.summary(), "\n\nEffect on the first mean:")
    for length, predicted, real in rows:
        print(f"  a flipper of {length:.0f} mm: predicted {predicted:+.3f}, refitted {real:+.3f}")
