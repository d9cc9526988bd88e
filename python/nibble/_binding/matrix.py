"""Matrices in standard form, held in PyTorch tensors or NumPy arrays."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import abi
from .encoding import Encoding
from .library import Error, check, lib
from .tensors import (
    BYTES,
    F32,
    FLOAT_TYPES,
    FLOATS,
    INT32,
    Device,
    Tensor,
    address,
    allocator,
    element_count,
    empty,
    float_format,
    is_array,
    is_compiling,
    matrix_shape,
    moved,
    pointer_to,
    row_stride,
    type_name,
)

# The first type of each is the one that this package allocates. Other elements are plain bytes.
_ELEMENT_TYPES = {name: (dtype,) for name, dtype in FLOAT_TYPES.items()} | {
    "mxfp4": ("uint8", "float4_e2m1fn_x2"),
    "nvfp4": ("uint8", "float4_e2m1fn_x2"),
    "mxfp8": ("uint8", "float8_e4m3fn"),
    "fp8": ("uint8", "float8_e4m3fn"),
    "int8": ("uint8", "int8"),
}
_SCALE_TYPES = {
    "mxfp4": ("uint8", "float8_e8m0fnu"),
    "mxfp8": ("uint8", "float8_e8m0fnu"),
    "nvfp4": ("uint8", "float8_e4m3fn"),
}
TYPE_BYTES = {"uint8": 1, "int16": 2, "bfloat16": 2, "float16": 2, "int32": 4, "float32": 4}
STRIDE_FIELDS = {"data": "data_stride", "scales": "scale_stride", "zero_points": "zero_stride"}


@dataclass(frozen=True)
class _Array:
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def block_arrays(encoding: Encoding, rows: int, cols: int, scale_layout: str) -> dict[str, _Array]:
    """The arrays that an encoding requires, by field of Matrix."""
    data_bytes, scale_bytes = encoding.bytes(1, cols)
    dtypes = _ELEMENT_TYPES.get(encoding.format, BYTES)
    arrays = {"data": _Array(dtypes, (rows, data_bytes // TYPE_BYTES[dtypes[0]]))}
    groups = 1
    if scale_bytes:
        dtypes = _SCALE_TYPES.get(encoding.format) or (FLOAT_TYPES[encoding.scale_type],)
        groups = scale_bytes // TYPE_BYTES[dtypes[0]]
        shape = -(-rows // max(encoding.group_rows, 1)), groups
        if scale_layout == "128x4":
            shape = -(-rows // 128) * 128, -(-groups // 4) * 4
        arrays["scales"] = _Array(dtypes, shape)
    if encoding.zero_points:
        arrays["zero_points"] = _Array(("int16",), (rows, groups))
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

    def __post_init__(self) -> None:
        if is_compiling():  # a custom op's result, whose tensors have no addresses yet
            return
        object.__setattr__(self, "encoding", Encoding.of(self.encoding))
        width = matrix_shape("data", self.data)[1] * self.data.itemsize
        object.__setattr__(self, "cols", self.cols or self.encoding.cols_in(width))
        _ = self.struct  # checks the arrays

    @functools.cached_property
    def struct(self) -> abi.Matrix:
        struct = abi.Matrix(
            encoding=self.encoding.struct,
            scale_layout=abi.parse("scale_layout", self.scale_layout),
            rows=self.rows,
            cols=self.cols,
        )
        self._point_at_blocks(struct)
        self._point_at_vectors(struct)
        return struct

    def __getstate__(self) -> dict[str, object]:
        """A copy's arrays lie at other addresses."""
        return {name: value for name, value in vars(self).items() if name != "struct"}

    def _point_at_blocks(self, struct: abi.Matrix) -> None:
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

    def _point_at_vectors(self, struct: abi.Matrix) -> None:
        if self.column_order is not None:
            struct.column_order = address(
                "column_order", self.column_order, self.device, INT32, (self.cols,)
            )
        if self.row_scales is not None:
            struct.row_scales = address(
                "row_scales", self.row_scales, self.device, F32, (self.rows,)
            )
        if self.slice_rows is not None:
            struct.slices = len(self.slice_rows)
            struct.slice_rows = (ctypes.c_int64 * struct.slices)(*self.slice_rows)
        if self.tensor_scales is not None:
            struct.slices = struct.slices or max(element_count(self.tensor_scales), 1)
            struct.tensor_scales = address(
                "tensor_scales", self.tensor_scales, self.device, F32, (struct.slices,)
            )

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def device(self) -> Device:
        return self.data.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if is_array(value)}

    @property
    def form(self) -> object:
        """What a call checks, beside `data`. The library checks the rest."""
        return (self.cols,)

    def point(self, args: Any) -> None:
        args.x = ctypes.pointer(self.struct)

    def maker(self) -> "Callable[[Tensor | None], Matrix]":
        """From tensor scales like this one's to an empty matrix like this one, with no checks."""
        tiled = "scales" if self.scale_layout == "128x4" else None
        allocators = [
            (name, allocator(array.shape, type_name(array.dtype), self.device, None, name == tiled))
            for name, array in self.tensors.items()
            if name != "tensor_scales"
        ]
        template = self.struct
        fields = {name: value for name, value in vars(self).items() if not is_array(value)}

        def make(tensor_scales: Tensor | None) -> Matrix:
            matrix, struct = object.__new__(Matrix), abi.Matrix.from_buffer_copy(template)
            values = vars(matrix)
            values.update(fields, struct=struct, tensor_scales=tensor_scales)
            for name, allocate in allocators:
                values[name] = array = allocate()
                setattr(struct, name, array.data_ptr())
            if tensor_scales is not None:
                struct.tensor_scales = tensor_scales.data_ptr()
            return matrix

        return make

    def replace(self, **changes: Any) -> "Matrix":
        return dataclasses.replace(self, **changes)

    def to(self, device: Device | str) -> "Matrix":
        return self.replace(
            **{name: moved(tensor, device) for name, tensor in self.tensors.items()}
        )

    @staticmethod
    def of(matrix: "Matrix | Tensor") -> "Matrix":
        """A floating-point tensor stands for the unquantised matrix."""
        if isinstance(matrix, Matrix):
            return matrix
        matrix_shape("matrix", matrix)
        address("matrix", matrix, matrix.device, FLOATS, strided_rows=True)
        return Matrix(Encoding(float_format("matrix", matrix.dtype)), matrix)

    @staticmethod
    def empty(
        encoding: Encoding,
        rows: int,
        cols: int,
        device: Device,
        *,
        row_scales: bool = False,
        tensor_scales: Tensor | None = None,
        column_order: Tensor | None = None,
        scale_layout: str = "row_major",
        like: object = None,
    ) -> "Matrix":
        """Room for the library to write into: NumPy arrays if `like` is one."""
        zeroed = "scales" if scale_layout == "128x4" else None  # other readers need zero padding
        arrays = {
            name: allocator(array.shape, array.dtypes[0], device, like, name == zeroed)()
            for name, array in block_arrays(encoding, rows, cols, scale_layout).items()
        }
        row_array = empty((rows,), "float32", device, like) if row_scales else None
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
    values = empty((matrix.rows, matrix.cols), "float32", on_host.device, like=matrix.data)
    check(lib.nib_dequantize(on_host.struct, pointer_to(values)))
    return moved(values, matrix.device)
