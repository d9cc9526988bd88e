"""From arrays to checked addresses.

The library sees only pointers, so this is the one place that can catch a wrong array. PyTorch can
move, shrink or retype a tensor's memory at any time, so no address is kept from one call to the
next. Each function adds the memory to `held`, a list that its caller keeps until the library
returns: a call releases the interpreter's lock, and another thread may then swap a tensor's data.
"""

import math
from collections.abc import Collection
from typing import Any

from . import abi
from .library import Error
from .tensors import (
    F32,
    FLOAT_TYPES,
    FLOATS,
    PLAIN_TENSORS,
    Device,
    Tensor,
    is_numpy,
    pointer_to,
    require_array,
    require_device,
    shape_of,
    type_name,
)

Held = list[object]

FORMAT_VALUES = {name: abi.parse("format", format) for format, name in FLOAT_TYPES.items()}
_FLOAT_MATRICES = {
    name: bytes(abi.Matrix(encoding=abi.Encoding(value))) for name, value in FORMAT_VALUES.items()
}
_copy_matrix = abi.Matrix.from_buffer_copy


def plain_address(
    held: Held, array: Any, device: Device, dtypes: Collection[str], shape: tuple[int, ...] | None
) -> int:
    """Of an ordinary contiguous tensor that is as expected. 0 leaves it to the slower checks."""
    if type(array) not in PLAIN_TENSORS:
        return 0
    try:
        storage, pointer = array.untyped_storage(), array.data_ptr()
        if (
            0 <= pointer - storage.data_ptr() <= storage.nbytes() - array.nbytes
            and (shape is None or array.shape == shape)
            and type_name(array.dtype) in dtypes
            and array.device == device
            and array.is_contiguous()
        ):
            held.append(storage)
            return pointer  # type: ignore[no-any-return]
    except RuntimeError:  # sparse, nested or batched
        pass
    return 0


def address(
    held: Held,
    name: str,
    array: Any,
    device: Device,
    dtypes: Collection[str],
    shape: tuple[int, ...] | None = None,
    written: bool = False,
) -> int:
    """Of a contiguous array."""
    if pointer := plain_address(held, array, device, dtypes, shape):
        return pointer
    pointer = _require_like(held, name, array, device, dtypes, shape, written)
    if not _is_contiguous(array):
        raise Error(f"{name} has strides {_strides(array)}; expected it contiguous")
    return pointer


def counted(
    held: Held, name: str, array: Any, device: Device, dtypes: Collection[str]
) -> tuple[int, int]:
    """The address and the length of a contiguous array of any shape."""
    shape = shape_of(name, array)
    pointer = address(held, name, array, device, dtypes, shape)
    if 0 in shape:  # its address would pass for no array
        raise Error(f"{name} is empty")
    return pointer, math.prod(shape)


def strided_rows(
    held: Held,
    name: str,
    array: Any,
    device: Device,
    dtypes: Collection[str],
    shape: tuple[int, ...],
    written: bool = False,
) -> tuple[int, int]:
    """The address of a matrix, and the bytes between its rows, or 0 if they are adjacent. An array
    of another rank must be contiguous.
    """
    if pointer := plain_address(held, array, device, dtypes, shape):
        return pointer, 0
    if len(shape) != 2:
        return address(held, name, array, device, dtypes, shape, written), 0
    pointer = _require_like(held, name, array, device, dtypes, shape, written)
    if _is_contiguous(array):  # PyTorch gives a single row an arbitrary stride
        return pointer, 0
    row_step, step = strides = _strides(array)
    if (shape[1] != 1 and step != 1) or row_step < shape[1]:
        raise Error(f"{name} has strides {strides}; expected rows that are contiguous and distinct")
    return pointer, round(row_step * array.itemsize)


