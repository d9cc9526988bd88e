"""Quantisation, after an optional activation."""

import ctypes
import functools
import operator
import weakref
from typing import Any, cast

from . import abi
from .calls import keep, launch, refuse_when_compiling, register, signature, traced
from .encoding import Encoding
from .library import Error, check, lib
from .matrix import Matrix
from .moe import MoE
from .op import Op, Prepared
from .tensors import (
    BYTES,
    Device,
    Tensor,
    address,
    allocator,
    constant_when_compiling,
    current_stream,
    float_matrix,
    is_compiling,
    pointer_to,
    require_array,
    require_device,
    resolve,
    target_of,
    using,
)


class Quantizer:
    """Compiles when it is made. With a `consumer` it can also write that operation's or layer's
    own form. With `mmq` it writes only that image of ggml's.
    """

    def __init__(
        self,
        to: Encoding | str,
        device: Device | str,
        *,
        rounding: str = "ceil",
        activation: str | None = None,
        halves: str | None = None,
        precise: bool = False,
        rotation: int = 0,
        consumer: Op | MoE | None = None,
        mmq: str | None = None,
    ) -> None:
        self.encoding = Encoding.of(to)
        self.device = resolve(device)
        self.halves = halves
        self.consumer, self.mmq, self.rotation = consumer, mmq, rotation
        if consumer is not None and consumer.device != self.device:
            raise Error(f"consumer is on {consumer.device}; expected {self.device}")
        desc = abi.QuantizerDesc(
            target=abi.parse("target", target_of(self.device)),
            to=self.encoding.struct,
            rounding=abi.parse("rounding", rounding),
            activation=abi.parse("activation", activation),
            halves=abi.parse("halves", halves),
            precise=precise,
            rotation=rotation,
            mmq=abi.parse("mmq", mmq),
        )
        self.consumer_cols = 0
        if isinstance(consumer, MoE):
            desc.layer, self.consumer_cols = consumer.handle, consumer.gate_up.problem.k
        elif consumer:
            desc.consumer, self.consumer_cols = consumer.handle, consumer.weights.problem.k
        self.handle = ctypes.c_void_p()
        with using(self.device):
            check(lib.nib_quantizer_create(desc, self.handle))
        weakref.finalize(self, lib.nib_quantizer_destroy, self.handle)
        self._calls: dict[object, Any] = {}
        self._prepared_row_bytes = consumer.prepared_size(1) if consumer else 0
        self.key = register(self, self.encoding, halves, mmq, self._prepared_row_bytes)

    def cols_of(self, x: Tensor) -> int:
        """Of the result."""
        return x.shape[1] // 2 if self.halves else x.shape[1]

    def prepared_bound(self, m: int) -> int:
        """At least the consumer's `prepared_size(m)`, in arithmetic that can be traced."""
        return m * self._prepared_row_bytes

    def mmq_size(self, rows: int, cols: int) -> int:
        """Bytes in the image. `rows` may be symbolic."""
        size = ctypes.c_size_t()
        check(lib.nib_mmq_size(abi.parse("mmq", self.mmq), 1, cols, size))
        return rows * size.value

    def __call__(
        self,
        x: Tensor,
        *,
        tensor_scale: Tensor | None = None,
        scale_layout: str = "row_major",
        out: Matrix | None = None,
    ) -> Matrix:
        """Standard form. A format that needs an outer scale gets `tensor_scale`, or one per row."""
        if is_compiling():
            refuse_when_compiling(out=out)
            settings = self.encoding, self.halves, scale_layout
            return traced.quantize(self.key, x, tensor_scale, *settings)
        key = signature((x, tensor_scale), scale_layout) if out is None else None
        if call := self._calls.pop(key, None):
            source, make = call
            source.data, result = x.data_ptr(), make(tensor_scale)
        else:
            source = float_matrix(x, self.device)
            result = self.standard_out(len(x), self.cols_of(x), tensor_scale, scale_layout, out, x)
        stream = current_stream(self.device)
        launch(self.device, lib.nib_quantize, self.handle, source, result.struct, stream)
        if key:
            keep(self._calls, key, call or (source, result.maker()))
        return cast(Matrix, result)

    def standard_out(
        self,
        rows: int,
        cols: int,
        tensor_scale: Tensor | None,
        scale_layout: str,
        out: Matrix | None,
        like: Tensor,
    ) -> Matrix:
        """`out`, checked, or else a new matrix to write."""
        if out is None:
            return Matrix.empty(
                self.encoding,
                rows,
                cols,
                self.device,
                row_scales=self.encoding.needs_outer_scale and tensor_scale is None,
                tensor_scales=tensor_scale,
                scale_layout=scale_layout,
                like=like,
            )
        if not isinstance(out, Matrix):
            raise Error(f"out is a {type(out).__name__}; the standard form needs a Matrix")
        require_device("out", out.device, self.device)
        if tensor_scale is not None:
            raise Error("tensor_scale has no place beside out, whose own tensor_scales are used")
        return out

    def prepared(
        self,
        x: Tensor,
        *,
        top_k: int = 1,
        tensor_scale: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Prepared:
        """The form that the consumer reads with no further pass. `out` is bytes to write it in."""
        consumer, device = self.consumer, self.device
        if consumer is None:
            raise Error("consumer is None; the prepared form needs a quantiser made with one")
        if is_compiling():
            refuse_when_compiling(out=out)
            rows, m = x.shape[0], consumer.m_of(x.shape[0], top_k)
            data = traced.quantize_prepared(self.key, x, tensor_scale, top_k)
            return Prepared(consumer, data, rows, m)
        key = signature((x, tensor_scale, out), top_k)
        if call := self._calls.pop(key, None):
            source, m, allocate = call
            source.data = x.data_ptr()
            if tensor_scale is not None:
                source.tensor_scales = tensor_scale.data_ptr()
        else:
            source = float_matrix(x, device, tensor_scale)
            m = consumer.m_of(source.rows, top_k)
            allocate = allocator((consumer.prepared_size(m),), "uint8", device, like=x)
            if out is not None:
                address("out", out, device, BYTES, written=True)
        data = allocate() if out is None else out
        arguments = source, m, pointer_to(data), data.nbytes, current_stream(device)
        launch(device, lib.nib_quantize_prepared, self.handle, *arguments)
        if key:
            keep(self._calls, key, (source, m, allocate))
        return Prepared(consumer, data, source.rows, m)

    def mmq_image(self, x: Tensor, *, banks: int = 1, out: Tensor | None = None) -> Tensor:
        """ggml's image, as bytes. The `banks` have equal shares of the rows of `x`."""
        if self.mmq is None:
            raise Error("mmq is None; ggml's images need a quantiser made with one")
        if is_compiling():
            refuse_when_compiling(out=out)
            return traced.quantize_mmq(self.key, x, banks)
        device, source = self.device, float_matrix(x, self.device)
        if out is None:
            out = allocator((self.mmq_size(len(x), self.cols_of(x)),), "uint8", device, like=x)()
        image = address("out", out, device, BYTES, written=True), out.nbytes
        launch(
            device, lib.nib_quantize_mmq, self.handle, source, banks, *image, current_stream(device)
        )
        return out


@functools.cache
def _shared_quantizer(to: Encoding | str, device: Device, **settings: Any) -> Quantizer:
    return Quantizer(to, device, **settings)


@constant_when_compiling
def _shared_key(format: str, group: int, scale_type: str, device: Device, **settings: Any) -> str:
    return _shared_quantizer(Encoding(format, group, 1, scale_type), device, **settings).key


def quantize(
    x: Tensor,
    to: Encoding | str,
    *,
    rounding: str = "ceil",
    activation: str | None = None,
    halves: str | None = None,
    precise: bool = False,
    rotation: int = 0,
    tensor_scale: Tensor | None = None,
    scale_layout: str = "row_major",
) -> Matrix:
    """Quantises on the device of `x`. The first call with each set of options may compile."""
    settings = {
        "rounding": rounding,
        "activation": activation,
        "halves": halves,
        "precise": precise,
        "rotation": operator.index(rotation),
    }
    if is_compiling():
        to = Encoding.of(to)
        group = operator.index(to.group)  # a constant, even if integers are dynamic
        key = _shared_key(to.format, group, to.scale_type, x.device, **settings)
        return traced.quantize(key, x, tensor_scale, to, halves, scale_layout)
    require_array("x", x)
    quantizer = _shared_quantizer(to, x.device, **settings)
    return quantizer(x, tensor_scale=tensor_scale, scale_layout=scale_layout)
