"""Packed weights."""

import ctypes
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from . import abi
from .addresses import address
from .encoding import Encoding
from .handles import Handle, Owner
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Problem, packed_size
from .shards import outer_scales
from .tensors import (
    BYTES,
    Device,
    Tensor,
    copy_of,
    current_stream,
    empty,
    is_numpy,
    lent,
    mark_written,
    moved,
    pointer_to,
    private_alias,
    require_device,
    resolve,
    target_of,
    using,
)


class Weights(Owner):
    """Room for a problem's experts in the library's private layout. `repack` fills one.

    The library keeps the memory's address. Memory that is allocated here cannot be moved through
    `memory`. The caller's own can, so every use first checks that it has not been.
    """

    def __init__(
        self,
        problem: Problem,
        device: Device | str,
        memory: Tensor | None = None,
        *,
        _like: object = None,
        _original: "Weights | None" = None,
    ) -> None:
        self.problem = problem
        self.device = resolve(device)
        if problem.target != (target := target_of(device)):
            raise Error(f"problem.target is {problem.target}; {self.device} is {target}")
        self._is_callers = memory is not None
        if memory is None:
            memory = empty((packed_size(problem),), "uint8", self.device, _like)
        pointer = address([], "memory", memory, self.device, BYTES, written=True)
        self.memory: Tensor = memory if self._is_callers else lent(memory)
        self._memory: Tensor = private_alias(memory)
        self._place = self._current_place()
        self.handle = Handle(lib.nib_weights_destroy)
        with using(self.device):
            if _original:
                check(lib.nib_weights_adopt(_original.handle, pointer, memory.nbytes, self.handle))
            else:
                check(lib.nib_weights_create(problem.struct, pointer, memory.nbytes, self.handle))
        self._ranges: dict[int, int] = dict(_original._ranges if _original else {})
        self._unscaled: set[int] = set(_original._unscaled if _original else ())
        orders = _original._column_orders if _original else {}
        self._column_orders: dict[int, Tensor | None] = {
            expert: None if order is None else moved(order, self.device)
            for expert, order in orders.items()
        }
        self._made_from()

    def adopt(self, memory: Tensor) -> "Weights":
        """The same weights in `memory`, to which the caller has moved or copied all of these."""
        return Weights(self.problem, memory.device, memory, _original=self)

    def _current_place(self) -> tuple[int, int]:
        if is_numpy(self.memory):
            return pointer_to(self.memory), self.memory.nbytes
        storage = self._memory.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def _require_in_place(self) -> None:
        if self._is_callers and self._current_place() != self._place:
            raise Error("the memory that these weights were packed into has been moved or resized")

    def __copy__(self) -> Self:
        """Like a tensor's, a shallow copy has the same memory."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Packed memory is private to a version and a device, so it travels in standard form."""
        experts = {expert: self.unpack(expert) for expert in list(self._ranges)}
        place = empty((0,), "uint8", self.device, self._memory)  # it follows a map_location
        return {"problem": self.problem, "experts": experts, "place": place}

    def __setstate__(self, state: dict[str, Any]) -> None:
        place = state["place"]
        problem = dataclasses.replace(state["problem"], target=target_of(place.device))
        Weights.__init__(self, problem, place.device, _like=place)
        for expert, matrix in state["experts"].items():
            self.repack(matrix, expert)

    @property
    def range(self) -> int:
        """The widest spread of block-scale exponents within one row of any expert."""
        return max(self._ranges.values(), default=0)

    def _outer_scales_are_one(self) -> bool:
        """It unpacks only the experts that were given any."""
        scaled = (e for e in range(self.problem.experts) if e not in self._unscaled)
        return all((outer_scales(self.unpack(expert)) == 1).all() for expert in scaled)

    def _check_expert(self, expert: int) -> None:
        self._require_in_place()
        if not 0 <= expert < max(self.problem.experts, 1):
            raise Error(f"expert is {expert}; there are {self.problem.experts}")

    def repack(self, matrix: Matrix | Tensor, expert: int = 0) -> None:
        """Replaces one expert in place. Prepared operations and captured graphs see the change."""
        matrix, needed = self._source(matrix, expert), ctypes.c_int32()
        with using(self.device):
            stream = current_stream(self.device)
            check(lib.nib_pack(self.handle, expert, matrix.struct, stream, needed))
        self._note_packed(matrix, expert, needed.value)

    def repack_experts(self, matrices: Mapping[int, Matrix | Tensor]) -> None:
        """As `repack` for each, with two waits in all. If one is refused, none is changed."""
        sources = {expert: self._source(matrix, expert) for expert, matrix in matrices.items()}
        count = max(self.problem.experts, 1)
        pointers, ranges = (ctypes.POINTER(abi.Matrix) * count)(), (ctypes.c_int32 * count)()
        for expert, matrix in sources.items():
            pointers[expert] = ctypes.pointer(matrix.struct)
        with using(self.device):
            check(lib.nib_pack_experts(self.handle, pointers, current_stream(self.device), ranges))
        for expert, matrix in sources.items():
            self._note_packed(matrix, expert, ranges[expert])

    def _source(self, matrix: Matrix | Tensor, expert: int) -> Matrix:
        matrix = Matrix.of(matrix)
        require_device(f"matrix of expert {expert}", matrix.device, self.device)
        self._check_expert(expert)
        if matrix.column_order is not None:  # `unpack` needs it, whatever becomes of the caller's
            matrix._checked()
            matrix = matrix.replace(column_order=copy_of(matrix.column_order))
        return matrix

    def _note_packed(self, matrix: Matrix, expert: int, range: int) -> None:
        mark_written(self._memory)
        self._column_orders[expert] = matrix.column_order
        self._ranges[expert] = range
        if matrix.row_scales is None and matrix.tensor_scales is None:
            self._unscaled.add(expert)
        else:
            self._unscaled.discard(expert)

    def unpack(self, expert: int = 0) -> Matrix:
        """The same values in standard form, with any tensor scales folded into `row_scales`."""
        self._check_expert(expert)
        order = self._column_orders.get(expert)
        matrix = Matrix.empty(
            Encoding.of(self.problem.weights),
            self.problem.n,
            self.problem.k,
            self.device,
            row_scales=True,
            column_order=None if order is None else copy_of(order),
            like=self._memory,
        )
        with using(self.device):
            check(lib.nib_unpack(self.handle, expert, matrix.struct, current_stream(self.device)))
        return matrix


def pack(
    experts: Matrix | Tensor | Sequence[Matrix | Tensor],
    acts: Encoding | str = "bf16",
    *,
    halves: str | None = None,
    memory: Tensor | None = None,
) -> Weights:
    """Packs one [N, K] matrix, or one for each expert, for the device that holds them."""
    if not isinstance(experts, Sequence):
        experts = [experts]
    if not experts:
        raise Error("experts is empty; expected at least one matrix")
    first = Matrix.of(experts[0])
    target = target_of(first.device)
    problem = Problem(target, first.encoding, acts, first.rows, first.cols, len(experts), halves)
    weights = Weights(problem, first.device, memory, _like=first.data)
    weights.repack_experts(dict(enumerate(experts)))
    return weights
