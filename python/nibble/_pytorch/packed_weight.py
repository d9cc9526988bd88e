"""What a packed layer shows to code that expects torch.nn.Linear's `weight`."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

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

    Most readers want only its type or its device, and those cost nothing.
    """

    packed: Weights

    def __new__(cls, packed: Weights, dtype: torch.dtype) -> Self:
        shape = packed.problem.n, packed.problem.k
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        self.packed = packed
        return self

    def decoded(self) -> Tensor:
        return dequantize(self.packed.unpack()).to(self.dtype)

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
            return cls(args[0].packed, args[0].dtype)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False))
        given |= kwargs or {}
        for parameter in parameters:
            if parameter.is_write and isinstance(given.get(parameter.name), cls):
                refuse_write()
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)
