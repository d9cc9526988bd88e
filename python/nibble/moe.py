"""A whole mixture-of-experts layer in one call."""

import ctypes
import weakref
from typing import Unpack

import torch
from torch import Tensor

from . import _abi
from ._library import Error, check, lib
from ._tensors import (
    BYTES,
    F32,
    FLOAT_NAMES,
    INDEX_TYPES,
    address,
    current_stream,
    float_matrix,
    is_current,
    out_dtype_of,
    out_type_of,
    row_stride,
    using,
)
from .planning import Options, Plan, moe_struct, options_struct
from .weights import Weights


class MoE:
    """y[t] = sum over token t's `top_k` slots of r * down_e(activation(gate_up_e(x[t]))).

    `options` serve both multiplications, except that `activation` is gate_up's, `out_type` is
    down's and y's, and `max_m` counts tokens. A CUDA graph can capture a call.
    """

    def __init__(
        self,
        gate_up: Weights,
        down: Weights,
        top_k: int,
        *,
        scoring: str = "softmax_after",
        weights_on_input: bool = False,
        out_dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        if down.device != gate_up.device:
            raise Error(f"down is on {down.device}; expected gate_up's device, {gate_up.device}")
        if out_dtype is not None:
            options["out_type"] = out_type_of(out_dtype)
        self.gate_up, self.down, self.top_k = gate_up, down, top_k
        self.device = gate_up.device
        self.handle = ctypes.c_void_p()
        settings = moe_struct(top_k, scoring, weights_on_input), options_struct(options)
        with using(self.device):
            check(lib.nib_moe_create(gate_up.handle, down.handle, *settings, self.handle))
        weakref.finalize(self, lib.nib_moe_destroy, self.handle)
        self.out_dtype = out_dtype_of(options.get("out_type"), gate_up.problem.acts)

    def plans(self, tokens: int, expected_m: int = 0) -> tuple[Plan, Plan]:
        """Of gate_up and of down."""
        gate_up, down = _abi.Plan(), _abi.Plan()
        check(lib.nib_moe_plan(self.handle, tokens, expected_m, gate_up, down))
        return Plan.from_struct(gate_up), Plan.from_struct(down)

    def workspace_size(self, tokens: int) -> int:
        """Bytes that are enough for every run of up to `tokens`."""
        size = ctypes.c_size_t()
        check(lib.nib_moe_workspace_size(self.handle, tokens, size))
        return size.value

    def __call__(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        router_weights: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        expert_map: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        tensor_scale: Tensor | None = None,
        down_tensor_scale: Tensor | None = None,
        expected_m: int = 0,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Y, on the current stream.

        Give `ids` and `router_weights`, both [tokens, top_k], or else `logits` [tokens, ids].
        The tensor scales are those against which x and down's input are quantised.
        """
        device = self.device
        args = _abi.MoeArgs(expected_m=expected_m)
        matrix = float_matrix(x, device, tensor_scale)
        args.x = ctypes.pointer(matrix)
        tokens = matrix.rows
        self._set_routing(args, tokens, ids, router_weights, logits)
        self._set_biases(args, gate_up_bias, down_bias)
        if expert_map is not None:
            args.expert_map = address("expert_map", expert_map, device, (torch.int32,))
            args.expert_map_size = expert_map.numel()
        if down_tensor_scale is not None:
            args.down_tensor_scale = address(
                "down_tensor_scale", down_tensor_scale, device, F32, (1,)
            )

        shape = tokens, self.down.problem.n
        if out is None:
            out = torch.empty(shape, dtype=self.out_dtype, device=device)
        args.y = address("out", out, device, (self.out_dtype,), shape, strided_rows=True)
        args.y_stride = row_stride(out)
        if workspace is None:
            workspace = torch.empty(self.workspace_size(tokens), dtype=torch.uint8, device=device)
        args.workspace = address("workspace", workspace, device, BYTES)
        args.workspace_bytes = workspace.numel()

        args.stream = current_stream(device)
        if is_current(device):
            check(lib.nib_moe_run(self.handle, args))
        else:
            with using(device):
                check(lib.nib_moe_run(self.handle, args))
        return out

    def _set_routing(
        self,
        args: _abi.MoeArgs,
        tokens: int,
        ids: Tensor | None,
        router_weights: Tensor | None,
        logits: Tensor | None,
    ) -> None:
        shape = tokens, self.top_k
        if ids is not None:
            args.ids = address("ids", ids, self.device, INDEX_TYPES, shape)
            args.ids_int64 = ids.dtype == torch.int64
        if router_weights is not None:
            args.router_weights = address("router_weights", router_weights, self.device, F32, shape)
        if logits is not None:
            args.logits = ctypes.pointer(float_matrix(logits, self.device, name="logits"))

    def _set_biases(self, args: _abi.MoeArgs, gate_up: Tensor | None, down: Tensor | None) -> None:
        dtypes = tuple(FLOAT_NAMES)
        for name, bias, problem in (
            ("gate_up_bias", gate_up, self.gate_up.problem),
            ("down_bias", down, self.down.problem),
        ):
            if bias is not None:
                shape = problem.experts, problem.n
                setattr(args, name, address(name, bias, self.device, dtypes, shape))
                args.bias_type = _abi.parse("format", FLOAT_NAMES[bias.dtype])
                dtypes = (bias.dtype,)  # the two share a type
