"""Mixing, RMS normalisation and quantisation in one pass."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import abi
from .addresses import Held, address, counted, plain_address, strided_view
from .calls import launch, refuse_when_compiling, register, traced
from .handles import Handle, Owner
from .library import Error, check, lib
from .matrix import Matrix
from .op import Prepared, matrix_pointer
from .quantizer import Quantizer
from .tensors import (
    BYTES,
    F32,
    FLOAT_TYPES,
    FLOATS,
    Device,
    DType,
    Tensor,
    current_stream,
    empty,
    float_format,
    is_compiling,
    is_differentiated,
    mark_written,
    pointer_to,
    require_device,
    resolve,
    shape_of,
    target_of,
    type_name,
    using,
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
    """By their names in nib_norm_args. The first four may have any strides."""

    residual: Any
    x: Any = None
    gates: Any = None
    combination: Any = None
    gate_scales: Any = None
    gate_biases: Any = None
    tensor_scale: Any = None
    weight: Any = None


_NO_ARGUMENTS = bytes(abi.NormArgs())
_PLACES = {name: place for place, name in enumerate(Normed._fields)}


class _Request(NamedTuple):
    outputs: Sequence[str] | None = None
    scale_layout: str = "row_major"
    top_k: int = 1
    out: Normed | None = None
    workspace: Tensor | None = None


class _View(NamedTuple):
    """What a nib_view's array is like, after its leading axes."""

    dtypes: tuple[str, ...]
    axes: tuple[int | None, ...]  # the streams and the columns, with None for one that it lacks
    shape: tuple[int, ...]


def _affine(pair: Affine | None) -> Any:
    return pair and ctypes.pointer(abi.Affine(*pair))


