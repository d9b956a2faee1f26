"""Run the benchmarks and print them as Markdown: `python -m benchmarks [name ...]`."""

import argparse
import importlib

import jax

from benchmarks import NAMES
from benchmarks.timing import Row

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--bare", action="store_true", help="print no headings")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    for name in options.names:
        if not options.bare:
            print(f"## {name}\n")
        module = importlib.import_module(f"benchmarks.{name}")
        if hasattr(module, "rows"):
            print_line(HEADINGS)
            print_line(["---"] * len(HEADINGS))
            for row in module.rows():
                print_line(cells(row))
            print()
        if hasattr(module, "report"):
            module.report()
            print()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
