"""What calls of nib_run and nib_moe_run share."""

import copy
import ctypes
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import abi
from .addresses import Held, address, float_matrix, strided_rows
from .calls import Sizes
from .handles import Handle, Owner
from .library import Error, check
from .matrix import Matrix
from .repeats import Extent, Place, Repeats
from .tensors import (
    BYTES,
    PLAIN_TENSORS,
    Device,
    Tensor,
    allocator,
    borrow_bytes,
    current_gpu,
    gpu_index,
    is_differentiating,
    mark_written,
    pointer_to,
    require_device,
    return_bytes,
    stream_of_gpu,
    using,
)

matrix_pointer = ctypes.POINTER(abi.Matrix)  # quicker than ctypes.pointer

# The addresses of the callers' workspaces that runs on the CPU are now using.
_busy_workspaces: dict[object, range] = {}


@dataclass(eq=False, slots=True)  # a frozen one takes a microsecond longer to make
class Prepared:
    """Quantised activations in the opaque form that `op` reads for a run of `m` rows."""

    op: "Runnable"
    data: Tensor
    rows: int
    m: int
    requires_grad: bool = False  # as a Matrix's

    @property
    def form(self) -> object:
        """What a Repeat must have in common with it."""
        return Prepared

    def point(self, args: Any) -> None:
        """Makes this the input of a run's arguments."""
        args.held = []
        args.prepared = address(args.held, "x.data", self.data, self.op.device, BYTES)

    def __copy__(self) -> "Prepared":
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prepared":
        return dataclasses.replace(self, data=copy.deepcopy(self.data, memo))

    def __reduce__(self) -> Any:
        raise Error("the prepared form is private to its operation; pickle a Matrix instead")


@dataclass(slots=True)
class Call:
    """nib_run_args or nib_moe_args, and what it takes to set them for a number of rows."""

    args: Any
    x: abi.Matrix | None = None
    logits: abi.Matrix | None = None
    top_k: int = 1  # rows of Y for each row of X
    has_leading_axes: bool = False
    new_out: Callable[..., Tensor] | None = None
    rows: int = -1
    m: int = 0
    expected_m: int = 0


