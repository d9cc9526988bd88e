"""Nibble as one of transformers' quantisers.

transformers builds the model on the meta device, and loads every tensor that stays as it is. The
parameters that Nibble takes over are hidden from it meanwhile, and so are their stored tensors:

    preprocess_model            opens the checkpoint
    update_weight_conversions   plans the packing, and hides
    validate_environment        learns the device map, if transformers had to work one out
    postprocess_model           reads, packs and gives back the file's pages, a layer at a time
"""

import ctypes
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import torch
import torch.distributed as dist
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import LOADING_ATTRIBUTES_CONFIG_TYPES, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import Mxfp4Config

from .._binding.checkpoint import Model
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.planning import Options
from .._binding.shards import ALL
from .._binding.tensors import resolve
from .._pytorch.packing import Packing, Share
from .._pytorch.selection import SIXTEEN_BIT, Acts, Settings, warn_of
from .._pytorch.whole_model import CONVERTED, describe, pack_in_place
from .parallel import plan_shares
from .stored import Stored

_METHOD = "nibble"
_TAKEN = "taken_by_nibble"
_libc = ctypes.CDLL(None)


class NibbleConfig(Mxfp4Config):
    """A `quantization_config` for transformers' from_pretrained, under which weights stay packed.

    `weights` quantises the layers that are not quantised yet, except heads, routers, FP32 modules
    and those whose names match a glob in `exclude`. `scale_search` tries several scales for each of
    their blocks. `acts` is the activation format of quantised layers, or a mapping to it from their
    weight format. Without `fuse_experts`, experts run one by one, and have gradients. `parallel` is
    "tensor" or "expert", over `group`. `options` are those of `prepare`.
    """

    def __init__(
        self,
        weights: Encoding | str | None = None,
        acts: Acts = None,
        *,
        exclude: Sequence[str] = (),
        scale_search: bool = False,
        fuse_experts: bool = True,
        parallel: str | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        self.settings = Settings(weights, acts, exclude, scale_search, fuse_experts, options)
        if parallel not in (None, "tensor", "expert"):
            raise Error(f"parallel is {parallel!r}; allowed: None, 'tensor', 'expert'")
        if parallel and not dist.is_initialized():
            raise Error(
                f"parallel is {parallel!r}; call torch.distributed.init_process_group first"
            )
        if group is not None and not parallel:
            raise Error("group is given, so parallel must be 'tensor' or 'expert'")
        self.quant_method: Any = _METHOD
        self.parallel, self.group = parallel, group
        self.device: torch.device | None = None  # for all of the model, with no device map

    def __deepcopy__(self, memo: object) -> Self:
        """transformers copies its arguments, but a process group cannot be copied."""
        return self

    def to_dict(self) -> dict[str, Any]:
        values = {"quant_method": _METHOD, **vars(self.settings), "parallel": self.parallel}
        return dict(json.loads(json.dumps(values, default=str)))

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "nibble_config": self}


class _LikeAnyLoadable(str):
    """transformers lets the caller's config set "loading attributes" in a quantised checkpoint's
    own, and those above hand the checkpoint to Nibble. It does so if both configs are of a few
    types, of which Mxfp4Config is one, and if their classes have equal names. Under this name that
    holds for all of those types, and nothing in transformers has to be patched.
    """

    def __ne__(self, other: object) -> bool:
        names = [kind.__name__ for kind in LOADING_ATTRIBUTES_CONFIG_TYPES]
        return not self == other and other not in names  # noqa: SIM201


NibbleConfig.__name__ = _LikeAnyLoadable(NibbleConfig.__name__)


