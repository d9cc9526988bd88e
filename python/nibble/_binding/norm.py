"""Mixing, RMS normalisation and quantisation in one pass."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import abi
from .calls import keep, launch, refuse_when_compiling, register, signature, traced
from .library import Error, check, lib
from .matrix import Matrix
from .op import Prepared
from .quantizer import Quantizer
from .tensors import (
    BYTES,
    F32,
    FLOAT_TYPES,
    FLOATS,
    Device,
    DType,
    Tensor,
    address,
    allocator,
    current_stream,
    element_count,
    empty,
    float_format,
    is_compiling,
    is_numpy,
    pointer_to,
    require_array,
    require_device,
    resolve,
    strided_view,
    target_of,
    using,
    with_forward_strides,
)

Affine = tuple[float, float]  # scale * value + bias


class Normed(NamedTuple):
    """The outputs that were asked for. An `mmq` image is bytes."""

    mixed: Tensor | None = None
    f32: Tensor | None = None
    bf16: Tensor | None = None
    f16: Tensor | None = None
    image: Matrix | Prepared | Tensor | None = None


class NormPlan(NamedTuple):
    fused: bool  # else the quantiser runs afterwards, and writes the same bytes
    reason: str  # why it is not
    workspace_bytes: int


class _Inputs(NamedTuple):
    """By their names in nib_norm_args. The first _VIEWS may have any strides."""

    residual: Any
    x: Any = None
    gates: Any = None
    combination: Any = None
    gate_scales: Any = None
    gate_biases: Any = None
    tensor_scale: Any = None
    weight: Any = None


_VIEWS = 4
_TENSOR_SCALE = _Inputs._fields.index("tensor_scale")


class _Request(NamedTuple):
    outputs: Sequence[str] | None = None
    scale_layout: str = "row_major"
    top_k: int = 1
    out: Normed | None = None
    workspace: Tensor | None = None


@dataclass(slots=True)
class _Call:
    """Checked arguments. An index is into _Inputs, or for a float output into Normed."""

    args: abi.NormArgs
    inputs: list[tuple[int, ctypes.Structure, str]]  # with the struct and field for the address
    outputs: list[tuple[int, abi.View, Callable[[], Tensor]]]
    make_image: Callable[[Any], Any] | None = None  # takes the tensor scale
    aligned_workspace_bytes: int | None = None


def _affine(pair: Affine | None) -> Any:
    return pair and ctypes.pointer(abi.Affine(*pair))


def _count_of(name: str, array: Tensor, device: Device, dtypes: Sequence[str]) -> int:
    """Of an array that repeats. An empty one's address would pass for no array."""
    address(name, array, device, dtypes)
    if not array.nbytes:
        raise Error(f"{name} is empty")
    return element_count(array)


class Norm:
    """Mixes a residual into V, and normalises each `group` consecutive values of V.

    The residual is [tokens, width], or with `streams` [tokens, streams, width], and may have bank
    and sample axes in front. Making a norm compiles it. A CUDA graph can capture a call.
    """

    def __init__(
        self,
        width: int,
        device: Device | str,
        dtype: DType,
        *,
        mixing: str | None = None,
        streams: int | None = None,
        x_dtype: DType | None = None,
        gate: str | None = None,
        gate_in: Affine | None = None,
        gate_out: Affine | None = None,
        group: int = 0,
        epsilon: float = 1e-6,
        weight: Tensor | None = None,
        scale: float | Affine | None = None,
        quantizer: Quantizer | None = None,
        image_cols: int = 0,
        pdl: bool = False,
    ) -> None:
        self.device = resolve(device)
        self.width, self.mixing, self.weight, self.quantizer = width, mixing, weight, quantizer
        own = float_format("dtype", dtype)
        other = own if x_dtype is None else float_format("x_dtype", x_dtype)
        if streams is not None and streams < 1:
            raise Error(f"streams is {streams}; it must be at least 1, or None for no such axis")
        desc = abi.NormDesc(
            target=abi.parse("target", target_of(self.device)),
            mixing=abi.parse("mixing", mixing),
            streams=streams or 1,
            width=width,
            type=abi.parse("format", own),
            x_type=abi.parse("format", other),
            gate=abi.parse("gate", gate),
            gate_in=_affine(gate_in),
            gate_out=_affine(gate_out),
            group=group,
            epsilon=epsilon,
            scale=_affine((scale, 0) if isinstance(scale, int | float) else scale),
            image_cols=image_cols,
            pdl=pdl,
        )
        if weight is not None:
            desc.weight_count = _count_of("weight", weight, self.device, FLOATS)
            desc.weight_type = abi.parse("format", float_format("weight", weight.dtype))
        if quantizer:
            require_device("quantizer", quantizer.device, self.device)
            desc.quantizer = quantizer.handle
        self.handle = ctypes.c_void_p()
        with using(self.device):
            check(lib.nib_norm_create(desc, self.handle))
        weakref.finalize(self, lib.nib_norm_destroy, self.handle)

        self.image_cols = image_cols or (quantizer and quantizer.consumer_cols) or group or width
        self.types = FLOAT_TYPES | {"mixed": FLOAT_TYPES[own], "x": FLOAT_TYPES[other]}
        self._stream_axis = (streams,) if streams else ()
        self._mixed_shape = (width,) if str(mixing).startswith("pre") else self._token_shape()
        self._usual_outputs = ("mixed",) * (mixing is not None) + ("image" if quantizer else own,)
        self._calls: dict[object, _Call] = {}
        traits = own, streams, self._mixed_shape, self.image_cols, quantizer and quantizer.key
        self.key = register(self, *traits)

    def __call__(
        self,
        residual: Tensor,
        x: Tensor | None = None,
        *,
        gates: Tensor | None = None,
        combination: Tensor | None = None,
        gate_scales: Tensor | None = None,
        gate_biases: Tensor | None = None,
        tensor_scale: Tensor | None = None,
        outputs: Sequence[str] | None = None,
        scale_layout: str = "row_major",
        top_k: int = 1,
        out: Normed | None = None,
        workspace: Tensor | None = None,
    ) -> Normed:
        """Writes the fields of Normed that `outputs` names, and those that `out` has arrays for.

        With neither, that is `mixed` if there is a mixing, and the image, or with no quantiser the
        normalised values in the residual's type. The other options are a quantiser's.
        """
        inputs = (
            residual,
            x,
            gates,
            combination,
            gate_scales,
            gate_biases,
            tensor_scale,
            self.weight,
        )
        if is_compiling():
            refuse_when_compiling(out=out, workspace=workspace)
            names = self._usual_outputs if outputs is None else outputs
            normed: Normed = traced.norm(self, _Inputs(*inputs), names, scale_layout, top_k)
            return normed
        return self._run(inputs, (outputs, scale_layout, top_k, out, workspace))

    def plan(self, residual: Tensor, x: Tensor | None = None, **arguments: Any) -> NormPlan:
        """Of a call with these arguments."""
        request = _Request(**{k: arguments.pop(k) for k in _Request._fields if k in arguments})
        inputs = self._readable(_Inputs(residual, x, **arguments, weight=self.weight))
        call = self._check(inputs, request)
        _alive = self._point(call, inputs, pointer_to)
        plan = self._plan_of(call)
        return NormPlan(plan.fused, plan.reason.decode(), plan.workspace_bytes)

    def mixed_shape(self, residual: Tensor) -> tuple[int, ...]:
        """Of V, and of the normalised values."""
        return *residual.shape[: residual.ndim - len(self._token_shape())], *self._mixed_shape

    def image_rows(self, residual: Tensor) -> int:
        return math.prod(self.mixed_shape(residual)) // self.image_cols

    def _token_shape(self) -> tuple[int, ...]:
        return *self._stream_axis, self.width

    def _run(self, inputs: tuple[Any, ...], request: tuple[Any, ...]) -> Normed:
        """Takes the fields of _Inputs and _Request, which are slow to make. As with a Runnable, a
        call like an earlier one skips the checks.
        """
        outputs, scale_layout, top_k, out, workspace = request
        key = None
        if out is None and workspace is None:
            key = signature(
                inputs, None if outputs is None else tuple(outputs), scale_layout, top_k
            )
        call = self._calls.pop(key, None)
        if call is None:
            given, inputs = inputs, self._readable(_Inputs(*inputs))
            key = key if all(a is b for a, b in zip(given, inputs, strict=True)) else None
            call = self._check(inputs, _Request(*request))
        args = call.args
        results, aligned = self._point(call, inputs, Tensor.data_ptr if key else pointer_to)
        size = call.aligned_workspace_bytes if aligned else None
        if size is None:
            size = self._plan_of(call).workspace_bytes
            call.aligned_workspace_bytes = size if aligned else None
        if workspace is None and size:
            workspace = empty((size,), "uint8", self.device, inputs[0])
        args.workspace = None if workspace is None else pointer_to(workspace)
        args.workspace_bytes = 0 if workspace is None else workspace.nbytes
        args.stream = current_stream(self.device)
        launch(self.device, lib.nib_norm_run, self.handle, args)
        if key:
            keep(self._calls, key, call)
        return results

    @staticmethod
    def _readable(inputs: _Inputs) -> _Inputs:
        """The library has no stride that repeats or reverses an axis."""
        return _Inputs(*map(with_forward_strides, inputs[:_VIEWS]), *inputs[_VIEWS:])

    def _plan_of(self, call: _Call) -> abi.NormPlan:
        plan = abi.NormPlan()
        check(lib.nib_norm_plan_for(self.handle, call.args, plan))
        return plan

    @staticmethod
    def _point(
        call: _Call, inputs: tuple[Any, ...], address_of: Callable[[Any], int]
    ) -> tuple[Normed, bool]:
        """Makes the outputs, and gives the call every array's address. Also tells whether the
        inputs are all aligned, on which the plan depends.
        """
        bits = 0
        for index, struct, field in call.inputs:
            pointer = address_of(inputs[index])
            setattr(struct, field, pointer)
            bits |= pointer
        results: list[Any] = [None, None, None, None, None]
        for index, view, make in call.outputs:
            results[index] = array = make()
            view.data = address_of(array)
        if call.make_image:
            results[-1] = call.make_image(inputs[_TENSOR_SCALE])
        return tuple.__new__(Normed, results), bits % 16 == 0

    # ---- Checks ----

    def _check(self, inputs: _Inputs, request: _Request) -> _Call:
        residual, out = inputs.residual, request.out or Normed()
        args = self._check_inputs(inputs)
        places = [
            (index, getattr(args, name), "data") if index < _VIEWS else (index, args, name)
            for index, name in enumerate(_Inputs._fields)
            if inputs[index] is not None
        ]
        call = _Call(args, places, [])
        names = request.outputs
        if names is None:
            names = () if request.out else self._usual_outputs
        if isinstance(names, str) or not set(names) <= set(Normed._fields):
            raise Error(f"outputs is {names!r}; expected a sequence from {Normed._fields}")
        shape = self.mixed_shape(residual)
        leading = shape[: -len(self._mixed_shape)]
        axes = (None, *self._mixed_shape)[-2:]
        for index, (name, given) in enumerate(zip(Normed._fields[:-1], out[:-1], strict=True)):
            if given is not None:
                view = self._view(f"out.{name}", given, self.types[name], leading, axes, True)
                setattr(args, name, view)
                call.outputs.append((index, getattr(args, name), functools.partial(_same, given)))
            elif name in names:
                make = allocator(shape, self.types[name], self.device, residual)
                call.outputs.append((index, getattr(args, name), make))
        if out.image is not None or "image" in names:
            call.make_image = self._check_image(args, inputs, request, out.image)
        elif inputs.tensor_scale is not None:
            raise Error("tensor_scale is given, but the call writes no image")
        if request.workspace is not None:
            address("workspace", request.workspace, self.device, BYTES, written=True)
        return call

    def _view(
        self,
        name: str,
        array: Any,
        dtype: str,
        leading: tuple[int, ...],
        axes: tuple[int | None, ...],
        written: bool = False,
    ) -> abi.View:
        """`axes` are the streams and the columns, with None for one that the array lacks."""
        extents = *(None, None, *leading)[-3:], *axes
        pointer, strides = strided_view(name, array, self.device, dtype, extents, written)
        return abi.View(pointer, *strides)

    def _check_inputs(self, inputs: _Inputs) -> abi.NormArgs:
        require_array("residual", inputs.residual)
        shape, token = tuple(inputs.residual.shape), self._token_shape()
        leading = shape[: -len(token)]
        if not 1 <= len(leading) <= 3 or shape[len(leading) :] != token:
            raise Error(f"residual has shape {shape}; expected one to three axes and then {token}")
        samples, banks, tokens = (1, 1, *leading)[-3:]
        args = abi.NormArgs(tokens=tokens if samples * banks else 0, banks=banks, samples=samples)
        streams = self._stream_axis[0] if self._stream_axis else None
        elementwise = self.mixing == "pre_elementwise"
        views = {
            "residual": (self.types["mixed"], (streams, self.width)),
            "x": (self.types["x"], (None, self.width)),
            "gates": (self.types["x"], (streams, self.width))
            if elementwise
            else ("float32", (streams, None)),
            "combination": ("float32", (streams, streams)),
        }
        for (name, (dtype, axes)), array in zip(views.items(), inputs, strict=False):
            if array is not None:
                setattr(args, name, self._view(name, array, dtype, leading, axes))
        for name, count in ("gate_scales", "gate_scale_count"), ("gate_biases", "gate_bias_count"):
            if (array := getattr(inputs, name)) is not None:
                setattr(args, count, _count_of(name, array, self.device, F32))
        if inputs.tensor_scale is not None:
            address("tensor_scale", inputs.tensor_scale, self.device, F32, (1,))
        return args

    def _check_image(
        self, args: abi.NormArgs, inputs: _Inputs, request: _Request, given: Any
    ) -> Callable[[Any], Any]:
        quantizer, residual = self.quantizer, inputs.residual
        if quantizer is None:
            raise Error("an image is asked for, but the norm has no quantizer")
        rows, cols, consumer = self.image_rows(residual), self.image_cols, quantizer.consumer
        if not consumer and not quantizer.mmq:
            settings = inputs.tensor_scale, request.scale_layout, given, residual
            matrix = quantizer.standard_out(rows, cols, *settings)
            make_matrix = (lambda _: matrix) if given or is_numpy(residual) else matrix.maker()

            def make_standard(tensor_scale: Tensor | None) -> Matrix:
                image = make_matrix(tensor_scale)
                args.to, args.tensor_scale = ctypes.pointer(image.struct), None
                return image

            return make_standard
        m = args.m = consumer.m_of(rows, request.top_k) if consumer else 0
        size = quantizer.prepared_bound(m) if consumer else quantizer.mmq_size(rows, cols)
        make = allocator((size,), "uint8", self.device, residual)
        if given is not None:
            data = given.data if isinstance(given, Prepared) else given
            address("out.image", data, self.device, BYTES, written=True)
            make, size = functools.partial(_same, data), data.nbytes
        args.image_bytes = size

        def make_bytes(_: object) -> Prepared | Tensor:
            data = make()
            args.image = pointer_to(data)
            return Prepared(consumer, data, rows, m) if consumer else data

        return make_bytes


def _same(array: Any) -> Any:
    return array
