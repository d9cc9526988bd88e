"""Matrices in standard form, held in PyTorch tensors."""

import ctypes
import dataclasses
import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._library import Error, check, lib
from ._tensors import BYTES, F32, FLOAT_NAMES, FLOAT_TYPES, address, matrix_shape, row_stride
from .encoding import Encoding

# The first type of each is the one that this package allocates. Other elements are plain bytes.
_ELEMENT_TYPES = {name: (dtype,) for name, dtype in FLOAT_TYPES.items()} | {
    "mxfp4": (torch.uint8, torch.float4_e2m1fn_x2),
    "nvfp4": (torch.uint8, torch.float4_e2m1fn_x2),
    "mxfp8": (torch.uint8, torch.float8_e4m3fn),
    "fp8": (torch.uint8, torch.float8_e4m3fn),
    "int8": (torch.uint8, torch.int8),
}
_SCALE_TYPES = {
    "mxfp4": (torch.uint8, torch.float8_e8m0fnu),
    "mxfp8": (torch.uint8, torch.float8_e8m0fnu),
    "nvfp4": (torch.uint8, torch.float8_e4m3fn),
}
STRIDE_FIELDS = {"data": "data_stride", "scales": "scale_stride", "zero_points": "zero_stride"}


@dataclass(frozen=True)
class _Array:
    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def block_arrays(encoding: Encoding, rows: int, cols: int, scale_layout: str) -> dict[str, _Array]:
    """The arrays that an encoding requires, by field of Matrix."""
    data_bytes, scale_bytes = encoding.bytes(1, cols)
    dtypes = _ELEMENT_TYPES.get(encoding.format, BYTES)
    arrays = {"data": _Array(dtypes, (rows, data_bytes // dtypes[0].itemsize))}
    groups = 1
    if scale_bytes:
        dtypes = _SCALE_TYPES.get(encoding.format) or (FLOAT_TYPES[encoding.scale_type],)
        groups = scale_bytes // dtypes[0].itemsize
        shape = -(-rows // max(encoding.group_rows, 1)), groups
        if scale_layout == "128x4":
            shape = -(-rows // 128) * 128, -(-groups // 4) * 4
        arrays["scales"] = _Array(dtypes, shape)
    if encoding.zero_points:
        arrays["zero_points"] = _Array((torch.int16,), (rows, groups))
    return arrays


@dataclass(frozen=True, eq=False)
class Matrix:
    """value = (element - zero point) * block scale * row scale * tensor scale.

    `data`, `scales` and `zero_points` are two-dimensional, and may be views of wider rows. Scales
    in the "128x4" layout are a contiguous [rows padded to 128, columns padded to 4 or more].
    A GGUF type has only `data`: rows of ggml's blocks, as bytes.
    """

    encoding: Encoding
    data: Tensor
    scales: Tensor | None = None
    _: KW_ONLY
    cols: int = 0  # 0 for as many as `data` holds
    zero_points: Tensor | None = None
    column_order: Tensor | None = None
    row_scales: Tensor | None = None
    tensor_scales: Tensor | None = None
    slice_rows: tuple[int, ...] | None = None
    scale_layout: str = "row_major"
    struct: _abi.Matrix = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoding", Encoding.of(self.encoding))
        width = matrix_shape("data", self.data)[1] * self.data.itemsize
        object.__setattr__(self, "cols", self.cols or self.encoding.cols_in(width))
        struct = _abi.Matrix(
            encoding=self.encoding.struct,
            scale_layout=_abi.parse("scale_layout", self.scale_layout),
            rows=self.rows,
            cols=self.cols,
        )
        self._point_at_blocks(struct)
        self._point_at_vectors(struct)
        object.__setattr__(self, "struct", struct)

    def _point_at_blocks(self, struct: _abi.Matrix) -> None:
        arrays = block_arrays(self.encoding, self.rows, self.cols, self.scale_layout)
        for name, stride_name in STRIDE_FIELDS.items():
            tensor = getattr(self, name)
            if (tensor is not None) != (name in arrays):
                fault = "is required by" if tensor is None else "has no place in"
                raise Error(f"{name} {fault} {self.encoding}")
            if tensor is None:
                continue
            shape = arrays[name].shape
            tiled = name == "scales" and self.scale_layout == "128x4"
            if tiled:
                shape = shape[0], max(shape[1], matrix_shape(name, tensor)[1])
            pointer = address(name, tensor, self.device, arrays[name].dtypes, shape, not tiled)
            setattr(struct, name, pointer)
            setattr(struct, stride_name, shape[1] if tiled else row_stride(tensor))

    def _point_at_vectors(self, struct: _abi.Matrix) -> None:
        if self.column_order is not None:
            struct.column_order = address(
                "column_order", self.column_order, self.device, (torch.int32,), (self.cols,)
            )
        if self.row_scales is not None:
            struct.row_scales = address(
                "row_scales", self.row_scales, self.device, F32, (self.rows,)
            )
        if self.slice_rows is not None:
            struct.slices = len(self.slice_rows)
            struct.slice_rows = (ctypes.c_int64 * struct.slices)(*self.slice_rows)
        if self.tensor_scales is not None:
            struct.slices = struct.slices or max(self.tensor_scales.numel(), 1)
            struct.tensor_scales = address(
                "tensor_scales", self.tensor_scales, self.device, F32, (struct.slices,)
            )

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def replace(self, **changes: Any) -> "Matrix":
        return dataclasses.replace(self, **changes)

    def to(self, device: torch.device | str) -> "Matrix":
        return self.replace(**{name: tensor.to(device) for name, tensor in self.tensors.items()})

    @staticmethod
    def of(matrix: "Matrix | Tensor") -> "Matrix":
        """A floating-point tensor stands for the unquantised matrix."""
        if isinstance(matrix, Matrix):
            return matrix
        matrix_shape("matrix", matrix)
        address("matrix", matrix, matrix.device, FLOAT_NAMES, strided_rows=True)
        return Matrix(Encoding(FLOAT_NAMES[matrix.dtype]), matrix)

    @staticmethod
    def empty(
        encoding: Encoding,
        rows: int,
        cols: int,
        device: torch.device,
        *,
        row_scales: bool = False,
        tensor_scales: Tensor | None = None,
        column_order: Tensor | None = None,
        scale_layout: str = "row_major",
    ) -> "Matrix":
        """Room for the library to write into."""
        arrays = {
            name: torch.empty(array.shape, dtype=array.dtypes[0], device=device)
            for name, array in block_arrays(encoding, rows, cols, scale_layout).items()
        }
        if scale_layout == "128x4" and "scales" in arrays:
            arrays["scales"].zero_()  # other readers of this layout need zero padding
        row_array = torch.empty(rows, dtype=torch.float32, device=device) if row_scales else None
        return Matrix(
            encoding,
            arrays["data"],
            arrays.get("scales"),
            cols=cols,
            zero_points=arrays.get("zero_points"),
            column_order=column_order,
            row_scales=row_array,
            tensor_scales=tensor_scales,
            scale_layout=scale_layout,
        )


def dequantize(matrix: Matrix) -> Tensor:
    """Every value in FP32, on the matrix's device. The decoding itself runs on the CPU."""
    on_host = matrix.to("cpu")
    values = torch.empty(matrix.rows, matrix.cols, dtype=torch.float32, device="cpu")
    check(lib.nib_dequantize(on_host.struct, values.data_ptr()))
    return values.to(matrix.device)
