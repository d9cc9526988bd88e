"""PyTorch tensors and NumPy arrays as one kind of array, and PyTorch's device and stream.

Element types go by the names that the two share, such as "bfloat16". Only this module imports
PyTorch for the binding, which works without it.
"""

import contextlib
import ctypes
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from . import abi
from .encoding import Encoding
from .library import Error, check, lib

_Function = TypeVar("_Function")

HAS_TORCH = importlib.util.find_spec("torch") is not None

if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch import Tensor as Tensor
    from torch.autograd import forward_ad
    from torch.compiler import is_compiling as is_compiling

    Device: TypeAlias = torch.device
    DType: TypeAlias = torch.dtype
    PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
    _is_grad_enabled = torch.is_grad_enabled

    def is_differentiating(requires_grad: bool) -> bool:
        """Whether autograd may want the derivative of a result, given this of its inputs."""
        return requires_grad and _is_grad_enabled() or forward_ad._current_level >= 0

else:
    from numpy import dtype
    from numpy import ndarray as Tensor

    Device, DType, PLAIN_TENSORS = str, dtype, frozenset()

    def is_compiling():
        return False

    def is_differentiating(requires_grad):
        return False


FLOAT_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
FLOATS = tuple(FLOAT_TYPES.values())
F32 = ("float32",)
BYTES = ("uint8",)
INT32 = ("int32",)
INDEX_TYPES = ("int32", "int64")
_FLOAT_FORMATS = {name: format for format, name in FLOAT_TYPES.items()}
_models: dict[tuple[str, Device], Tensor] = {}


