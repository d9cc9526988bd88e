"""Prepared matrix multiplications."""

import ctypes
import weakref
from dataclasses import dataclass
from typing import Any, Unpack

from . import abi
from .calls import Call, Runnable, refuse_when_compiling, register, traced
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Options, Plan, options_struct
from .tensors import (
    F32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    DType,
    Tensor,
    address,
    as_rows,
    dtype_named,
    element_count,
    float_format,
    float_matrix,
    is_array,
    is_compiling,
    out_type_of,
    pointer_to,
    require_device,
    type_name,
    using,
)
from .weights import Weights


@dataclass(eq=False, slots=True)  # a frozen one takes a microsecond longer to make
class Prepared:
    """Quantised activations in the opaque form that `op` reads for a run of `m` rows."""

    op: Runnable
    data: Tensor
    rows: int
    m: int

    @property
    def form(self) -> object:
        """What a call checks, beside `data`."""
        return id(self.op), self.rows, self.m

    def point(self, args: Any) -> None:
        args.prepared = pointer_to(self.data)


class Op(Runnable):
    """Made by `prepare`. Calling it never compiles or waits, so a CUDA graph can capture it."""

    def __init__(self, weights: Weights, options: Options) -> None:
        super().__init__(weights.device, lib.nib_run)
        problem = weights.problem
        self.weights = weights
        self.layout = options.get("layout", "dense")
        with using(self.device):
            check(lib.nib_prepare(weights.handle, options_struct(options), self.handle))
        weakref.finalize(self, lib.nib_op_destroy, self.handle)
        self._out_type = out_type_of(options.get("out_type"), problem.acts)
        self.out_cols = problem.n // 2 if problem.halves else problem.n
        self.key = register(self, self.layout, self.out_cols, self._out_type, memory=weights.memory)

    @property
    def out_dtype(self) -> DType:
        dtype: DType = dtype_named(self._out_type)
        return dtype

    def plan(self, m: int, expected_m: int = 0) -> Plan:
        struct = abi.Plan()
        check(lib.nib_op_plan(self.handle, m, expected_m, struct))
        return Plan.from_struct(struct)

    def workspace_size(self, m: int) -> int:
        """Bytes that are enough for every run of up to `m` rows."""
        size = ctypes.c_size_t()
        check(lib.nib_workspace_size(self.handle, m, size))
        return size.value

    def prepared_size(self, m: int) -> int:
        size = ctypes.c_size_t()
        check(lib.nib_prepared_size(self.handle, m, size))
        return size.value

    def m_of(self, rows: int, top_k: int = 1) -> int:
        """The `m` of a run whose input has `rows` rows."""
        if self.layout != "masked":
            return rows * top_k
        experts = self.weights.problem.experts
        if rows % experts:
            raise Error(
                f"x has {rows} rows; expected the same number for each of {experts} experts"
            )
        return rows // experts

    def __call__(
        self,
        x: Tensor | Matrix | Prepared,
        *,
        bias: Tensor | None = None,
        row_weights: Tensor | None = None,
        tensor_scale: Tensor | None = None,
        routing: Tensor | None = None,
        expert_map: Tensor | None = None,
        expected_m: int = 0,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Y, on the current stream.

        `routing` is ids [tokens, top_k], offsets [experts + 1] or counts [experts], by layout.
        Rows with no expert are left as they are in `out`, and are zero if `out` is not given.
        """
        if is_compiling():
            refuse_when_compiling(out=out, workspace=workspace)
            arguments = bias, row_weights, routing, expert_map, expected_m
            return traced.matmul(self, x, tensor_scale, *arguments)
        arrays = x, tensor_scale, bias, row_weights, routing, expert_map, out, workspace
        return self._run(arrays, expected_m)

    def _check(self, *arguments: Any) -> Call:
        x, tensor_scale, bias, row_weights, routing, expert_map = arguments[:6]
        out, workspace, expected_m = arguments[6:]
        args = abi.RunArgs(expected_m=expected_m)
        has_batch_axes = self.layout == "dense" and is_array(x) and x.ndim != 2
        x_rows, matrix = set_input(
            self, args, as_rows("x", x) if has_batch_axes else x, tensor_scale
        )
        top_k = 1
        if self.layout != "dense":
            top_k = self._set_routing(args, x_rows, routing, expert_map)
        elif routing is not None or expert_map is not None:
            raise Error("routing and expert_map have no place in the dense layout")
        args.m = m = self.m_of(x_rows, top_k)
        if isinstance(x, Prepared) and x.m != m:
            raise Error(f"x was prepared for m = {x.m}; this run has m = {m}")
        if bias is not None:
            self._set_bias(args, bias)
        rows = (x_rows * top_k,)
        if row_weights is not None:
            args.row_weights = address("row_weights", row_weights, self.device, F32, rows)
        fields = "bias", "row_weights", "routing", "expert_map"
        places = [(matrix, "data"), (matrix, "tensor_scales"), *((args, f) for f in fields)]
        shape = *(x.shape[:-1] if has_batch_axes else rows), self.out_cols
        like, zeros = first_array(x), self.layout != "dense"
        call = Call(args, places)
        return self._check_outputs(call, m, shape, self._out_type, out, workspace, like, zeros)

    def _set_routing(
        self, args: abi.RunArgs, x_rows: int, routing: Tensor | None, expert_map: Tensor | None
    ) -> int:
        """Returns the rows of Y for each row of X."""
        if routing is None or not is_array(routing):
            raise Error(f"routing is {routing!r}; the {self.layout} layout needs a tensor")
        top_k = 1
        shape: tuple[int, ...]
        if self.layout == "indexed":
            args.top_k = top_k = max(routing.shape[-1], 1) if routing.ndim > 1 else 1
            shape = (x_rows, top_k) if routing.ndim > 1 else (x_rows,)
        else:
            shape = (self.weights.problem.experts + (self.layout == "contiguous"),)
        args.routing = address("routing", routing, self.device, INDEX_TYPES, shape)
        args.routing_int64 = type_name(routing.dtype) == "int64"
        if expert_map is not None:
            args.expert_map = address("expert_map", expert_map, self.device, INT32)
            args.expert_map_size = element_count(expert_map)
        return top_k

    def _set_bias(self, args: abi.RunArgs, bias: Tensor) -> None:
        problem = self.weights.problem
        is_vector = problem.experts == 1 and is_array(bias) and bias.ndim == 1
        shape = (problem.n,) if is_vector else (problem.experts, problem.n)
        args.bias = address("bias", bias, self.device, FLOATS, shape)
        args.bias_type = abi.parse("format", float_format("bias", bias.dtype))


def first_array(x: Tensor | Matrix | Prepared) -> Tensor:
    return x.data if isinstance(x, Matrix | Prepared) else x


def check_quantised_input(consumer: object, x: Matrix | Prepared, tensor_scale: object) -> None:
    if tensor_scale is not None:
        raise Error("tensor_scale is for unquantised input; this x carries its own scales")
    if isinstance(x, Prepared) and x.op is not consumer:
        raise Error("x was prepared for another operation")


def set_input(
    consumer: Runnable, args: Any, x: Tensor | Matrix | Prepared, tensor_scale: Tensor | None
) -> tuple[int, abi.Matrix | None]:
    """Returns the rows of `x`, and its struct unless it is prepared."""
    if isinstance(x, Matrix | Prepared):
        check_quantised_input(consumer, x, tensor_scale)
    if isinstance(x, Prepared):
        x.point(args)
        return x.rows, None
    if isinstance(x, Matrix):
        require_device("x", x.device, consumer.device)
        matrix = x.struct
    else:
        matrix = float_matrix(x, consumer.device, tensor_scale)
    args.x = ctypes.pointer(matrix)
    return int(matrix.rows), matrix


def prepare(weights: Weights, out_dtype: DType | None = None, **options: Unpack[Options]) -> Op:
    """Plans the multiplication and compiles its kernels, or loads them from the disk cache."""
    if out_dtype is not None:
        options["out_type"] = float_format("out_dtype", out_dtype)
    return Op(weights, options)
