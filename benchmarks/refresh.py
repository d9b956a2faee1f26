"""Run the tests and every benchmark on this machine, and write the results to one file.

Each has a process of its own, so that one failure or one missing peer loses nothing else.
"""

import argparse
import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import NAMES

# Several processes share the card, and JAX would give most of its memory to the first.
SETTINGS = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
TESTS = "pytest", "--quiet", "--tb=line", "--numprocesses=logical", "--maxprocesses=8"


def run(title: str, arguments: tuple[str, ...], limit: float) -> tuple[str, bool]:
    """A section of the results, and whether its command succeeded."""
    began = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            env=SETTINGS,
            capture_output=True,
            text=True,
            timeout=limit,
        )
        output, errors = done.stdout, done.stderr[-500:] if done.returncode else ""
        outcome = "Failed" if done.returncode else "Done"
    except subprocess.TimeoutExpired as stopped:
        output, errors, outcome = (stopped.stdout or b"").decode(), "", "Stopped"
    note = f"{outcome} after {time.perf_counter() - began:.0f} s."
    errors = f"\n```\n{errors}```\n" if errors else ""
    return f"\n## {title}\n\n{output}{errors}\n{note}\n", outcome == "Done"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["accelerator", "tests", *NAMES])
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.md"))
    parser.add_argument("--limit", type=float, default=900, help="the most seconds for each")
    options, failures = parser.parse_args(), []
    with options.output.open("w", encoding="utf-8") as file:
        print(f"# mixot on {datetime.date.today()}, with {os.cpu_count()} cores", file=file)
        for name in dict.fromkeys(options.names):
            arguments = TESTS if name == "tests" else ("benchmarks", "--bare", name)
            text, succeeded = run(name, arguments, options.limit)
            failures += [] if succeeded else [name]
            for destination in (file, sys.stdout):
                print(text, end="", file=destination, flush=True)
    if failures:
        sys.exit(f"These did not finish: {', '.join(failures)}. See {options.output}.")


if __name__ == "__main__":
    main()
