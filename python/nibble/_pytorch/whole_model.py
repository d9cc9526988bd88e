"""Quantising a module that is in memory, and what a transformers model needs once it is packed."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

import torch

from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.planning import Options
from . import nn
from .packing import Packing, Share
from .saved_config import quantization_config
from .selection import SIXTEEN_BIT, Acts, Settings
from .sources import Sources

Module = TypeVar("Module", bound=torch.nn.Module)

# In config.json: the tensors have the model's own names and layouts, and need no conversion.
CONVERTED = "nibble_converted"


def quantize_module(
    module: Module,
    weights: Encoding | str,
    acts: Acts = None,
    *,
    exclude: Sequence[str] = (),
    scale_search: bool = False,
    fuse_experts: bool = True,
    **options: Unpack[Options],
) -> Module:
    """Replaces the linear layers and experts inside a BF16 or F16 module, and returns it.

    It leaves output heads, routers, tied and FP32 layers, and modules whose names match a glob in
    `exclude`. Each layer stays on its device. If it fails, `module` is unchanged.
    """
    return pack_in_place(
        module, Settings(weights, acts, exclude, scale_search, fuse_experts, options)
    )


def pack_in_place(module: Module, settings: Settings) -> Module:
    sizes = collections.Counter[torch.dtype]()
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise Error(f"{name} is on the meta device; load the weights first")
        sizes[parameter.dtype] += parameter.numel()
    dtype = max(SIXTEEN_BIT, key=sizes.__getitem__)
    if sizes and not sizes[dtype]:
        kind, own = type(module).__name__, sizes.most_common(1)[0][0]
        raise Error(f"{kind} is {own}; cast it first, as by .to(torch.bfloat16)")
    packing = Packing(Sources(module), settings, settings.dtype(dtype, dtype))
    built = {
        name: packing.build(name, next(module.get_submodule(name).parameters()).device, Share())
        for name in packing.modules({})
    }
    for name, packed in built.items():
        packing.install(name, packed)
    describe(module)
    result: Module = built.get("", module)  # a lone layer has no parent to be replaced in
    return result


class StoredConfig(collections.UserDict[str, Any]):
    """The quantization_config that save_pretrained writes.

    Tools such as lm-eval hand a true dict to transformers, which does not know every method.
    """

    @property
    def quant_method(self) -> str:
        return str(self["quant_method"])

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def _packed_modules(model: torch.nn.Module) -> list[nn.Linear | nn.MoE]:
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.MoE)]


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    problems = (w.problem for module in _packed_modules(model) for w in module.weights.values())
    packed = 0 if only_trainable else sum(p.experts * p.n * p.k for p in problems)
    return int(type(model).num_parameters(model, only_trainable, exclude_embeddings)) + packed


def forget_quantization(config: Any) -> None:
    for section in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in ("quantization_config", "compression_config"):
            getattr(section, "__dict__", {}).pop(key, None)


def describe(root: torch.nn.Module) -> None:
    """Makes the config, num_parameters and save_pretrained of each transformers model true."""
    models: list[Any] = [m for m in root.modules() if hasattr(m, "get_expanded_tied_weights_keys")]
    for model in models:
        forget_quantization(model.config)
    for model in filter(_packed_modules, models):
        model.num_parameters = functools.partial(_num_parameters, model)
        model._weight_conversions = []
        setattr(model.config, CONVERTED, True)
    if models and (described := quantization_config(models[0])):
        models[0].config.quantization_config = StoredConfig(described)
