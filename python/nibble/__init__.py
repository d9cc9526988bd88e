"""Low-bit matrix multiplication for language-model inference: pack, prepare, run.

The package has three parts, and each imports only those before it: _binding, _pytorch and
_transformers. A fourth, _vllm, stands on the first two, and only vLLM imports it.
"""

from typing import TYPE_CHECKING

from . import _modules
from ._binding.abi import lib as _lib
from ._binding.encoding import Encoding
from ._binding.library import Error, Status
from ._binding.planning import (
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
    from ._binding.checkpoint import Layer, Model, load_layer
    from ._binding.matrix import Matrix, dequantize
    from ._binding.moe import MoE
    from ._binding.norm import Norm, Normed, NormPlan
    from ._binding.op import Op, Prepared, prepare
    from ._binding.quantizer import Quantizer, quantize
    from ._binding.sinkhorn import Sinkhorn
    from ._binding.tensors import target_of
    from ._binding.weights import Weights, pack
    from ._pytorch.whole_model import quantize_module
    from ._transformers.pretrained import from_pretrained
    from ._transformers.quantizer import NibbleConfig

__version__: str = _lib.nib_version().decode()

__all__ = [
    "Encoding",
    "Error",
    "Layer",
    "Matrix",
    "MoE",
    "Model",
    "NibbleConfig",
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
    "quantize_module",
    "record_plan",
    "supports",
    "target_of",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Imports PyTorch, NumPy or transformers only when a name that needs it is first used."""
        if home := _modules.HOMES.get(f"nibble.{name}"):
            globals()[name] = _modules.load(home)
            return globals()[name]
        if name in __all__:
            for released, home in _modules.HOMES.items():
                if "._" not in released and name in (members := vars(_modules.load(home))):
                    globals()[name] = members[name]
                    return members[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
