"""Packed weights."""

import ctypes
import weakref
from collections.abc import Sequence

from .encoding import Encoding
from .library import Error, check, lib
from .matrix import Matrix
from .planning import Problem, packed_size
from .tensors import (
    BYTES,
    Device,
    Tensor,
    address,
    current_stream,
    empty,
    require_device,
    resolve,
    target_of,
    using,
)


class Weights:
    """Room for a problem's experts in the library's private layout. `repack` fills one."""

    def __init__(
        self, problem: Problem, device: Device | str, memory: Tensor | None = None
    ) -> None:
        self.problem = problem
        self.device = resolve(device)
        if problem.target != (target := target_of(device)):
            raise Error(f"problem.target is {problem.target}; {self.device} is {target}")
        if memory is None:
            memory = empty((packed_size(problem),), "uint8", self.device)
        self.memory = memory
        self.handle = ctypes.c_void_p()
        pointer = address("memory", memory, self.device, BYTES, written=True)
        check(lib.nib_weights_create(problem.struct, pointer, memory.nbytes, self.handle))
        weakref.finalize(self, lib.nib_weights_destroy, self.handle)
        self._ranges: dict[int, int] = {}
        self._column_orders: dict[int, Tensor | None] = {}

    @property
    def range(self) -> int:
        """The widest spread of block-scale exponents within one row of any expert."""
        return max(self._ranges.values(), default=0)

    def _check_expert(self, expert: int) -> None:
        if not 0 <= expert < max(self.problem.experts, 1):
            raise Error(f"expert is {expert}; there are {self.problem.experts}")

    def repack(self, matrix: Matrix | Tensor, expert: int = 0) -> None:
        """Replaces one expert in place. Prepared operations and captured graphs see the change."""
        matrix = Matrix.of(matrix)
        require_device(f"matrix of expert {expert}", matrix.device, self.device)
        self._check_expert(expert)
        needed = ctypes.c_int32()
        with using(self.device):
            stream = current_stream(self.device)
            check(lib.nib_pack(self.handle, expert, matrix.struct, stream, needed))
        self._ranges[expert] = needed.value
        self._column_orders[expert] = matrix.column_order

    def unpack(self, expert: int = 0) -> Matrix:
        """The same values in standard form, with any tensor scales folded into `row_scales`."""
        self._check_expert(expert)
        matrix = Matrix.empty(
            Encoding.of(self.problem.weights),
            self.problem.n,
            self.problem.k,
            self.device,
            row_scales=True,
            column_order=self._column_orders.get(expert),
            like=self.memory,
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
    if memory is None:
        memory = empty((packed_size(problem),), "uint8", first.device, like=first.data)
    weights = Weights(problem, first.device, memory)
    for expert, matrix in enumerate(experts):
        weights.repack(matrix, expert)
    return weights
