"""A matrix as the tensors of a checkpoint, and back.

NVFP4 is in ModelOpt's layout, which keeps the tensor scale itself and not its reciprocal. The rest
are in compressed-tensors' layouts.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.matrix import Matrix, block_arrays
from .._binding.quantizer import quantize
from .._binding.shards import outer_scales
from .._binding.tensors import FLOAT_TYPES, dtype_named, require_array

_INTEGER_BITS = {"int2": 2, "int3": 3, "int4": 4, "int8": 8}
_E4M3 = torch.float8_e4m3fn
_GPU_QUANTISED = tuple(map(Encoding, ("mxfp4", "nvfp4", "mxfp8", "fp8")))


def quantize_weights(weight: Tensor, to: Encoding | str, device: torch.device) -> Matrix:
    """Rounds to nearest. NVFP4 gets one tensor scale, as its checkpoints have."""
    encoding = Encoding.of(to)
    if encoding.format in FLOAT_TYPES:
        return Matrix(encoding, weight.to(device, dtype_named(FLOAT_TYPES[encoding.format])))
    if encoding.format.startswith(("q", "iq")):
        raise Error(f"weights is {encoding}; Nibble reads GGUF's types, but does not write them")
    weight = weight.to(device if encoding in _GPU_QUANTISED else "cpu").contiguous()
    largest = torch.stack(weight.aminmax()).abs().max().float()
    if not largest.isfinite():
        raise Error(f"a weight is {largest.item()}, which cannot be quantised")
    scale = None
    if encoding.format == "nvfp4":
        scale = (largest / (6 * 448)).clamp(min=2.0**-100).reshape(1)
    return quantize(weight, encoding, tensor_scale=scale).to(device)


def _codes(data: Tensor, bits: int, count: int) -> Tensor:
    """Rows of a little-endian bit stream as one byte for each code."""
    start = torch.arange(count, device=data.device) * bits
    padded = torch.nn.functional.pad(data.view(torch.uint8), (0, 1)).short()
    window = padded[:, start // 8] | padded[:, start // 8 + 1] << 8
    codes: Tensor = window >> (start % 8).short() & 2**bits - 1
    return codes.to(torch.uint8)


def _stream(codes: Tensor, bits: int) -> Tensor:
    """The inverse of _codes."""
    rows, count = codes.shape
    eights = torch.nn.functional.pad(codes, (0, -count % 8)).reshape(rows, -1, 8)
    words = (eights.long() << torch.arange(8, device=codes.device) * bits).sum(2, keepdim=True)
    stream: Tensor = words.view(torch.uint8)[..., :bits].flatten(1)
    return stream[:, : -(-count * bits // 8)].contiguous()


def _words(data: Tensor) -> Tensor:
    return torch.nn.functional.pad(data, (0, -data.shape[1] % 4)).contiguous().view(torch.int32)


def _uniform(scales: Tensor) -> Tensor:
    """A scalar if every row has the same scale."""
    return scales[0].clone() if bool((scales == scales[0]).all()) else scales


def _integer_tensors(matrix: Matrix) -> dict[str, Tensor]:
    bits, device = _INTEGER_BITS[matrix.encoding.format], matrix.device
    middle = 2 ** (bits - 1)
    data = matrix.data.view(torch.uint8) ^ (middle if bits == 8 else 0)  # stored with an offset
    tensors = {"weight_shape": torch.tensor([matrix.rows, matrix.cols], device=device)}
    if matrix.column_order is not None:
        position = matrix.column_order.argsort()
        data = _stream(_codes(data, bits, matrix.cols)[:, position], bits)
        tensors["weight_g_idx"] = (position // (matrix.encoding.group or matrix.cols)).int()
    if matrix.zero_points is not None:
        signed = matrix.zero_points - (0 if bits == 8 else middle)
        if bool(((signed >= -middle) & (signed < middle)).all()):
            zeros = _words(_stream((signed + middle).T.to(torch.uint8), bits)).T.contiguous()
        else:  # GPTQ's reach one further
            zeros = signed.to(torch.int16 if bits == 8 else torch.int8)
        tensors["weight_zero_point"] = zeros
    return tensors | {"weight_packed": _words(data)}


def to_tensors(matrix: Matrix) -> dict[str, Tensor]:
    """By the name that follows the layer's."""
    format, data, scales = matrix.encoding.format, matrix.data, matrix.scales
    outer = outer_scales(matrix)
    if format in _INTEGER_BITS:
        tensors = _integer_tensors(matrix)
    elif format in ("fp8", "mxfp8"):
        tensors = {"weight": data.view(_E4M3)}
    else:
        tensors = {"weight_packed" if format == "mxfp4" else "weight": data}
    if scales is not None:
        tensors["weight_scale"] = scales.view(_E4M3) if format == "nvfp4" else scales
    elif format == "fp8" or format in _INTEGER_BITS:
        return tensors | {"weight_scale": outer[:, None]}
    if format == "nvfp4" or bool((outer != 1).any()):
        tensors["weight_scale_2"] = _uniform(outer)
    return tensors


class Reader:
    """The entries of a state dict under a prefix. `used` has the keys that were read."""

    def __init__(self, entries: Mapping[str, Tensor], prefix: str, used: set[str]) -> None:
        self.entries, self.prefix, self.used = entries, prefix, used

    def under(self, name: str) -> "Reader":
        return Reader(self.entries, self.prefix + name, self.used)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.entries

    def get(self, name: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Raises KeyError with the whole key. A `dtype` of one byte stands for any such type."""
        key = self.prefix + name
        tensor = self.entries[key]
        self.used.add(key)
        require_array(key, tensor)
        if tensor.shape not in shapes:
            raise Error(f"{key} has shape {tuple(tensor.shape)}; expected {shapes[0]}")
        if dtype is None or tensor.dtype == dtype:
            return tensor.detach().contiguous()
        if tensor.itemsize == dtype.itemsize == 1:
            return tensor.contiguous().view(dtype)
        if tensor.is_floating_point() and dtype == torch.float32:
            return tensor.detach().float().contiguous()
        raise Error(f"{key} is {tensor.dtype}; expected {dtype}")


def _read_integers(source: Reader, encoding: Encoding, n: int, k: int) -> dict[str, Tensor]:
    bits = _INTEGER_BITS[encoding.format]
    middle, groups = 2 ** (bits - 1), -(-k // (encoding.group or k))
    if (shape := source.get("weight_shape", (2,)).tolist()) != [n, k]:
        raise Error(f"{source.prefix}weight_shape is {shape}; expected {[n, k]}")
    words = source.get("weight_packed", (n, -(-k * bits // 32)), dtype=torch.int32)
    data = words.view(torch.uint8)[:, : -(-k * bits // 8)] ^ (middle if bits == 8 else 0)
    arrays = {"data": data}
    if encoding.column_order:
        order = source.get("weight_g_idx", (k,)).argsort(stable=True)
        arrays = {
            "data": _stream(_codes(data, bits, k)[:, order], bits),
            "column_order": order.int(),
        }
    if encoding.zero_points:
        zeros = source.get("weight_zero_point", (-(-n * bits // 32), groups), (n, groups))
        if zeros.dtype == torch.int32:
            zeros = _codes(zeros.T.flatten().view(groups, -1), bits, n).T.short() - middle
        arrays["zero_points"] = (zeros.short() + (0 if bits == 8 else middle)).contiguous()
    return arrays


def from_tensors(
    source: Reader, encoding: Encoding, n: int, k: int, device: torch.device
) -> Matrix:
    """The inverse of to_tensors. An unquantised "weight" is quantised."""
    weight = source.entries.get(source.prefix + "weight")
    if isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1:
        matrix = quantize_weights(source.get("weight", (n, k)), _plain(encoding), device)
        return _in_encoding(matrix, encoding)
    format, layout = encoding.format, block_arrays(encoding, n, k, "row_major")

    def read(name: str, field: str) -> Tensor:
        return source.get(name, layout[field].shape, dtype=dtype_named(layout[field].dtypes[0]))

    if format in _INTEGER_BITS:
        arrays = _read_integers(source, encoding, n, k)
    else:
        arrays = {"data": read("weight_packed" if format == "mxfp4" else "weight", "data")}
    outer = "weight_scale_2" if format == "nvfp4" or source.has("weight_scale_2") else None
    if "scales" in layout:
        arrays["scales"] = read("weight_scale", "scales")
    elif format == "fp8" or format in _INTEGER_BITS:
        outer = "weight_scale"
    if outer:
        scales = source.get(outer, (n, 1), (n,), (1,), (), dtype=torch.float32)
        arrays["row_scales"] = scales.flatten().expand(n).contiguous()
    moved = {name: array.to(device) for name, array in arrays.items()}
    return Matrix(encoding, cols=k, **moved)  # type: ignore[arg-type]


def _plain(encoding: Encoding) -> Encoding:
    return dataclasses.replace(encoding, zero_points=False, column_order=False)


def _in_encoding(matrix: Matrix, encoding: Encoding) -> Matrix:
    """Symmetric weights in their own column order, under an encoding that could hold others."""
    arrays, device = {}, matrix.device
    if encoding.zero_points:
        shape = block_arrays(encoding, matrix.rows, matrix.cols, "row_major")["zero_points"].shape
        middle = 2 ** (_INTEGER_BITS[encoding.format] - 1) % 128
        arrays["zero_points"] = torch.full(shape, middle, dtype=torch.int16, device=device)
    if encoding.column_order:
        arrays["column_order"] = torch.arange(matrix.cols, dtype=torch.int32, device=device)
    return matrix.replace(encoding=encoding, **arrays)
