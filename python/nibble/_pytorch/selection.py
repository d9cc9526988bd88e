"""What the caller asks for, and which of a model's layers that applies to."""

import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._binding import recipe
from .._binding.encoding import Encoding
from .._binding.library import Error, printable
from .._binding.planning import Options, options_struct
from .._binding.tensors import FLOAT_TYPES, dtype_named
from . import nn
from .sources import is_transposed

Acts = Encoding | str | Mapping[str, Encoding | str] | None

SIXTEEN_BIT = torch.bfloat16, torch.float16

# RWKV divides these weights in place, before it runs.
_RESCALED = re.compile(r"blocks\.\d+\.(attention\.output|feed_forward\.value)\.weight")


@dataclass
class Settings:
    """The arguments of quantize_module, checked."""

    weights: Encoding | str | None
    acts: Acts
    exclude: Sequence[str]
    scale_search: bool
    fuse_experts: bool
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        options_struct(self.options)
        if self.weights is not None:
            Encoding.of(self.weights).bytes(1, 256)  # refuses an unknown one
        if self.scale_search and (self.weights is None or self.weights in FLOAT_TYPES):
            raise Error(f"scale_search is set, but weights is {self.weights}")
        self.exclude = [self.exclude] if isinstance(self.exclude, str) else list(self.exclude)

    def dtype(self, asked: torch.dtype | None, otherwise: torch.dtype) -> torch.dtype:
        """A 16-bit format among the settings is the model's type too."""
        given = (e for e in (self.weights, self.acts) if isinstance(e, Encoding | str))
        formats = [Encoding.of(encoding).format for encoding in given]
        implied = [dtype_named(FLOAT_TYPES[format]) for format in formats if format in FLOAT_TYPES]
        dtype = asked or next(iter(implied), otherwise)
        if dtype not in SIXTEEN_BIT:
            raise Error(f"dtype is {dtype}; allowed: torch.bfloat16, torch.float16")
        if any(other != dtype for other in implied):
            raise Error(f"dtype is {dtype}, which does not go with {' and '.join(formats)}")
        return dtype


def warn_of(name: str, message: str) -> None:
    """Once for all the blocks of a model."""
    warnings.warn(printable(re.sub(r"\.\d+\b", ".*", f"{name} {message}")), stacklevel=1)


def is_linear(module: torch.nn.Module) -> bool:
    """Not a subclass that computes something else, nor one whose weight is derived from others."""
    plain = type(module).forward is torch.nn.Linear.forward or is_transposed(module)
    if not plain and type(module).__name__ != "FalconLinear":
        return False
    names = {name for name, _ in module.named_parameters()}
    return names - {"bias"} == {"weight"}


def matches_fp32(patterns: Iterable[str], name: str) -> bool:
    """As transformers reads a model's list of what it keeps in FP32."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


class Selection:
    """A parameter has its whole name, such as "model.layers.0.mlp.up_proj.weight"."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.exclude = model, settings.exclude
        names = [name for name, _ in model.named_modules()]
        for pattern in self.exclude:
            if not fnmatch.filter(names, pattern):
                raise Error(f"exclude has {pattern!r}, which matches no module's whole name")
        self._strict = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        self._in_fp16 = list(getattr(model, "_keep_in_fp32_modules", None) or ())
        # A model that is being loaded is not tied yet, but lists what it will tie.
        tied = getattr(model, "all_tied_weights_keys", None) or {}
        self._tied = {*tied, *tied.values()}
        owners: dict[int, str] = {}
        for name, module in model.named_modules():
            for key, parameter in module.named_parameters(name, recurse=False):
                if (first := owners.setdefault(id(parameter), key)) != key:
                    self._tied |= {first, key}
        head = getattr(model, "get_output_embeddings", lambda: None)()
        kept = (name for name, module in model.named_modules() if _is_kept(module, head))
        self._kept = tuple(f"{name}." for name in kept)

    def dtype_of(self, parameter: str, dtype: torch.dtype) -> torch.dtype:
        """In a model of type `dtype`."""
        patterns = self._strict + (self._in_fp16 if dtype == torch.float16 else [])
        own: torch.dtype = self.model.get_parameter(parameter).dtype
        return torch.float32 if matches_fp32(patterns, parameter) else own

    def can_pack(self, parameter: str, dtype: torch.dtype) -> bool:
        """Even a layer that is stored quantised cannot be packed otherwise."""
        if _RESCALED.search(parameter):
            return False
        return parameter not in self._tied and self.dtype_of(parameter, dtype) == dtype

    def quantizes(self, module: str, parameter: str = "weight") -> bool:
        """Whether `weights` applies to a layer that is not quantised yet."""
        return (
            recipe.quantizes(module)
            and not f"{module}.".startswith(self._kept)
            and not matches_fp32(self._strict + self._in_fp16, f"{module}.{parameter}")
            and not any(fnmatch.fnmatchcase(module, pattern) for pattern in self.exclude)
        )

    def warn_if_passed_over(self, name: str, module: torch.nn.Module) -> None:
        """For a module that is neither a plain Linear nor experts in a known layout."""
        kind, own = type(module).__name__, dict(module.named_parameters(recurse=False))
        is_layer = isinstance(module, torch.nn.Linear) and not isinstance(module, nn.Linear)
        is_experts = "Expert" in kind and any(parameter.ndim > 1 for parameter in own.values())
        if (is_layer or is_experts) and self.quantizes(name):
            warn_of(name, f"stays 16-bit: {kind} multiplies its weights in a way of its own")


def _is_kept(module: torch.nn.Module, head: object) -> bool:
    """The recipe goes by names. These are known by what they are, whatever they are called."""
    is_router = re.search("Router|TopKGat|MoE.*Gate$", type(module).__name__)
    # MultiheadAttention reads its projection's weight and never calls it.
    return module is head or bool(is_router) or isinstance(module, torch.nn.MultiheadAttention)
