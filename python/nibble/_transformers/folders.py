"""Folders that Nibble's reader takes as they are, but transformers does not."""

import codecs
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._binding.checkpoint import Model

_INDEX = "model.safetensors.index.json"
_ENTRY_POINTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
)


def _has_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == codecs.BOM_UTF8


def _has_entry_point(folder: Path) -> bool:
    if (folder / _INDEX).is_file():
        return b'"metadata"' in (folder / _INDEX).read_bytes()
    return any((folder / name).is_file() for name in _ENTRY_POINTS)


@contextlib.contextmanager
def readable(path: Path) -> Iterator[Path]:
    """`path`, or a folder of links to its files, with a whole index and no byte-order marks."""
    folder = (path if path.is_dir() else path.parent).absolute()
    marked = [file for file in folder.glob("*.json") if file.is_file() and _has_mark(file)]
    if not marked and _has_entry_point(path):
        yield path
        return
    with Model(path) as checkpoint:
        tensors = checkpoint._tensors.items()
        files = {key: Path(os.fsdecode(checkpoint._tensor(i).file)).name for key, i in tensors}
    with tempfile.TemporaryDirectory(prefix="nibble-") as temporary:
        for file in folder.iterdir():
            if file.suffix == ".safetensors" and file.name not in files.values():
                continue
            if file in marked:
                Path(temporary, file.name).write_bytes(file.read_bytes()[3:])
            else:
                Path(temporary, file.name).symlink_to(file)
        Path(temporary, _INDEX).unlink(missing_ok=True)
        Path(temporary, _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        yield Path(temporary)
