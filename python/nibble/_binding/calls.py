"""Calls of prepared operations, with as little Python on the way to the launch as there can be."""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from .addresses import Held, address, strided_rows
from .handles import Handle, Owner
from .library import Error, check
from .matrix import Matrix
from .tensors import (
    BYTES,
    Device,
    Tensor,
    borrow_bytes,
    current_gpu,
    empty,
    gpu_index,
    mark_written,
    pointer_to,
    return_bytes,
    stream_of_gpu,
    using,
    zeros,
)


class _Traced:
    """What calls become under torch.compile and autograd. The PyTorch part puts them here."""

    constant: Callable[[Any], Any]
    is_differentiated: Callable[..., bool]
    without_gradient: Callable[..., Tensor]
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
    operations = (reference() for reference in _registry.valuerefs())  # other threads may add more
    return next(found for found in operations if getattr(found, "key", None) == key)


def launch(device: Device, function: Callable[..., int], *arguments: object) -> None:
    gpu = gpu_index(device)
    if gpu is None or gpu == current_gpu():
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


class Sizes(dict[int, int]):
    """The library's answers to a query of bytes for `m` rows. They are kept only for the few rows
    whose kernels are as quick as the query.
    """

    KEPT_ROWS = 128

    def __init__(self, query: Callable[..., int], handle: Handle) -> None:
        self._query, self._handle = query, handle

    def __missing__(self, m: int) -> int:
        size = ctypes.c_size_t()
        check(self._query(self._handle, m, size))
        if m <= self.KEPT_ROWS:
            self[m] = size.value
        return size.value


class Runnable(Owner):
    """What nib_run and nib_moe_run share. Every call checks its arrays afresh, and fills arguments
    of its own, so that its cost depends on no earlier call and threads share nothing.
    """

    _out_type: str

    def __init__(
        self,
        device: Device,
        destroy: Callable[[int], None],
        run: Callable[[Handle, Any], int],
        workspace_size: Callable[..., int],
        prepared_size: Callable[..., int],
    ) -> None:
        self.device = device
        self.handle = Handle(destroy)
        self._gpu = gpu_index(device)
        self._library_run = run
        self._workspace_sizes = Sizes(workspace_size, self.handle)
        self._prepared_sizes = Sizes(prepared_size, self.handle)

    def _launch(
        self,
        args: Any,
        held: Held,
        m: int,
        shape: tuple[int, ...],
        residual: Tensor | None,
        out: Any,
        workspace: Tensor | None,
        like: object,
        zeroed: bool = False,
    ) -> Tensor:
        """Runs `args`, with a residual and an output of this shape, a workspace and a stream."""
        device, gpu, dtype = self.device, self._gpu, self._out_type
        if gpu is not None and gpu != current_gpu():
            with using(device):
                return self._launch(args, held, m, shape, residual, out, workspace, like, zeroed)
        if residual is not None:
            place = strided_rows(held, "residual", residual, device, (dtype,), shape)
            args.residual, args.residual_stride = place
        if out is None:
            out = (zeros if zeroed else empty)(shape, dtype, device, like)
            args.y = pointer_to(out)
        else:
            args.y, args.y_stride = strided_rows(held, "out", out, device, (dtype,), shape, True)
            mark_written(out)
        if gpu is not None:
            args.stream = stream = stream_of_gpu(gpu)
        borrowed = None
        if workspace is not None:
            args.workspace = address(held, "workspace", workspace, device, BYTES, written=True)
            args.workspace_bytes = workspace.nbytes
        elif size := self._workspace_sizes[m]:
            args.workspace_bytes = size
            if gpu is None:
                args.workspace = pointer_to(workspace := empty((size,), "uint8", device))
            else:
                args.workspace = borrowed = borrow_bytes(size, stream)
        try:
            status = self._library_run(self.handle, args)
        finally:
            if borrowed:
                return_bytes(borrowed)
        if status:
            check(status)
        return out  # type: ignore[no-any-return]
