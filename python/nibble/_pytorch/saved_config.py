"""The quantization_config that describes a model's state dict."""

from typing import Any

import torch

from .._binding.encoding import Encoding
from .._binding.storage import config_of
from .._binding.tensors import FLOAT_TYPES
from . import nn


def quantization_config(model: torch.nn.Module) -> dict[str, Any] | None:
    targets: list[tuple[str, Encoding | None]] = []
    like_gpt_oss = True
    for name, module in model.named_modules():
        packed = module.weights.values() if isinstance(module, nn.Linear | nn.MoE) else ()
        encodings = dict.fromkeys(Encoding.of(weights.problem.weights) for weights in packed)
        quantised = [encoding for encoding in encodings if encoding.format not in FLOAT_TYPES]
        for encoding in quantised:
            is_layer = isinstance(module, nn.Linear)
            targets.append((name if is_layer else f"re:{name}\\..*_proj", encoding))
            like_gpt_oss &= isinstance(module, nn.MoE) and module.is_like_gpt_oss()
        if not quantised and isinstance(module, torch.nn.Linear | nn.Linear):
            targets.append((name, None))
    plain = [name for name, encoding in targets if encoding is None]
    if len(plain) == len(targets):
        return None
    if like_gpt_oss:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    return config_of(targets)