class _Taken(WeightRenaming):
    """Gives the stored tensors that Nibble reads one name, which the model is told to ignore."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_TAKEN, _TAKEN)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _TAKEN if source_key in self.keys else source_key, None


def _open(files: Sequence[str]) -> Model:
    first = Path(files[0])
    lone = len(files) == 1 and first.name != "model.safetensors" and "-of-" not in first.name
    checkpoint = Model(first if lone else first.parent)
    given = {Path(file).name for file in files}
    for index in checkpoint._tensors.values():
        if (name := Path(checkpoint._tensor(index).file.decode()).name) not in given:
            message = f"{first.parent}: transformers reads {first.name}, but Nibble reads {name}"
            raise Error(message, Status.UNSUPPORTED)
    return checkpoint


def _copy_to(device: torch.device, model: Any, stored: Stored | None) -> None:
    """transformers leaves tensors in its own mapping of the files, which gives no page back until
    the last is dropped. So they are read from Nibble's where it has them.
    """
    again = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if stored and stored.is_verbatim(name, tensor):
            again[name], tensor.data = tensor, tensor.new_empty(0)
        elif not tensor.is_meta:
            tensor.data = tensor.data.to(device, copy=True)
    for name, tensor in again.items():
        assert stored
        tensor.data = stored.value(name).to(device, tensor.dtype, copy=True)
        stored.release(name)


class _Loading:
    """One load from safetensors, between planning and packing."""

    def __init__(self, stored: Stored, config: NibbleConfig, dtype: torch.dtype) -> None:
        self.stored, self.model, self.dtype = stored, stored.model, dtype
        self.packing = packing = Packing(stored, config.settings, dtype)
        self.shares: dict[str, Share] = {}
        self.group, self.rank = None, 0
        if config.parallel and (ranks := dist.get_world_size(config.group)) > 1:
            self.group, self.rank = config.group or dist.group.WORLD, dist.get_rank(config.group)
            self.shares = plan_shares(packing, config.parallel, self.rank, ranks)
        self.modules = packing.modules(self.shares)
        self.packed = [name for module in self.modules for name in self._parameters_of(module)]
        decoded = [name for name in stored.quantised() if name not in set(self.packed)]
        for name in decoded:
            warn_of(name, "is stored quantised, but is decoded: it is not run as a packed layer")
        cut = [name for name in stored.expected if self._rows(name) != ALL and stored.has(name)]
        self.taken = {
            key for name in self.packed + decoded + cut for key in stored.tensors_of(name)
        }
        # A stored tensor may also give others, as a fused projection does.
        others = set(stored.from_any_of(self.taken)) - set(self.packed)
        self.filled = sorted(others & stored.expected.keys())

    def _parameters_of(self, module: str) -> list[str]:
        if block := self.packing.blocks.get(module):
            return [f"{module}.{field}" for field in block.layout.parameters]
        return [name for name, _ in self.model.get_submodule(module).named_parameters(module)]

    def _rows(self, name: str) -> slice:
        return (self.shares.get(name) or self.shares.get(name.rpartition(".")[0], Share())).rows

    def _owner(self, name: str) -> tuple[Any, str]:
        module, _, field = name.rpartition(".")
        return self.model.get_submodule(module), field

    def hide(self) -> None:
        """As a plain attribute, a parameter is still there for the model's initialisation."""
        for name in self.packed + self.filled:
            module, field = self._owner(name)
            vars(module)[field] = module._parameters.pop(field)
            vars(module)[field]._is_hf_initialized = True
        tied: Any = self.model.all_tied_weights_keys
        for pair in list(tied.items()):
            if set(pair) & set(self.filled) and all(map(self.stored.has, pair)):
                del tied[pair[0]]

    def sizes(self) -> dict[str, int]:
        """Bytes that are hidden, by module."""
        sizes = {module: self.packing.bytes_of(module) for module in self.modules}
        for name in self.filled:
            module = name.rpartition(".")[0]
            sizes[module] = sizes.get(module, 0) + self.stored.expected[name].nbytes
        return sizes

    def fill(self, name: str, device: torch.device) -> None:
        module, field = self._owner(name)
        dtype = self.packing.selection.dtype_of(name, self.dtype)
        value = self.stored.value(name)[self._rows(name)].to(device, dtype, copy=True)
        self.stored.release(name)
        parameter = module._parameters[field] = vars(module).pop(field)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(value.contiguous()))  # keeps ties
        if isinstance(module, torch.nn.Linear):
            module.out_features = len(module.weight)

    def pack(self, name: str, device: torch.device) -> None:
        old = self.model.get_submodule(name)
        built = self.packing.build(name, device, self.shares.get(name, Share()), self.group)
        self.packing.install(name, built)
        _libc.malloc_trim(0)  # or the holes between packed layers add up to a third of their size
        if isinstance(built, torch.nn.Module) and (hook := getattr(old, "_hf_hook", None)):
            hook.place_submodules = False  # a device map put it there, so accelerate is installed
            importlib.import_module("accelerate.hooks").add_hook_to_module(built, hook)


