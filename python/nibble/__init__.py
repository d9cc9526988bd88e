"""Low-bit matrix multiplication for language-model inference: pack, prepare, run."""

import importlib
from typing import TYPE_CHECKING

from ._abi import lib as _lib
from ._library import Error, Status
from .encoding import Encoding
from .planning import (
    Options,
    Plan,
    Problem,
    Support,
    compile_bundle,
    compile_moe_bundle,
    compiler_version,
    packed_size,
    plan,
    plans,
    record_plan,
    supports,
)

if TYPE_CHECKING:
    from . import nn
    from ._tensors import target_of
    from .checkpoint import Layer, Model, load_layer
    from .matrix import Matrix, dequantize
    from .moe import MoE
    from .norm import Norm, Normed, NormPlan
    from .op import Op, Prepared, prepare
    from .pretrained import from_pretrained
    from .quantizer import Quantizer, quantize
    from .sinkhorn import Sinkhorn
    from .weights import Weights, pack

__version__: str = _lib.nib_version().decode()

__all__ = [
    "Encoding",
    "Error",
    "Layer",
    "Matrix",
    "MoE",
    "Model",
    "Norm",
    "NormPlan",
    "Normed",
    "Op",
    "Options",
    "Plan",
    "Prepared",
    "Problem",
    "Quantizer",
    "Sinkhorn",
    "Status",
    "Support",
    "Weights",
    "compile_bundle",
    "compile_moe_bundle",
    "compiler_version",
    "dequantize",
    "from_pretrained",
    "load_layer",
    "nn",
    "pack",
    "packed_size",
    "plan",
    "plans",
    "prepare",
    "quantize",
    "record_plan",
    "supports",
    "target_of",
]

_ARRAY_MODULES = (
    "_tensors",
    "matrix",
    "op",
    "moe",
    "quantizer",
    "norm",
    "sinkhorn",
    "weights",
    "checkpoint",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        """Imports PyTorch, NumPy or transformers only when a name that needs it is first used."""
        if name == "nn":
            return importlib.import_module(".nn", __name__)
        if name in __all__:
            for module in (*_ARRAY_MODULES, "pretrained"):
                members = vars(importlib.import_module(f".{module}", __name__))
                if name in members:
                    globals()[name] = members[name]
                    return members[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
