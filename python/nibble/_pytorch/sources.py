"""Where the weights of a model's layers come from, before they are packed."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._binding.checkpoint import Layer
from .._binding.encoding import Encoding
from .._binding.matrix import Matrix
from .experts import Layout

Opener = Callable[[int], contextlib.AbstractContextManager[Layer]]


@dataclass(frozen=True)
class Source:
    """A dense layer, or one matrix of every expert. `encoding` is None if it is not quantised."""

    open: Opener
    release: Callable[[], None]  # gives back the memory that reading took
    shape: tuple[int, int, int]  # experts, N, K
    halves: str | None = None
    encoding: Encoding | None = None


@dataclass(frozen=True)
class ExpertSources:
    """Either the two `stacks`, gate-and-up and down, or else each expert's `layers` by name."""

    stacks: Sequence[Source] = ()
    layers: Sequence[dict[str, Source]] = ()
    why_apart: str = ""
    must_pack: bool = False  # nothing else can load them


def is_transposed(linear: torch.nn.Module) -> bool:
    """GPT-2's layers hold [K, N]."""
    return type(linear).__name__ == "Conv1D" and hasattr(linear, "nf")


class Sources:
    """A model's own tensors. A subclass finds them elsewhere."""

    def __init__(self, model: Any) -> None:
        self.model, self.label = model, type(model).__name__

    def value(self, name: str) -> Tensor:
        parameter: Tensor = self.model.get_parameter(name)
        return parameter.detach()

    def release(self, name: str) -> None:
        pass

    def linear(self, name: str, module: torch.nn.Module) -> Source | None:
        prefix = f"{name}." if name else ""
        bias = None if module.bias is None else f"{prefix}bias"
        return self._of_tensors(f"{prefix}weight", bias, is_transposed(module), None)

    def experts(self, name: str, layout: Layout) -> ExpertSources | None:
        def stack(part: str, halves: str | None) -> Source:
            bias = f"{name}.{part}_bias" if layout.has_bias else None
            return self._of_tensors(f"{name}.{part}", bias, layout.is_transposed, halves)

        return ExpertSources(list(map(stack, layout.stacks, (layout.halves, None))))

    def _of_tensors(
        self, weight: str, bias: str | None, transposed: bool, halves: str | None
    ) -> Source:
        *count, rows, cols = self.model.get_parameter(weight).shape
        n, k = (cols, rows) if transposed else (rows, cols)

        def opener(expert: int) -> contextlib.AbstractContextManager[Layer]:
            matrix = self.value(weight).reshape(-1, rows, cols)[expert]
            matrix = (matrix.T if transposed else matrix).contiguous()
            own_bias = None if bias is None else self.value(bias).reshape(-1, n)[expert]
            return contextlib.nullcontext(Layer(Matrix.of(matrix), own_bias, None, None))

        return Source(opener, lambda: self.release(weight), ((count or [1])[0], n, k), halves)