class Norm(Owner):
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
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self.device = resolve(device)
        self.width, self.mixing, self.quantizer = width, mixing, quantizer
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
        self._weight_form = None
        if weight is not None:
            abi.assign(desc, weight_count=counted([], "weight", weight, self.device, FLOATS)[1])
            self._weight_form = (type_name(weight.dtype),), weight.shape
            desc.weight_type = abi.parse("format", float_format("weight", weight.dtype))
        if quantizer:
            require_device("quantizer", quantizer.device, self.device)
            desc.quantizer = quantizer.handle
        self.handle = Handle(lib.nib_norm_destroy)
        with using(self.device):
            check(lib.nib_norm_create(desc, self.handle))

        self.image_cols = image_cols or (quantizer and quantizer.consumer_cols) or group or width
        self.types = FLOAT_TYPES | {"mixed": FLOAT_TYPES[own], "x": FLOAT_TYPES[other]}
        self._token_shape = (streams, width) if streams else (width,)
        self._mixed_shape = (width,) if str(mixing).startswith("pre") else self._token_shape
        self._usual_outputs = ("mixed",) * (mixing is not None) + ("image" if quantizer else own,)
        gates = ("x", width) if mixing == "pre_elementwise" else ("f32", None)
        mixed = (None, *self._mixed_shape)[-2:]
        views = {
            "residual": ("mixed", streams, width),
            "x": ("x", None, width),
            "gates": (gates[0], streams, gates[1]),
            "combination": ("f32", streams, streams),
        } | {name: (name, *mixed) for name in Normed._fields[:-1]}
        self._views = {
            name: _View((self.types[kind],), tuple(axes), tuple(filter(None, axes)))
            for name, (kind, *axes) in views.items()
        }
        traits = own, streams, self._mixed_shape, self.image_cols, quantizer and quantizer.key
        self.key = register(self, *traits)
        self._made_from(**arguments | {"device": self.device, "weight": None})
        self.weight = weight  # which may be replaced by another of its shape and type
        self._needs_workspace = False  # at the latest call

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"weight": self.weight}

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
        else:
            normed = self._run(inputs, (outputs, scale_layout, top_k, out, workspace))
            if not is_differentiated(*inputs):
                return normed
        return Normed(*[traced.without_gradient("nibble.Norm", y, *inputs) for y in normed])

    def plan(self, residual: Tensor, x: Tensor | None = None, **arguments: Any) -> NormPlan:
        """Of a call with these arguments."""
        request = _Request(**{k: arguments.pop(k) for k in _Request._fields if k in arguments})
        held: Held = []
        inputs = _Inputs(residual, x, **arguments, weight=self.weight)
        args, _results = self._check(held, inputs, request)
        plan = self._plan_of(args)
        return NormPlan(plan.fused, plan.reason.decode(), plan.workspace_bytes)

    def mixed_shape(self, residual: Tensor) -> tuple[int, ...]:
        """Of V, and of the normalised values."""
        return *residual.shape[: residual.ndim - len(self._token_shape)], *self._mixed_shape

    def image_rows(self, residual: Tensor) -> int:
        return math.prod(self.mixed_shape(residual)) // self.image_cols

    def _run(self, inputs: tuple[Any, ...], request: tuple[Any, ...]) -> Normed:
        """Takes the fields of _Inputs and _Request, which are slow to make."""
        held: Held = []
        args, results = self._check(held, inputs, request)
        device, workspace = self.device, request[-1]
        args.stream = current_stream(device)
        if workspace is None and not self._needs_workspace:
            try:  # asking for the plan takes as long as a small kernel, and few calls need to
                launch(device, lib.nib_norm_run, self.handle, args)
                return results
            except Error:
                if not self._plan_of(args).workspace_bytes:
                    raise
        if workspace is None:
            size = self._plan_of(args).workspace_bytes
            workspace, self._needs_workspace = empty((size,), "uint8", device), size > 0
            args.workspace, args.workspace_bytes = pointer_to(workspace), size
        launch(device, lib.nib_norm_run, self.handle, args)
        return results

    def _plan_of(self, args: abi.NormArgs) -> abi.NormPlan:
        plan = abi.NormPlan()
        check(lib.nib_norm_plan_for(self.handle, args, plan))
        return plan

    # ---- Checks ----

    def _check(
        self, held: Held, inputs: tuple[Any, ...], request: tuple[Any, ...]
    ) -> tuple[abi.NormArgs, Normed]:
        """The arguments of a run, and the arrays that it will write."""
        residual, device = inputs[0], self.device
        names, scale_layout, top_k, out, workspace = request
        args = abi.NormArgs.from_buffer_copy(_NO_ARGUMENTS)
        leading = self._set_inputs(args, held, *inputs)
        if names is None:
            names = () if out else self._usual_outputs
        elif isinstance(names, str) or not _PLACES.keys() >= set(names):
            raise Error(f"outputs is {names!r}; expected a sequence from {Normed._fields}")
        results: list[Any] = [None] * len(_PLACES)
        for place, name in enumerate(Normed._fields[:-1]) if out else ():
            if (given := out[place]) is not None:
                self._set_view(args, held, name, given, leading, True)
                results[place] = given
                mark_written(given)
        shape = leading + self._mixed_shape
        for name in names:
            if name != "image" and results[place := _PLACES[name]] is None:
                results[place] = array = empty(shape, self.types[name], device, residual)
                getattr(args, name).data = pointer_to(array)
        image, tensor_scale = out.image if out else None, inputs[-2]
        if image is not None or "image" in names:
            settings = math.prod(shape) // self.image_cols, tensor_scale, scale_layout, top_k
            results[-1] = self._set_image(args, held, image, residual, *settings)
        elif tensor_scale is not None:
            raise Error("tensor_scale is given, but the call writes no image")
        if workspace is not None:
            args.workspace = address(held, "workspace", workspace, device, BYTES, written=True)
            args.workspace_bytes = workspace.nbytes
        return args, tuple.__new__(Normed, results)

    def _set_view(
        self,
        args: abi.NormArgs,
        held: Held,
        name: str,
        array: Any,
        leading: tuple[int, ...],
        written: bool = False,
    ) -> None:
        dtypes, axes, shape = self._views[name]
        if pointer := plain_address(held, array, self.device, dtypes, leading + shape):
            getattr(args, name).data = pointer
            return
        label, extents = f"out.{name}" if written else name, (None, None, *leading)[-3:] + axes
        pointer, strides = strided_view(held, label, array, self.device, dtypes, extents, written)
        setattr(args, name, abi.View(pointer, *strides))

    def _set_inputs(
        self, args: abi.NormArgs, held: Held, residual: Any, *inputs: Any
    ) -> tuple[int, ...]:
        """Returns the residual's leading axes."""
        x, gates, combination, gate_scales, gate_biases, _, weight = inputs
        shape, token, device = tuple(shape_of("residual", residual)), self._token_shape, self.device
        leading = shape[: -len(token)]
        if not 1 <= len(leading) <= 3 or leading + token != shape:
            raise Error(f"residual has shape {shape}; expected one to three axes and then {token}")
        if 0 not in leading:
            args.tokens = leading[-1]
            if len(leading) > 1:
                abi.assign(args, banks=leading[-2], samples=math.prod(leading[:-2]))
        self._set_view(args, held, "residual", residual, leading)
        for name, array in ("x", x), ("gates", gates), ("combination", combination):
            if array is not None:
                self._set_view(args, held, name, array, leading)
        if gate_scales is not None:
            place = counted(held, "gate_scales", gate_scales, device, F32)
            args.gate_scales, args.gate_scale_count = place
        if gate_biases is not None:
            place = counted(held, "gate_biases", gate_biases, device, F32)
            args.gate_biases, args.gate_bias_count = place
        if weight is not None:
            if self._weight_form is None:
                raise Error("weight is given, but the norm was made with none")
            args.weight = address(held, "weight", weight, device, *self._weight_form)
        return leading

    def _set_image(
        self,
        args: abi.NormArgs,
        held: Held,
        given: Any,
        like: Tensor,
        rows: int,
        tensor_scale: Tensor | None,
        scale_layout: str,
        top_k: int,
    ) -> Matrix | Prepared | Tensor:
        quantizer, cols = self.quantizer, self.image_cols
        if quantizer is None:
            raise Error("an image is asked for, but the norm has no quantizer")
        consumer = quantizer.consumer
        if not consumer and not quantizer.mmq:
            settings = tensor_scale, scale_layout, given, like
            matrix, struct = quantizer._standard_out(rows, cols, *settings)
            args.to = matrix_pointer(struct)
            return matrix
        if tensor_scale is not None:
            args.tensor_scale = address(held, "tensor_scale", tensor_scale, self.device, F32, (1,))
        m = args.m = consumer.m_of(rows, top_k) if consumer else 0
        size = quantizer.prepared_bound(m) if consumer else quantizer.mmq_size(rows, cols)
        given = given.data if isinstance(given, Prepared) else given
        place = quantizer._bytes_out(held, "out.image", size, given, like)
        data, args.image, args.image_bytes = place
        return Prepared(consumer, data, rows, m) if consumer else data
