"""Layers of published checkpoints: nibble_io.h."""

import ctypes
import os
import weakref
from ctypes import POINTER, c_char_p
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_void_p as pointer
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from . import _abi
from ._library import Error, Status, check, load
from ._tensors import FLOAT_TYPES, target_of
from .encoding import Encoding
from .matrix import STRIDE_FIELDS, Matrix, block_arrays
from .planning import Problem
from .weights import Weights


class _LayerInfo(_abi.Descriptor):
    _fields_ = [
        *_abi.fields(c_char_p, "name convention unsupported"),
        ("encoding", _abi.Encoding),
        ("experts", i32),
        *_abi.fields(i64, "n k bytes"),
        ("has_bias", ctypes.c_bool),
        ("halves", i32),
    ]


class _ExpertsInfo(_abi.Descriptor):
    _fields_ = _abi.fields(i64, "gate_up down router")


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
_abi.declare(_io.nib_layer_count, pointer, result=i64)
_abi.declare(_io.nib_layer_get, pointer, i64, POINTER(_LayerInfo))
_abi.declare(_io.nib_layer_find, pointer, c_char_p, POINTER(i64))
_abi.declare(_io.nib_experts_find, pointer, c_char_p, POINTER(_ExpertsInfo))
_abi.declare(_io.nib_layer_load, pointer, i64, i32, POINTER(POINTER(_Layer)))
_abi.declare(_io.nib_layer_free, POINTER(_Layer), result=None)


@dataclass(frozen=True)
class LayerInfo:
    """`unsupported` says why a layer cannot be loaded. Its encoding may then be unknown."""

    name: str
    convention: str
    encoding: Encoding | None
    experts: int
    n: int
    k: int
    bytes: int
    has_bias: bool
    halves: str | None
    unsupported: str | None


@dataclass(frozen=True, eq=False)
class Layer:
    """`input_scale` is the checkpoint's static scale for activations in `input_format`."""

    weights: Matrix
    bias: Tensor | None
    input_scale: Tensor | None
    input_format: str | None


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """`bias` is [experts, N]. `input_scale` is the largest of the experts', so it clips none."""

    weights: Weights
    bias: Tensor | None
    input_scale: Tensor | None
    input_format: str | None


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of experts. `gate_up` is packed for a gated activation."""

    gate_up: PackedLayer
    down: PackedLayer
    router: Layer | None


class Model:
    """A safetensors file or a model folder. What is loaded from it outlives it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._opened = pointer()
        check(_io.nib_model_open(os.fsencode(path), self._opened))
        self._closer = weakref.finalize(self, _io.nib_model_close, self._opened)

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def layers(self) -> list[LayerInfo]:
        return [self._info(index) for index in range(_io.nib_layer_count(self._handle))]

    def info(self, name: str) -> LayerInfo:
        return self._info(self._find(name))

    def load(self, name: str, device: torch.device | str = "cpu", expert: int = 0) -> Layer:
        """Copies a dense layer, or one expert, to `device` in standard form."""
        index, loaded = self._find(name), POINTER(_Layer)()
        if i32(expert).value != expert:
            raise Error(f"expert is {expert}, which is out of range")
        check(_io.nib_layer_load(self._handle, index, expert, ctypes.byref(loaded)))
        try:
            return _copy_layer(loaded.contents, device)
        finally:
            _io.nib_layer_free(loaded)

    def pack(
        self, name: str, device: torch.device | str = "cpu", acts: Encoding | str = "bf16"
    ) -> PackedLayer:
        """Packs a layer for `device`, holding one expert at a time beside the result."""
        info = self.info(name)
        if info.unsupported or not info.encoding:
            raise Error(f"{self.path}: layer {info.name}: {info.unsupported}", Status.UNSUPPORTED)
        problem = Problem(
            target_of(device), info.encoding, acts, info.n, info.k, info.experts, info.halves
        )
        weights = Weights(problem, device)
        biases, input_scales, input_format = [], [], None
        for expert in range(info.experts):
            layer = self.load(name, device, expert)
            weights.repack(layer.weights, expert)
            if layer.bias is not None:
                biases.append(layer.bias)
            if layer.input_scale is not None:
                input_scales.append(layer.input_scale)
                input_format = layer.input_format
            del layer
        bias = torch.stack(biases) if biases else None
        input_scale = torch.stack(input_scales).amax(0) if input_scales else None
        return PackedLayer(weights, bias, input_scale, input_format)

    def pack_experts(
        self, block: str, device: torch.device | str = "cpu", acts: Encoding | str = "bf16"
    ) -> Experts:
        """Packs the experts of a block such as "model.layers.0.mlp", and loads its router."""
        found = _ExpertsInfo()
        check(_io.nib_experts_find(self._handle, block.encode(), found))
        return Experts(
            self.pack(self._info(found.gate_up).name, device, acts),
            self.pack(self._info(found.down).name, device, acts),
            self.load(self._info(found.router).name, device) if found.router >= 0 else None,
        )

    @property
    def _handle(self) -> pointer:
        if not self._closer.alive:
            raise Error(f"{self.path} is closed")
        return self._opened

    def _find(self, name: str) -> int:
        index = i64()
        check(_io.nib_layer_find(self._handle, name.encode(), index))
        return index.value

    def _info(self, index: int) -> LayerInfo:
        info = _LayerInfo()
        check(_io.nib_layer_get(self._handle, index, info))
        return LayerInfo(
            info.name.decode(),
            info.convention.decode(),
            Encoding.from_struct(info.encoding) if info.encoding.format else None,
            info.experts,
            info.n,
            info.k,
            info.bytes,
            info.has_bias,
            (None, "split", "interleaved")[info.halves],
            info.unsupported.decode(errors="replace") if info.unsupported else None,
        )


def load_layer(
    model: str | os.PathLike[str], name: str, device: torch.device | str = "cpu", expert: int = 0
) -> Layer:
    """Copies one layer of a safetensors file or a model folder to `device`."""
    with Model(model) as opened:
        return opened.load(name, device, expert)


def _copy_layer(layer: _Layer, device: torch.device | str) -> Layer:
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
