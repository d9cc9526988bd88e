"""What the modules share: moving, copying and loading weights that stay packed."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.matrix import Matrix
from .._binding.planning import Options, Problem
from .._binding.tensors import (
    FLOAT_TYPES,
    dtype_named,
    float_format,
    resolve,
    sixteen_bit_type,
    target_of,
)
from .._binding.weights import Weights, pack
from .inputs import autocast
from .saved import Reader

Entries = Iterator[tuple[str, Tensor]]


class Packed(torch.nn.Module):
    """Packed memory is particular to a device and an activation format, and an operation holds its
    address. So moving, casting and copying a module unpack it, pack it and prepare it again.
    """

    def __init__(
        self,
        weights: dict[str, Weights],
        biases: dict[str, Tensor | None],
        constants: dict[str, Tensor | None],
        dtype: torch.dtype | None,
        group: "dist.ProcessGroup | None",
        options: Options,
    ) -> None:
        torch.nn.Module.__init__(self)
        if "out_type" in options:
            raise Error("out_type has no place in a module, whose output is of its dtype")
        acts = _acts(next(iter(weights.values())).problem).format
        self.dtype = dtype or (torch.float16 if acts == "f16" else torch.bfloat16)
        check_dtype(self.dtype)
        self.group, self.options = group, options
        self.adds_bias = group is None or dist.get_rank(group) == 0
        for name, bias in biases.items():
            parameter = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
            self.register_parameter(name, parameter)
        self.constants = constants  # not buffers, which a cast would round
        self._install(weights)

    def _install(self, weights: dict[str, Weights]) -> None:
        # Partial sums stay in FP32 until every rank's is added.
        dtype = self.dtype if self.group is None else torch.float32
        self._prepare(weights, dtype)
        self.weights = weights
        first = next(iter(weights.values()))
        self._device_type, acts = first.device.type, _acts(first.problem)
        self._input_dtype = sixteen_bit_type(acts) if acts.format in FLOAT_TYPES else self.dtype
        for name, packed in weights.items():
            self.register_buffer(f"packed_{name}", packed.memory, persistent=False)

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _forward(self, x: Any, residual: Any, *routing: Any) -> Tensor:
        raise NotImplementedError

    def _entries(self) -> Entries:
        raise NotImplementedError

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        """Checks entries, and gives the steps that store them."""
        raise NotImplementedError

    def _summed(self, y: Tensor, residual: Tensor | None) -> Tensor:
        dist.all_reduce(y, group=self.group)
        return (y if residual is None else y + residual).to(self.dtype)

    def _under_autocast(self, x: Any, residual: Tensor | None, *routing: Any) -> Tensor:
        """The product is in the module's type, and the result in the autocast's. A residual may
        then be of a wider one, so PyTorch adds it.
        """
        y = self._forward(autocast(x, self._input_dtype), None, *routing)
        y = y.to(torch.get_autocast_dtype(self._device_type))
        return y if residual is None else y + residual

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        here = next(iter(self.weights.values())).device
        probe = fn(torch.empty(1, dtype=self.dtype, device=here))
        device, dtype = resolve(probe.device), probe.dtype
        if (device, dtype) == (here, self.dtype):
            if probe.is_cpu and probe.is_shared():
                for parameter in self.parameters():
                    parameter.share_memory_()
            return self
        check_dtype(dtype)
        weights = {name: _converted(old, device, dtype) for name, old in self.weights.items()}
        previous, self.dtype = self.dtype, dtype
        try:
            self._install(weights)
        except Error:
            self.dtype = previous
            raise
        for parameter in self.parameters():
            parameter.data = fn(parameter.data)
            if parameter.grad is not None:
                parameter.grad.data = fn(parameter.grad.data)
        self.constants = {
            name: None if value is None else value.to(device)
            for name, value in self.constants.items()
        }
        return self

    def __getstate__(self) -> dict[str, Any]:
        unpacked = {
            name: (packed.problem, [packed.unpack(e) for e in range(packed.problem.experts)])
            for name, packed in self.weights.items()
        }
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        own = {f"packed_{name}" for name in self.weights}
        state.pop("_weight", None)
        buffers = {name: buffer for name, buffer in self._buffers.items() if name not in own}
        return state | {"weights": unpacked, "op": None, "_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._install(
            {
                name: pack(matrices, problem.acts, halves=problem.halves)
                for name, (problem, matrices) in state["weights"].items()
            }
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._entries():
            destination[prefix + name] = tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        used: set[str] = set()
        try:
            steps = list(self._read(Reader(state_dict, prefix, used)))
            with torch.no_grad():
                for step in steps:
                    step()
        except KeyError as missing:
            given = any(key.startswith(prefix) for key in state_dict)
            if given:  # part of a layer's tensors means nothing, even if `strict` is false
                error_msgs.append(f"{missing.args[0]} is missing, so its layer was not loaded")
            missing_keys.append(missing.args[0])
        except Error as error:
            hint = "; make the module with range=255" if error.status == Status.RANGE else ""
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}{hint}")
        else:
            unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in used]


def _acts(problem: Problem) -> Encoding:
    return Encoding.of(problem.acts)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise Error(f"dtype is {dtype}; a packed module must be torch.bfloat16 or torch.float16")


def _converted(old: Weights, device: torch.device, dtype: torch.dtype) -> Weights:
    """16-bit activations follow `dtype`, and so do the 16-bit weights that go with them."""
    problem, format = old.problem, float_format("dtype", dtype)
    encoding, acts = Encoding.of(problem.weights), _acts(problem)
    if acts.format in FLOAT_TYPES:
        acts = Encoding(format)
        encoding = acts if encoding.format in FLOAT_TYPES else encoding
    changes: dict[str, Any] = {"target": target_of(device), "weights": encoding, "acts": acts}
    new = Weights(dataclasses.replace(problem, **changes), device)
    for expert in range(problem.experts):
        matrix = old.unpack(expert).to(device)
        if encoding.format in FLOAT_TYPES:
            data = matrix.data.to(dtype_named(FLOAT_TYPES[encoding.format]))
            matrix = matrix.replace(encoding=encoding, data=data)
        new.repack(matrix, expert)
    return new


def describe(weights: Weights) -> str:
    return f"{weights.problem.weights} x {weights.problem.acts}"


def copying(into: Tensor, source: Reader, name: str) -> Callable[[], object]:
    value = source.get(name, tuple(into.shape))
    return lambda: into.copy_(value)


def repacking(weights: Weights, matrix: Matrix, expert: int) -> Callable[[], object]:
    return lambda: weights.repack(matrix.to(weights.device), expert)


def read_matrix(source: Reader, weights: Weights, rows: int) -> Matrix:
    problem = weights.problem
    return source.matrix(Encoding.of(problem.weights), rows, problem.k, weights.device)


def scale_steps(scale: Tensor | None, sources: list[Reader]) -> Iterator[Callable[[], object]]:
    """The largest of the experts' static scales clips none of them."""
    if scale is not None:
        values = [source.get("input_scale", (), (1,)).reshape(1) for source in sources]
        yield lambda: scale.copy_(torch.stack(values).amax(0))
