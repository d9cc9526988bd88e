"""Finds the shared libraries, and turns their statuses into exceptions."""

import ctypes
import enum
import os
import sys
from pathlib import Path


class Status(enum.IntEnum):
    OK = 0
    ARGUMENT = 1
    UNSUPPORTED = 2
    RANGE = 3
    MEMORY = 4
    DEVICE = 5
    COMPILE = 6
    FILE = 7


def printable(text: str) -> str:
    """Names come from files, and a terminal would obey their control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Error(Exception):
    """A refusal by the library or by this package's checks of tensors."""

    def __init__(self, message: str, status: Status = Status.ARGUMENT) -> None:
        lines = str(message).split("\n") if status == Status.COMPILE else [str(message)]
        super().__init__("\n".join(map(printable, lines)))
        self.status = status


def built(name: str) -> Path:
    """A library or the program: in an installed package, or in a checkout's build folder."""
    package = Path(__file__).resolve().parents[1]
    folders = [package / "lib", package / "bin", package.parents[1] / "build"]
    if chosen := os.environ.get("NIBBLE_BUILD"):
        folders = [Path(chosen).resolve()]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    searched = " or ".join(map(str, folders))
    raise ImportError(f"no {name} in {searched}: run make, or set NIBBLE_BUILD")


def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(built(name)))


def pip_compilers() -> list[Path]:
    """The NVRTC that pip installs with PyTorch lies off the loader's search path."""
    if os.environ.get("NIBBLE_NVRTC"):
        return []
    return [path for root in sys.path for path in Path(root).glob("nvidia/*/lib/libnvrtc.so.1[23]")]


for _compiler in pip_compilers():
    ctypes.CDLL(str(_compiler))  # the library prefers one that is already loaded
lib = load("libnibble.so")
lib.nib_last_error.argtypes, lib.nib_last_error.restype = (), ctypes.c_char_p


def check(status: int) -> None:
    if status:
        raise Error(lib.nib_last_error().decode(errors="replace"), Status(status))
