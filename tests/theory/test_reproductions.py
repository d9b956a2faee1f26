"""The scripts in examples/rates, and the pages that point to them."""

import functools
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

import mixot as mx

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "examples" / "rates"
NAMES = sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"common", "__main__"})


def test_what_the_map_of_the_papers_names_exists():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    tables = "".join(re.findall(r"^\|.*", (ROOT / "docs" / "papers.md").read_text(), re.MULTILINE))
    for name in re.findall(r"`([\w.]+)`", tables):
        if name.endswith(".py"):
            assert name.removesuffix(".py") in NAMES
        elif name.startswith("test_"):
            assert f"def {name}(" in tests
        else:
            assert callable(functools.reduce(getattr, name.split("."), mx))


def test_every_script_is_run_and_has_its_row_in_the_manual():
    runner, page = (SCRIPTS / "__main__.py").read_text(), (ROOT / "docs" / "rates.md").read_text()
    assert [name for name in NAMES if f'"{name}"' not in runner or f"`{name}`" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_quick_setting_finds_its_slopes(name):
    """In a process of its own, since the scripts turn on x64. The known gaps are up to 0.06."""
    command = [sys.executable, SCRIPTS / f"{name}.py"]
    printed = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    rows = re.findall(r"theory +(\S+) +measured (\S+) ± (\S+)", printed)
    assert rows
    for theory, slope, reach in rows:
        assert abs(float(slope) - Fraction(theory)) < 0.07 + 2 * float(reach)
