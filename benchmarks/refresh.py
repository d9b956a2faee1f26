"""Run the tests and every benchmark on this machine, and write the results to one file.

Each has a process of its own, so that one failure or one missing peer loses nothing else.
"""

import argparse
import contextlib
import datetime
import os
import signal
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
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, env=SETTINGS, process_group=0, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=limit)
            outcome = "Failed" if process.returncode else "Done"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (output, errors), outcome = process.communicate(), "Stopped"
        finally:  # Its own processes would disturb the next timings.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    errors = errors[-500:] if outcome == "Failed" else ""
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
