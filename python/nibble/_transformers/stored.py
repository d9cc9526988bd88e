"""A checkpoint's layers and tensors, by the names that a transformers model gives them.

transformers' own renamings and converters say what each stored tensor becomes. They know nothing
of quantised layers, so each of those stands before them as one key, "LAYER.weight".
"""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .._binding.checkpoint import LayerInfo, Model
from .._binding.library import Error, Status
from .._binding.matrix import dequantize
from .._binding.tensors import FLOAT_TYPES
from .._pytorch.experts import Layout, layout_of
from .._pytorch.sources import ExpertSources, Source, Sources, is_transposed

_NUMBERED = re.compile(r"(.*experts)\.\d+\.(\w+)\.(weight|bias)")
_PARTS = "gate_proj", "up_proj", "down_proj"
_SPELLINGS = _PARTS, ("w1", "w3", "w2")
# Older versions of transformers stored these, which models now compute.
_RECOMPUTED = (
    r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|causal_mask|(cos|sin)_cached"
    r"|_extra_state|num_batches_tracked)$"
)
_WIDE_FLOATS = "BF16", "F16", "F32", "F64"


@dataclass
class _Origin:
    """The keys that one tensor comes from, or all the tensors that one conversion gives."""

    name: str  # of the first
    converter: Any
    keys: list[tuple[str, Any]] = field(default_factory=list)  # each with the pattern it matched


