"""Mixing, RMS normalisation and quantisation in one pass."""

import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import abi
from .addresses import Held, address, counted, plain_address, strided_view
from .calls import launch, refuse_when_compiling, register, traced
from .handles import Handle, Owner
from .library import Error, check, lib
from .matrix import Matrix
from .quantizer import Quantizer
from .repeats import Extent, Place, Repeats
from .runs import Prepared, matrix_pointer
from .tensors import (
    BYTES,
    F32,
    FLOAT_TYPES,
    FLOATS,
    Device,
    DType,
    Tensor,
    address_getter,
    allocator,
    empty,
    float_format,
    gpu_index,
    is_differentiated,
    is_traced,
    mark_written,
    pointer_to,
    require_device,
    resolve,
    shape_of,
    stream_of_gpu,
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


@dataclass(slots=True)
class _Call:
    """Checked arguments. An output's number is its place in Normed."""

    args: abi.NormArgs
    new_outputs: list[tuple[int, abi.View, Callable[..., Tensor]]]
    given_outputs: list[Any]
    make_image: Callable[[int, Any], Any] | None = None  # from its rows and the tensor scale
    # Of its latest run.
    leading: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # of V
    image_rows: int = 0
    needs_workspace: bool = False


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
        views: dict[str, tuple[Any, ...]] = {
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
        self._repeats, self._gpu = Repeats(), gpu_index(self.device)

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
        if is_traced(residual, out, workspace):
            refuse_when_compiling(out=out, workspace=workspace)
            names = self._usual_outputs if outputs is None else outputs
            normed: Normed = traced.norm(self, _Inputs(*inputs), names, scale_layout, top_k)
        else:
            request = outputs, scale_layout, top_k, out, workspace
            if again := self._again(inputs, request):
                return again
            normed = self._run_checked(inputs, request)
            if not is_differentiated(*inputs):
                return normed
        return Normed(*[traced.without_gradient("nibble.Norm", y, *inputs) for y in normed])

    def plan(self, residual: Tensor, x: Tensor | None = None, **arguments: Any) -> NormPlan:
        """Of a call with these arguments."""
        request = _Request(**{k: arguments.pop(k) for k in _Request._fields if k in arguments})
        held: Held = []
        inputs = _Inputs(residual, x, **arguments, weight=self.weight)
        call, leading, _ = self._check(held, inputs, request)
        _results = self._point_at_outputs(call, leading, inputs.tensor_scale, pointer_to)
        plan = self._plan_of(call.args)
        return NormPlan(plan.fused, plan.reason.decode(), plan.workspace_bytes)

    def mixed_shape(self, residual: Tensor) -> tuple[int, ...]:
        """Of V, and of the normalised values."""
        return *residual.shape[: residual.ndim - len(self._token_shape)], *self._mixed_shape

    def image_rows(self, residual: Tensor) -> int:
        return math.prod(self.mixed_shape(residual)) // self.image_cols

    def _run(self, inputs: tuple[Any, ...], request: tuple[Any, ...]) -> Normed:
        """Takes the fields of _Inputs and _Request, which are slow to make."""
        return self._again(inputs, request) or self._run_checked(inputs, request)

    def _again(self, inputs: tuple[Any, ...], request: tuple[Any, ...]) -> Normed | None:
        """Runs a call that is like an earlier one, and that autograd has no interest in."""
        if request[-1] is not None or request[-2] is not None:  # it has arrays of its own to write
            return None
        if not (taken := self._repeats.take(request, inputs)):
            return None
        repeat = taken[0]
        leading = (repeat.rows,) if repeat.axes == 1 else tuple(inputs[0].shape[: repeat.axes])
        results = self._point_at_outputs(repeat.call, leading, inputs[-2], Tensor.data_ptr)
        self._launch(repeat.call, None)
        self._repeats.append(repeat)
        return results

    def _run_checked(self, inputs: tuple[Any, ...], request: tuple[Any, ...]) -> Normed:
        held: Held = []
        call, leading, places = self._check(held, inputs, request)
        results = self._point_at_outputs(call, leading, inputs[-2], pointer_to)
        self._launch(call, request[-1])
        if request[-1] is None and request[-2] is None:
            self._repeats.keep(copy.deepcopy(request), inputs, places, leading, call)
        return results

    def _point_at_outputs(
        self,
        call: _Call,
        leading: tuple[int, ...],
        tensor_scale: Tensor | None,
        address_of: Callable[[Any], int],
    ) -> Normed:
        """Sets the number of tokens, and makes the outputs that were not given."""
        if leading != call.leading:
            args, call.leading, call.shape = call.args, leading, leading + self._mixed_shape
            args.samples, args.banks, tokens = (1, 1, *leading)[-3:]
            args.tokens = 0 if 0 in leading else tokens
            call.image_rows = math.prod(call.shape) // self.image_cols
        results = call.given_outputs.copy()
        for place, view, allocate in call.new_outputs:
            results[place] = array = allocate(*call.shape)
            view.data = address_of(array)
        if call.make_image:
            results[-1] = call.make_image(call.image_rows, tensor_scale)
        return tuple.__new__(Normed, results)

    def _launch(self, call: _Call, workspace: Tensor | None) -> None:
        """Asking for the plan takes as long as a small kernel, and few calls need a workspace. So
        one that had no need last time first tries without.
        """
        args, device = call.args, self.device
        if self._gpu is not None:
            args.stream = stream_of_gpu(self._gpu)
        if workspace is not None or not call.needs_workspace:
            try:
                return launch(device, lib.nib_norm_run, self.handle, args)
            except Error:
                if workspace is not None or not self._plan_of(args).workspace_bytes:
                    raise
        size = args.workspace_bytes = self._plan_of(args).workspace_bytes
        workspace, call.needs_workspace = empty((size,), "uint8", device), size > 0
        args.workspace = pointer_to(workspace)
        return launch(device, lib.nib_norm_run, self.handle, args)

    def _plan_of(self, args: abi.NormArgs) -> abi.NormPlan:
        plan = abi.NormPlan()
        check(lib.nib_norm_plan_for(self.handle, args, plan))
        return plan

    # ---- Checks ----

    def _check(
        self, held: Held, inputs: tuple[Any, ...], request: tuple[Any, ...]
    ) -> tuple[_Call, tuple[int, ...], list[Place]]:
        """Returns the residual's leading axes too, and the places of the inputs."""
        residual, device, args = inputs[0], self.device, abi.NormArgs()
        names, _, _, out, workspace = request = _Request(*request)
        leading = self._set_inputs(args, held, *inputs)
        places = [Place(getattr(args, name), "data", Extent.ROWS) for name in _Inputs._fields[:4]]
        places += [Place(args, name) for name in _Inputs._fields[4:]]
        if names is None:
            names = () if out else self._usual_outputs
        elif isinstance(names, str) or not set(names) <= set(Normed._fields):
            raise Error(f"outputs is {names!r}; expected a sequence from {Normed._fields}")
        call = _Call(args, [], list(out or Normed()))
        for place, name in enumerate(Normed._fields[:-1]):
            if (given := call.given_outputs[place]) is not None:
                self._set_view(args, held, name, given, leading, True)
                mark_written(given)
            elif name in names:
                allocate = allocator(self.types[name], device, residual)
                call.new_outputs.append((place, getattr(args, name), allocate))
        if call.given_outputs[-1] is not None or "image" in names:
            call.make_image, places[-2] = self._check_image(args, held, _Inputs(*inputs), request)
        elif inputs[-2] is not None:
            raise Error("tensor_scale is given, but the call writes no image")
        if workspace is not None:
            args.workspace = address(held, "workspace", workspace, device, BYTES, written=True)
            args.workspace_bytes = workspace.nbytes
        return call, leading, places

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
        abi.assign(args, banks=(1, *leading)[-2], samples=(1, 1, *leading)[-3])  # refuses too many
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

    def _check_image(
        self, args: abi.NormArgs, held: Held, inputs: _Inputs, request: _Request
    ) -> tuple[Callable[[int, Any], Any], Place]:
        """Returns _Call's `make_image`, and the place of the tensor scale."""
        quantizer, cols, device = self.quantizer, self.image_cols, self.device
        if quantizer is None:
            raise Error("an image is asked for, but the norm has no quantizer")
        consumer, top_k, scale = quantizer.consumer, request.top_k, inputs.tensor_scale
        given: Any = request.out and request.out.image
        if not consumer and not quantizer.mmq:
            settings = cols, scale, request.scale_layout, given, inputs.residual
            new, place = quantizer._check_standard(held, *settings)

            def make_standard(rows: int, tensor_scale: Any) -> Matrix:
                matrix, struct = new(rows, tensor_scale)
                args.to = matrix_pointer(struct)
                return matrix

            return make_standard, place
        if scale is not None:
            args.tensor_scale = address(held, "tensor_scale", scale, device, F32, (1,))
        if (given := given.data if isinstance(given, Prepared) else given) is not None:
            args.image = address(held, "out.image", given, device, BYTES, written=True)
            args.image_bytes = given.nbytes
        allocate = allocator("uint8", device, inputs.residual)
        address_of = address_getter(inputs.residual)
        row_bytes = quantizer.prepared_bound(1) if consumer else quantizer.mmq_size(1, cols)

        def make_bytes(rows: int, _: object) -> Prepared | Tensor:
            m = args.m = consumer.m_of(rows, top_k) if consumer else 0
            if (data := given) is None:
                args.image_bytes = size = (m if consumer else rows) * row_bytes
                args.image = address_of(data := allocate(size))
            return Prepared(consumer, data, rows, m) if consumer else data

        return make_bytes, Place(args, "tensor_scale")
