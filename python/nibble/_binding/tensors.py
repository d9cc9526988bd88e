"""From PyTorch tensors and NumPy arrays to checked pointers, and PyTorch's device and stream.

Element types go by the names that the two share, such as "bfloat16". Only this module imports
PyTorch for the binding, which works without it.
"""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import abi
from .encoding import Encoding
from .library import Error, check, lib

_Function = TypeVar("_Function")

HAS_TORCH = importlib.util.find_spec("torch") is not None

if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch import Tensor as Tensor
    from torch.compiler import is_compiling as is_compiling
    from torch.nn import Parameter as Parameter

    Device: TypeAlias = torch.device
    DType: TypeAlias = torch.dtype
else:
    from numpy import dtype
    from numpy import ndarray as Tensor

    Device, DType, Parameter = str, dtype, None

    def is_compiling():
        return False


FLOAT_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
FLOATS = tuple(FLOAT_TYPES.values())
F32 = ("float32",)
BYTES = ("uint8",)
INT32 = ("int32",)
INDEX_TYPES = ("int32", "int64")
_FLOAT_FORMATS = {name: format for format, name in FLOAT_TYPES.items()}


def constant_when_compiling(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def keep_in_place(memory: Any) -> None:
    """Or a compiled CUDA graph would copy it. torch._dynamo.mark_static_address does the same."""
    if HAS_TORCH and isinstance(memory, Tensor):
        memory._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


@functools.cache
def type_name(dtype: object) -> str:
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")


def float_format(name: str, dtype: object) -> str:
    """Such as "bf16"."""
    if type_name(dtype) not in _FLOAT_FORMATS:
        raise Error(f"{name} is {dtype}; allowed: {', '.join(FLOATS)}")
    return _FLOAT_FORMATS[type_name(dtype)]


def is_numpy(array: object) -> bool:
    return hasattr(array, "__array_interface__")


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_numpy(value)


def dtype_named(name: str, numpy: bool = not HAS_TORCH) -> Any:
    if not numpy:
        return getattr(torch, name)
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    return importlib.import_module("numpy").dtype(name)


def allocator(
    shape: tuple[int, ...], dtype: str, device: Device, like: object = None, zeros: bool = False
) -> Callable[[], Tensor]:
    """Makes NumPy arrays if `like` is one or there is no PyTorch, and otherwise tensors."""
    if is_numpy(like) or not HAS_TORCH:
        numpy = importlib.import_module("numpy")
        make = numpy.zeros if zeros else numpy.empty
        return functools.partial(make, shape, dtype_named(dtype, numpy=True))
    if zeros:
        return functools.partial(torch.zeros, shape, dtype=dtype_named(dtype), device=device)
    # empty_strided takes half as long as empty.
    strides = tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]
    return functools.partial(
        torch.empty_strided, shape, strides, dtype=dtype_named(dtype), device=device
    )


def empty(shape: tuple[int, ...], dtype: str, device: Device, like: object = None) -> Tensor:
    return allocator(shape, dtype, device, like)()


def view_of(pointer: int, dtype: str, shape: tuple[int, ...], stride: int = 0) -> Tensor:
    """Host memory that stays the caller's. `stride` is the bytes between a matrix's rows."""
    native, count = dtype_named(dtype), math.prod(shape)
    step = stride // native.itemsize
    if step:
        count = (shape[0] - 1) * step + shape[1]
    if not count:
        return empty(shape, dtype, resolve("cpu"))
    memory: Any = (ctypes.c_uint8 * (count * native.itemsize)).from_address(pointer)
    if pointer % native.itemsize:
        memory = bytearray(memory)
    if not HAS_TORCH:
        strides = (stride, native.itemsize) if step else None
        return Tensor(shape, native, memory, 0, strides)
    flat = torch.frombuffer(memory, dtype=native)
    return flat.as_strided(shape, (step, 1)) if step else flat.view(shape)


def moved(array: Tensor, device: Device | str) -> Tensor:
    if is_numpy(array):
        require_device("a NumPy array", "cpu", device)
        return array
    return array.to(device)


def require_array(name: str, array: object) -> None:
    if not is_array(array):
        raise Error(f"{name} is a {type(array).__name__}; expected a tensor or a NumPy array")


def require_device(name: str, device: object, expected: object) -> None:
    if device != expected and str(device) != str(expected):
        raise Error(f"{name} is on {device}; expected {expected}")


