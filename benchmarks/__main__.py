"""Run the benchmarks and print them as Markdown: `python -m benchmarks [name ...]`."""

import argparse

import jax

from benchmarks import (
    batches,
    criteria,
    families,
    first_call,
    multivariate,
    npmle,
    order,
    steps,
    transport,
    uncertainty,
)
from benchmarks.timing import Row

COMPARISONS = {
    "batches": batches,
    "families": families,
    "multivariate": multivariate,
    "npmle": npmle,
    "order": order,
    "transport": transport,
    "uncertainty": uncertainty,
}
REPORTS = {"steps": steps, "first_call": first_call, "criteria": criteria, "npmle_memory": npmle}
HEADINGS = ["Work", "Peer", "Time", "Peer's", "Ratio", "Target", "Compile", "Objective", "Peer's"]


def duration(seconds: float) -> str:
    for unit, size in {"s": 1, "ms": 1e-3}.items():
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def cells(row: Row) -> list[str]:
    return [
        row.work,
        row.peer,
        duration(row.seconds),
        duration(row.peer_seconds),
        f"{row.peer_seconds / row.seconds:.1f}×",
        f"{row.target:.2g}×",
        f"{row.compile_seconds:.1f} s",
        f"{row.objective:.10g}",
        f"{row.peer_objective:.10g}",
    ]


def print_line(texts: list[str]) -> None:
    print("|", " | ".join(texts), "|", flush=True)


def main() -> None:
    everything = [*COMPARISONS, *REPORTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=everything, help=f"any of {everything}")
    names = parser.parse_args().names
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in names:
        print(f"\n## {name}\n")
        if name in REPORTS:
            REPORTS[name].report()
            continue
        print_line(HEADINGS)
        print_line(["---"] * len(HEADINGS))
        for row in COMPARISONS[name].rows():
            print_line(cells(row))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
