"""Prepared matrix multiplications."""

import ctypes
import weakref
from dataclasses import dataclass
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
from .matrix import Matrix
from .planning import Options, Plan, options_struct
from .weights import Weights


@dataclass(frozen=True, eq=False)
class Prepared:
    """Quantised activations in the opaque form that `op` reads for a run of `m` rows."""

    op: "Op"
    data: Tensor
    rows: int
    m: int


class Op:
    """Made by `prepare`. Calling it never compiles or waits, so a CUDA graph can capture it."""

    def __init__(self, weights: Weights, options: Options) -> None:
        problem = weights.problem
        self.weights = weights
        self.device = weights.device
        self.layout = options.get("layout", "dense")
        self.handle = ctypes.c_void_p()
        with using(self.device):
            check(lib.nib_prepare(weights.handle, options_struct(options), self.handle))
        weakref.finalize(self, lib.nib_op_destroy, self.handle)
        self.out_dtype = out_dtype_of(options.get("out_type"), problem.acts)
        self.out_cols = problem.n // 2 if problem.halves else problem.n

    def plan(self, m: int, expected_m: int = 0) -> Plan:
        struct = _abi.Plan()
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
        device = self.device
        args = _abi.RunArgs()
        x_rows = self._set_input(args, x, tensor_scale)
        top_k = 1
        if self.layout != "dense":
            top_k = self._set_routing(args, x_rows, routing, expert_map)
            args.expected_m = expected_m
        elif routing is not None or expert_map is not None:
            raise Error("routing and expert_map have no place in the dense layout")
        args.m = m = self.m_of(x_rows, top_k)
        if isinstance(x, Prepared) and x.m != m:
            raise Error(f"x was prepared for m = {x.m}; this run has m = {m}")

        shape = x_rows * top_k, self.out_cols
        if out is None:
            allocate = torch.empty if self.layout == "dense" else torch.zeros
            out = allocate(shape, dtype=self.out_dtype, device=device)
            args.y = out.data_ptr()
        else:
            args.y = address("out", out, device, (self.out_dtype,), shape, strided_rows=True)
            args.y_stride = row_stride(out)
        if bias is not None:
            self._set_bias(args, bias)
        if row_weights is not None:
            args.row_weights = address("row_weights", row_weights, device, F32, shape[:1])
        if workspace is None and (size := self.workspace_size(m)):
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
        if workspace is not None:
            args.workspace = address("workspace", workspace, device, BYTES)
            args.workspace_bytes = workspace.numel()

        args.stream = current_stream(device)
        if is_current(device):
            check(lib.nib_run(self.handle, args))
        else:
            with using(device):
                check(lib.nib_run(self.handle, args))
        return out

    def _set_input(
        self, args: _abi.RunArgs, x: Tensor | Matrix | Prepared, tensor_scale: Tensor | None
    ) -> int:
        if tensor_scale is not None and not isinstance(x, Tensor):
            raise Error("tensor_scale is for unquantised input; this x carries its own scales")
        if isinstance(x, Prepared):
            if x.op is not self:
                raise Error("x was prepared for another operation")
            args.prepared = x.data.data_ptr()
            return x.rows
        if isinstance(x, Matrix):
            if x.device != self.device:
                raise Error(f"x is on {x.device}; expected {self.device}")
            matrix = x.struct
        else:
            matrix = float_matrix(x, self.device, tensor_scale)
        args.x = ctypes.pointer(matrix)
        return int(matrix.rows)

    def _set_routing(
        self, args: _abi.RunArgs, x_rows: int, routing: Tensor | None, expert_map: Tensor | None
    ) -> int:
        """Returns the rows of Y for each row of X."""
        if not isinstance(routing, Tensor):
            raise Error(f"routing is {routing!r}; the {self.layout} layout needs a tensor")
        top_k = 1
        shape: tuple[int, ...]
        if self.layout == "indexed":
            args.top_k = top_k = max(routing.shape[-1], 1) if routing.ndim > 1 else 1
            shape = (x_rows, top_k) if routing.ndim > 1 else (x_rows,)
        else:
            shape = (self.weights.problem.experts + (self.layout == "contiguous"),)
        args.routing = address("routing", routing, self.device, INDEX_TYPES, shape)
        args.routing_int64 = routing.dtype == torch.int64
        if expert_map is not None:
            args.expert_map = address("expert_map", expert_map, self.device, (torch.int32,))
            args.expert_map_size = expert_map.numel()
        return top_k

    def _set_bias(self, args: _abi.RunArgs, bias: Tensor) -> None:
        problem = self.weights.problem
        is_vector = problem.experts == 1 and isinstance(bias, Tensor) and bias.ndim == 1
        shape = (problem.n,) if is_vector else (problem.experts, problem.n)
        args.bias = address("bias", bias, self.device, FLOAT_NAMES, shape)
        args.bias_type = _abi.parse("format", FLOAT_NAMES[bias.dtype])


def prepare(
    weights: Weights, out_dtype: torch.dtype | None = None, **options: Unpack[Options]
) -> Op:
    """Plans the multiplication and compiles its kernels, or loads them from the disk cache."""
    if out_dtype is not None:
        options["out_type"] = out_type_of(out_dtype)
    return Op(weights, options)
