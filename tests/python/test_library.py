"""What the shared library exports and needs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nibble._binding.library import lib

HEADER = Path(__file__).parents[2] / "include" / "nibble.h"

pytestmark = pytest.mark.skipif(not shutil.which("readelf"), reason="no readelf")


def readelf(option):
    return subprocess.check_output(["readelf", "--wide", option, lib._name], text=True)


def test_exports_are_exactly_the_headers_functions():
    declared = re.findall(r"^NIB_API [^(]*?(nib_\w+)\(", HEADER.read_text(), re.MULTILINE)
    exported = re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\w+)", readelf("--dyn-syms"))
    assert "nib_run" in declared
    assert sorted(exported) == sorted(declared)


def test_only_the_c_library_is_needed():
    needed = re.findall(r"\(NEEDED\).*\[(lib\w+)\.so", readelf("--dynamic"))
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libdl", "libpthread"}
