"""Layers of published checkpoints: nibble_io.h."""

import contextlib
import ctypes
import os
from ctypes import POINTER, c_char_p
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_void_p as pointer
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _abi
from ._library import check, load
from ._tensors import FLOAT_TYPES
from .encoding import Encoding
from .matrix import STRIDE_FIELDS, Matrix, block_arrays


class _Layer(_abi.Descriptor):
    _fields_ = [
        ("weights", POINTER(_abi.Matrix)),
        ("bias", pointer),
        ("bias_type", i32),
        ("input_scale", ctypes.c_float),
        ("input_format", i32),
    ]


_io = load("libnibble_io.so")
_abi.declare(_io.nib_model_open, c_char_p, POINTER(pointer))
_abi.declare(_io.nib_model_close, pointer, result=None)
_abi.declare(_io.nib_layer_find, pointer, c_char_p, POINTER(i64))
_abi.declare(_io.nib_layer_load, pointer, i64, i32, POINTER(POINTER(_Layer)))
_abi.declare(_io.nib_layer_free, POINTER(_Layer), result=None)


@dataclass(frozen=True, eq=False)
class Layer:
    """`input_scale` is the checkpoint's static scale for activations in `input_format`."""

    weights: Matrix
    bias: Tensor | None
    input_scale: Tensor | None
    input_format: str | None


def load_layer(
    model: str | os.PathLike[str], name: str, device: torch.device | str = "cpu", expert: int = 0
) -> Layer:
    """Copies one layer of a safetensors file or a model folder to `device`."""
    with contextlib.ExitStack() as cleanup:
        handle, index, loaded = pointer(), i64(), POINTER(_Layer)()
        check(_io.nib_model_open(os.fsencode(model), handle))
        cleanup.callback(_io.nib_model_close, handle)
        check(_io.nib_layer_find(handle, name.encode(), index))
        check(_io.nib_layer_load(handle, index, expert, ctypes.byref(loaded)))
        cleanup.callback(_io.nib_layer_free, loaded)

        layer = loaded.contents
        weights = _copy_matrix(layer.weights.contents).to(device)
        bias = None
        if layer.bias:
            dtype = FLOAT_TYPES[_abi.name_of("format", layer.bias_type)]
            bias = _copy(layer.bias, dtype, (1, weights.rows))[0].to(device)
        if not layer.input_format:
            return Layer(weights, bias, None, None)
        input_scale = torch.tensor([layer.input_scale], dtype=torch.float32, device=device)
        return Layer(weights, bias, input_scale, _abi.name_of("format", layer.input_format))


def _copy(address: int, dtype: torch.dtype, shape: tuple[int, ...], stride: int = 0) -> Tensor:
    rows, row_bytes = shape[0], shape[1] * dtype.itemsize
    stride = stride or row_bytes
    source = (ctypes.c_uint8 * ((rows - 1) * stride + row_bytes)).from_address(address)
    view = torch.frombuffer(source, dtype=torch.uint8).as_strided((rows, row_bytes), (stride, 1))
    copy = torch.empty(shape, dtype=dtype, device="cpu")
    copy.view(torch.uint8).copy_(view)
    return copy


def _copy_matrix(source: _abi.Matrix) -> Matrix:
    encoding = Encoding.from_struct(source.encoding)
    arrays = {
        name: _copy(
            getattr(source, name),
            array.dtypes[0],
            array.shape,
            getattr(source, STRIDE_FIELDS[name]),
        )
        for name, array in block_arrays(encoding, source.rows, source.cols, "row_major").items()
    }

    def vector(address: int | None, dtype: torch.dtype, length: int) -> Tensor | None:
        return _copy(address, dtype, (1, length))[0] if address else None

    return Matrix(
        encoding,
        arrays["data"],
        arrays.get("scales"),
        cols=source.cols,
        zero_points=arrays.get("zero_points"),
        column_order=vector(source.column_order, torch.int32, source.cols),
        row_scales=vector(source.row_scales, torch.float32, source.rows),
        tensor_scales=vector(source.tensor_scales, torch.float32, source.slices or 1),
        slice_rows=tuple(source.slice_rows[: source.slices]) if source.slice_rows else None,
    )
