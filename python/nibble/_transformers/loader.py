"""Fills a transformers model, whose parameters are on the meta device, from a checkpoint."""

import contextlib
import dataclasses
import fnmatch
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from .._binding.checkpoint import Layer, Model, PackedLayer, pack_share
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.matrix import Matrix, dequantize
from .._binding.planning import Options
from .._binding.shards import ALL, block_width
from .._binding.tensors import FLOAT_TYPES, float_format
from .._pytorch import nn
from .._pytorch.saved import quantize_weights
from .parallel import Share, is_experts

Acts = Encoding | str | Mapping[str, Encoding | str] | None

# These lose too much in few bits.
_HEADS_AND_ROUTERS = "lm_head", "embed_out", "gate", "router", "shared_expert_gate"


@dataclass(frozen=True)
class Settings:
    """The arguments of from_pretrained."""

    device: torch.device
    dtype: torch.dtype
    weights: Encoding | None
    acts: Acts
    exclude: Sequence[str]
    group: "dist.ProcessGroup | None"
    options: Options


@dataclass(frozen=True)
class _Source:
    """A layer of the checkpoint, and what it becomes. With no `encoding` it stays 16-bit."""

    name: str
    open: Callable[[int], contextlib.AbstractContextManager[Layer]]
    shape: tuple[int, int, int]  # experts, N, K
    halves: str | None
    encoding: Encoding | None


def _is_linear(module: torch.nn.Module) -> bool:
    """A subclass has a forward of its own, which reads the weight."""
    return type(module) in (torch.nn.Linear, Conv1D)


def widest_group(model: torch.nn.Module) -> int:
    """Of 128, 64 and 32 columns, the most that divides every layer."""
    widths = [128]
    for module in model.modules():
        if _is_linear(module):
            widths.append(module.get_parameter("weight").shape[not isinstance(module, Conv1D)])
        elif is_experts(module):
            widths += module.get_parameter("down_proj").shape[1:]
    return max(math.gcd(*widths), 32)


def _activation(name: str, experts: Any, config: Any) -> str:
    """Found by trying the module's own gate, since models spell theirs in many ways."""
    gate, up = torch.linspace(-12, 12, 64), torch.linspace(11, -9, 64)
    both = torch.cat([gate, up]) if experts.is_concatenated else torch.stack([gate, up], 1)
    clamped = gate.clamp(max=7)
    known = {
        "swiglu": torch.nn.functional.silu(gate) * up,
        "swiglu_clamped": clamped * torch.sigmoid(1.702 * clamped) * (up.clamp(-7, 7) + 1),
    }
    parts = {key.removesuffix("_bias") for key, _ in experts.named_parameters()}
    if parts == {"gate_up_proj", "down_proj"}:
        got = experts._apply_gate(both.reshape(1, -1))[0]
        for activation, want in known.items():
            if torch.allclose(got, want, atol=1e-5):
                return activation
    raise Error(
        f"{name} of a {config.model_type} model is not SwiGLU, plain or clamped as in GPT-OSS",
        Status.UNSUPPORTED,
    )


