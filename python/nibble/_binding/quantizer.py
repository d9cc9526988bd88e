"""Quantisation, after an optional activation."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

from . import abi
from .addresses import Held, address, float_matrix
from .calls import launch, refuse_when_compiling, register, traced
from .encoding import Encoding
from .handles import Handle, Owner
from .library import Error, check, lib
from .matrix import Matrix, form_of
from .moe import MoE
from .op import Op
from .repeats import Extent, Place, Repeats
from .runs import Prepared
from .tensors import (
    BYTES,
    F32,
    Device,
    Tensor,
    allocator,
    constant_when_compiling,
    current_stream,
    is_compiling,
    is_differentiated,
    is_traced,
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
        scale_search: bool = False,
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
            scale_search=scale_search,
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
        self._repeats = Repeats()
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
        if is_traced(x, out):
            refuse_when_compiling(out=out)
            settings = self.encoding, self.halves, scale_layout
            return traced.quantize(self.key, x, tensor_scale, *settings)
        device, arrays = self.device, (x, tensor_scale)
        if out is None and (taken := self._repeats.take(scale_layout, arrays)):
            repeat = taken[0]
            source, make = repeat.call
            source.rows, (result, to) = repeat.rows, make(repeat.rows, tensor_scale)
            launch(device, lib.nib_quantize, self.handle, source, to, current_stream(device))
            self._repeats.append(repeat)
            return result  # type: ignore[no-any-return]
        held: Held = []
        source = float_matrix(x, device)
        cols = source.cols // 2 if self.halves else source.cols
        make, place = self._check_standard(held, cols, tensor_scale, scale_layout, out, x)
        result, to = make(source.rows, tensor_scale)
        launch(device, lib.nib_quantize, self.handle, source, to, current_stream(device))
        vars(result)["requires_grad"] = is_differentiated(x, tensor_scale)
        if out is None:
            places, source.held = [Place(source, "data", Extent.ROWS), place], None
            self._repeats.keep(scale_layout, arrays, places, (source.rows,), (source, make))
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
        make, _ = self._check_standard([], cols, tensor_scale, scale_layout, out, like)
        return make(rows, tensor_scale)[0]

    def _check_standard(
        self,
        held: Held,
        cols: int,
        tensor_scale: Tensor | None,
        scale_layout: str,
        out: Matrix | None,
        like: Tensor,
    ) -> tuple[Callable[[int, Any], tuple[Matrix, abi.Matrix]], Place]:
        """A function from the rows and the tensor scale to a matrix to write, with its struct, and
        the place from which it takes the scale's address.
        """
        scale = abi.Matrix()
        place = Place(scale, "tensor_scales")
        if out is not None:
            if not isinstance(out, Matrix):
                raise Error(f"out is a {type(out).__name__}; the standard form needs a Matrix")
            require_device("out", out.device, self.device)
            if tensor_scale is not None:
                raise Error("tensor_scale has no place beside out, whose own is used")
            given = out, out._checked(written=True)
            return lambda *_: given, place
        if tensor_scale is not None:
            scale.tensor_scales = address(
                held, "tensor_scale", tensor_scale, self.device, F32, (1,)
            )
        row_scales = self.encoding.needs_outer_scale and tensor_scale is None
        new = form_of(self.encoding, cols, scale_layout).maker(self.device, row_scales, like)

        def make(rows: int, tensor_scale: Any) -> tuple[Matrix, abi.Matrix]:
            matrix, struct = both = new(rows)
            if tensor_scale is not None:
                vars(matrix)["tensor_scales"] = tensor_scale
                struct.tensor_scales = scale.tensor_scales
            return both

        return make, place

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
        if is_traced(x, out):
            refuse_when_compiling(out=out)
            rows, m = x.shape[0], consumer.m_of(x.shape[0], top_k)
            data = traced.quantize_prepared(self.key, x, tensor_scale, top_k)
            return Prepared(consumer, data, rows, m, traced.is_differentiated(x, tensor_scale))
        arrays = x, tensor_scale, out
        if taken := self._repeats.take(Prepared, arrays):
            repeat = taken[0]
            source, image, allocate = repeat.call
            prepared = self._prepare(consumer, source, image, allocate, repeat.rows, top_k, out)
            self._repeats.append(repeat)
            return prepared
        held: Held = []
        source, image = float_matrix(x, device, tensor_scale), abi.View()
        if out is not None:
            image.data = address(held, "out", out, device, BYTES, written=True)
        call = source, image, allocator("uint8", device, x)
        prepared = self._prepare(consumer, *call, source.rows, top_k, out)
        prepared.requires_grad, source.held = is_differentiated(x, tensor_scale), None
        places = [Place(source, "data", Extent.ROWS), Place(source, "tensor_scales")]
        places.append(Place(image, "data", Extent.FREE))
        self._repeats.keep(Prepared, arrays, places, (source.rows,), call)
        return prepared

    def _prepare(
        self,
        consumer: Op | MoE,
        source: abi.Matrix,
        image: abi.View,
        allocate: Callable[[int], Tensor],
        rows: int,
        top_k: int,
        out: Tensor | None,
    ) -> Prepared:
        source.rows, m, device = rows, consumer.m_of(rows, top_k), self.device
        if out is None:
            out = allocate(size := consumer._prepared_sizes[m])
            arguments = source, m, pointer_to(out), size, current_stream(device)
        else:
            arguments = source, m, image.data, out.nbytes, current_stream(device)
        launch(device, lib.nib_quantize_prepared, self.handle, *arguments)
        return Prepared(consumer, out, rows, m)

    def mmq_image(self, x: Tensor, *, banks: int = 1, out: Tensor | None = None) -> Tensor:
        """ggml's image, as bytes. The `banks` have equal shares of the rows of `x`."""
        if self.mmq is None:
            raise Error("mmq is None; ggml's images need a quantiser made with one")
        if is_traced(x, out):
            refuse_when_compiling(out=out)
            return traced.quantize_mmq(self.key, x, banks)
        held: Held = []
        device, source = self.device, float_matrix(x, self.device)
        if out is None:
            out = allocator("uint8", device, x)(self.mmq_size(source.rows, self.cols_of(x)))
        pointer, size = address(held, "out", out, device, BYTES, written=True), out.nbytes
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
    scale_search: bool = False,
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
        "scale_search": scale_search,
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