def strided_view(
    held: Held,
    name: str,
    array: Any,
    device: Device,
    dtypes: Collection[str],
    extents: tuple[int | None, ...],
    written: bool = False,
) -> tuple[int, list[int]]:
    """Its address, and its strides in bytes. An extent is None for an axis that the array lacks.

    The library has no stride that repeats or reverses an axis, so such an input is copied.
    """
    shape = tuple(extent for extent in extents if extent is not None)
    pointer = _require_like(held, name, array, device, dtypes, shape, written)
    if any(step <= 0 and size > 1 for step, size in zip(_strides(array), shape, strict=True)):
        if written:
            raise Error(f"{name} is read-only, or has a stride that is not positive")
        held.append(array := array.copy() if is_numpy(array) else array.contiguous())
        pointer = pointer_to(array)
    steps = iter(_strides(array))
    return pointer, [0 if e is None else round(next(steps) * array.itemsize) for e in extents]


def float_matrix(
    x: Tensor,
    device: Device,
    tensor_scale: Tensor | None = None,
    name: str = "x",
    leading_axes: bool = False,
) -> abi.Matrix:
    """With `leading_axes`, a contiguous [..., cols] counts as a matrix too."""
    held: Held = []
    shape = shape_of(name, x)
    if len(shape) != 2 and not (leading_axes and shape):
        raise Error(f"{name} has shape {tuple(shape)}; expected two dimensions")
    pointer, stride = plain_address(held, x, device, FLOATS, shape), 0
    if not pointer:
        pointer, stride = strided_rows(held, name, x, device, FLOATS, shape)
    matrix = _copy_matrix(_FLOAT_MATRICES[type_name(x.dtype)])
    matrix.rows, matrix.cols = shape if len(shape) == 2 else (math.prod(shape[:-1]), shape[-1])
    matrix.data, matrix.data_stride, matrix.held = pointer, stride, held
    if tensor_scale is not None:
        matrix.tensor_scales = address(held, "tensor_scale", tensor_scale, device, F32, (1,))
    return matrix


def _strides(array: Any) -> tuple[float, ...]:
    """In elements."""
    if is_numpy(array):
        size = array.itemsize
        return tuple(step / size if step % size else step // size for step in array.strides)
    return tuple(array.stride())


def _is_contiguous(array: Any) -> bool:
    return bool(array.flags.c_contiguous if is_numpy(array) else array.is_contiguous())


def _require_like(
    held: Held,
    name: str,
    array: Any,
    device: Device,
    dtypes: Collection[str],
    shape: tuple[int, ...] | None,
    written: bool,
) -> int:
    """Checks all but the strides, and returns the address."""
    require_array(name, array)
    require_device(name, array.device, device)
    if type_name(array.dtype) not in dtypes:
        raise Error(f"{name} is {array.dtype}; expected {' or '.join(dtypes)}")
    if not is_numpy(array):
        held.append(require_memory(name, array))
    elif written and not array.flags.writeable:
        raise Error(f"{name} is read-only")
    else:
        held.append(array)
    if shape is not None and array.shape != shape:
        raise Error(f"{name} has shape {tuple(array.shape)}; expected {tuple(shape)}")
    return pointer_to(array)


def require_memory(name: str, tensor: Any) -> object:
    """Returns the storage, which may not hold the tensor's values after a `resize_` of its own."""
    try:
        storage, _ = tensor.untyped_storage(), tensor.shape  # a nested tensor has none
        is_real = storage.device == tensor.device
        is_real = is_real and (tensor.is_meta or storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        is_real = False
    if not is_real or tensor.is_neg():
        raise Error(f"{name} is sparse, nested, lazy or traced; expected values that lie in memory")
    refuse_shrunk(name, tensor, storage)
    return storage


def refuse_shrunk(name: str, tensor: Any, storage: Any) -> None:
    last = sum(step * (size - 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if tensor.numel() and needed > storage.nbytes():
        raise Error(f"{name} needs {needed} bytes, but its storage has only {storage.nbytes()}")
