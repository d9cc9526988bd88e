"""A checkpoint's layers, by the names that vLLM's model gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._binding.checkpoint import LayerInfo, Model
from .._binding.library import Error, Status

# Of the tensors under a layer's name, vLLM has places of its own for biases and KV-cache scales.
_NOT_WEIGHTS = re.compile(r"(\w+_)?bias|(q|k|v|kv|prob|prob_output)_(scale|zero_point)")


def is_plain(layer: LayerInfo) -> bool:
    return layer.convention in ("plain", "conv1d")


class Catalog:
    """`mappers` are vLLM's renamings. It adds to them while it builds a model."""

    def __init__(self, model: Model, mappers: Sequence[Any]) -> None:
        self.model, self.layers = model, model.layers
        self._mappers, self._mappers_applied = mappers, -1
        self._by_name: dict[str, LayerInfo] = {}
        self._by_block: dict[str, list[LayerInfo]] = {}
        self._found: set[str] = set()
        self._blocks_built: set[str] = set()
        self._not_found: set[tuple[str, str]] = set()
        self._tensors: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, index in model._tensors.items():
            tensor = model._tensor(index)
            if layer := (tensor.layer or b"").decode(errors="replace"):
                self._tensors[layer][name[len(layer) + 1 :]] = tuple(tensor.shape[: tensor.rank])

    def _rename(self) -> None:
        if self._mappers_applied == len(self._mappers):
            return
        named = {f"{layer.name}.weight": layer for layer in self.layers}
        for mapper in self._mappers:
            named = mapper.apply_dict(named)
        self._mappers_applied = len(self._mappers)
        self._by_name = {name.removesuffix(".weight"): layer for name, layer in named.items()}
        self._by_block = defaultdict(list)
        for name, layer in self._by_name.items():
            if block := re.match(r".*\bexperts(?=\.)", name):
                self._by_block[block[0]].append(layer)

    def linear(self, prefix: str, fusions: Mapping[str, Sequence[str]]) -> list[LayerInfo]:
        """The stored layers that vLLM fuses into this one. Empty unless it has them all."""
        self._rename()
        parent, dot, word = prefix.rpartition(".")
        words = [word] if prefix in self._by_name else fusions.get(word, [word])
        names = [parent + dot + part for part in words]
        is_whole = all(name in self._by_name for name in names)
        return self._note(names, [self._by_name[name] for name in names if is_whole])

    def experts(self, prefix: str) -> list[LayerInfo]:
        self._rename()
        return self._note([prefix], self._by_block.get(prefix, []))

    def _note(self, names: Sequence[str], layers: list[LayerInfo]) -> list[LayerInfo]:
        self._blocks_built.update(map(_block_of, names))
        self._found.update(layer.name for layer in layers)
        self._not_found.update(map(_role_of, () if layers else names))
        for layer in layers:
            if layer.unsupported and not is_plain(layer):
                raise self.refusal(layer, layer.unsupported)
        return layers

    def tensors_of(self, layers: Iterable[LayerInfo], bias: bool = False) -> dict[str, Any]:
        """The shapes of the first layer's tensors, by suffix. The others must have those too."""
        first, *others = layers
        if is_plain(first) and all(map(is_plain, others)):
            return {"weight": (first.n, first.k)}

        def own(layer: LayerInfo) -> dict[str, Any]:
            return {
                suffix: shape
                for suffix, shape in self._tensors[layer.name].items()
                if not _NOT_WEIGHTS.fullmatch(suffix) or (bias and suffix == "bias")
            }

        for other in others:
            if _storage_of(other) != _storage_of(first) or own(other).keys() != own(first).keys():
                kinds = f"{other.encoding}, and {first.name} as {first.encoding}"
                raise self.refusal(other, f"it is stored as {kinds}, but vLLM fuses the two")
        return own(first)

    def check_all_found(self) -> None:
        """Some of vLLM's models would cast a stray layer's codes to floats, and drop its scales.

        Layers of other pipeline stages, and of parts that the model leaves out, are no strays.
        """
        for name, layer in self._by_name.items():
            is_built = _block_of(name) in self._blocks_built - {""}
            is_stray = layer.name not in self._found and not is_plain(layer)
            if is_stray and (is_built or _role_of(name) in self._not_found):
                reason = "vLLM's model has no layer of this name that takes quantised weights"
                raise self.refusal(layer, layer.unsupported or reason)

    def refusal(self, layer: LayerInfo, reason: str) -> Error:
        return Error(f"{self.model.path}: layer {layer.name}: {reason}", Status.UNSUPPORTED)


def _storage_of(layer: LayerInfo) -> str:
    """A layer that calibration never reached has its columns in order, though others do not."""
    return str(layer.encoding).removesuffix("_ordered")


def _block_of(name: str) -> str:
    """Such as "model.layers.3". It is empty for a layer outside the numbered blocks."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else ""


def _role_of(name: str) -> tuple[str, str]:
    """The block's number and the layer's last word, which a renaming seldom changes."""
    word = "experts" if re.search(r"\bexperts\b", name) else name.rpartition(".")[2]
    return _block_of(name).rpartition(".")[2], word
