"""Prepared matrix multiplications."""

import functools
from typing import Any, Unpack

from . import abi
from .addresses import FORMAT_VALUES, Held, address, counted
from .calls import refuse_when_compiling, register, traced
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Options, Plan, options_struct
from .repeats import Extent, Place
from .runs import Call, Runnable
from .runs import Prepared as Prepared
from .runs import check_quantised_input as check_quantised_input
from .runs import first_array as first_array
from .runs import set_input as set_input
from .tensors import (
    F32,
    FLOATS,
    INDEX_TYPES,
    INT32,
    DType,
    Tensor,
    dtype_named,
    float_format,
    is_array,
    is_differentiated,
    is_traced,
    out_type_of,
    type_name,
    using,
)
from .weights import Weights


class Op(Runnable):
    """Made by `prepare`. Calling it never compiles or waits, so a CUDA graph can capture it."""

    def __init__(self, weights: Weights, options: Options) -> None:
        functions = lib.nib_op_destroy, lib.nib_run, lib.nib_workspace_size, lib.nib_prepared_size
        super().__init__(weights.device, *functions, weights)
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
        inputs = x, tensor_scale, bias, row_weights, routing, expert_map
        if is_traced(x, out, workspace):
            refuse_when_compiling(out=out, workspace=workspace)
            y = traced.matmul(self, *inputs, expected_m, residual)
        else:
            arrays = *inputs, residual, out, workspace
            if (again := self._again(arrays, expected_m)) is not None:
                return again
            y = self._run_checked(arrays, expected_m)
            if not is_differentiated(*inputs, residual):
                return y
        return traced.without_gradient("nibble.Op", y, *inputs, residual)

    def _check(self, held: Held, arrays: tuple[Any, ...]) -> tuple[Call, int, list[Place]]:
        bias, row_weights, routing, expert_map = arrays[2:6]
        args, is_dense = abi.RunArgs(), self.layout == "dense"
        call, rows = self._check_input(args, arrays, is_dense, not is_dense)
        if not is_dense:
            call.top_k = self._set_routing(args, held, rows, routing, expert_map)
        elif routing is not None or expert_map is not None:
            raise Error("routing and expert_map have no place in the dense layout")
        self.m_of(rows)
        if bias is not None:
            problem = self.weights.problem
            is_vector = problem.experts == 1 and getattr(bias, "ndim", 0) == 1
            shape = (problem.n,) if is_vector else (problem.experts, problem.n)
            args.bias = address(held, "bias", bias, self.device, FLOATS, shape)
            args.bias_type = FORMAT_VALUES[type_name(bias.dtype)]
        if row_weights is not None:
            shape = (rows * call.top_k,)
            args.row_weights = address(held, "row_weights", row_weights, self.device, F32, shape)
        places = [
            Place(args, "bias"),
            Place(args, "row_weights", Extent.ROWS),
            Place(args, "routing", Extent.ROWS if self.layout == "indexed" else Extent.FIXED),
            Place(args, "expert_map"),
        ]
        return call, rows, places

    def _set_rows(self, call: Call, rows: int) -> int:
        m = call.args.m = self.m_of(rows, call.top_k)
        if call.x:
            call.x.rows = rows
        return m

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


def prepare(weights: Weights, out_dtype: DType | None = None, **options: Unpack[Options]) -> Op:
    """Plans the multiplication and compiles its kernels, or loads them from the disk cache."""
    if out_dtype is not None:
        options["out_type"] = float_format("out_dtype", out_dtype)
    return Op(weights, options)
