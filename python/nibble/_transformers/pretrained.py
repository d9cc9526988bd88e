"""transformers' from_pretrained under a NibbleConfig, for the class that a checkpoint names."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import torch.distributed as dist
import transformers

from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.planning import Options
from .._binding.tensors import resolve
from .._pytorch.selection import Acts
from .._pytorch.whole_model import forget_quantization
from .folders import readable
from .quantizer import NibbleConfig

_OWN = {*Options.__annotations__, "scale_search", "fuse_experts"}
_HUB = "revision", "token", "cache_dir", "local_files_only", "force_download"

# While transformers builds a model, it changes PyTorch's default type and some functions. Two loads
# at once would each put back what the other had set, and leave that behind.
_one_load = threading.RLock()
os.register_at_fork(after_in_child=_one_load._at_fork_reinit)  # type: ignore[attr-defined]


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
    **options: Any,
) -> Any:
    """Loads a model from a folder, or by its name on the Hugging Face hub, with packed weights.

    The arguments are NibbleConfig's. Any others, such as `revision` or `device_map`, go to
    transformers. A tensor that the checkpoint lacks is an error. A PEFT adapter is loaded onto the
    model that it names.
    """
    own = {key: options.pop(key) for key in _OWN & options.keys()}
    settings = NibbleConfig(weights, acts, exclude=exclude, parallel=parallel, group=group, **own)
    if options.get("device_map") is None:
        settings.device = resolve(device)
    elif str(device) != "cpu":
        raise Error(f"device is {device}, but device_map is given too")
    dtype = dtype or options.pop("torch_dtype", None)
    if dtype := getattr(torch, str(dtype), None) if isinstance(dtype, str) else dtype:
        settings.settings.dtype(dtype, dtype)  # refuses one that does not fit
    wants_report = options.pop("output_loading_info", False)
    with contextlib.ExitStack() as stack:
        place, folder = stack.enter_context(_located(model, options))
        adapter, hub = None, {key: options[key] for key in (*_HUB, "subfolder") if key in options}
        if base := _base_of_adapter(folder):
            options = {k: v for k, v in options.items() if k not in ("revision", "subfolder")}
            adapter, model = place, base
            place, folder = stack.enter_context(_located(base, options))
        stack.enter_context(_one_load)
        stack.enter_context(_as_errors(model))
        config = options.pop("config", None) or _config_of(model, folder, options)
        loaded, report = _class_of(config).from_pretrained(
            place,
            config=config,
            dtype=dtype or config.dtype or torch.bfloat16,
            quantization_config=settings,
            output_loading_info=True,
            **options,
        )
        if adapter:
            loaded.load_adapter(adapter, adapter_kwargs=hub)
    if missing := report["missing_keys"]:
        kind = type(loaded).__name__
        raise Error(f"{model} has no {min(missing)}, which {kind} needs", Status.FILE)
    loaded.name_or_path = loaded.config.name_or_path = os.fspath(model)
    loaded.is_quantized = False  # or transformers would refuse half(), which packed layers take
    if not getattr(loaded, "peft_config", None):
        loaded.requires_grad_(False)
    return (loaded, report) if wants_report else loaded


@contextlib.contextmanager
def _located(model: str | os.PathLike[str], options: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """What transformers is to load, and the folder that holds its settings."""
    is_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model, re.ASCII)
    if not is_name or os.path.exists(model):
        with readable(Path(model, options.pop("subfolder", "")).expanduser()) as folder:
            yield str(folder), folder
        return
    # transformers would not fetch files such as hf_quant_config.json.
    hub, subfolder = {k: options[k] for k in _HUB if k in options}, options.get("subfolder", "")
    wanted = [str(Path(subfolder, pattern)) for pattern in ("*config.json", "*.py")]
    try:
        snapshot = huggingface_hub.snapshot_download(str(model), allow_patterns=wanted, **hub)
    except OSError as error:
        message = f"{model} is not a folder, and the hub does not give it: {error}"
        raise Error(message, Status.FILE) from error
    yield str(model), Path(snapshot, subfolder)


def _base_of_adapter(folder: Path) -> str | None:
    """The model that a folder's PEFT adapter is for, if the folder does not hold that too."""
    path = folder / "adapter_config.json"
    if not path.is_file() or (folder / "config.json").exists():
        return None
    with _as_errors(path):
        return str(json.loads(path.read_bytes())["base_model_name_or_path"])


@contextlib.contextmanager
def _as_errors(model: object) -> Iterator[None]:
    """transformers refuses a model with exceptions of many kinds, which name no file."""
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        message = f"{model}: transformers cannot load it by its config.json: {error!r}"
        raise Error(message, Status.FILE) from error


def _config_of(model: object, folder: Path, options: dict[str, Any]) -> Any:
    """Without its quantisation, which is for Nibble's reader to understand or refuse."""
    if not (folder / "config.json").is_file():
        raise Error(f"{model} has no config.json", Status.FILE)
    values = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    remote = options.get("trust_remote_code", False)
    if (kind := values.get("model_type")) not in transformers.CONFIG_MAPPING and not remote:
        library = f"transformers {transformers.__version__}"
        raise Error(f"{model}: {library} has no model_type {kind!r}", Status.UNSUPPORTED)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    for key in [key for key in options if key in vars(config)]:  # such as use_cache
        setattr(config, key, options.pop(key))
    forget_quantization(config)
    return config


def _class_of(config: Any) -> Any:
    """The class that saved the checkpoint, unless that is a decoder without its tied head."""
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if isinstance(config, getattr(named, "config_class", None) or ()):
        is_decoder = is_causal and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_bare = named is transformers.MODEL_MAPPING.get(type(config), None)
        is_alone = not config.sub_configs and not config.is_encoder_decoder
        if not (
            is_decoder and is_bare and is_alone and getattr(config, "tie_word_embeddings", None)
        ):
            return named
    if is_causal or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel
