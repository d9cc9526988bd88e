"""The combination of a hyper-connection."""

import ctypes
import math
import weakref

from . import _abi
from ._calls import launch, refuse_when_compiling, register
from ._library import Error, check, lib
from ._tensors import (
    F32,
    Device,
    Tensor,
    address,
    current_stream,
    empty,
    is_compiling,
    require_array,
    resolve,
    row_stride,
    target_of,
    using,
)


class Sinkhorn:
    """From logits to the nearly doubly stochastic matrices that "post_combined" mixing takes."""

    def __init__(
        self,
        streams: int,
        device: Device | str,
        *,
        iterations: int = 20,
        epsilon: float = 1e-6,
        pdl: bool = False,
    ) -> None:
        self.streams, self.device = streams, resolve(device)
        target = _abi.parse("target", target_of(self.device))
        desc = _abi.SinkhornDesc(
            target=target, streams=streams, iterations=iterations, epsilon=epsilon, pdl=pdl
        )
        self.handle = ctypes.c_void_p()
        with using(self.device):
            check(lib.nib_sinkhorn_create(desc, self.handle))
        weakref.finalize(self, lib.nib_sinkhorn_destroy, self.handle)
        self.key = register(self, streams)

    def __call__(
        self,
        logits: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """C[..., source, destination], from scale * logits + bias. Every array is FP32.

        `logits` is [..., streams * streams], and may be some of a wider array's columns. `scale`
        is [1], and `bias` [streams * streams].
        """
        if is_compiling():
            from . import _norm_ops

            refuse_when_compiling(out=out)
            return _norm_ops.sinkhorn(self.key, logits, scale, bias)
        device, count = self.device, self.streams**2
        require_array("logits", logits)
        if logits.shape[-1:] != (count,):
            raise Error(f"logits has shape {tuple(logits.shape)}; expected (..., {count})")
        rows = logits.reshape(math.prod(logits.shape[:-1]), count)
        shape = *logits.shape[:-1], self.streams, self.streams
        if out is None:
            out = empty(shape, "float32", device, like=logits)
        args = _abi.SinkhornArgs(
            tokens=len(rows),
            logits=address("logits", rows, device, F32, strided_rows=True),
            logits_stride=row_stride(rows),
            scale=None if scale is None else address("scale", scale, device, F32, (1,)),
            bias=None if bias is None else address("bias", bias, device, F32, (count,)),
            combination=address("out", out, device, F32, shape, written=True),
            stream=current_stream(device),
        )
        launch(device, lib.nib_sinkhorn_run, self.handle, args)
        return out
