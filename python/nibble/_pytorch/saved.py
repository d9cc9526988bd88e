"""Quantising a weight, and reading a packed module's matrices from a state dict."""

import copy
import dataclasses
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from .._binding import recipe, storage
from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.matrix import Matrix, block_arrays, dequantize
from .._binding.quantizer import quantize
from .._binding.tensors import FLOAT_TYPES, dtype_named, require_array

_GPU_QUANTISED = tuple(map(Encoding, ("mxfp4", "nvfp4", "mxfp8", "fp8")))


def largest_magnitude(weight: Tensor) -> float:
    largest = torch.stack(weight.aminmax()).abs().max().float()
    if not largest.isfinite():
        raise Error(f"a weight is {largest.item()}, which cannot be quantised")
    return largest.item()


def quantize_weights(
    weight: Tensor,
    to: Encoding | str,
    device: torch.device,
    largest: float = 0,
    scale_search: bool = False,
) -> Matrix:
    """Rounds to nearest. NVFP4 gets one tensor scale, as its checkpoints have. Layers that share
    it (recipe.fused_with) give the `largest` magnitude among them.
    """
    encoding = Encoding.of(to)
    if encoding.format in FLOAT_TYPES:
        return Matrix(encoding, weight.to(device, dtype_named(FLOAT_TYPES[encoding.format])))
    if not encoding.needs_outer_scale and not encoding.bytes(1, 256)[1]:
        raise Error(f"weights is {encoding}; Nibble reads GGUF's types, but does not write them")
    weight = weight.to(
        device if encoding in _GPU_QUANTISED and not scale_search else "cpu"
    ).contiguous()
    largest, scale = max(largest, largest_magnitude(weight)), None
    if encoding.format == "nvfp4":
        scale = weight.new_tensor([recipe.tensor_scale(largest)], dtype=torch.float32)
    return quantize(weight, encoding, tensor_scale=scale, scale_search=scale_search).to(device)


class Reader:
    """The entries of a state dict under a prefix. `used` has the keys that were read."""

    def __init__(self, entries: Mapping[str, Tensor], prefix: str, used: set[str]) -> None:
        self.entries, self.prefix, self.used = entries, prefix, used
        self._weight_names: dict[str, list[str]] = {}  # the names that begin so, by prefix
        for key in entries:
            if (name := key.rpartition(".")[2]).startswith("weight"):
                self._weight_names.setdefault(key.removesuffix(name), []).append(name)

    def under(self, name: str) -> "Reader":
        inner = copy.copy(self)
        inner.prefix += name
        return inner

    def has_weights(self) -> bool:
        return self.prefix in self._weight_names

    def get(self, name: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Raises KeyError with the whole key. With no `shapes`, any will do."""
        key = self.prefix + name
        tensor = self.entries[key]
        self.used.add(key)
        require_array(key, tensor)
        if shapes and tensor.shape not in shapes:
            raise Error(f"{key} has shape {tuple(tensor.shape)}; expected {shapes[0]}")
        if dtype not in (None, tensor.dtype):
            raise Error(f"{key} is {tensor.dtype}; expected {dtype}")
        return tensor.detach().contiguous()

    def matrix(self, encoding: Encoding, n: int, k: int, device: torch.device) -> Matrix:
        """The inverse of storage.to_tensors. An unquantised "weight" is quantised."""
        tensors = {name: self.get(name) for name in self._weight_names.get(self.prefix, ())}
        weight = tensors.get("weight")
        is_float = weight is not None and weight.is_floating_point() and weight.itemsize > 1
        if is_float and len(tensors) == 1:
            return _quantised(self.get("weight", (n, k)), encoding, device)
        layer, on_host = self.prefix[:-1] or "layer", {s: t.cpu() for s, t in tensors.items()}
        try:
            matrix = storage.from_tensors(layer, on_host, encoding, device)
        except Error:
            for name in () if is_float else _required_names(encoding):
                self.get(name)
            raise
        if (matrix.rows, matrix.cols) != (n, k):
            raise Error(f"the weights have shape {(matrix.rows, matrix.cols)}; expected {(n, k)}")
        if matrix.encoding == encoding:
            return matrix
        if not is_float:
            raise Error(f"the weights are {matrix.encoding}; expected {encoding}")
        return _quantised(dequantize(matrix), encoding, device)


@functools.cache
def _required_names(encoding: Encoding) -> list[str]:
    order = torch.arange(256, dtype=torch.int32) if encoding.column_order else None
    sample = Matrix.empty(encoding, 1, 256, torch.device("cpu"), column_order=order)
    return [name for name in storage.to_tensors(sample) if name != "weight_encoding"]


def _quantised(weight: Tensor, encoding: Encoding, device: torch.device) -> Matrix:
    """Symmetric and in its own column order, though the encoding could hold more."""
    plain = dataclasses.replace(encoding, zero_points=False, column_order=False)
    matrix, arrays = quantize_weights(weight, plain, device), {}
    if encoding.zero_points:
        shape = block_arrays(encoding, matrix.rows, matrix.cols, "row_major")["zero_points"].shape
        middle = 2 ** (encoding.bits - 1) % 128
        arrays["zero_points"] = torch.full(shape, middle, dtype=torch.int16, device=device)
    if encoding.column_order:
        arrays["column_order"] = torch.arange(matrix.cols, dtype=torch.int32, device=device)
    return matrix.replace(encoding=encoding, **arrays)
