"""A whole mixture-of-experts layer in one call."""

from typing import Any, Unpack

from . import abi
from .addresses import FORMAT_VALUES, Held, address, counted, float_matrix
from .calls import refuse_when_compiling, register, traced
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Options, Plan, moe_struct, options_struct
from .repeats import Extent, Place
from .runs import Call, Prepared, Runnable, matrix_pointer
from .tensors import (
    F32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    DType,
    Tensor,
    dtype_named,
    float_format,
    is_differentiated,
    is_traced,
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
        sizes = lib.nib_moe_workspace_size, lib.nib_moe_prepared_size
        super().__init__(
            gate_up.device, lib.nib_moe_destroy, lib.nib_moe_run, *sizes, gate_up, down
        )
        self.gate_up, self.down, self.top_k = gate_up, down, top_k
        settings = moe_struct(top_k, scoring, weights_on_input), options_struct(options)
        with using(self.device):
            check(lib.nib_moe_create(gate_up.handle, down.handle, *settings, self.handle))
        self._out_type = out_type_of(options.get("out_type"), gate_up.problem.acts)
        self.out_cols = down.problem.n
        self.key = register(self, self.out_cols, self._out_type, memory=gate_up._memory)
        routing = {"top_k": top_k, "scoring": scoring, "weights_on_input": weights_on_input}
        self._made_from(gate_up=gate_up, down=down, **routing, **options)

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
        return self._workspace_sizes[tokens]

    def prepared_size(self, tokens: int) -> int:
        return self._prepared_sizes[tokens]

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
        residual: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Y, on the current stream.

        Give `ids` and `router_weights`, both [tokens, top_k], or else `logits` [tokens, ids].
        The tensor scales are those against which x and down's input are quantised. `residual`
        has Y's type and shape, and may be `out`.
        """
        inputs = ids, router_weights, logits, expert_map, gate_up_bias, down_bias, down_tensor_scale
        if is_traced(x, out, workspace):
            refuse_when_compiling(out=out, workspace=workspace)
            y = traced.moe(self, x, tensor_scale, *inputs, expected_m, residual)
        else:
            arrays = x, tensor_scale, *inputs, residual, out, workspace
            if (again := self._again(arrays, expected_m)) is not None:
                return again
            y = self._run_checked(arrays, expected_m)
            if not is_differentiated(x, tensor_scale, *inputs, residual):
                return y
        return traced.without_gradient("nibble.MoE", y, x, tensor_scale, *inputs, residual)

    def _check(self, held: Held, arrays: tuple[Any, ...]) -> tuple[Call, int, list[Place]]:
        ids, weights, logits, expert_map, gate_up_bias, down_bias, scale = arrays[2:9]
        args, device = abi.MoeArgs(), self.device
        call, tokens = self._check_input(args, arrays, False, False)
        slots = tokens, self.top_k
        if ids is not None:
            args.ids = address(held, "ids", ids, device, INDEX_TYPES, slots)
            args.ids_int64 = type_name(ids.dtype) == "int64"
        if weights is not None:
            args.router_weights = address(held, "router_weights", weights, device, F32, slots)
        if logits is not None:
            call.logits = float_matrix(logits, device, None, "logits")
            args.logits = matrix_pointer(call.logits)
        if expert_map is not None:
            place = counted(held, "expert_map", expert_map, device, INT32)
            args.expert_map, args.expert_map_size = place
        if gate_up_bias is not None or down_bias is not None:
            self._set_biases(args, held, gate_up_bias, down_bias)
        if scale is not None:
            args.down_tensor_scale = address(held, "down_tensor_scale", scale, device, F32, (1,))
        fixed = "expert_map", "gate_up_bias", "down_bias", "down_tensor_scale"
        places = [
            *(Place(args, field, Extent.ROWS) for field in ("ids", "router_weights")),
            Place(call.logits, "data", Extent.ROWS),
            *(Place(args, field) for field in fixed),
        ]
        return call, tokens, places

    def _set_rows(self, call: Call, rows: int) -> int:
        if call.x:
            call.x.rows = rows
        else:
            call.args.tokens = rows
        if call.logits and call.rows >= 0:  # the library checks a first call's own
            call.logits.rows = rows
        return rows

    def _set_biases(self, args: abi.MoeArgs, held: Held, gate_up: Any, down: Any) -> None:
        """The two share a type."""
        first, second = ((w.problem.experts, w.problem.n) for w in (self.gate_up, self.down))
        dtype = type_name(getattr(down if gate_up is None else gate_up, "dtype", None))
        dtypes = (dtype,) if dtype in FLOATS else FLOATS
        if gate_up is not None:
            args.gate_up_bias = address(held, "gate_up_bias", gate_up, self.device, dtypes, first)
        if down is not None:
            args.down_bias = address(held, "down_bias", down, self.device, dtypes, second)
        args.bias_type = FORMAT_VALUES[dtype]
