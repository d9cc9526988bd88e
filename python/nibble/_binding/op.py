"""Prepared matrix multiplications."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any, Unpack

from . import abi
from .addresses import FORMAT_VALUES, Held, address, counted, float_matrix
from .calls import Runnable, refuse_when_compiling, register, traced
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Options, Plan, options_struct
from .tensors import (
    BYTES,
    F32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    PLAIN_TENSORS,
    DType,
    Tensor,
    dtype_named,
    float_format,
    is_array,
    is_compiling,
    is_differentiated,
    out_type_of,
    require_device,
    type_name,
    using,
)
from .weights import Weights

matrix_pointer = ctypes.POINTER(abi.Matrix)  # quicker than ctypes.pointer
_NO_ARGUMENTS = bytes(abi.RunArgs())


@dataclass(eq=False, slots=True)  # a frozen one takes a microsecond longer to make
class Prepared:
    """Quantised activations in the opaque form that `op` reads for a run of `m` rows."""

    op: Runnable
    data: Tensor
    rows: int
    m: int
    requires_grad: bool = False  # as a Matrix's


class Op(Runnable):
    """Made by `prepare`. Calling it never compiles or waits, so a CUDA graph can capture it."""

    def __init__(self, weights: Weights, options: Options) -> None:
        functions = lib.nib_op_destroy, lib.nib_run, lib.nib_workspace_size, lib.nib_prepared_size
        super().__init__(weights.device, *functions)
        weights._require_in_place()
        problem = weights.problem
        self.weights = weights
        self.layout = options.get("layout", "dense")
        self.adds_residual = bool(options.get("adds_residual"))
        with using(self.device):
            check(lib.nib_prepare(weights.handle, options_struct(options), self.handle))
        self._out_type = out_type_of(options.get("out_type"), problem.acts)
        self.out_cols = problem.n // 2 if problem.halves else problem.n
        traits = self.layout, problem.k, self.out_cols, self._out_type
        self.key = register(self, *traits, memory=weights._memory)
        self._made_from(weights=weights, options=dict(options))

    @property
    def out_dtype(self) -> DType:
        dtype: DType = dtype_named(self._out_type)
        return dtype

    @functools.cached_property
    def _with_residual(self) -> "Op":
        """For a module, which learns that it needs one only when it is given a residual."""
        return Op(self.weights, self._arguments["options"] | {"adds_residual": True})

    def plan(self, m: int, expected_m: int = 0) -> Plan:
        struct = abi.Plan()
        check(lib.nib_op_plan(self.handle, m, expected_m, struct))
        return Plan.from_struct(struct)

    def workspace_size(self, m: int) -> int:
        """Bytes that are enough for every run of up to `m` rows."""
        return self._workspace_sizes[m]

    def prepared_size(self, m: int) -> int:
        return self._prepared_sizes[m]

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
        residual: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Y, on the current stream.

        `routing` is ids [tokens, top_k], offsets [experts + 1] or counts [experts], by layout.
        `residual` has Y's type and shape, and may be `out`.
        Rows with no expert are left as they are in `out`, and are zero if `out` is not given.
        """
        if residual is not None and not self.adds_residual:
            raise Error("residual is given, but the operation was not prepared with adds_residual")
        arrays = x, tensor_scale, bias, row_weights, routing, expert_map
        if is_compiling():
            refuse_when_compiling(out=out, workspace=workspace)
            y = traced.matmul(self, *arrays, expected_m, residual)
        else:
            y = self._run(*arrays, expected_m, residual, out, workspace)
            if not is_differentiated(*arrays, residual) and not getattr(x, "requires_grad", False):
                return y
        return traced.without_gradient("nibble.Op", y, *arrays, residual)

    def _run(
        self,
        x: Any,
        tensor_scale: Tensor | None,
        bias: Tensor | None,
        row_weights: Tensor | None,
        routing: Tensor | None,
        expert_map: Tensor | None,
        expected_m: int,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        if residual is not None and not self.adds_residual:
            inputs = x, tensor_scale, bias, row_weights, routing, expert_map
            return self._with_residual._run(*inputs, expected_m, residual, out, workspace)
        weights, is_dense = self.weights, self.layout == "dense"
        held: Held = []
        weights._require_in_place()
        args = abi.RunArgs.from_buffer_copy(_NO_ARGUMENTS)
        if expected_m:
            abi.assign(args, expected_m=expected_m)
        m, array = set_input(self, args, held, x, tensor_scale, is_dense)
        rows = m
        if not is_dense:
            top_k = self._set_routing(args, held, rows, routing, expert_map)
            m, rows = self.m_of(rows, top_k), rows * top_k
        elif routing is not None or expert_map is not None:
            raise Error("routing and expert_map have no place in the dense layout")
        args.m = m
        if array is not x and isinstance(x, Prepared) and x.m != m:
            raise Error(f"x was prepared for m = {x.m}; this run has m = {m}")
        if bias is not None:
            problem = weights.problem
            is_vector = problem.experts == 1 and getattr(bias, "ndim", 0) == 1
            sizes = (problem.n,) if is_vector else (problem.experts, problem.n)
            args.bias = address(held, "bias", bias, self.device, FLOATS, sizes)
            args.bias_type = FORMAT_VALUES[type_name(bias.dtype)]
        if row_weights is not None:
            args.row_weights = address(held, "row_weights", row_weights, self.device, F32, (rows,))
        shape: tuple[int, ...] = rows, self.out_cols
        if array is x and x.ndim != 2:
            shape = *x.shape[:-1], self.out_cols
            if math.prod(shape) != rows * self.out_cols:
                raise Error("x changed its shape during the call")
        return self._launch(args, held, m, shape, residual, out, workspace, array, not is_dense)

    def _set_routing(
        self,
        args: abi.RunArgs,
        held: Held,
        x_rows: int,
        routing: Tensor | None,
        expert_map: Tensor | None,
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
        args.routing = address(held, "routing", routing, self.device, INDEX_TYPES, shape)
        args.routing_int64 = type_name(routing.dtype) == "int64"
        if expert_map is not None:
            place = counted(held, "expert_map", expert_map, self.device, INT32)
            args.expert_map, args.expert_map_size = place
        return top_k


def check_quantised_input(consumer: object, x: Matrix | Prepared, tensor_scale: object) -> None:
    if tensor_scale is not None:
        raise Error("tensor_scale is for unquantised input; this x carries its own scales")
    if isinstance(x, Prepared) and x.op is not consumer:
        raise Error("x was prepared for another operation")


def set_input(
    consumer: Runnable,
    args: Any,
    held: Held,
    x: Any,
    tensor_scale: Tensor | None,
    leading_axes: bool = False,
) -> tuple[int, Tensor]:
    """Returns the rows of `x`, and its first array."""
    if type(x) in PLAIN_TENSORS or not isinstance(x, (Matrix, Prepared)):
        matrix = float_matrix(x, consumer.device, tensor_scale, "x", leading_axes)
        args.x = matrix_pointer(matrix)
        return matrix.rows, x
    check_quantised_input(consumer, x, tensor_scale)
    data = x.data
    if isinstance(x, Matrix):
        require_device("x", data.device, consumer.device)
        args.x = matrix_pointer(matrix := x._checked())
        return matrix.rows, data
    args.prepared = address(held, "x.data", data, consumer.device, BYTES)
    if data.nbytes < (size := consumer._prepared_sizes[x.m]):
        raise Error(f"x.data has {data.nbytes} bytes; prepared for m = {x.m}, it needs {size}")
    return x.rows, data


def prepare(weights: Weights, out_dtype: DType | None = None, **options: Unpack[Options]) -> Op:
    """Plans the multiplication and compiles its kernels, or loads them from the disk cache."""
    if out_dtype is not None:
        options["out_type"] = float_format("out_dtype", out_dtype)
    return Op(weights, options)
