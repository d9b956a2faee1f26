"""Run every reproduction, and draw them: `python examples/rates [--full] [--figure FILE]`."""

import importlib
import math

import jax
import numpy as np
from common import parser

NAMES = [
    "exact_fit", "overfit", "global_minimax", "kolmogorov_smirnov", "local_minimax",
    "unknown_variance", "high_dimension", "dimension", "voronoi", "two_step", "location_scale",
    "gamma", "products", "repeats", "hdp_pairs", "hdp_density", "dp_posterior",
    "law_of_measures",
]  # fmt: skip


def panel(ax, reproduction, study):
    """Means and two standard errors, against lines of the theory's slope through the last mean."""
    colours = {}
    for result, labels, words, slope in reproduction.lines():
        estimates = study.estimates(result, keep_failed=True, **labels).items()
        sizes, means, errors = np.transpose(sorted((cell.n, *own[:2]) for cell, own in estimates))
        # Methods share a colour, which keeps the legends short.
        label = words.removesuffix(f", {labels.get('method')}")
        colour = colours.setdefault(label, f"C{len(colours)}")
        ax.errorbar(sizes, means, 2 * errors, fmt="o", color=colour, markersize=3, linewidth=0.8)
        ax.plot(sizes, means[-1] * (sizes / sizes[-1]) ** slope, color=colour, linewidth=0.6)
    for label, colour in colours.items():
        ax.plot([], [], "o", color=colour, markersize=3, label=label)
    ax.set(xscale="log", yscale="log", title=reproduction.name, xlabel=reproduction.variable)
    ax.tick_params("x", which="minor", labelbottom=False)
    # Room for the legend.
    low, high = ax.get_ylim()
    ax.set_ylim(low * (low / high) ** (0.06 * len(colours)), high)
    ax.legend(frameon=False, handletextpad=0, borderpad=0, labelspacing=0.2)


def draw(finished, path):
    import matplotlib.pyplot as plt

    rows = math.ceil(len(finished) / 4)
    with plt.rc_context({"font.size": 8, "axes.spines.top": False, "axes.spines.right": False}):
        figure = plt.figure(figsize=(10, 2.3 * rows), layout="constrained")
        for place, (reproduction, study) in enumerate(finished):
            panel(figure.add_subplot(rows, 4, place + 1), reproduction, study)
        figure.savefig(path, dpi=100)


def main():
    options = parser()
    options.add_argument("names", nargs="*", default=NAMES, help="by default, all")
    options.add_argument("--figure", help="a file for the log-log figure")
    arguments, finished = options.parse_args(), []
    for name in arguments.names:
        if name not in NAMES:
            options.error(f"{name} is not one of {', '.join(NAMES)}")
        reproduction = importlib.import_module(name).REPRODUCTION
        finished.append((reproduction, reproduction.run(arguments.full, arguments.checkpoint)))
        reproduction.report(finished[-1][1])
        jax.clear_caches()
    if arguments.figure:
        draw(finished, arguments.figure)


if __name__ == "__main__":
    main()