class Runnable(Owner):
    """The `arrays` of a call are x, its tensor scale, the class's own, and then `residual`, `out`
    and `workspace`.
    """

    out_cols: int
    _out_type: str

    def __init__(
        self,
        device: Device,
        destroy: Callable[[int], None],
        run: Callable[[Handle, Any], int],
        workspace_size: Callable[..., int],
        prepared_size: Callable[..., int],
        *weights: Any,
    ) -> None:
        self.device = device
        self.handle = Handle(destroy)
        self._gpu = gpu_index(device)
        self._library_run = run
        self._workspace_sizes = Sizes(workspace_size, self.handle)
        self._prepared_sizes = Sizes(prepared_size, self.handle)
        self._new_bytes = allocator("uint8", device)
        self._repeats = Repeats()
        self._movable = [part for part in weights if part._is_callers]
        for part in self._movable:
            part._require_in_place()

    def _check(self, held: Held, arrays: tuple[Any, ...]) -> tuple[Call, int, list[Place]]:
        """Returns the rows of X too, and the places of the class's own arrays."""
        raise NotImplementedError

    def _set_rows(self, call: Call, rows: int) -> int:
        """Puts the rows of X in the fields that the class has for them, and returns `m`."""
        raise NotImplementedError

    def _run(self, arrays: tuple[Any, ...], expected_m: int) -> Tensor:
        y = self._again(arrays, expected_m)
        return self._run_checked(arrays, expected_m) if y is None else y

    def _again(self, arrays: tuple[Any, ...], expected_m: int) -> Tensor | None:
        """Runs a call that is like an earlier one, and that autograd has no interest in."""
        if type(arrays[0]) in PLAIN_TENSORS:
            taken = self._repeats.take(None, arrays)
        elif (parts := self._parts_of(arrays)) and not is_differentiating(arrays[0].requires_grad):
            taken = self._repeats.take(*parts)
        else:
            return None
        if not taken:
            return None
        repeat = taken[0]
        call = repeat.call
        if expected_m != call.expected_m:
            abi.assign(call.args, expected_m=expected_m)
            call.expected_m = expected_m
        try:
            return self._launch(call, repeat.rows, arrays, Tensor.data_ptr)
        finally:
            self._repeats.append(repeat)

    def _parts_of(self, arrays: tuple[Any, ...]) -> tuple[object, tuple[Any, ...], int] | None:
        """For a quantised x: a Repeat's settings, every tensor of the call, and any known rows."""
        x = arrays[0]
        if type(x) is Prepared and x.op is self and x.rows > 0:
            return x.form, (x.data, *arrays[1:]), x.rows
        if type(x) is Matrix and arrays[1] is None and x.slice_rows is None:
            tensors = x.data, x.tensor_scales, *arrays[2:], x.scales, x.row_scales
            plain = x.zero_points is None and x.column_order is None
            if plain and x.scale_layout == "row_major":
                return x.form, tensors, 0
        return None

    def _run_checked(self, arrays: tuple[Any, ...], expected_m: int) -> Tensor:
        held: Held = []
        call, rows, own_places = self._check(held, arrays)
        x, args, device, dtypes = arrays[0], call.args, self.device, (self._out_type,)
        residual, out, workspace = arrays[-3:]
        abi.assign(args, expected_m=expected_m)
        call.expected_m = expected_m
        leading = tuple(x.shape[:-1]) if call.has_leading_axes else (rows,)
        shape = *(leading if call.has_leading_axes else [rows * call.top_k]), self.out_cols
        if residual is not None:
            place = strided_rows(held, "residual", residual, device, dtypes, shape)
            args.residual, args.residual_stride = place
        if out is not None:
            args.y, args.y_stride = strided_rows(held, "out", out, device, dtypes, shape, True)
            call.new_out = None
        if workspace is not None:
            args.workspace = address(held, "workspace", workspace, device, BYTES, written=True)
        y = self._launch(call, rows, arrays, pointer_to)

        first = Place(call.x, "data", Extent.ROWS)
        places = [
            Place(args, "prepared", Extent.FREE) if call.x is None else first,
            Place(call.x, "tensor_scales"),
            *own_places,
            *(Place(args, field, Extent.ROWS) for field in ("residual", "y")),
            Place(args, "workspace", Extent.FREE),
            *(Place(call.x, field, Extent.ROWS) for field in ("scales", "row_scales")),
        ]
        parts = self._parts_of(arrays)
        if type(x) in PLAIN_TENSORS:
            parts = None, arrays, 0
        for struct in filter(None, (args, call.x, call.logits)):
            struct.held = None
        if parts:
            self._repeats.keep(parts[0], parts[1], places[: len(parts[1])], leading, call)
        return y

    def _check_input(
        self, args: Any, arrays: tuple[Any, ...], leading_axes: bool, zeroed: bool
    ) -> tuple[Call, int]:
        """Returns the rows of X too. Rows of Y that a run may skip must be `zeroed`."""
        x = arrays[0]
        rows, matrix = set_input(self, args, x, arrays[1], leading_axes)
        new_out = allocator(self._out_type, self.device, first := first_array(x), zeroed)
        return Call(
            args, matrix, has_leading_axes=first is x and x.ndim != 2, new_out=new_out
        ), rows

    def _launch(
        self, call: Call, rows: int, arrays: tuple[Any, ...], address_of: Callable[[Any], int]
    ) -> Tensor:
        """Gives a checked call its rows, an output, a workspace and a stream, and runs it."""
        args, gpu, x, out, workspace = call.args, self._gpu, arrays[0], arrays[-2], arrays[-1]
        if gpu is not None and gpu != current_gpu():
            with using(self.device):
                return self._launch(call, rows, arrays, address_of)
        for weights in self._movable:
            weights._require_in_place()
        if rows != call.rows:
            call.m, call.rows = self._set_rows(call, rows), rows
        if call.x is None:
            self._check_prepared(x, call.m)
        if call.new_out is None:
            mark_written(out)
        elif call.has_leading_axes:
            out = call.new_out(*x.shape[:-1], self.out_cols)
            args.y = address_of(out)
        else:
            out = call.new_out(rows * call.top_k, self.out_cols)
            args.y = address_of(out)
        if gpu is not None:
            args.stream = stream = stream_of_gpu(gpu)
        borrowed = None
        if workspace is not None:
            args.workspace_bytes = workspace.nbytes
            if gpu is None:
                self._run_in_workspace(args)
                return out  # type: ignore[no-any-return]
        elif size := self._workspace_sizes[call.m]:
            args.workspace_bytes = size
            if gpu is None:
                args.workspace = address_of(workspace := self._new_bytes(size))
            else:
                args.workspace = borrowed = borrow_bytes(size, stream)
        else:
            args.workspace, args.workspace_bytes = None, 0
        try:
            status = self._library_run(self.handle, args)
        finally:
            if borrowed:
                return_bytes(borrowed)
        if status:
            check(status)
        return out  # type: ignore[no-any-return]

    def _run_in_workspace(self, args: Any) -> None:
        """A workspace holds indices, so one that another thread is using gives way to a new one."""
        own = range(start := args.workspace or 0, start + args.workspace_bytes)
        _busy_workspaces[token := object()] = own
        try:
            busy = (span for user, span in _busy_workspaces.copy().items() if user is not token)
            if any(span.start < own.stop and own.start < span.stop for span in busy):
                args.workspace = pointer_to(_spare := self._new_bytes(len(own)))
            check(self._library_run(self.handle, args))
        finally:
            del _busy_workspaces[token]

    def _check_prepared(self, x: Prepared, m: int) -> None:
        if x.m != m:
            raise Error(f"x was prepared for m = {x.m}; this run has m = {m}")
        if x.data.nbytes < (size := self._prepared_sizes[m]):
            raise Error(f"x.data has {x.data.nbytes} bytes; prepared for m = {m}, it needs {size}")


def first_array(x: Any) -> Any:
    return x.data if isinstance(x, Matrix | Prepared) else x


def set_input(
    consumer: Runnable, args: Any, x: Any, tensor_scale: Tensor | None, leading_axes: bool = False
) -> tuple[int, abi.Matrix | None]:
    """Returns the rows of `x`, and its struct unless it is prepared."""
    if isinstance(x, Matrix | Prepared):
        check_quantised_input(consumer, x, tensor_scale)
    if isinstance(x, Prepared):
        x.point(args)
        return x.rows, None
    if isinstance(x, Matrix):
        require_device("x", x.device, consumer.device)
        matrix = x.struct
    else:
        matrix = float_matrix(x, consumer.device, tensor_scale, "x", leading_axes)
    args.x = matrix_pointer(matrix)
    return matrix.rows, matrix


def check_quantised_input(consumer: object, x: Matrix | Prepared, tensor_scale: object) -> None:
    if tensor_scale is not None:
        raise Error("tensor_scale is for unquantised input; this x carries its own scales")
    if isinstance(x, Prepared) and x.op is not consumer:
        raise Error("x was prepared for another operation")