def _strides(array: Any) -> tuple[float, ...]:
    """In elements."""
    if is_numpy(array):
        size = array.itemsize
        return tuple(step / size if step % size else step // size for step in array.strides)
    return tuple(array.stride())


def _is_contiguous(array: Any) -> bool:
    return bool(array.flags.c_contiguous if is_numpy(array) else array.is_contiguous())


def _has_whole_rows(array: Tensor) -> bool:
    if array.ndim != 2:
        return False
    (row_step, step), cols = _strides(array), array.shape[1]
    return (cols == 1 or step == 1) and row_step >= cols


def _require_like(
    name: str, array: Any, device: Device, dtypes: Collection[str], shape: tuple[int, ...] | None
) -> None:
    require_array(name, array)
    require_device(name, array.device, device)
    if type_name(array.dtype) not in dtypes:
        raise Error(f"{name} is {array.dtype}; expected {' or '.join(dtypes)}")
    if shape is not None and array.shape != shape:
        raise Error(f"{name} has shape {tuple(array.shape)}; expected {shape}")


def address(
    name: str,
    array: Any,
    device: Device,
    dtypes: Collection[str],
    shape: tuple[int, ...] | None = None,
    strided_rows: bool = False,
    written: bool = False,
) -> int:
    """The library sees only pointers, so this is the one place that can catch a wrong tensor."""
    _require_like(name, array, device, dtypes, shape)
    if not _is_contiguous(array) and not (strided_rows and _has_whole_rows(array)):
        expected = "rows that are contiguous and distinct" if strided_rows else "it contiguous"
        raise Error(f"{name} has strides {_strides(array)}; expected {expected}")
    if written and is_numpy(array) and not array.flags.writeable:
        raise Error(f"{name} is read-only")
    return pointer_to(array)


def strided_view(
    name: str,
    array: Any,
    device: Device,
    dtype: str,
    extents: tuple[int | None, ...],
    written: bool = False,
) -> tuple[int, list[int]]:
    """Its address, and its strides in bytes. An extent is None for an axis that the array lacks."""
    _require_like(name, array, device, (dtype,), tuple(e for e in extents if e is not None))
    if written and (_repeats_or_reverses(array) or is_numpy(array) and not array.flags.writeable):
        raise Error(f"{name} is read-only, or has a stride that is not positive")
    steps = iter(_strides(array))
    strides = [0 if e is None else round(next(steps) * array.itemsize) for e in extents]
    return pointer_to(array), strides


def _repeats_or_reverses(array: Any) -> bool:
    return any(
        step <= 0 and size > 1 for step, size in zip(_strides(array), array.shape, strict=True)
    )


def with_forward_strides(array: Any) -> Any:
    """A copy of an expanded or flipped array. Anything else comes back as it is."""
    if not is_array(array) or not _repeats_or_reverses(array):
        return array
    return array.copy() if is_numpy(array) else array.contiguous()


def pointer_to(array: Any) -> int:
    pointer: int = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    return pointer


def row_stride(array: Tensor) -> int:
    """In bytes, and 0 for adjacent rows: PyTorch gives a single row an arbitrary stride."""
    return 0 if _is_contiguous(array) else round(_strides(array)[0] * array.itemsize)


def element_count(array: Tensor) -> int:
    return array.nbytes // array.itemsize


def matrix_shape(name: str, array: Tensor) -> tuple[int, ...]:
    require_array(name, array)
    if array.ndim != 2:
        raise Error(f"{name} has shape {tuple(array.shape)}; expected two dimensions")
    return array.shape


def as_rows(name: str, array: Tensor) -> Tensor:
    """A view of a contiguous [..., cols] as [rows, cols]."""
    require_array(name, array)
    if array.ndim in (0, 2):
        return array
    if not _is_contiguous(array):
        raise Error(f"{name} has strides {_strides(array)}; expected it contiguous")
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def float_matrix(
    x: Tensor, device: Device, tensor_scale: Tensor | None = None, name: str = "x"
) -> abi.Matrix:
    matrix = abi.Matrix()
    matrix.rows, matrix.cols = matrix_shape(name, x)
    matrix.data = address(name, x, device, FLOATS, strided_rows=True)
    matrix.data_stride = row_stride(x)
    matrix.encoding.format = abi.parse("format", float_format(name, x.dtype))
    if tensor_scale is not None:
        matrix.tensor_scales = address("tensor_scale", tensor_scale, device, F32, (1,))
    return matrix


def out_type_of(out_type: str | None, acts: Encoding | str) -> str:
    """The name of Y's element type, with the library's default."""
    return FLOAT_TYPES[out_type or ("f16" if Encoding.of(acts).format == "f16" else "bf16")]


def resolve(device: Device | str) -> Device:
    """With its index, as tensors report it."""
    if not HAS_TORCH:
        if device != "cpu":
            raise Error(f"device is {device}; without PyTorch it must be cpu")
        return Device(device)
    device = torch.device(device)
    if device.type == "cuda":
        if device.index is not None:
            return device
        return torch.device("cuda", torch.cuda.current_device())
    if device.type != "cpu":
        raise Error(f"device is {device}; allowed: cpu, cuda")
    return torch.device("cpu")


def gpu_index(device: Device) -> int | None:
    """Of a resolved device."""
    return device.index if HAS_TORCH else None


def target_of(device: Device | str) -> str:
    """The target that serves a PyTorch device, such as "cpu" or "sm90"."""
    index = gpu_index(resolve(device))
    return "cpu" if index is None else _gpu_target(index)


@functools.cache
def _gpu_target(index: int) -> str:
    device = abi.Device()
    check(lib.nib_device_get(index, device))
    return abi.name_of("target", device.target)


# PyTorch's public forms of these take as long as a small kernel runs. Bytes are borrowed from its
# allocator, on the current GPU. Work that is already on their stream may use them once returned.
_bindings = vars(torch._C) if HAS_TORCH else {}
current_gpu: Callable[[], int] = _bindings.get("_cuda_getDevice", NotImplemented)
stream_of_gpu: Callable[[int], int] = _bindings.get("_cuda_getCurrentRawStream", NotImplemented)
borrow_bytes: Callable[[int, int], int] = _bindings.get(
    "_cuda_cudaCachingAllocator_raw_alloc", NotImplemented
)
return_bytes: Callable[[int], None] = _bindings.get(
    "_cuda_cudaCachingAllocator_raw_delete", NotImplemented
)


def current_stream(device: Device) -> int | None:
    index = gpu_index(device)
    return None if index is None else stream_of_gpu(index)


def is_current(device: Device) -> bool:
    index = gpu_index(device)
    return index is None or index == current_gpu()


@contextlib.contextmanager
def using(device: Device) -> Iterator[None]:
    """The library works in the caller's context, so make that the tensors' own."""
    if gpu_index(device) is None:
        yield
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # binds the context on a thread that has not used CUDA yet
        yield