@register_quantizer(_METHOD)
class NibbleQuantizer(HfQuantizer):
    """It stays with the model as `hf_quantizer`, so after the load it holds nothing of it."""

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        self._config: NibbleConfig = getattr(
            quantization_config, "nibble_config", quantization_config
        )
        super().__init__(self._config, pre_quantized=False)
        self._was_quantised = kwargs.get("pre_quantized", False)
        self._model: Any = None
        self._checkpoint: Model | None = None
        self._loading: _Loading | None = None
        self._device_map: Any = None
        self._is_graphable = True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """An FP32 checkpoint is loaded as BF16."""
        own = dtype if dtype in SIXTEEN_BIT else torch.bfloat16
        self._dtype = self._config.settings.dtype(None, own)
        return self._dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise Error("transformers cannot split packed layers; give NibbleConfig `parallel`")
        self._model, files = model, kwargs.get("checkpoint_files") or ()
        model.config.quantization_config = self._config
        if files and all(str(file).endswith(".safetensors") for file in files):
            self._checkpoint = _open(files)
            return
        configs = [path for file in files[:1] for path in Path(file).parent.glob("config.json")]
        if self._was_quantised or any(b'"quant_method"' in path.read_bytes() for path in configs):
            raise Error("a quantised checkpoint must be in safetensors files", Status.UNSUPPORTED)
        if self._config.parallel:
            raise Error("parallel needs a checkpoint in safetensors files", Status.UNSUPPORTED)

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        model, conversions = self._model, weight_conversions
        if not self._checkpoint or self._loading:
            return conversions
        if getattr(model.config, CONVERTED, False):
            conversions = [entry for entry in conversions if not isinstance(entry, WeightConverter)]
        stored = Stored(self._checkpoint, model, conversions)
        self._loading = loading = _Loading(stored, self._config, self._dtype)
        loading.hide()
        if isinstance(self._device_map, str):  # stand-ins, for transformers to weigh
            for module, size in loading.sizes().items():
                room = torch.empty(size, dtype=torch.uint8, device="meta")
                model.get_submodule(module).register_buffer(_TAKEN, room)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _TAKEN}
        return [_Taken(loading.taken), *conversions]

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        self._device_map = device_map
        for module in self._model.modules() if self._model else ():
            module._buffers.pop(_TAKEN, None)
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise Error(
                f"device_map has {', '.join(sorted(places))}, but packed layers cannot be "
                "offloaded; give the CPU alone, or GPUs that hold the whole model",
                Status.UNSUPPORTED,
            )

    def _device_of(self, name: str) -> torch.device:
        place = get_device(self._device_map or {"": "cpu"}, name, valid_torch_device=True)
        return self._config.device or resolve(torch.device(place))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading, self._loading, self._model, self._checkpoint = self._loading, None, None, None
        if device := self._config.device:
            _copy_to(device, model, loading.stored if loading else None)
        if not loading:
            pack_in_place(model, self._config.settings)
        else:
            with loading.stored.checkpoint:
                for name in loading.filled:
                    loading.fill(name, self._device_of(name))
                quiet = loading.rank or not loading.modules
                for name in loading.modules if quiet else tqdm(loading.modules, desc="Packing"):
                    loading.pack(name, self._device_of(f"{name}.weight"))
            self._is_graphable = all(block.fused for block in loading.packing.blocks.values())
            describe(model)
        self._config = self.quantization_config = NibbleConfig()  # with no process group
        self._config.settings = (loading.packing if loading else self._config).settings

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return self._is_graphable
