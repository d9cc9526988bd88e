"""Finds the shared libraries, and turns their statuses into exceptions."""

import ctypes
import enum
import os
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


class Error(Exception):
    """A refusal by the library or by this package's checks of tensors."""

    def __init__(self, message: str, status: Status = Status.ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


def load(name: str) -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    chosen = os.environ.get("NIBBLE_BUILD")
    folders = (
        [Path(chosen).resolve()] if chosen else [package / "lib", package.parents[1] / "build"]
    )
    for folder in folders:
        if (folder / name).exists():
            return ctypes.CDLL(str(folder / name))
    searched = " or ".join(map(str, folders))
    raise ImportError(f"no {name} in {searched}: run make, or set NIBBLE_BUILD")


lib = load("libnibble.so")
lib.nib_last_error.restype = ctypes.c_char_p


def check(status: int) -> None:
    if status:
        raise Error(lib.nib_last_error().decode(errors="replace"), Status(status))
