"""What every operation's calls share: the launch, size queries and the way to its custom op."""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from .handles import Handle
from .library import Error, check
from .matrix import Matrix
from .tensors import (
    HAS_TORCH,
    Device,
    Tensor,
    current_gpu,
    pointer_to,
    using,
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
    gpu = device.index if HAS_TORCH else None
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