class Loader:
    """Names are the model's unless they are called `stored`."""

    def __init__(self, checkpoint: Model, model: Any, settings: Settings) -> None:
        self.checkpoint, self.model, self.settings = checkpoint, model, settings
        self.own_type = Encoding(float_format("dtype", settings.dtype))
        self.shares: dict[str, Share] = {}
        conversions = get_model_conversion_mapping(model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        expected = model.state_dict()

        def renamed(stored: str) -> str:
            return rename_source_key(stored, renamings, [], model.base_model_prefix, expected)[0]

        self.tensors = {renamed(stored): stored for stored in checkpoint._tensors}
        self.layers = {renamed(f"{info.name}.weight"): info for info in checkpoint.layers}
        self.expert_blocks = {
            name.partition(".experts.")[0] + ".experts": stored.partition(".experts.")[0]
            for name, stored in self.tensors.items()
            if ".experts." in name
        }
        self.sources: dict[str, _Source] = {}
        for name, module in model.named_modules():
            if _is_linear(module):
                self._find_linear(name, module)
            elif is_experts(module):
                self._find_experts(name, module)
        self._check_choices()

    # ---- Finding what each module needs ----

    def _missing(self, name: str) -> Error:
        kind = type(self.model).__name__
        return Error(f"{self.checkpoint.path} has no {name}, which {kind} needs", Status.FILE)

    def _require_shape(self, stored: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(shape) != tuple(expected):
            raise Error(
                f"{self.checkpoint.path}: {stored} has shape {tuple(shape)}, but the config needs "
                f"{tuple(expected)}",
                Status.FILE,
            )

    def _chosen_encoding(self, name: str, k: int) -> Encoding | None:
        """For a layer that the checkpoint holds unquantised."""
        wanted = self.settings.weights
        if wanted is None or name.rpartition(".")[2] in _HEADS_AND_ROUTERS:
            return None
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.settings.exclude):
            return None
        try:
            wanted.bytes(1, k)
        except Error:
            kind = re.sub(r"\.\d+\.", ".*.", name)  # so that it is said once
            message = f"{kind} stays 16-bit: K = {k} is not a whole number of {wanted} blocks"
            warnings.warn(message, stacklevel=1)
            return None
        return wanted

    def _layer_source(self, name: str, stored: str) -> _Source:
        info = self.checkpoint.info(stored)
        if info.unsupported or not info.encoding:
            message = f"{self.checkpoint.path}: layer {stored}: {info.unsupported}"
            raise Error(message, Status.UNSUPPORTED)
        plain = info.encoding.format in FLOAT_TYPES
        encoding = self._chosen_encoding(name, info.k) if plain else info.encoding
        opener = functools.partial(self.checkpoint._mapped, stored)
        return _Source(stored, opener, (info.experts, info.n, info.k), info.halves, encoding)

    def _find_linear(self, name: str, module: Any) -> None:
        info = self.layers.get(f"{name}.weight")
        if info is None:  # tied, or missing
            return
        source = self._layer_source(name, info.name)
        shape = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        self._require_shape(info.name, source.shape[1:], shape)
        if module.bias is not None and not info.has_bias:
            raise self._missing(f"{info.name}.bias")
        self.sources[name] = source

    def _stacked_source(self, name: str, part: str, module: Any) -> _Source:
        """Unquantised experts in one tensor, whose layout only the model knows."""
        stored = self.tensors[f"{name}.{part}"]
        stack, bias = self.checkpoint._mapped_tensor(stored), None
        self._require_shape(stored, stack.shape, module.get_parameter(part).shape)
        stack = stack.mT if module.is_transposed else stack
        if stored_bias := self.tensors.get(f"{name}.{part}_bias"):
            bias = self.checkpoint._mapped_tensor(stored_bias)
            self._require_shape(stored_bias, bias.shape, stack.shape[:2])

        def opener(expert: int) -> contextlib.AbstractContextManager[Layer]:
            matrix = Matrix.of(stack[expert].contiguous())
            own_bias = None if bias is None else bias[expert]
            return contextlib.nullcontext(Layer(matrix, own_bias, None, None))

        gated = "split" if module.is_concatenated else "interleaved"
        experts, n, k = stack.shape
        halves = gated if part == "gate_up_proj" else None
        return _Source(stored, opener, (experts, n, k), halves, self._chosen_encoding(name, k))

    def _find_experts(self, name: str, module: Any) -> None:
        if name not in self.expert_blocks:
            raise self._missing(name)
        _activation(name, module, self.model.config)
        parts = "gate_up_proj", "down_proj"
        if all(f"{name}.{part}" in self.tensors for part in parts):
            for part in parts:
                self.sources[f"{name}.{part}"] = self._stacked_source(name, part, module)
            return
        names = self.checkpoint._experts_of(self.expert_blocks[name])
        for part, stored in zip(parts, names, strict=False):
            source = self.sources[f"{name}.{part}"] = self._layer_source(name, stored)
            stack = module.get_parameter(part)
            expected = (stack.mT if module.is_transposed else stack).shape
            self._require_shape(stored, source.shape, expected)

    def _check_choices(self) -> None:
        """An option that does nothing is a mistake."""
        settings, path = self.settings, self.checkpoint.path
        formats = {s.encoding.format for s in self.sources.values() if s.encoding}
        if settings.weights is not None and settings.weights.format not in formats:
            raise Error(f"weights is {settings.weights}, but {path} has no layer to quantise")
        if settings.acts is not None and not formats:
            raise Error(f"acts is given, but {path} is not quantised; give weights too")
        for format in settings.acts if isinstance(settings.acts, Mapping) else ():
            if format not in formats:
                raise Error(f"acts names {format}, but the weights are {', '.join(formats)}")
        names = [name for name, _ in self.model.named_modules()]
        for pattern in settings.exclude:
            if not fnmatch.filter(names, pattern):
                raise Error(f"exclude has {pattern!r}, which matches no module's whole name")

    def _acts(self, encoding: Encoding | None) -> Encoding:
        acts = self.settings.acts if encoding else None
        if encoding and isinstance(acts, Mapping):
            acts = acts.get(encoding.format)
        return Encoding.of(acts) if isinstance(acts, Encoding | str) else self.own_type

    def blocks(self, name: str) -> tuple[int, int]:
        """As parallel.Blocks."""
        if name not in self.sources:
            return 1, 1
        encoding = self.sources[name].encoding or self.own_type
        acts = self._acts(self.sources[name].encoding)
        width = 0 if encoding.column_order else max(block_width(encoding), block_width(acts))
        return max(encoding.group_rows, 1), width

    # ---- Loading ----

    def steps(self) -> list[Callable[[], None]]:
        """Each loads one packed module or one tensor."""
        steps: list[Callable[[], None]] = []
        replaced = set()
        for name, module in self.model.named_modules():
            share = self.shares.get(name, Share())
            packed = name in self.sources and (self.sources[name].encoding or share.is_summed)
            if packed or is_experts(module):
                replaced.add(name)
                steps.append(functools.partial(self._replace, name, module, share))
        aliases: dict[int, list[str]] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name.rpartition(".")[0] not in replaced:
                aliases.setdefault(id(tensor), []).append(name)
        for names in aliases.values():
            if not any(name in self.tensors or name in self.layers for name in names):
                raise self._missing(names[0])
        # The embedding comes first, while there is the most room for it beside its mapped pages.
        return [functools.partial(self._load_tensor, names) for names in aliases.values()] + steps

    def _pack(self, source: _Source, rows: slice, cols: slice, experts: slice) -> PackedLayer:
        device = self.settings.device

        def convert(matrix: Matrix) -> Matrix:
            if matrix.encoding.format not in FLOAT_TYPES:
                return matrix
            return quantize_weights(matrix.data, source.encoding or self.own_type, device)

        @contextlib.contextmanager
        def converted(expert: int) -> Iterator[Layer]:
            with source.open(expert) as layer:
                yield dataclasses.replace(layer, weights=convert(layer.weights))

        # An outer scale follows from the whole layer, or ranks would differ from one process.
        opener = converted if source.encoding and source.encoding.needs_outer_scale else source.open
        chosen, acts = range(source.shape[0])[experts], self._acts(source.encoding)
        packed = pack_share(opener, chosen, source.halves, rows, cols, device, acts, convert)
        self.checkpoint._evict(source.name)
        bias = None if packed.bias is None else packed.bias.to(self.settings.dtype)
        static = packed.input_format == acts.format and not acts.group
        return PackedLayer(packed.weights, bias, packed.input_scale if static else None, None)

    def _replace(self, name: str, module: Any, share: Share) -> None:
        settings = self.settings
        common: dict[str, Any] = {"dtype": settings.dtype, **settings.options}
        common["group"] = settings.group if share.is_summed else None
        try:
            if is_experts(module):
                packed: torch.nn.Module = self._experts(name, module, share, common)
            else:
                layer = self._pack(self.sources[name], share.rows, share.cols, ALL)
                scale = layer.input_scale
                packed = nn.Linear(layer.weights, layer.bias, input_scale=scale, **common)
        except Error as error:
            raise Error(f"{name}: {error}", error.status) from None
        self.model.set_submodule(name, packed)

    def _experts(self, name: str, module: Any, share: Share, common: dict[str, Any]) -> nn.MoE:
        gate_up = self._pack(self.sources[f"{name}.gate_up_proj"], share.cols, ALL, share.experts)
        down = self._pack(self.sources[f"{name}.down_proj"], ALL, share.cols, share.experts)
        if module.has_bias and (gate_up.bias is None or down.bias is None):
            raise self._missing("bias for these experts")
        expert_map = None
        if share.experts != ALL:
            local = torch.arange(len(module.down_proj), dtype=torch.int32) - share.experts.start
            local[(local < 0) | (local >= down.weights.problem.experts)] = -1
            expert_map = local.to(self.settings.device)
        return nn.MoE(
            gate_up.weights,
            down.weights,
            _top_k(self.model.config),
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            input_scale=gate_up.input_scale,
            down_input_scale=down.input_scale,
            expert_map=expert_map,
            activation=_activation(name, module, self.model.config),
            **common,
        )

    def _stored_value(self, name: str, shape: torch.Size) -> tuple[str, Tensor]:
        """A quantised embedding or router is decoded, since it is not run as a layer."""
        info = self.layers.get(name)
        if info and info.convention not in ("plain", "conv1d"):
            stored, value = info.name, dequantize(self.checkpoint.load(info.name).weights)
        else:
            stored = self.tensors[name]
            value = self.checkpoint._mapped_tensor(stored)
        self._require_shape(stored, value.shape, shape)
        return stored, value

    def _load_tensor(self, aliases: list[str]) -> None:
        """Tied names get one tensor, unless the checkpoint has different values for them."""
        loaded = None
        for name in sorted(aliases, key=lambda name: name not in self.tensors):
            owner, _, field = name.rpartition(".")
            module = self.model.get_submodule(owner)
            old = getattr(module, field)
            if name in self.tensors or name in self.layers:
                stored, value = self._stored_value(name, old.shape)
                rows = (self.shares.get(name) or self.shares.get(owner, Share())).rows
                value = value if rows == ALL else value[rows]
                value = value.to(self.settings.device, self._dtype(name, old), copy=True)
                self.checkpoint._evict(stored)
                if loaded is None or not torch.equal(loaded, value):
                    is_parameter = isinstance(old, torch.nn.Parameter)
                    loaded = torch.nn.Parameter(value, False) if is_parameter else value
            setattr(module, field, loaded)
            if isinstance(module, torch.nn.Linear):
                module.out_features = len(module.weight)

    def _dtype(self, name: str, old: Tensor) -> torch.dtype:
        """A model may keep some of its tensors in FP32."""
        for pattern, dtype in self.model._get_dtype_plan(self.settings.dtype).items():
            if re.search(pattern.replace("*", ".*"), name):
                return dtype  # type: ignore[no-any-return]
        return old.dtype

    def unused_layers(self) -> list[str]:
        """Before loading."""
        names = self.model.state_dict()
        used = tuple(f"{name}." for name, m in self.model.named_modules() if is_experts(m))
        return [
            info.name
            for name, info in self.layers.items()
            if not {name, name.removesuffix(".weight")} & names.keys() and not name.startswith(used)
        ]


def _top_k(config: Any) -> int:
    config = config.get_text_config()
    for key in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"):
        if isinstance(top_k := getattr(config, key, None), int):
            return top_k
    raise Error("the config has no num_experts_per_tok", Status.UNSUPPORTED)
