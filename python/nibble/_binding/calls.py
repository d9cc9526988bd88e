"""Calls of prepared operations, with as little Python on the way to the launch as there can be."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .library import Error, check
from .matrix import Matrix
from .tensors import (
    BYTES,
    Device,
    Parameter,
    Tensor,
    address,
    allocator,
    as_rows,
    borrow_bytes,
    current_gpu,
    empty,
    gpu_index,
    is_current,
    keep_in_place,
    pointer_to,
    return_bytes,
    row_stride,
    stream_of_gpu,
    using,
)

_MAX_KEPT_CALLS = 64


class _Traced:
    """What calls become under torch.compile. The PyTorch part puts its functions here."""

    matmul: Callable[..., Tensor]
    moe: Callable[..., Tensor]
    quantize: Callable[..., Matrix]
    quantize_prepared: Callable[..., Tensor]
    quantize_mmq: Callable[..., Tensor]
    norm: Callable[..., Any]
    sinkhorn: Callable[..., Tensor]


traced = _Traced()

# A custom op's arguments are tensors and constants, so it finds its operation by a key and, if that
# has weights, by their address.
_registry: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()


def register(operation: object, *traits: object, memory: Tensor | None = None) -> str:
    """Returns the key. Layers that differ only in `memory` get the same one, and so share a graph.

    `traits` must settle the shapes and types of results, since PyTorch's cache of compiled graphs
    outlives the operation.
    """
    keep_in_place(memory)
    place = 0 if memory is None else pointer_to(memory)
    keys = (" ".join(map(str, (type(operation).__name__, n, *traits))) for n in itertools.count())
    return next(key for key in keys if _registry.setdefault((key, place), operation) is operation)


def registered(key: str, memory: Tensor | None = None) -> Any:
    try:
        return _registry[key, 0 if memory is None else memory.data_ptr()]
    except KeyError:
        raise Error(f"this graph's {key} no longer exists, or its weights were copied") from None


def any_registered(key: str) -> Any:
    """For the shapes and types of its results."""
    return next(operation for (own, _), operation in _registry.items() if own == key)


def signature(
    arrays: Sequence[Any], *settings: object, held: type[Tensor] | None = None
) -> tuple[object, ...] | None:
    """All that checks look at, but for addresses. None unless every array is a PyTorch tensor.

    Those of type `held` go by their addresses instead, which is quicker.
    """
    place = 0
    try:
        for a in arrays:
            place += 1
            if a is None:
                continue
            if type(a) is held:
                settings += place, id(a), a.data_ptr()
            else:
                settings += place, a.shape, a.stride(), a.dtype, a.device
    except AttributeError:
        return None
    return settings


def keep(calls: dict[Any, Any], key: object, call: object) -> None:
    """Whoever uses a kept call takes it out first, so that no other thread has it meanwhile."""
    if len(calls) >= _MAX_KEPT_CALLS:
        calls.clear()
    calls[key] = call


def launch(device: Device, function: Callable[..., int], *arguments: object) -> None:
    if is_current(device):
        status = function(*arguments)
    else:
        with using(device):
            status = function(*arguments)
    if status:
        check(status)


def refuse_when_compiling(**arguments: object) -> None:
    """The compiler breaks the graph here, or with `fullgraph` reports this."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given; under torch.compile it must be None")


@dataclass(slots=True)
class Call:
    """Checked arguments: nib_run_args or nib_moe_args.

    `places` has the struct and the field that take the address of each array, and `given`
    has those of the tensors among them, after their indices.
    """

    args: Any
    places: Sequence[tuple[ctypes.Structure | None, str]]
    given: Sequence[tuple[int, ctypes.Structure | None, str]] = ()
    new_out: Callable[[], Tensor] | None = None
    workspace_bytes: int = 0  # to allocate for each launch
    held: object = None

    def remember(self, arrays: Sequence[Any]) -> None:
        """Parameters and their memory are held, so that nothing else can take their addresses."""
        self.held = [(a, a.detach()) for a in arrays if type(a) is Parameter]
        self.given = [
            (i, *self.places[i])
            for i, a in enumerate(arrays)
            if isinstance(a, Tensor) and type(a) is not Parameter
        ]


class Runnable:
    """Checking takes longer than a small kernel runs, so a call whose tensors have the shapes,
    strides, types and devices of an earlier one's takes that one's arguments, at new addresses.
    """

    def __init__(self, device: Device, run: Callable[[ctypes.c_void_p, Any], int]) -> None:
        self.device = device
        self.handle = ctypes.c_void_p()
        self._gpu = gpu_index(device)
        self._library_run = run
        self._calls: dict[tuple[object, ...], list[Call]] = {}

    def workspace_size(self, m: int, /) -> int:
        raise NotImplementedError

    def _check(self, *arguments: Any) -> Call:
        """Takes the `arrays` of `_run`, and then `expected_m`."""
        raise NotImplementedError

    def _run(self, arrays: tuple[Any, ...], expected_m: int) -> Tensor:
        """`arrays` are x, the other inputs, and then `out` and `workspace`."""
        x, form = arrays[0], None
        if not isinstance(x, Tensor) and hasattr(x, "form"):  # a Matrix, or Prepared
            form = x.form
        key = signature((x.data, *arrays[1:]) if form else arrays, expected_m, form, held=Parameter)
        if key is None:
            return self._launch(self._check(*arrays, expected_m), arrays[-2], pointer_to)
        try:
            idle = self._calls[key]  # a list, because hashing the key again is slow
            call = idle.pop()
        except LookupError:
            call = self._check(*arrays, expected_m)
            call.remember(arrays)
            keep(self._calls, key, idle := [])
        else:
            if form:
                x.point(call.args)
            for index, struct, field in call.given:
                setattr(struct, field, arrays[index].data_ptr())
        out = self._launch(call, arrays[-2], Tensor.data_ptr)
        idle.append(call)
        return out

    def _launch(self, call: Call, out: Any, address_of: Callable[[Any], int]) -> Tensor:
        args, gpu, borrowed = call.args, self._gpu, None
        if gpu is not None and gpu != current_gpu():
            with using(self.device):
                return self._launch(call, out, address_of)
        if call.new_out:
            out = call.new_out()
            args.y = address_of(out)
        if gpu is not None:
            args.stream = stream = stream_of_gpu(gpu)
            if call.workspace_bytes:
                args.workspace = borrowed = borrow_bytes(call.workspace_bytes, stream)
        elif call.workspace_bytes:
            workspace = empty((call.workspace_bytes,), "uint8", self.device)
            args.workspace = address_of(workspace)
        try:
            status = self._library_run(self.handle, args)
        finally:
            if borrowed:
                return_bytes(borrowed)
        if status:
            check(status)
        return out  # type: ignore[no-any-return]

    def _check_outputs(
        self,
        call: Call,
        m: int,
        shape: tuple[int, ...],
        dtype: str,
        out: Tensor | None,
        workspace: Tensor | None,
        like: object,
        zeros: bool = False,
    ) -> Call:
        args, device = call.args, self.device
        call.places = *call.places, (args, "y"), (args, "workspace")
        if out is None:
            call.new_out = allocator(shape, dtype, device, like, zeros)
        else:
            args.y = address("out", out, device, (dtype,), shape, strided_rows=True, written=True)
            args.y_stride = row_stride(as_rows("out", out))
        if workspace is not None:
            args.workspace = address("workspace", workspace, device, BYTES, written=True)
            args.workspace_bytes = workspace.nbytes
        else:
            call.workspace_bytes = args.workspace_bytes = self.workspace_size(m)
        return call
