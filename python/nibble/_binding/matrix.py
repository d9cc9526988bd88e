"""Matrices in standard form, held in PyTorch tensors or NumPy arrays."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from . import abi
from .addresses import Held, address, strided_rows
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
    address_getter,
    allocator,
    empty,
    float_format,
    is_array,
    is_compiling,
    matrix_shape,
    moved,
    pointer_to,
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


class _Field(NamedTuple):
    """An array of a Matrix, which has one row for every `height` of the matrix's."""

    name: str
    dtypes: tuple[str, ...]
    height: int
    width: int
    is_tiled: bool = False

    def shape(self, rows: int) -> tuple[int, int]:
        if self.is_tiled:
            return -(-rows // 128) * 128, -(-self.width // 4) * 4
        return (rows if self.height == 1 else -(-rows // self.height)), self.width

    def odd_shape(self) -> Callable[[int], tuple[int, int]] | None:
        """`shape`, unless that is simply [rows, width]."""
        return self.shape if self.is_tiled or self.height > 1 else None


class Form:
    """All that describes a matrix, but for its number of rows and its arrays."""

    def __init__(self, encoding: Encoding, cols: int, scale_layout: str) -> None:
        self.values = {"encoding": encoding, "cols": cols, "scale_layout": scale_layout}
        data_bytes, scale_bytes = encoding.bytes(1, cols)
        dtypes = _ELEMENT_TYPES.get(encoding.format, BYTES)
        self.fields = [_Field("data", dtypes, 1, data_bytes // TYPE_BYTES[dtypes[0]])]
        groups = 1
        if scale_bytes:
            dtypes = _SCALE_TYPES.get(encoding.format) or (FLOAT_TYPES[encoding.scale_type],)
            groups, height = scale_bytes // TYPE_BYTES[dtypes[0]], max(encoding.group_rows, 1)
            self.fields.append(_Field("scales", dtypes, height, groups, scale_layout == "128x4"))
        if encoding.zero_points:
            self.fields.append(_Field("zero_points", ("int16",), 1, groups))
        layout = abi.parse("scale_layout", scale_layout)
        self.struct = bytes(abi.Matrix(encoding=encoding.struct, scale_layout=layout, cols=cols))

    def maker(
        self, device: Device, row_scales: bool, like: object
    ) -> "Callable[[int], tuple[Matrix, abi.Matrix]]":
        """From a number of rows to a new matrix and its struct, with no time spent on checks."""
        # Other readers need zeros in the padding of tiled scales.
        arrays = [
            (f.name, allocator(f.dtypes[0], device, like, f.is_tiled), f.width, f.odd_shape())
            for f in self.fields
        ]
        new_scales = allocator("float32", device, like) if row_scales else None
        address_of = address_getter(like)
        common, template = self.values | {"form": self}, self.struct

        def make(rows: int) -> tuple[Matrix, abi.Matrix]:
            matrix, struct = object.__new__(Matrix), abi.Matrix.from_buffer_copy(template)
            struct.rows, values = rows, vars(matrix)
            values.update(common)
            for name, allocate, width, shape in arrays:
                values[name] = array = allocate(*shape(rows)) if shape else allocate(rows, width)
                setattr(struct, name, address_of(array))
            if new_scales:
                values["row_scales"] = array = new_scales(rows)
                struct.row_scales = address_of(array)
            return matrix, struct

        return make


form_of = functools.lru_cache(maxsize=1024)(Form)


def block_arrays(encoding: Encoding, rows: int, cols: int, scale_layout: str) -> dict[str, _Array]:
    """The arrays that an encoding requires, by field of Matrix. `rows` may be symbolic."""
    fields = form_of(encoding, cols, scale_layout).fields
    return {field.name: _Array(field.dtypes, field.shape(rows)) for field in fields}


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
    requires_grad: bool = False  # as the tensor that was quantised did: a backward pass raises

    def __post_init__(self) -> None:
        if is_compiling():  # a custom op's result, whose tensors have no addresses yet
            return
        object.__setattr__(self, "encoding", Encoding.of(self.encoding))
        width = matrix_shape("data", self.data)[1] * self.data.itemsize
        object.__setattr__(self, "cols", self.cols or self.encoding.cols_in(width))
        required = {field.name for field in self.form.fields}
        for name in STRIDE_FIELDS:
            if (getattr(self, name) is not None) != (name in required):
                fault = "is required by" if name in required else "has no place in"
                raise Error(f"{name} {fault} {self.encoding}")
        self._checked()

    @functools.cached_property
    def form(self) -> Form:
        return form_of(self.encoding, self.cols, self.scale_layout)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "form"}

    @property
    def struct(self) -> abi.Matrix:
        """For one call, since the arrays may have moved or changed since the last."""
        return self._checked()

    def _checked(self, written: bool = False) -> abi.Matrix:
        form, device = self.form, self.data.device
        struct = abi.Matrix.from_buffer_copy(form.struct)
        struct.rows = rows = matrix_shape("data", self.data)[0]
        held: Held = []
        struct.held = held
        for field in form.fields:
            name, shape = field.name, field.shape(rows)
            array = getattr(self, name)
            if field.is_tiled:
                shape = shape[0], (stride := max(shape[1], matrix_shape(name, array)[1]))
                pointer = address(held, name, array, device, field.dtypes, shape, written)
            else:
                place = strided_rows(held, name, array, device, field.dtypes, shape, written)
                pointer, stride = place
            setattr(struct, name, pointer)
            setattr(struct, STRIDE_FIELDS[name], stride)
        if (order := self.column_order) is not None:
            struct.column_order = address(held, "column_order", order, device, INT32, (self.cols,))
        if (scales := self.row_scales) is not None:
            struct.row_scales = address(held, "row_scales", scales, device, F32, (rows,), written)
        if self.slice_rows is not None:
            struct.slices = len(self.slice_rows)
            struct.slice_rows = (ctypes.c_int64 * struct.slices)(*self.slice_rows)
        if (scales := self.tensor_scales) is not None:
            struct.slices = count = struct.slices or max(math.prod(scales.shape), 1)
            struct.tensor_scales = address(held, "tensor_scales", scales, device, F32, (count,))
        return struct

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def device(self) -> Device:
        return self.data.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if is_array(value)}

    def point(self, args: Any) -> None:
        """Makes this the `x` of a run's arguments."""
        args.x = ctypes.pointer(self.struct)

    def maker(self) -> "Callable[[Tensor | None], Matrix]":
        """From tensor scales to an empty matrix like this one."""
        make = self.form.maker(self.device, self.row_scales is not None, self.data)
        return lambda tensor_scales: make(self.rows)[0].replace(tensor_scales=tensor_scales)

    def replace(self, **changes: Any) -> "Matrix":
        return dataclasses.replace(self, **changes)

    def to(self, device: Device | str) -> "Matrix":
        self._checked()  # PyTorch's own copy would read past a storage that has shrunk
        return self.replace(
            **{name: moved(tensor, device) for name, tensor in self.tensors.items()}
        )

    @staticmethod
    def of(matrix: "Matrix | Tensor") -> "Matrix":
        """A floating-point tensor stands for the unquantised matrix."""
        if isinstance(matrix, Matrix):
            return matrix
        shape = matrix_shape("matrix", matrix)
        strided_rows([], "matrix", matrix, matrix.device, FLOATS, shape)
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
        form = form_of(Encoding.of(encoding), cols, scale_layout)
        matrix, _ = form.maker(device, row_scales, like)(rows)
        return matrix.replace(tensor_scales=tensor_scales, column_order=column_order)


def dequantize(matrix: Matrix) -> Tensor:
    """Every value in FP32, on the matrix's device. The decoding itself runs on the CPU."""
    on_host = matrix.to("cpu")
    struct = on_host.struct
    values = empty((struct.rows, struct.cols), "float32", on_host.device, like=matrix.data)
    check(lib.nib_dequantize(struct, pointer_to(values)))
    return moved(values, matrix.device)
