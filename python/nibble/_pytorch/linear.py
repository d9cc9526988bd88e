"""A linear layer over packed weights."""

from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from .._binding.calls import traced
from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.op import prepare
from .._binding.planning import Options
from .._binding.storage import to_tensors
from .._binding.tensors import (
    float_format,
    is_traced,
)
from .._binding.weights import Weights, pack
from . import custom_ops, gradients
from .inputs import contiguous, is_autocasting, is_direct, on_dense
from .packed import (
    Entries,
    Packed,
    check_dtype,
    copying,
    describe,
    read_matrix,
    repacking,
    scale_steps,
)
from .packed_weight import PackedWeight, refuse_write
from .saved import Reader, quantize_weights


class Linear(Packed, torch.nn.Linear):
    """y = x @ W.T + bias, for x of shape [..., K] and of type `dtype`.

    `input_scale` is the static scale against which x is quantised. With a process `group`, each
    rank has a share of K, the ranks' outputs are added, and only the first adds its bias.

    It is a torch.nn.Linear, so that PEFT adapts it. Its `weight` is a read-only view.
    """

    bias: Any

    def __init__(
        self,
        weights: Weights,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        problem = weights.problem
        if problem.experts != 1:
            raise Error(f"weights has {problem.experts} experts; a Linear has one")
        if bias is not None and bias.shape == (1, problem.n):
            bias = bias[0]
        constants = {"input_scale": input_scale}
        super().__init__({"weight": weights}, {"bias": bias}, constants, dtype, group, options)
        self.in_features, self.out_features = problem.k, self.op.out_cols

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        weights: Encoding | str,
        acts: Encoding | str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Quantises a BF16 or F16 layer. `acts` defaults to the layer's own type."""
        weight = linear.weight.detach()
        check_dtype(weight.dtype)
        matrix = quantize_weights(weight, weights, weight.device)
        packed = pack(matrix, acts or float_format("linear", weight.dtype))
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(packed, bias, dtype=weight.dtype, **options)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        return self._weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:  # PEFT gives a layer its own weight back
            refuse_write()

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        self.op = prepare(weights["weight"], out_dtype, **self.options)
        self._weight = PackedWeight(weights["weight"], self.dtype)

    def forward(  # type: ignore[override]
        self,
        x: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        input: Tensor | None = None,
    ) -> Tensor:
        """`residual` is added before y is rounded. `input` is torch.nn.Linear's name for x."""
        x = input if x is None else x
        if not is_traced(x) and self.group is None and not is_autocasting():
            scale, bias = self.constants["input_scale"], self._parameters["bias"]
            arrays = x, scale, bias, None, None, None, residual, None, None
            try:
                if (y := self.op._again(arrays, 0)) is not None:
                    return y
            except Error:  # such as a GPU's, for a row that is not aligned
                pass
        if torch.is_autocast_enabled(self._device_type):
            return self._under_autocast(x, residual)
        return self._forward(x, residual)

    def _forward(self, x: Any, residual: Any, *_: Any) -> Tensor:
        bias = self._parameters["bias"] if self.adds_bias else None  # self.bias is far slower
        scale, fused = self.constants["input_scale"], residual if self.group is None else None
        if is_direct(x, bias, scale, residual):
            try:
                op = self.op if fused is None or self.op.adds_residual else self.op._with_residual
                y = op._run((contiguous(x), scale, bias, None, None, None, fused, None, None), 0)
            except (Error, RuntimeError):
                pass  # the slower way takes more, and refuses the rest likewise
            else:
                return y if self.group is None else self._summed(y, residual)
        return on_dense(lambda x, residual: self._dispatched(x, bias, scale, residual), x, residual)

    def _dispatched(self, x: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
        op = self.op
        if self.group is not None:
            # This rank's gradient would be right, but nothing sums them in the layers before it.
            y = custom_ops.dense_matmul(op.key, op.weights._memory, x, bias, scale, None)
            y, name = self._summed(y, residual), "a Linear with a process group"
        elif self.options.get("activation") or (scale is not None and scale.requires_grad):
            y = custom_ops.dense_matmul(op.key, op.weights._memory, x, bias, scale, residual)
            name = "a Linear with an activation, or with an input_scale to learn,"
        else:
            return gradients.linear(op, x, bias, scale, residual)
        return traced.without_gradient(name, y, x, bias, scale, residual)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {describe(self.op.weights)}"

    def _entries(self) -> Entries:
        yield from to_tensors(self.op.weights.unpack()).items()
        if self.bias is not None:
            yield "bias", self.bias
        if (scale := self.constants["input_scale"]) is not None:
            yield "input_scale", scale[0]

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        weights = self.op.weights
        yield repacking(weights, read_matrix(source, weights, weights.problem.n), 0)
        if self.bias is not None:
            yield copying(self.bias, source, "bias")
        yield from scale_steps(self.constants["input_scale"], [source])
