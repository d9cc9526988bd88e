"""Quantisation, after an optional activation."""

import ctypes
import functools
import weakref

import torch
from torch import Tensor

from . import _abi
from ._library import Error, check, lib
from ._tensors import (
    BYTES,
    address,
    current_stream,
    float_matrix,
    matrix_shape,
    resolve,
    target_of,
    using,
)
from .encoding import Encoding
from .matrix import Matrix
from .op import Op, Prepared


class Quantizer:
    """Compiles when it is made. With a `consumer` it can also write that operation's own form."""

    def __init__(
        self,
        to: Encoding | str,
        device: torch.device | str,
        *,
        rounding: str = "ceil",
        activation: str | None = None,
        halves: str | None = None,
        precise: bool = False,
        consumer: Op | None = None,
    ) -> None:
        self.encoding = Encoding.of(to)
        self.device = resolve(device)
        self.halves = halves
        self.consumer = consumer
        if consumer is not None and consumer.device != self.device:
            raise Error(f"consumer is on {consumer.device}; expected {self.device}")
        desc = _abi.QuantizerDesc(
            target=_abi.parse("target", target_of(self.device)),
            to=self.encoding.struct,
            rounding=_abi.parse("rounding", rounding),
            activation=_abi.parse("activation", activation),
            halves=_abi.parse("halves", halves),
            precise=precise,
            consumer=consumer.handle if consumer else None,
        )
        self.handle = ctypes.c_void_p()
        with using(self.device):
            check(lib.nib_quantizer_create(desc, self.handle))
        weakref.finalize(self, lib.nib_quantizer_destroy, self.handle)
        has_block_scales = self.encoding.bytes(1, 128)[1] > 0
        self._needs_outer_scale = self.encoding.format == "nvfp4" or (
            self.encoding.bits <= 8 and not has_block_scales
        )

    def __call__(
        self,
        x: Tensor,
        *,
        tensor_scale: Tensor | None = None,
        scale_layout: str = "row_major",
        out: Matrix | None = None,
    ) -> Matrix:
        """Standard form. A format that needs an outer scale gets `tensor_scale`, or one per row."""
        source = float_matrix(x, self.device)
        if out is None:
            out = Matrix.empty(
                self.encoding,
                source.rows,
                source.cols // 2 if self.halves else source.cols,
                self.device,
                row_scales=self._needs_outer_scale and tensor_scale is None,
                tensor_scales=tensor_scale,
                scale_layout=scale_layout,
            )
        elif out.device != self.device:
            raise Error(f"out is on {out.device}; expected {self.device}")
        elif tensor_scale is not None:
            raise Error("tensor_scale has no place beside out, whose own tensor_scales are used")
        with using(self.device):
            check(lib.nib_quantize(self.handle, source, out.struct, current_stream(self.device)))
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
        if self.consumer is None:
            raise Error("consumer is None; the prepared form needs a quantiser made with one")
        source = float_matrix(x, self.device, tensor_scale)
        m = self.consumer.m_of(source.rows, top_k)
        if out is None:
            out = torch.empty(self.consumer.prepared_size(m), dtype=torch.uint8, device=self.device)
        pointer = address("out", out, self.device, BYTES)
        with using(self.device):
            stream = current_stream(self.device)
            check(lib.nib_quantize_prepared(self.handle, source, m, pointer, out.numel(), stream))
        return Prepared(self.consumer, out, source.rows, m)


_shared_quantizer = functools.cache(Quantizer)


def quantize(
    x: Tensor,
    to: Encoding | str,
    *,
    rounding: str = "ceil",
    activation: str | None = None,
    halves: str | None = None,
    precise: bool = False,
    tensor_scale: Tensor | None = None,
    scale_layout: str = "row_major",
) -> Matrix:
    """Quantises on the device of `x`. The first call with each set of options may compile."""
    matrix_shape("x", x)
    quantizer = _shared_quantizer(
        to, x.device, rounding=rounding, activation=activation, halves=halves, precise=precise
    )
    return quantizer(x, tensor_scale=tensor_scale, scale_layout=scale_layout)
