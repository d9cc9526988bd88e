"""Calls that are like an earlier one, but for their addresses and their number of rows.

Checking every argument takes longer than a small kernel runs. So a call that passed leaves a
Repeat behind: its structs, and one guard, in PyTorch's C++, over the types, devices, shapes and
strides of all its tensors. The guard leaves out the rows, so one Repeat serves every M.
"""

import ctypes
import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .addresses import Held
from .tensors import PLAIN_TENSORS, is_differentiating, tensor_guard


class Extent(enum.Enum):
    FIXED = enum.auto()
    ROWS = enum.auto()  # its leading axes go with the call's rows
    FREE = enum.auto()  # a buffer, whose size is checked elsewhere


class Place(NamedTuple):
    """The field that holds an array's address."""

    struct: ctypes.Structure | None
    field: str
    extent: Extent = Extent.FIXED


class Repeat:
    """`settings` must be equal in a later call, and `call` is whatever its maker needs again."""

    def __init__(
        self,
        settings: object,
        arrays: Sequence[Any],
        places: Sequence[Place],
        leading: tuple[int, ...],
        call: Any,
    ) -> None:
        self.settings, self.call, self.axes = settings, call, len(leading)
        self.requires_grad = any(array is not None and array.requires_grad for array in arrays)
        self.absent = [index for index, array in enumerate(arrays) if array is None]
        self.places: list[tuple[Any, ...]] = []
        self.twins: list[tuple[int, int]] = []  # the guard takes no tensor twice
        guarded: dict[int, tuple[int, list[Any], list[Any]]] = {}
        for index, (tensor, (struct, field, extent)) in enumerate(zip(arrays, places, strict=True)):
            if tensor is None:
                continue
            free = {Extent.FIXED: 0, Extent.ROWS: len(leading), Extent.FREE: tensor.ndim}[extent]
            sizes, strides = [None] * free + [*tensor.shape[free:]], [*tensor.stride()]
            row_bytes = tensor.nbytes // math.prod(leading) if extent is Extent.ROWS else 0
            start, step = (0, row_bytes) if free else (tensor.nbytes, 0)
            if not tensor.is_contiguous():
                step = strides[0] * tensor.itemsize * len(tensor) // leading[0]
                last = sum(map(operator.mul, strides, tensor.shape)) - sum(strides)
                start = (last + 1) * tensor.itemsize - step * leading[0]
            # With one free axis and its usual stride, the guard alone shows a tensor contiguous.
            is_usual = free == 1 and strides[0] == math.prod(tensor.shape[1:])
            is_loose = free and not is_usual and tensor.is_contiguous()
            if is_loose:
                strides[:free] = [None] * free
            self.places.append((index, struct, field, free, row_bytes, start, step, is_loose))
            if (first := guarded.setdefault(id(tensor), (index, sizes, strides))[0]) != index:
                self.twins.append((first, index))
        indices, all_sizes, all_strides = map(list, zip(*guarded.values(), strict=True))
        self.guarded = operator.itemgetter(*indices if len(indices) > 1 else [slice(1)])
        self.guard = tensor_guard(self.guarded(arrays), all_sizes, all_strides)
        self.rows = 0  # of the call that it now serves

    def point(self, arrays: Sequence[Any], rows: int = 0) -> Held | None:
        """If the arrays pass, puts their addresses in place and returns their memory. The rows are
        the first array's, unless they are given.
        """
        for index in self.absent:
            if arrays[index] is not None:
                return None
        for first, second in self.twins:
            if arrays[first] is not arrays[second]:
                return None
        held: Held = []
        for index, struct, field, free, row_bytes, end, step, is_loose in self.places:
            tensor = arrays[index]
            if type(tensor) not in PLAIN_TENSORS or tensor.is_nested:  # which aborts the guard
                return None
            if free:
                size = tensor.nbytes
                if not row_bytes:
                    end = size
                elif size and size == (rows := rows or size // row_bytes) * row_bytes:
                    end += rows * step
                else:
                    return None
                if is_loose and not _is_like_first(tensor, arrays[0], index and row_bytes and free):
                    return None
            held.append(storage := tensor.untyped_storage())
            if (pointer := tensor.data_ptr()) + end > storage.data_ptr() + storage.nbytes():
                return None
            setattr(struct, field, pointer)
        if not self.guard(*self.guarded(arrays)) or is_differentiating(self.requires_grad):
            return None
        self.rows = rows or 1
        return held


def _is_like_first(tensor: Any, first: Any, axes: int) -> bool:
    """Contiguous, and with the same leading axes if there are several."""
    return bool(tensor.is_contiguous() and (axes < 2 or tensor.shape[:axes] == first.shape[:axes]))


def _can_repeat(array: Any, place: Place, leading: tuple[int, ...]) -> bool:
    if type(array) not in PLAIN_TENSORS or not array.nbytes:
        return False
    if getattr(place.struct, place.field) != array.data_ptr():  # a copy took its place
        return False
    has_row_stride = place.extent is Extent.ROWS and len(leading) == 1 and array.stride(0) > 0
    return has_row_stride or bool(array.is_contiguous())


class Repeats(list[Repeat]):
    """An operation's, the latest last. Whoever uses one takes it out, and appends it afterwards, so
    that no other thread has it meanwhile.
    """

    MOST = 8

    def keep(
        self,
        settings: object,
        arrays: Sequence[Any],
        places: Sequence[Place],
        leading: tuple[int, ...],
        call: Any,
    ) -> None:
        """Of a call that passed its checks. `leading` is the axes that make its rows."""
        pairs = [pair for pair in zip(arrays, places, strict=True) if pair[0] is not None]
        if not all(_can_repeat(*pair, leading) for pair in pairs):
            return
        if len({id(array) for array, _ in pairs}) != len({(id(a), p.extent) for a, p in pairs}):
            return  # one guard cannot serve a tensor in two roles
        if not is_differentiating(any(array.requires_grad for array, _ in pairs)):
            self.append(Repeat(settings, arrays, places, leading, call))
            del self[: -self.MOST]

    def take(
        self, settings: object, arrays: Sequence[Any], rows: int = 0
    ) -> tuple[Repeat, Held] | None:
        """One that now points at `arrays`, and their memory."""
        for _ in self:
            try:
                repeat = self.pop()
            except IndexError:  # another thread took it
                break
            try:
                if repeat.settings == settings and (held := repeat.point(arrays, rows)):
                    return repeat, held
            except RuntimeError:  # a tensor with no storage, such as a sparse one
                pass
            self.insert(0, repeat)
        return None
