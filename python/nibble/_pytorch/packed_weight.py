"""What a packed layer shows to code that expects torch.nn.Linear's `weight`."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._binding.library import Error, Status
from .._binding.matrix import dequantize
from .._binding.weights import Weights

_SAME_VALUES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


def refuse_write() -> NoReturn:
    raise Error(
        "a packed weight cannot be written to or merged into: use load_state_dict, or change the "
        "weight before it is quantised",
        Status.UNSUPPORTED,
    )


class PackedWeight(Tensor):
    """A constant [N, K] tensor with no storage. It is decoded each time that it is computed with.

    Most readers want only its type or its device, and those cost nothing. A view of it holds its
    decoded `values`, and is read-only too, because a write to those would be lost.
    """

    packed: Weights
    _decoded: Tensor | None

    def __new__(cls, packed: Weights, dtype: torch.dtype, values: Tensor | None = None) -> Self:
        shape = (packed.problem.n, packed.problem.k) if values is None else values.shape
        strides = None if values is None else values.stride()
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=packed.device)
        self.packed, self._decoded = packed, values
        return self

    def decoded(self) -> Tensor:
        if self._decoded is not None:
            return self._decoded
        return dequantize(self.packed.unpack()).to(self.dtype)

    def _view(self, values: Tensor | None) -> Self:
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
            return type(self)(self.packed, self.dtype if values is None else values.dtype, values)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.packed.problem.weights}, {tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # These two would change only this object or a decoded copy, and so be lost.
        name = getattr(func, "__name__", "")
        if name in ("__set__", "__setitem__") and isinstance(args[0], cls):
            refuse_write()
        if name in ("numpy", "tolist", "data_ptr", "__reduce_ex__", "__deepcopy__", "__array__"):
            return func(args[0].decoded(), *args[1:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SAME_VALUES:
            return args[0]._view(args[0]._decoded)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False))
        given |= kwargs or {}
        for parameter in parameters:
            written = tree_leaves(given.get(parameter.name)) if parameter.is_write else ()
            if any(isinstance(tensor, cls) for tensor in written):
                refuse_write()
        plain, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        result = func(*plain, **kwargs)
        if func.is_view and isinstance(args[0], cls):
            return tree_map_only(Tensor, args[0]._view, result)
        return result
