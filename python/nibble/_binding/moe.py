"""A whole mixture-of-experts layer in one call."""

import ctypes
import weakref
from typing import Any, Unpack

from . import abi
from .calls import Call, Runnable, refuse_when_compiling, register, traced
from .library import Error, check, lib
from .matrix import Matrix
from .op import Prepared, first_array, set_input
from .planning import Options, Plan, moe_struct, options_struct
from .tensors import (
    F32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    DType,
    Tensor,
    address,
    dtype_named,
    element_count,
    float_format,
    float_matrix,
    is_compiling,
    out_type_of,
    type_name,
    using,
)
from .weights import Weights


class MoE(Runnable):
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
        out_dtype: DType | None = None,
        **options: Unpack[Options],
    ) -> None:
        if down.device != gate_up.device:
            raise Error(f"down is on {down.device}; expected gate_up's device, {gate_up.device}")
        if out_dtype is not None:
            options["out_type"] = float_format("out_dtype", out_dtype)
        super().__init__(gate_up.device, lib.nib_moe_run)
        self.gate_up, self.down, self.top_k = gate_up, down, top_k
        settings = moe_struct(top_k, scoring, weights_on_input), options_struct(options)
        with using(self.device):
            check(lib.nib_moe_create(gate_up.handle, down.handle, *settings, self.handle))
        weakref.finalize(self, lib.nib_moe_destroy, self.handle)
        self._out_type = out_type_of(options.get("out_type"), gate_up.problem.acts)
        self.out_cols = down.problem.n
        self.key = register(self, self.out_cols, self._out_type, memory=gate_up.memory)

    @property
    def out_dtype(self) -> DType:
        dtype: DType = dtype_named(self._out_type)
        return dtype

    def plans(self, tokens: int, expected_m: int = 0) -> tuple[Plan, Plan]:
        """Of gate_up and of down."""
        gate_up, down = abi.Plan(), abi.Plan()
        check(lib.nib_moe_plan(self.handle, tokens, expected_m, gate_up, down))
        return Plan.from_struct(gate_up), Plan.from_struct(down)

    def workspace_size(self, tokens: int) -> int:
        """Bytes that are enough for every run of up to `tokens`."""
        size = ctypes.c_size_t()
        check(lib.nib_moe_workspace_size(self.handle, tokens, size))
        return size.value

    def prepared_size(self, tokens: int) -> int:
        size = ctypes.c_size_t()
        check(lib.nib_moe_prepared_size(self.handle, tokens, size))
        return size.value

    def m_of(self, rows: int, top_k: int = 1) -> int:
        """As a quantiser's consumer, a layer counts tokens: it has its own `top_k`."""
        return rows

    def __call__(
        self,
        x: Tensor | Matrix | Prepared,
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
        inputs = ids, router_weights, logits, expert_map, gate_up_bias, down_bias, down_tensor_scale
        if is_compiling():
            refuse_when_compiling(out=out, workspace=workspace)
            return traced.moe(self, x, tensor_scale, *inputs, expected_m)
        return self._run((x, tensor_scale, *inputs, out, workspace), expected_m)

    def _check(self, *arguments: Any) -> Call:
        x, tensor_scale, ids, router_weights, logits, expert_map = arguments[:6]
        gate_up_bias, down_bias, down_tensor_scale, out, workspace, expected_m = arguments[6:]
        device = self.device
        args = abi.MoeArgs(expected_m=expected_m)
        tokens, matrix = set_input(self, args, x, tensor_scale)
        if matrix is None:
            args.tokens = tokens
        scores = self._set_routing(args, tokens, ids, router_weights, logits)
        self._set_biases(args, gate_up_bias, down_bias)
        if expert_map is not None:
            args.expert_map = address("expert_map", expert_map, device, INT32)
            args.expert_map_size = element_count(expert_map)
        if down_tensor_scale is not None:
            args.down_tensor_scale = address(
                "down_tensor_scale", down_tensor_scale, device, F32, (1,)
            )
        places = [
            *((matrix, field) for field in ("data", "tensor_scales")),
            *((args, field) for field in ("ids", "router_weights")),
            (scores, "data"),
            *((args, f) for f in ("expert_map", "gate_up_bias", "down_bias", "down_tensor_scale")),
        ]
        call, shape = Call(args, places), (tokens, self.out_cols)
        like = first_array(x)
        return self._check_outputs(call, tokens, shape, self._out_type, out, workspace, like)

    def _set_routing(
        self,
        args: abi.MoeArgs,
        tokens: int,
        ids: Tensor | None,
        router_weights: Tensor | None,
        logits: Tensor | None,
    ) -> abi.Matrix | None:
        """Returns the struct of the logits."""
        shape = tokens, self.top_k
        if ids is not None:
            args.ids = address("ids", ids, self.device, INDEX_TYPES, shape)
            args.ids_int64 = type_name(ids.dtype) == "int64"
        if router_weights is not None:
            args.router_weights = address("router_weights", router_weights, self.device, F32, shape)
        if logits is None:
            return None
        scores = float_matrix(logits, self.device, name="logits")
        args.logits = ctypes.pointer(scores)
        return scores

    def _set_biases(self, args: abi.MoeArgs, gate_up: Tensor | None, down: Tensor | None) -> None:
        dtypes = FLOATS
        for name, bias, problem in (
            ("gate_up_bias", gate_up, self.gate_up.problem),
            ("down_bias", down, self.down.problem),
        ):
            if bias is not None:
                shape = problem.experts, problem.n
                setattr(args, name, address(name, bias, self.device, dtypes, shape))
                args.bias_type = abi.parse("format", float_format(name, bias.dtype))
                dtypes = (type_name(bias.dtype),)  # the two share a type
