"""Quantisation, after an optional activation."""

import ctypes
import functools
import operator
from typing import Any

from . import abi
from .addresses import Held, address, float_matrix
from .calls import launch, refuse_when_compiling, register, traced
from .encoding import Encoding
from .handles import Handle, Owner
from .library import Error, check, lib
from .matrix import Matrix, form_of
from .moe import MoE
from .op import Op, Prepared
from .tensors import (
    BYTES,
    F32,
    Device,
    Tensor,
    constant_when_compiling,
    current_stream,
    empty,
    is_compiling,
    is_differentiated,
    pointer_to,
    require_array,
    require_device,
    resolve,
    target_of,
    using,
)


class Quantizer(Owner):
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
        activation_alpha: float = 0,
        activation_limit: float = 0,
        halves: str | None = None,
        precise: bool = False,
        rotation: int = 0,
        consumer: Op | MoE | None = None,
        mmq: str | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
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
            activation_alpha=activation_alpha,
            activation_limit=activation_limit,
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
        self.handle = Handle(lib.nib_quantizer_destroy)
        with using(self.device):
            check(lib.nib_quantizer_create(desc, self.handle))
        self._form = functools.lru_cache(64)(functools.partial(form_of, self.encoding))
        self._has_outer_scale = self.encoding.needs_outer_scale
        self._prepared_row_bytes = consumer.prepared_size(1) if consumer else 0
        self.key = register(self, self.encoding, halves, mmq, self._prepared_row_bytes)
        self._made_from(**arguments | {"device": self.device})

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
        device, source = self.device, float_matrix(x, self.device)
        cols = source.cols // 2 if self.halves else source.cols
        result, to = self._standard_out(source.rows, cols, tensor_scale, scale_layout, out, x)
        launch(device, lib.nib_quantize, self.handle, source, to, current_stream(device))
        vars(result)["requires_grad"] = is_differentiated(x, tensor_scale)
        return result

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
        return self._standard_out(rows, cols, tensor_scale, scale_layout, out, like)[0]

    def _standard_out(
        self,
        rows: int,
        cols: int,
        tensor_scale: Tensor | None,
        scale_layout: str,
        out: Matrix | None,
        like: Tensor,
    ) -> tuple[Matrix, abi.Matrix]:
        if out is None:
            row_scales = self._has_outer_scale and tensor_scale is None
            out, struct = self._form(cols, scale_layout).empty(rows, self.device, row_scales, like)
            if tensor_scale is not None:
                vars(out)["tensor_scales"], struct.held = tensor_scale, []
                scale = address(struct.held, "tensor_scale", tensor_scale, self.device, F32, (1,))
                struct.tensor_scales = scale
            return out, struct
        if not isinstance(out, Matrix):
            raise Error(f"out is a {type(out).__name__}; the standard form needs a Matrix")
        require_device("out", out.device, self.device)
        if tensor_scale is not None:
            raise Error("tensor_scale has no place beside out, whose own tensor_scales are used")
        return out, out._checked(written=True)

    def _bytes_out(
        self, held: Held, name: str, size: int, out: Any, like: Tensor
    ) -> tuple[Tensor, int, int]:
        """`out`, checked, or else new bytes to write, with their address and their number."""
        if out is None:
            out = empty((size,), "uint8", self.device, like)
            return out, pointer_to(out), size
        pointer = address(held, name, out, self.device, BYTES, written=True)
        return out, pointer, out.nbytes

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
            return Prepared(consumer, data, rows, m, traced.is_differentiated(x, tensor_scale))
        held: Held = []
        source = float_matrix(x, device, tensor_scale)
        m = consumer.m_of(rows := source.rows, top_k)
        data, pointer, size = self._bytes_out(held, "out", consumer._prepared_sizes[m], out, x)
        stream = current_stream(device)
        launch(device, lib.nib_quantize_prepared, self.handle, source, m, pointer, size, stream)
        return Prepared(consumer, data, rows, m, is_differentiated(x, tensor_scale))

    def mmq_image(self, x: Tensor, *, banks: int = 1, out: Tensor | None = None) -> Tensor:
        """ggml's image, as bytes. The `banks` have equal shares of the rows of `x`."""
        if self.mmq is None:
            raise Error("mmq is None; ggml's images need a quantiser made with one")
        if is_compiling():
            refuse_when_compiling(out=out)
            return traced.quantize_mmq(self.key, x, banks)
        held: Held = []
        device, source = self.device, float_matrix(x, self.device)
        size = self.mmq_size(source.rows, self.cols_of(x))
        out, pointer, size = self._bytes_out(held, "out", size, out, x)
        stream = current_stream(device)
        launch(device, lib.nib_quantize_mmq, self.handle, source, banks, pointer, size, stream)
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
    activation_alpha: float = 0,
    activation_limit: float = 0,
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
        "activation_alpha": activation_alpha,
        "activation_limit": activation_limit,
        "halves": halves,
        "precise": precise,
        "rotation": operator.index(rotation),
    }
    if is_compiling():
        to = Encoding.of(to)
        group = operator.index(to.group)  # a constant, even if integers are dynamic
        for name in ("activation_alpha", "activation_limit"):
            settings[name] = traced.constant(settings[name])
        key = _shared_key(to.format, group, to.scale_type, x.device, **settings)
        return traced.quantize(key, x, tensor_scale, to, halves, scale_layout)
    require_array("x", x)
    quantizer = _shared_quantizer(to, x.device, **settings)
    return quantizer(x, tensor_scale=tensor_scale, scale_layout=scale_layout)
