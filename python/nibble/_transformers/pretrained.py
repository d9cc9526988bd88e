"""A checkpoint as a transformers model whose weights stay packed."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from transformers.utils.logging import tqdm

from .._binding.checkpoint import Model
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.planning import Options, options_struct
from .._binding.tensors import FLOAT_TYPES, dtype_named, float_format, resolve
from .._pytorch.saved_config import quantization_config
from .loader import Acts, Loader, Settings, widest_group
from .parallel import plan_shares


def from_pretrained(
    model: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    weights: Encoding | str | None = None,
    acts: Acts = None,
    exclude: Sequence[str] = (),
    dtype: torch.dtype | None = None,
    parallel: str | None = None,
    group: "dist.ProcessGroup | None" = None,
    **options: Unpack[Options],
) -> Any:
    """Loads a causal language model from a folder, or by its name on the Hugging Face hub.

    `weights` quantises the layers that are not quantised yet, except heads, routers and modules
    whose names match a glob in `exclude`. `acts` is the activation format of quantised layers, or
    a mapping to it from their weight format. `parallel` is "tensor" or "expert", over `group`.
    `options` are those of `prepare`.
    """
    options_struct(options)
    if parallel not in (None, "tensor", "expert"):
        raise Error(f"parallel is {parallel!r}; allowed: None, 'tensor', 'expert'")
    if parallel and not dist.is_initialized():
        raise Error(f"parallel is {parallel!r}; call torch.distributed.init_process_group first")
    if group is not None and not parallel:
        raise Error("group is given, so parallel must be 'tensor' or 'expert'")
    encoding = None if weights is None else Encoding.of(weights)
    if encoding:
        encoding.bytes(1, 256)  # refuses an unknown one
    rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if parallel else (0, 1)
    folder = _folder_of(model)
    with Model(folder) as checkpoint:
        config = _config_of(checkpoint)
        dtype = _dtype_of(dtype, config, encoding, acts)
        exclude = [exclude] if isinstance(exclude, str) else exclude
        group = (group or dist.group.WORLD) if ranks > 1 else None
        with _blaming_config(checkpoint):
            loaded = _skeleton(config, dtype)
        if weights in ("int2", "int3", "int4"):
            encoding = Encoding(str(weights), widest_group(loaded), 1, float_format("dtype", dtype))
        settings = Settings(resolve(device), dtype, encoding, acts, exclude, group, options)
        loader = Loader(checkpoint, loaded, settings)
        if parallel and ranks > 1:
            loader.shares = plan_shares(loaded, parallel, loader.blocks, rank, ranks)
        if unused := loader.unused_layers():
            message = f"{folder} has {len(unused)} layers that its config has no place for"
            warnings.warn(f"{message}, such as {unused[0]}", stacklevel=2)
        steps = loader.steps()
        for step in steps if rank else tqdm(steps, desc="Loading weights"):
            step()
    if (path := Path(folder, "generation_config.json")).exists():
        loaded.generation_config = transformers.GenerationConfig.from_dict(_read_json(path))
    loaded._weight_conversions = []  # save_pretrained keeps the state dict's own names
    if described := quantization_config(loaded):
        loaded.config.quantization_config = described
    return loaded.to(settings.device).eval()


def _folder_of(model: str | os.PathLike[str]) -> str:
    is_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model, re.ASCII)
    if not is_name or os.path.exists(model):
        return os.path.expanduser(model)
    wanted = ["*.json", "*.safetensors"]
    try:
        return huggingface_hub.snapshot_download(
            str(model), allow_patterns=wanted, ignore_patterns="*/*"
        )
    except OSError as error:
        message = f"{model} is not a folder, and the hub does not give it: {error}"
        raise Error(message, Status.FILE) from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path}: {error}", Status.FILE) from None


@contextlib.contextmanager
def _blaming_config(checkpoint: Model) -> Iterator[None]:
    """transformers refuses a setting with exceptions of many kinds, which name no file."""
    try:
        yield
    except Exception as error:
        path = Path(checkpoint.path, "config.json")
        raise Error(f"{path}: transformers refuses it: {error!r}", Status.FILE) from error


def _config_of(checkpoint: Model) -> Any:
    if checkpoint.config is None:
        raise Error(f"{checkpoint.path} has no config.json", Status.FILE)
    values = json.loads(checkpoint.config)
    for section in (values, values.get("text_config") or {}):
        for key in ("quantization_config", "compression_config"):  # the reader has applied them
            section.pop(key, None)
    if (kind := values.get("model_type")) not in transformers.CONFIG_MAPPING:
        library = f"transformers {transformers.__version__}"
        raise Error(f"{checkpoint.path}: {library} has no model_type {kind!r}", Status.UNSUPPORTED)
    with _blaming_config(checkpoint):
        config = transformers.CONFIG_MAPPING[kind].from_dict(values)
    config.name_or_path = checkpoint.path
    return config


def _dtype_of(
    dtype: torch.dtype | None, config: Any, weights: Encoding | None, acts: Acts
) -> torch.dtype:
    """A 16-bit format among the arguments is the model's type too."""
    formats = [Encoding.of(e).format for e in (weights, acts) if isinstance(e, Encoding | str)]
    implied = [dtype_named(FLOAT_TYPES[format]) for format in formats if format in FLOAT_TYPES]
    own = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    dtype = dtype or next(iter(implied), own)
    if dtype not in (torch.bfloat16, torch.float16):
        raise Error(f"dtype is {dtype}; allowed: torch.bfloat16, torch.float16")
    if any(other != dtype for other in implied):
        raise Error(f"dtype is {dtype}, which does not go with {' and '.join(formats)}")
    return dtype


def _skeleton(config: Any, dtype: torch.dtype) -> Any:
    """Parameters take no memory, but buffers such as rotary frequencies are computed as usual."""

    def on_meta(module: object, name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    factory: Any = transformers.AutoModelForCausalLM
    with torch.nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return factory.from_config(config, dtype=dtype)
