"""The quantization_config that describes a model's state dict."""

from typing import Any

import torch

from .._binding.encoding import Encoding
from .._binding.tensors import FLOAT_TYPES
from . import nn

_SCHEMES = {
    "mxfp4": ("mxfp4-pack-quantized", 4),
    "mxfp8": ("mxfp8-quantized", 8),
    "fp8": ("float-quantized", 8),
}


def _scheme(encoding: Encoding) -> dict[str, Any]:
    """As compressed-tensors spells it."""
    format, group = encoding.format, 32 if encoding.format.startswith("mx") else encoding.group
    name, bits = _SCHEMES.get(format, ("pack-quantized", encoding.bits))
    weights: dict[str, Any] = {
        "num_bits": bits,
        "type": "float" if format in _SCHEMES else "int",
        "symmetric": not encoding.zero_points,
        "strategy": "channel",
    }
    if encoding.group_rows > 1:
        weights |= {"strategy": "block", "block_structure": [encoding.group_rows, group]}
    elif group:
        weights |= {"strategy": "group", "group_size": group}
    if format.startswith("mx"):
        weights["scale_dtype"] = "torch.uint8"
    if encoding.column_order:
        weights["actorder"] = "group"
    return {"format": name, "weights": weights}


def quantization_config(model: torch.nn.Module) -> dict[str, Any] | None:
    targets: dict[Encoding, list[str]] = {}
    plain, like_gpt_oss = [], True
    for name, module in model.named_modules():
        packed = module.weights.values() if isinstance(module, nn.Linear | nn.MoE) else ()
        encodings = {Encoding.of(weights.problem.weights) for weights in packed}
        encodings = {encoding for encoding in encodings if encoding.format not in FLOAT_TYPES}
        for encoding in encodings:
            is_layer = isinstance(module, nn.Linear)
            targets.setdefault(encoding, []).append(name if is_layer else f"re:{name}\\..*_proj")
            like_gpt_oss &= isinstance(module, nn.MoE) and module.is_like_gpt_oss()
        if not encodings and isinstance(module, torch.nn.Linear | nn.Linear):
            plain.append(name)
    if not targets:
        return None
    if like_gpt_oss:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    if Encoding("nvfp4") in targets:
        algorithm = "NVFP4" if len(targets) == 1 else "MIXED_PRECISION"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": plain}
    schemes = [_scheme(encoding) | {"targets": names} for encoding, names in targets.items()]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": schemes[0]["format"] if len(schemes) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        "ignore": plain,
    }