def constant_when_compiling(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_differentiated(*arrays: Any) -> bool:
    """Of a result of these tensors or quantised activations. Others may be among them."""
    if is_differentiating(False):  # in the forward mode
        duals = (forward_ad.unpack_dual(array) for array in arrays if isinstance(array, Tensor))
        if any(dual.tangent is not None for dual in duals):
            return True
    for array in arrays:
        if array is not None and getattr(array, "requires_grad", False):
            return is_differentiating(True)
    return False


def is_traced(x: Any, *written: object) -> bool:
    """Whether a call on `x` must be a custom op, for the compiler, another tracer or a dispatch
    mode to see it. Only the compiler's can have arrays to write, which it then refuses.
    """
    if is_compiling():
        return True
    if not HAS_TORCH or not (_dispatch_modes() or _is_jit_tracing()):
        return False
    return not is_numpy(x if is_array(x) else x.data) and all(array is None for array in written)


def tensor_guard(tensors: Sequence[Any], sizes: object, strides: object) -> Callable[..., bool]:
    """The compiler's own test that tensors are like these, where None is any size or stride. It
    also compares their dispatch keys, and so notices sparse, batched and lazily negated ones.
    """
    guards = _bindings["_dynamo"].guards.TensorGuards
    guard = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guard.check  # type: ignore[no-any-return]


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
    return type(value) in PLAIN_TENSORS or isinstance(value, Tensor) or is_numpy(value)


def dtype_named(name: str, numpy: bool = not HAS_TORCH) -> Any:
    if not numpy:
        return getattr(torch, name)
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    return importlib.import_module("numpy").dtype(name)


def _model(dtype: str, device: Device) -> Tensor:
    """An empty tensor, whose methods allocate sooner than torch.empty, having no keywords."""
    if (model := _models.get((dtype, device))) is None:
        with torch._C._DisableTorchDispatch():
            model = torch.empty(0, dtype=dtype_named(dtype), device=device)
        _models[dtype, model.device] = model
    return model


def allocator(
    dtype: str, device: Device, like: object = None, zeroed: bool = False
) -> Callable[..., Tensor]:
    """Takes sizes. Makes NumPy arrays if `like` is one or there is no PyTorch, or else tensors."""
    if type(like) in PLAIN_TENSORS or (HAS_TORCH and (like is None or not is_numpy(like))):
        return _model(dtype, device).new_zeros if zeroed else _model(dtype, device).new_empty
    numpy, native = importlib.import_module("numpy"), dtype_named(dtype, numpy=True)
    return lambda *shape: (numpy.zeros if zeroed else numpy.empty)(shape, native)


def empty(shape: tuple[int, ...], dtype: str, device: Device, like: object = None) -> Tensor:
    allocate = allocator(dtype, device, like)
    return allocate(*shape) if shape else allocate(1).reshape(())


def copy_of(array: Any) -> Any:
    return array.copy() if is_numpy(array) else array.detach().clone()


def lent(memory: Any) -> Any:
    """An array over the same bytes that cannot free or move them, as a tensor's `resize_` and
    `share_memory_` do to its storage. This one has a storage of its own, which holds the first.
    """
    if is_numpy(memory):
        return memory[:]
    return torch.utils.dlpack.from_dlpack(_bindings["_to_dlpack"](memory))


def private_alias(memory: Any) -> Any:
    """Of contiguous bytes. `set_` and `.data` on the original leave it alone."""
    if is_numpy(memory):
        return memory.reshape(-1)
    with torch.inference_mode(False):  # or it could not be saved for a backward pass
        alias = torch.empty(0, dtype=torch.uint8, device=memory.device)
        alias.set_(memory.untyped_storage(), memory.storage_offset(), (memory.numel(),), (1,))
    # Or a compiled CUDA graph would copy it. torch._dynamo.mark_static_address does the same.
    alias._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return alias


def mark_written(array: object) -> None:
    """Autograd then refuses a backward pass that needs what the array held before."""
    if HAS_TORCH and isinstance(array, Tensor):
        torch._C._increment_version((array,))


def view_of(
    pointer: int, dtype: str, shape: tuple[int, ...], stride: int = 0, owner: object = None
) -> Tensor:
    """Host memory of `owner`, which the view keeps. `stride` is the bytes between rows."""
    native, count = dtype_named(dtype), math.prod(shape)
    step = stride // native.itemsize
    if step:
        count = (shape[0] - 1) * step + shape[1]
    if not count:
        return empty(shape, dtype, resolve("cpu"))
    memory: Any = (ctypes.c_uint8 * (count * native.itemsize)).from_address(pointer)
    memory.owner = owner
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


def pointer_to(array: Any) -> int:
    is_tensor = type(array) in PLAIN_TENSORS or not is_numpy(array)
    return array.data_ptr() if is_tensor else array.ctypes.data  # type: ignore[no-any-return]


def address_getter(like: object) -> Callable[[Any], int]:
    """A quicker pointer_to, for what an allocator with this `like` makes."""
    return pointer_to if is_numpy(like) or not HAS_TORCH else Tensor.data_ptr


def shape_of(name: str, array: Tensor) -> tuple[int, ...]:
    if type(array) not in PLAIN_TENSORS:
        require_array(name, array)
    try:
        return array.shape
    except RuntimeError:
        raise Error(f"{name} is nested; expected an array with one shape") from None


def matrix_shape(name: str, array: Tensor) -> tuple[int, ...]:
    if len(shape := shape_of(name, array)) != 2:
        raise Error(f"{name} has shape {tuple(shape)}; expected two dimensions")
    return shape


def out_type_of(out_type: str | None, acts: Encoding | str) -> str:
    """The name of Y's element type, with the library's default."""
    return FLOAT_TYPES[out_type or ("f16" if Encoding.of(acts).format == "f16" else "bf16")]


def sixteen_bit_type(acts: Encoding) -> Any:
    """One in which an operation with these activations takes its input."""
    return dtype_named(out_type_of(None, acts))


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
_dispatch_modes: Callable[[], int] = _bindings.get("_len_torch_dispatch_stack", NotImplemented)
_is_jit_tracing: Callable[[], bool] = _bindings.get("_is_tracing", NotImplemented)
current_gpu: Callable[[], int] = _bindings.get("_cuda_getDevice", NotImplemented)
stream_of_gpu: Callable[[int], int] = _bindings.get("_cuda_getCurrentRawStream", NotImplemented)
borrow_bytes: Callable[[int, int], int] = _bindings.get(
    "_cuda_cudaCachingAllocator_raw_alloc", NotImplemented
)
return_bytes: Callable[[int], None] = _bindings.get(
    "_cuda_cudaCachingAllocator_raw_delete", NotImplemented
)


def current_stream(device: Device) -> int | None:
    index = device.index if HAS_TORCH else None
    return None if index is None else stream_of_gpu(index)


@contextlib.contextmanager
def using(device: Device) -> Iterator[None]:
    """The library works in the caller's context, so make that the tensors' own."""
    if gpu_index(device) is None:
        yield
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # binds the context on a thread that has not used CUDA yet
        yield
