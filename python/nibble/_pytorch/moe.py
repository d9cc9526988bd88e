"""A mixture-of-experts layer over packed weights."""

from collections.abc import Callable, Iterator
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from .._binding import moe
from .._binding.calls import traced
from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.planning import Options
from .._binding.shards import stack, take
from .._binding.storage import from_gpt_oss, to_gpt_oss, to_tensors
from .._binding.tensors import (
    is_traced,
)
from .._binding.weights import Weights
from . import custom_ops
from .inputs import contiguous, is_autocasting, is_direct, on_dense
from .packed import Entries, Packed, copying, describe, read_matrix, repacking, scale_steps
from .saved import Reader


class MoE(Packed):
    """nibble.MoE with its biases, static scales and expert map, for x of shape [..., hidden].

    With a process `group`, the ranks' outputs are added. Each rank has some of the experts if there
    is an `expert_map`. Otherwise it has a share of every expert, and only the first adds down_bias.
    """

    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up: Weights,
        down: Weights,
        top_k: int,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
        expert_map: Tensor | None = None,
        scoring: str = "softmax_after",
        weights_on_input: bool = False,
        dtype: torch.dtype | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        self.top_k, self.scoring, self.weights_on_input = top_k, scoring, weights_on_input
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        constants = {"gate_up": input_scale, "down": down_input_scale, "expert_map": expert_map}
        weights = {"gate_up": gate_up, "down": down}
        super().__init__(weights, biases, constants, dtype, group, options)
        self.adds_bias |= expert_map is not None

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        self.op = moe.MoE(
            weights["gate_up"],
            weights["down"],
            self.top_k,
            scoring=self.scoring,
            weights_on_input=self.weights_on_input,
            out_dtype=out_dtype,
            **self.options,
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        router_weights: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Give `ids` and `router_weights`, both [..., top_k], or else `logits` [..., experts]."""
        if router_weights is not None and router_weights.dtype != torch.float32:
            router_weights = router_weights.float()
        if not is_traced(x) and self.group is None and not is_autocasting():
            arrays = self._arrays(x, residual, ids, router_weights, logits)
            try:
                if (y := self.op._again(arrays, 0)) is not None:
                    return y
            except Error:  # as in Linear
                pass
        if torch.is_autocast_enabled(self._device_type):
            return self._under_autocast(x, residual, ids, router_weights, logits)
        return self._forward(x, residual, ids, router_weights, logits)

    def _forward(self, x: Any, residual: Any, *routing: Any) -> Tensor:
        if is_direct(x, residual, *routing, *self._parameters.values()):
            try:
                y = self.op._run(self._flat_arrays(x, residual, *routing), 0)
            except (Error, RuntimeError):
                pass
            else:
                return self._finished(y, x, residual)
        return on_dense(self._dispatched, x, residual, *routing)

    def _dispatched(self, x: Tensor, residual: Any, *routing: Any) -> Tensor:
        *inputs, fused, _, _ = self._flat_arrays(x, residual, *routing)
        y = self._finished(custom_ops.moe(self.op, *inputs, 0, fused), x, residual)
        return traced.without_gradient("nibble.nn.MoE", y, *inputs, residual)

    def _flat_arrays(self, x: Tensor, residual: Any, *routing: Any) -> tuple[Any, ...]:
        if residual is not None and residual.shape[:-1] != x.shape[:-1]:
            raise Error(f"residual has shape {tuple(residual.shape)}; x has {tuple(x.shape)}")
        given = x, residual if self.group is None else None, *routing
        return self._arrays(*[None if array is None else _rows(array) for array in given])

    def _arrays(
        self, x: Any, residual: Any, ids: Any, weights: Any, logits: Any
    ) -> tuple[Any, ...]:
        """Of a call of nibble.MoE."""
        biases, constants = self._parameters, self.constants
        return (
            x,
            constants["gate_up"],
            ids,
            weights,
            logits,
            constants["expert_map"],
            biases["gate_up_bias"],
            biases["down_bias"] if self.adds_bias else None,
            constants["down"],
            residual,
            None,
            None,
        )

    def _finished(self, y: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        y = y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
        return y if self.group is None else self._summed(y, residual)

    def extra_repr(self) -> str:
        down = self.op.down.problem
        sizes = f"experts={down.experts}, top_k={self.top_k}, hidden={down.n}, width={down.k}"
        return f"{sizes}, {describe(self.op.gate_up)}"

    def _parts(self) -> Iterator[tuple[str, Weights, Tensor | None, dict[str, slice]]]:
        """Each multiplication, with the rows of it that a checkpoint keeps under each name."""
        problem, half = self.op.gate_up.problem, self.op.gate_up.problem.n // 2
        rows = {
            None: {"up_proj": slice(None)},
            "split": {"gate_proj": slice(half), "up_proj": slice(half, None)},
            "interleaved": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
        }[problem.halves]
        yield "gate_up", self.op.gate_up, self.gate_up_bias, rows
        yield "down", self.op.down, self.down_bias, {"down_proj": slice(None)}

    def _has_gpt_oss_format(self) -> bool:
        formats = {Encoding.of(packed.problem.weights).format for packed in self.weights.values()}
        return formats == {"mxfp4"} and self.op.gate_up.problem.halves == "interleaved"

    def is_like_gpt_oss(self) -> bool:
        """Whether GPT-OSS's layout holds all of it, having no outer scales and no input scales."""
        is_static = any(self.constants[part] is not None for part in self.weights)
        if is_static or not self._has_gpt_oss_format():
            return False
        return all(weights._outer_scales_are_one() for weights in self.weights.values())

    def _entries(self) -> Entries:
        is_stacked = self.is_like_gpt_oss()
        for part, weights, bias, names in self._parts():
            matrices = map(weights.unpack, range(weights.problem.experts))
            if is_stacked:
                stacks = to_gpt_oss(list(matrices)) | ({} if bias is None else {"bias": bias})
                yield from ((f"{part}_proj_{key}", tensor) for key, tensor in stacks.items())
                continue
            for expert, matrix in enumerate(matrices):
                for name, rows in names.items():
                    tensors = to_tensors(take(matrix, rows))
                    if bias is not None:
                        tensors["bias"] = bias[expert, rows].clone()
                    if (scale := self.constants[part]) is not None:
                        tensors["input_scale"] = scale[0].clone()
                    for key, tensor in tensors.items():
                        yield f"{expert}.{name}.{key}", tensor

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        is_numbered = source.under("0.down_proj.").has_weights()
        for part, weights, bias, names in self._parts():
            problem = weights.problem
            if self._has_gpt_oss_format() and not is_numbered:
                yield from _gpt_oss_steps(source.under(f"{part}_proj_"), weights, bias)
                continue
            sources = []
            for expert in range(problem.experts):
                halves = [source.under(f"{expert}.{name}.") for name in names]
                matrices = [read_matrix(h, weights, problem.n // len(names)) for h in halves]
                whole = stack(matrices, weights.device, problem.halves == "interleaved")
                yield repacking(weights, whole, expert)
                if bias is not None:
                    for half, rows in zip(halves, names.values(), strict=True):
                        yield copying(bias[expert, rows], half, "bias")
                sources += halves
            yield from scale_steps(self.constants[part], sources)


def _rows(tensor: Tensor) -> Tensor:
    tensor = contiguous(tensor)
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _gpt_oss_steps(
    source: Reader, weights: Weights, bias: Tensor | None
) -> Iterator[Callable[[], object]]:
    problem = weights.problem
    shape = problem.experts, problem.n, problem.k // 32
    shapes = {"blocks": (*shape, 16), "scales": shape}
    tensors = {name: source.get(name, shapes[name]).cpu() for name in shapes}
    for expert in range(problem.experts):
        matrix = from_gpt_oss(source.prefix[:-1], tensors, expert, weights.device)
        yield repacking(weights, matrix, expert)
    if bias is not None:
        yield copying(bias, source, "bias")
