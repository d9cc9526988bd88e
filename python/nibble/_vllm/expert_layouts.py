"""The two ways in which vLLM's loaders deliver experts. "w13" is gate and up, and "w2" is down."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._binding.checkpoint import Layer, LayerInfo
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.matrix import Matrix
from .._binding.shards import block_width
from .context import Context
from .experts import ExpertsMethod
from .inbox import Inbox, add_receipt, owned, sign
from .packer import Packer, about


class SeparateExperts(ExpertsMethod):
    """Each expert's gate ("w1"), up ("w3") and down come whole, a tensor at a time."""

    def __init__(
        self, context: Context, layer: Any, stored: Sequence[LayerInfo], encoding: Encoding | None
    ) -> None:
        downs = "down_proj", "w2", layer.ckpt_down_proj_name
        stacks: dict[str, list[LayerInfo]] = {"w13": [], "w2": []}
        for info in stored:
            stacks["w2" if info.name.rpartition(".")[2] in downs else "w13"].append(info)
        if not all(stacks.values()):
            raise context.catalog.refusal(stored[0], "its expert has no gate, up and down layers")
        count, prefix = layer.local_num_experts, layer.layer_name
        gate_up = Packer(context, f"{prefix}.gate_up_proj", stacks["w13"], encoding, count, "split")
        down = Packer(context, f"{prefix}.down_proj", stacks["w2"], encoding, count)
        super().__init__(context, layer, gate_up, down)
        self._inboxes: dict[str, Inbox[Tensor]] = {
            stack: Inbox(context.catalog.tensors_of(layers, bias=True))
            for stack, layers in stacks.items()
        }
        self._halves: Inbox[dict[str, Tensor]] = Inbox(["w1", "w3"])
        self._local_id = layer.expert_map_manager.map_global_to_local
        self._shape = self.moe.intermediate_size, layer.hidden_size  # of a gate
        self._share = self._share_of_width()

    def _share_of_width(self) -> slice:
        """Whole scale blocks if there is one for each rank, even if the shares then differ."""
        width, ranks, rank = self._shape[0], self.moe.tp_size, self.moe.tp_rank
        unit = math.lcm(self.gate_up.encoding.group_rows, block_width(self.down.encoding))
        unit = math.lcm(unit, 32)  # which holds whole blocks of any activations
        while unit > 32 and width < unit * ranks:
            unit //= 2
        units = -(-width // unit)
        if units < ranks:
            raise Error(f"{self._prefix}: a width of {width} is too small for {ranks} ranks")
        return slice(units * rank // ranks * unit, min(units * (rank + 1) // ranks * unit, width))

    def create_weights(self, layer: Any, num_experts: int, *_: Any, **__: Any) -> None:
        for stack, inbox in self._inboxes.items():
            deliveries = num_experts * (2 if stack == "w13" else 1)
            for suffix in inbox.suffixes:
                add_receipt(layer, f"{stack}_{suffix}", deliveries, self._loader(inbox, suffix))

    def _loader(self, inbox: Inbox[Tensor], suffix: str) -> Callable[..., bool]:
        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if (expert := self._local_id(expert_id)) < 0:
                return False
            key = expert, shard_id
            if sign(param) and (tensors := inbox.add(key, suffix, owned(loaded_weight))):
                self._take(expert, shard_id, tensors)
            return True

        vars(load)["supports_moe_loading"] = True
        return load

    def _take(self, expert: int, shard: str, tensors: dict[str, Tensor]) -> None:
        if "bias" in tensors and tensors.pop("bias").any():  # GPTQ's tools write zeros
            reason = "an expert has a bias, which the model's do not"
            raise Error(f"{self._prefix}: {reason}", Status.UNSUPPORTED)
        if shard == "w2":
            self.down.read([tensors], functools.partial(self._put_down, expert))
        elif halves := self._halves.add(expert, shard, tensors):
            parts = [halves["w1"], halves["w3"]]
            self.gate_up.read(parts, functools.partial(self._put_gate_up, expert))

    def _put_gate_up(self, expert: int, layers: list[Layer]) -> None:
        width, hidden = self._shape
        runs = [(layer, self._share) for layer in _of_shape(layers, width, hidden)]
        self.gate_up.put(runs, slice(0, hidden), expert)

    def _put_down(self, expert: int, layers: list[Layer]) -> None:
        width, hidden = self._shape
        [down] = _of_shape(layers, hidden, width)
        self.down.put([(down, slice(0, hidden))], self._share, expert)

    def require_all_loaded(self) -> None:
        for inbox in self._inboxes.values():
            inbox.require_empty()
        self._halves.require_empty()


def _of_shape(layers: list[Layer], n: int, k: int) -> list[Layer]:
    for layer in layers:
        if (shape := (layer.weights.rows, layer.weights.cols)) != (n, k):
            raise Error(f"a layer has shape {shape}, but the config needs {(n, k)}", Status.FILE)
    return layers


class StackedExperts(ExpertsMethod):
    """GPT-OSS's loader cuts this rank's share itself, from stacks in MXFP4's standard form."""

    def __init__(self, context: Context, layer: Any, stored: Sequence[LayerInfo]) -> None:
        count, prefix = layer.local_num_experts, layer.layer_name
        gate_up = Packer(context, f"{prefix}.gate_up_proj", stored, None, count, "interleaved")
        down = Packer(context, f"{prefix}.down_proj", stored, None, count)
        super().__init__(context, layer, gate_up, down)
        self._inbox: Inbox[Tensor] = Inbox(["weight", "weight_scale", "bias"])

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        for stack, part in (("w13", "gate_up"), ("w2", "down")):
            for suffix in self._inbox.suffixes:
                add_receipt(layer, f"{stack}_{suffix}", 1, self._loader(part, suffix))

    def _loader(self, part: str, suffix: str) -> Callable[..., None]:
        def load(param: Tensor, loaded_weight: Tensor, **_: Any) -> None:
            if sign(param) and (tensors := self._inbox.add(part, suffix, owned(loaded_weight))):
                with about(f"{self._prefix}.{part}_proj"):
                    self._take(part, tensors)

        return load

    def _take(self, part: str, tensors: dict[str, Tensor]) -> None:
        packer, count = getattr(self, part), self.moe.num_local_experts
        if any(len(tensor) != count for tensor in tensors.values()):
            raise Error(f"it has {len(tensors['weight'])} experts; this rank needs {count}")
        for expert, (codes, scales) in enumerate(
            zip(tensors["weight"], tensors["weight_scale"], strict=True)
        ):
            matrix = Matrix(Encoding("mxfp4"), codes, scales)
            whole = Layer(matrix, None, None, None), slice(0, matrix.rows)
            packer.put([whole], slice(0, matrix.cols), expert)
        bias = tensors["bias"].to(self._context.device, self._context.dtype, copy=True).contiguous()
        self.biases.setdefault(f"{part}_bias", bias).copy_(bias)

    def require_all_loaded(self) -> None:
        self._inbox.require_empty()
