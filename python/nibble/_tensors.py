"""From PyTorch tensors to checked pointers, and PyTorch's device and stream."""

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from . import _abi
from ._library import Error, check, lib
from .encoding import Encoding

FLOAT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
F32 = (torch.float32,)
BYTES = (torch.uint8,)
INDEX_TYPES = (torch.int32, torch.int64)


def address(
    name: str,
    tensor: Tensor,
    device: torch.device,
    dtypes: Collection[torch.dtype],
    shape: tuple[int, ...] | None = None,
    strided_rows: bool = False,
) -> int:
    """The library sees only pointers, so this is the one place that can catch a wrong tensor."""
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.device != device:
        raise Error(f"{name} is on {tensor.device}; expected {device}")
    if tensor.dtype not in dtypes:
        raise Error(f"{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if shape is not None and tensor.shape != shape:
        raise Error(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    if not tensor.is_contiguous() and not (strided_rows and _has_whole_rows(tensor)):
        expected = "rows that are contiguous and distinct" if strided_rows else "it contiguous"
        raise Error(f"{name} has strides {tensor.stride()}; expected {expected}")
    return tensor.data_ptr()


def _has_whole_rows(tensor: Tensor) -> bool:
    cols = tensor.shape[1]
    return (cols == 1 or tensor.stride(1) == 1) and tensor.stride(0) >= cols


def row_stride(tensor: Tensor) -> int:
    """In bytes, and 0 for adjacent rows: PyTorch gives a single row an arbitrary stride."""
    return 0 if tensor.is_contiguous() else tensor.stride(0) * tensor.itemsize


def matrix_shape(name: str, tensor: Tensor) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise Error(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.ndim != 2:
        raise Error(f"{name} has shape {tuple(tensor.shape)}; expected two dimensions")
    return tensor.shape


def float_matrix(
    x: Tensor, device: torch.device, tensor_scale: Tensor | None = None, name: str = "x"
) -> _abi.Matrix:
    matrix = _abi.Matrix()
    matrix.rows, matrix.cols = matrix_shape(name, x)
    matrix.data = address(name, x, device, FLOAT_NAMES, strided_rows=True)
    matrix.data_stride = row_stride(x)
    matrix.encoding.format = _abi.parse("format", FLOAT_NAMES[x.dtype])
    if tensor_scale is not None:
        matrix.tensor_scales = address("tensor_scale", tensor_scale, device, F32, (1,))
    return matrix


def out_type_of(dtype: torch.dtype) -> str:
    if dtype not in FLOAT_NAMES:
        raise Error(f"out_dtype is {dtype}; allowed: {', '.join(map(str, FLOAT_NAMES))}")
    return FLOAT_NAMES[dtype]


def out_dtype_of(out_type: str | None, acts: Encoding | str) -> torch.dtype:
    """With the library's default."""
    return FLOAT_TYPES[out_type or ("f16" if Encoding.of(acts).format == "f16" else "bf16")]


def resolve(device: torch.device | str) -> torch.device:
    """With its index, as tensors report it."""
    device = torch.device(device)
    if device.type == "cuda":
        return device if device.index is not None else torch.device(torch.cuda.current_device())
    if device.type != "cpu":
        raise Error(f"device is {device}; allowed: cpu, cuda")
    return torch.device("cpu")


def target_of(device: torch.device | str) -> str:
    """The target that serves a PyTorch device, such as "cpu" or "sm90"."""
    index = resolve(device).index
    return "cpu" if index is None else _gpu_target(index)


@functools.cache
def _gpu_target(index: int) -> str:
    device = _abi.Device()
    check(lib.nib_device_get(index, device))
    return _abi.name_of("target", device.target)


def current_stream(device: torch.device) -> int | None:
    # torch.cuda.current_stream builds an object, which takes as long as a small kernel runs.
    index = device.index
    return None if index is None else torch._C._cuda_getCurrentRawStream(index)


def is_current(device: torch.device) -> bool:
    return device.index is None or device.index == torch._C._cuda_getDevice()


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """The library works in the caller's context, so make that the tensors' own."""
    if device.index is None:
        yield
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # binds the context on a thread that has not used CUDA yet
        yield