@dataclass
class _AsBuilt:
    """A converter asks the model for the shapes of parameters, which may be packed by then."""

    _model: Any
    _parameters: dict[str, Tensor]

    def get_parameter(self, name: str) -> Tensor:
        return self._parameters[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class Stored(Sources):
    """Names are the model's. Keys, and the names of layers, are the checkpoint's."""

    def __init__(self, checkpoint: Model, model: Any, conversions: Sequence[Any]) -> None:
        super().__init__(model)
        self.checkpoint, self.label = checkpoint, str(checkpoint.path)
        self.expected = model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._loose = set(checkpoint.loose_tensors())
        self._prefix = model.base_model_prefix
        conversions = copy.deepcopy(conversions)  # matching changes them
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converted: tuple[_Origin | None, dict[str, Any]] = None, {}
        self._origins: dict[str, _Origin] = {}
        self._numbered: dict[str, list[str]] = defaultdict(list)  # keys of experts, by their block
        self._layers: dict[str, LayerInfo] = {}  # that are not plain floats, by key
        self._parts: dict[str, list[str]] = {}  # their tensors, likewise
        for key in sorted(self._find_keys(), key=dot_natural_key):
            self._place(key)

    # ---- Naming ----

    def _renamed(self, key: str) -> tuple[str, Any]:
        renamed = functools.partial(
            rename_source_key, key, base_model_prefix=self._prefix, meta_state_dict=self.expected
        )
        name, pattern = renamed(self._renamings, self._converters)
        if name not in self.expected and (own := renamed([], [])[0]) in self.expected:
            return own, None
        return name, pattern

    def _find_keys(self) -> set[str]:
        keys, under = set(self.checkpoint._tensors), defaultdict(list)
        for key in keys:
            under[key.rpartition(".")[0]].append(key)
        for info in self.checkpoint.layers:
            if info.convention in ("plain", "conv1d") and not info.unsupported:
                continue
            key, parts = f"{info.name}.weight", under[info.name]
            if not parts:  # a stack of experts, such as gate_up_proj_blocks
                siblings = under[info.name.rpartition(".")[0]]
                key, parts = info.name, [s for s in siblings if s.startswith(info.name)]
            own = {part for part in parts if self._is_plain_tensor(part)}
            # The reader knows only layers. A module with other parameters is the model's affair.
            others = own - {f"{info.name}.weight", f"{info.name}.bias"}
            if others and own == set(parts) and info.convention != "unknown":
                continue
            self._layers[key], self._parts[key] = info, parts
            keys -= set(parts) - own
            keys.add(key)
        return keys

    def _is_plain_tensor(self, key: str) -> bool:
        """Whether the model has a place for it, and can take it as it is."""
        place = self.expected.get(self._renamed(key)[0])
        return place is not None and (self._is_wide(key) or not place.is_floating_point())

    def _is_wide(self, key: str) -> bool:
        return self.checkpoint._tensor(self.checkpoint._tensors[key]).dtype.decode() in _WIDE_FLOATS

    def _place(self, key: str) -> None:
        name, pattern = self._renamed(key)
        if numbered := _NUMBERED.fullmatch(key):
            if pattern is None and (own := _NUMBERED.fullmatch(name)):
                stack = f"{own[1]}.down_proj"
                block = rename_source_key(stack, [], [], self._prefix, self.expected)[0]
            else:
                block = name
            if block in self.expected:
                self._numbered[block.rpartition(".")[0]].append(key)
            numbered = numbered if block in self.expected else None
        if name not in self.expected and not numbered:
            self._check_unused(key, name)
            return
        self._check(key, name)
        if name not in self.expected:
            return
        if name not in self._origins:
            converter = next((c for c in self._converters if pattern in c.source_patterns), None)
            targets = converter.target_patterns if converter else [name]
            origin = _Origin(name, converter)
            self._origins |= {name.replace(targets[0], target): origin for target in targets}
            self._origins[name] = origin
        self._origins[name].keys.append((key, pattern))

    def _check(self, key: str, name: str) -> None:
        """transformers would cast codes to floats, and pass over what they mean."""
        if info := self._layers.get(key):
            if info.unsupported or not info.encoding:
                message = f"{self.label}: layer {info.name}: {info.unsupported}"
                raise Error(message, Status.UNSUPPORTED)
        elif name in self._float_parameters and not self._is_wide(key):
            kind = self.checkpoint._tensor(self.checkpoint._tensors[key]).dtype.decode()
            message = f"{self.label}: tensor {key} is {kind}, in no layout that Nibble reads"
            raise Error(message, Status.UNSUPPORTED)

    def _check_unused(self, key: str, name: str) -> None:
        """A head, a tower or a block that the model lacks is for transformers to report. But inside
        a block that it has, a tensor with no place would have changed the result.
        """
        if not (key in self._layers or key in self._loose or key.endswith((".weight", ".bias"))):
            return
        ignored = _RECOMPUTED, *(self.model._keys_to_ignore_on_load_unexpected or ())
        if any(re.search(pattern, spelling) for pattern in ignored for spelling in (key, name)):
            return
        block = re.match(r".*?\.\d+(?=\.)", name)
        owner = block[0] if block else name.rpartition(".")[0]
        for path in (owner, f"{self._prefix}.{owner}", owner.removeprefix(f"{self._prefix}.")):
            module = self._modules.get(path)
            if module is not None and (block or not module._modules):
                tensor, kind = self._parts.get(key, [key])[0], type(self.model).__name__
                message = f"{self.label} has {tensor}, for which {kind} has no place"
                raise Error(message, Status.UNSUPPORTED)

    @functools.cached_property
    def _float_parameters(self) -> set[str]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name for name, parameter in parameters if parameter.is_floating_point()}

    def has(self, name: str) -> bool:
        return name in self._origins

    def is_verbatim(self, name: str, tensor: Tensor) -> bool:
        """Whether the checkpoint holds this tensor of the model just as it is."""
        keys = self._keys(name)
        if len(keys) != 1 or keys[0] in self._layers or self._origins[name].converter:
            return False
        return self._is_wide(keys[0]) and self._tensor(keys[0]).shape == tensor.shape

    def _keys(self, name: str) -> list[str]:
        return [key for key, _ in self._origins[name].keys] if self.has(name) else []

    def tensors_of(self, name: str) -> set[str]:
        """The stored tensors behind a parameter. For a stack, those behind all of its block."""
        block, _, part = name.rpartition(".")
        keys = self._keys(name) + (self._numbered.get(block, []) if part == "down_proj" else [])
        parts = {part for key in keys for part in self._parts.get(key, ())}
        return set(keys) | {part for part in parts if not self._is_plain_tensor(part)}

    def quantised(self) -> list[str]:
        """The model's tensors that come from quantised layers."""
        return [name for name in self._origins if self._layers.keys() & self._keys(name)]

    def from_any_of(self, tensors: set[str]) -> list[str]:
        return [name for name in self._origins if not tensors.isdisjoint(self._keys(name))]

    # ---- Tensors ----

    def missing(self, name: str) -> Error:
        kind = type(self.model).__name__
        return Error(f"{self.label} has no {name}, which {kind} needs", Status.FILE)

    def _require_shape(self, key: str, shape: Sequence[int], expected: Sequence[int]) -> None:
        if tuple(shape) != tuple(expected):
            raise Error(
                f"{self.label}: {key} has shape {tuple(shape)}, but the config needs "
                f"{tuple(expected)}",
                Status.FILE,
            )

    def _tensor(self, key: str) -> Tensor:
        """Mapped, or else decoded."""
        if not (info := self._layers.get(key)):
            tensor = self.checkpoint._mapped_tensor(key)
            return tensor.float() if tensor.dtype == torch.float64 else tensor
        layers = (self.checkpoint.load(info.name, expert=e) for e in range(info.experts))
        stack = torch.stack([dequantize(layer.weights) for layer in layers])
        return stack if key == info.name else stack[0]

    def value(self, name: str) -> Tensor:
        """Read-only. It may lie in the mapped file."""
        if not (origin := self._origins.get(name)):
            raise self.missing(name)
        key = origin.keys[-1][0]
        if origin.converter is None:
            value = self._tensor(key)
            owner = self.model.get_submodule(name.rpartition(".")[0])
            layout = layout_of(owner)
            if key in self._layers and (is_transposed(owner) or (layout and layout.is_transposed)):
                value = value.mT
        else:
            if self._converted[0] is not origin:
                self._converted = None, {}
                self._converted = origin, self._convert(origin)
            value = self._converted[1][name]
            value = value[0] if isinstance(value, list) else value
        self._require_shape(key, value.shape, self.expected[name].shape)
        return value

    def _convert(self, origin: _Origin) -> dict[str, Any]:
        converter = copy.deepcopy(origin.converter)
        for key, pattern in origin.keys:
            converter.add_tensor(origin.name, key, pattern, self._tensor(key))
        model = _AsBuilt(self.model, self.expected)
        return dict(converter.convert(origin.name, model=model, config=model.config))

    def release(self, name: str) -> None:
        self._converted = None, {}
        for key in self._keys(name):
            self.checkpoint._evict(self._layers[key].name if key in self._layers else key)

    # ---- Layers ----

    def _layer(self, layer: str, shape: tuple[int, int, int], has_bias: bool) -> Source:
        info = self.checkpoint.info(layer)
        if info.unsupported or not info.encoding:
            raise Error(f"{self.label}: layer {layer}: {info.unsupported}", Status.UNSUPPORTED)
        dense = info.experts == shape[0] == 1
        self._require_shape(layer, (info.experts, info.n, info.k)[dense:], shape[dense:])
        if has_bias and not info.has_bias:
            raise self.missing(f"bias for {layer}")
        opener = functools.partial(self.checkpoint._mapped, layer)
        release = functools.partial(self.checkpoint._evict, layer)
        encoding = None if info.encoding.format in FLOAT_TYPES else info.encoding
        return Source(opener, release, shape, info.halves, encoding)

    def _as_stored(self, name: str, plain: Source, has_bias: bool) -> Source | None:
        """None if the tensor is missing, or must be decoded to be converted."""
        keys = self._keys(name)
        if keys and self._layers.keys().isdisjoint(keys):
            return plain
        if not keys or self._origins[name].converter:
            return None
        source = self._layer(self._layers[keys[-1]].name, plain.shape, has_bias)
        return replace(source, halves=source.halves or plain.halves)

    def linear(self, name: str, module: torch.nn.Module) -> Source | None:
        plain = super().linear(name, module)
        return plain and self._as_stored(f"{name}.weight", plain, module.bias is not None)

    def experts(self, name: str, layout: Layout) -> ExpertSources | None:
        plain = super().experts(name, layout)
        assert plain
        if found := self._numbered_experts(name, layout, plain.stacks):
            return found
        names = (f"{name}.{stack}" for stack in layout.stacks)
        pairs = zip(names, plain.stacks, strict=True)
        first, down = (self._as_stored(name, source, layout.has_bias) for name, source in pairs)
        return ExpertSources([first, down]) if first and down else None

    def _spelling(self, name: str, layout: Layout) -> tuple[str, Sequence[str]] | None:
        """The stored block and its words for gate, up and down, if the model only stacks those."""
        matches = [m for key in self._numbered.get(name, ()) if (m := _NUMBERED.fullmatch(key))]
        blocks, used = {match[1] for match in matches}, {match[2] for match in matches}
        spellings = (words[0 if layout.halves else 1 :] for words in _SPELLINGS)
        words = next((words for words in spellings if set(words) == used), None)
        if len(blocks) != 1 or not words:
            return None
        for stack, parts in zip(layout.stacks, (words[:-1], words[-1:]), strict=True):
            if (origin := self._origins.get(f"{name}.{stack}")) and origin.converter:
                kinds = {type(operation) for operation in origin.converter.operations}
                word_of = {pattern: key.split(".")[-2] for key, pattern in origin.keys}
                order = tuple(filter(None, map(word_of.get, origin.converter.source_patterns)))
                if kinds - {MergeModulelist, Concatenate} or order != parts:
                    return None
        return blocks.pop(), words

    def _numbered_experts(
        self, name: str, layout: Layout, plain: Sequence[Source]
    ) -> ExpertSources | None:
        """Experts that are stored as separate layers, which the reader gathers and joins."""
        if not (spelling := self._spelling(name, layout)):
            return None
        block, words = spelling
        must_pack = not self.has(f"{name}.down_proj")
        joined = {"gate_proj": "gate_up_proj", "w1": "w13"}.get(words[0], words[0])
        gathered = [f"{block}.{word}" for word in (joined, words[-1])]
        if not (reason := next(filter(None, map(self._why_not_gathered, gathered)), "")):
            pairs = zip(gathered, plain, strict=True)
            stacks = [self._layer(layer, source.shape, layout.has_bias) for layer, source in pairs]
            return ExpertSources(stacks, must_pack=must_pack)
        _, hidden, width = plain[1].shape
        shapes = [(1, width, hidden)] * (len(words) - 1) + [(1, hidden, width)]
        layers = [
            {
                part: self._layer(f"{block}.{expert}.{word}", shape, layout.has_bias)
                for part, word, shape in zip(_PARTS[-len(words) :], words, shapes, strict=True)
            }
            for expert in range(layout.count)
        ]
        return ExpertSources((), layers, reason, must_pack)

    def _why_not_gathered(self, layer: str) -> str | None:
        try:
            return self.checkpoint.info(layer).unsupported
        except Error:
            return f"the reader does not gather {layer}"
