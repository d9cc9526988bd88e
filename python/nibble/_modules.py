"""The package's modules by their released names, such as nibble.nn, wherever their code lies.

Programs import these names and pickles hold them, so a class also goes on calling itself by one.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

HOMES = {
    "nibble._abi": "nibble._binding.abi",
    "nibble._library": "nibble._binding.library",
    "nibble.encoding": "nibble._binding.encoding",
    "nibble.planning": "nibble._binding.planning",
    "nibble.matrix": "nibble._binding.matrix",
    "nibble.weights": "nibble._binding.weights",
    "nibble.op": "nibble._binding.op",
    "nibble.moe": "nibble._binding.moe",
    "nibble.quantizer": "nibble._binding.quantizer",
    "nibble.norm": "nibble._binding.norm",
    "nibble.sinkhorn": "nibble._binding.sinkhorn",
    "nibble.checkpoint": "nibble._binding.checkpoint",
    "nibble.nn": "nibble._pytorch.nn",
    "nibble.whole_model": "nibble._pytorch.whole_model",
    "nibble.hf_quantizer": "nibble._transformers.quantizer",
    "nibble.pretrained": "nibble._transformers.pretrained",
}


def load(home: str) -> ModuleType:
    """Imports a module of one of the parts. Every public route into a part comes through here."""
    module = importlib.import_module(home)
    if "nibble._binding.tensors" in sys.modules and sys.modules.get("torch"):
        importlib.import_module("nibble._pytorch")  # so that calls on tensors can be compiled
    for released, place in HOMES.items():
        if place in sys.modules:
            _name_classes(importlib.import_module(place), released)
    return module


def _name_classes(module: ModuleType, released: str) -> None:
    sys.modules[released] = module
    listed = getattr(module, "__all__", ())
    for name, member in list(vars(module).items()):
        if isinstance(member, type) and (member.__module__ == module.__name__ or name in listed):
            member.__module__ = released


class _Finder(importlib.abc.Loader):
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in HOMES else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        load(HOMES[spec.name])  # before the empty module shows in sys.modules

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[HOMES[module.__name__]]


sys.meta_path.append(_Finder())
load("nibble._binding.planning")
