"""The combination of a hyper-connection."""

import ctypes
import math
import weakref

from . import abi
from .calls import launch, refuse_when_compiling, register, traced
from .library import Error, check, lib
from .tensors import (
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
        target = abi.parse("target", target_of(self.device))
        desc = abi.SinkhornDesc(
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
            refuse_when_compiling(out=out)
            return traced.sinkhorn(self.key, logits, scale, bias)
        device, count = self.device, self.streams**2
        require_array("logits", logits)
        if logits.shape[-1:] != (count,):
            raise Error(f"logits has shape {tuple(logits.shape)}; expected (..., {count})")
        rows = logits.reshape(math.prod(logits.shape[:-1]), count)
        shape = *logits.shape[:-1], self.streams, self.streams
        if out is None:
            out = empty(shape, "float32", device, like=logits)
        args = abi.SinkhornArgs(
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
