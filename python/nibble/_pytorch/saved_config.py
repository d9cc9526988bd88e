"""The quantization_config that describes a model's state dict."""

from typing import Any

import torch

from .._binding.encoding import Encoding
from .._binding.storage import Target, config_of
from .._binding.tensors import FLOAT_TYPES
from . import nn


def _targets(name: str, module: nn.Linear | nn.MoE) -> list[Target]:
    """One for each different scheme among the module's quantised weights."""
    is_layer, targets = isinstance(module, nn.Linear), []
    for part, weights in module.weights.items():
        encoding = Encoding.of(weights.problem.weights)
        is_static = module.constants["input_scale" if is_layer else part] is not None
        acts = Encoding.of(weights.problem.acts).format if is_static else None
        if encoding.format not in FLOAT_TYPES:
            targets.append(Target(name if is_layer else f"re:{name}\\..*_proj", encoding, acts))
    return list(dict.fromkeys(targets))


def quantization_config(model: torch.nn.Module) -> dict[str, Any] | None:
    targets, like_gpt_oss = [], True
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.MoE) and (own := _targets(name, module)):
            targets += own
            like_gpt_oss = like_gpt_oss and isinstance(module, nn.MoE) and module.is_like_gpt_oss()
        elif isinstance(module, torch.nn.Linear | nn.Linear):
            targets.append(Target(name))
    plain = [target.name for target in targets if target.encoding is None]
    if len(plain) == len(targets):
        return None
    if like_gpt_oss:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    return config_of(targets)
