"""The many kinds of input that a PyTorch module may be given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._binding.addresses import refuse_shrunk
from .._binding.library import Error
from .._binding.tensors import PLAIN_TENSORS, is_compiling, is_differentiated, is_traced

is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled


def is_direct(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a call may try the library without the dispatcher, since neither autograd nor a
    tracer has to see it. The library's own checks refuse the other unusual tensors.
    """
    if is_traced(x) or type(x) not in PLAIN_TENSORS:
        return False
    return not (is_differentiated(x, *others) or x.is_neg())


def autocast(x: Any, dtype: torch.dtype) -> Any:
    """Like PyTorch's own, it leaves FP64 and integers alone."""
    is_eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(dtype) if is_eligible else x


def on_dense(function: Callable[..., Tensor], x: Tensor, *others: Tensor | None) -> Tensor:
    """Calls `function` on the values of sparse or nested tensors. `others` have x's rows."""
    if not isinstance(x, Tensor):
        raise Error(f"x is a {type(x).__name__}; expected a tensor")
    if not x.is_nested:
        return function(*(None if a is None else _dense(a) for a in (x, *others)))
    if x.layout != torch.jagged:
        parts = [[None] * x.size(0) if a is None else a.unbind() for a in (x, *others)]
        results = [on_dense(function, *part) for part in zip(*parts, strict=True)]
        return torch.nested.as_nested_tensor(results)
    jagged: Any = x
    values = on_dense(function, x.values(), *(None if a is None else a.values() for a in others))
    return torch.nested.nested_tensor_from_jagged(
        values, jagged.offsets(), jagged.lengths(), jagged._ragged_idx
    )


def _dense(tensor: Tensor) -> Tensor:
    return contiguous(tensor if tensor.layout == torch.strided else tensor.to_dense())


def contiguous(tensor: Tensor) -> Tensor:
    """PyTorch's own copy would read past a storage that has shrunk."""
    if is_compiling():
        return tensor.contiguous()
    if tensor.is_contiguous():
        return tensor
    if type(tensor) in PLAIN_TENSORS and torch._C._has_storage(tensor):
        refuse_shrunk("an input", tensor, tensor.untyped_storage())
    return tensor.contiguous()
