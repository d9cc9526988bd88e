"""The combination of a hyper-connection."""

import math

from . import abi
from .addresses import Held, address, strided_rows
from .calls import launch, refuse_when_compiling, register, traced
from .handles import Handle, Owner
from .library import Error, check, lib
from .tensors import (
    F32,
    Device,
    Tensor,
    current_stream,
    empty,
    is_differentiated,
    is_traced,
    mark_written,
    require_array,
    resolve,
    target_of,
    using,
)


class Sinkhorn(Owner):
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
        self.handle = Handle(lib.nib_sinkhorn_destroy)
        with using(self.device):
            check(lib.nib_sinkhorn_create(desc, self.handle))
        self.key = register(self, streams)
        settings = {"iterations": iterations, "epsilon": epsilon, "pdl": pdl}
        self._made_from(streams=streams, device=self.device, **settings)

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
        if is_traced(logits, out):
            refuse_when_compiling(out=out)
            out = traced.sinkhorn(self.key, logits, scale, bias)
        else:
            out = self._run(logits, scale, bias, out)
            if not is_differentiated(logits, scale, bias):
                return out
        return traced.without_gradient("nibble.Sinkhorn", out, logits, scale, bias)

    def _run(
        self, logits: Tensor, scale: Tensor | None, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        device, count = self.device, self.streams**2
        require_array("logits", logits)
        if logits.shape[-1:] != (count,):
            raise Error(f"logits has shape {tuple(logits.shape)}; expected (..., {count})")
        shape = *logits.shape[:-1], self.streams, self.streams
        tokens = math.prod(shape[:-2])
        if out is None:
            out = empty(shape, "float32", device, like=logits)
        held: Held = []
        rows = logits.reshape(tokens, count)
        args = abi.SinkhornArgs(tokens=tokens, stream=current_stream(device))
        place = strided_rows(held, "logits", rows, device, F32, (tokens, count))
        args.logits, args.logits_stride = place
        if scale is not None:
            args.scale = address(held, "scale", scale, device, F32, (1,))
        if bias is not None:
            args.bias = address(held, "bias", bias, device, F32, (count,))
        args.combination = address(held, "out", out, device, F32, shape, written=True)
        mark_written(out)
        launch(device, lib.nib_sinkhorn_run, self.handle, args)
        return out
