"""The arithmetic contract in float64 PyTorch. It never calls the library that it checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import Encoding, Matrix
from . import gguf_blocks

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
INTEGER_BITS = {"int2": 2, "int3": 3, "int4": 4, "int8": 8}
FIXED_BLOCKS = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}


def k_multiple(*encodings: Encoding | str) -> int:
    """What K must be a multiple of."""
    lengths = FIXED_BLOCKS | {name: block.cols for name, block in gguf_blocks.BLOCKS.items()}
    return max(lengths.get(Encoding.of(encoding).format, 1) for encoding in encodings)


def _minifloats(exponent_bits: int, mantissa_bits: int) -> list[float]:
    bias = 2 ** (exponent_bits - 1) - 1
    magnitudes = [
        math.ldexp((exponent > 0) + mantissa / 2**mantissa_bits, max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(2**mantissa_bits)
    ]
    return magnitudes + [-magnitude for magnitude in magnitudes]


E2M1 = _minifloats(2, 1)
E4M3 = [math.nan if abs(value) > 448 else value for value in _minifloats(4, 3)]
E8M0 = [math.ldexp(1, code - 127) for code in range(255)] + [math.nan]


def look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.float64, device=codes.device)[codes.int()]


def _bit_fields(data: Tensor, bits: int, cols: int) -> Tensor:
    start = torch.arange(cols, dtype=torch.int32, device=data.device) * bits
    following = (start // 8 + 1).clamp(max=data.shape[1] - 1)
    window = data[:, start // 8].int() | (data[:, following].int() << 8)
    return (window >> (start % 8)) & ((1 << bits) - 1)


def elements(matrix: Matrix) -> Tensor:
    """Stored elements, less the default zero point if the matrix has none of its own.

    Those of a GGUF type come with their block scales applied.
    """
    name = matrix.encoding.format
    if name in FLOATS:
        return matrix.data.double()
    data = matrix.data.view(torch.uint8)
    if name in gguf_blocks.BLOCKS:
        return gguf_blocks.decode(name, data)
    if name in ("mxfp4", "nvfp4"):
        return look_up(E2M1, _bit_fields(data, 4, matrix.cols))
    if name in ("mxfp8", "fp8"):
        return look_up(E4M3, data)
    if name == "int8":
        return data.view(torch.int8).double()
    bits = INTEGER_BITS[name]
    zero_point = 0 if matrix.encoding.zero_points else 2 ** (bits - 1)
    return _bit_fields(data, bits, matrix.cols).double() - zero_point


def tiled_offsets(rows: int, columns: int, padded_columns: int, device: torch.device) -> Tensor:
    """Where each scale lies in the 128 x 4 layout."""
    row = torch.arange(rows, device=device)[:, None]
    column = torch.arange(columns, device=device)
    tile = row // 128 * (padded_columns // 4) + column // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4


def block_scales(matrix: Matrix) -> Tensor:
    """[rows, blocks], for a matrix that has them."""
    encoding, scales = matrix.encoding, matrix.scales
    assert scales is not None
    if encoding.format not in FIXED_BLOCKS:
        rows = torch.arange(matrix.rows, device=matrix.device)
        return scales.double()[rows // max(encoding.group_rows, 1)]
    codes = scales.view(torch.uint8)
    if matrix.scale_layout == "128x4":
        blocks = matrix.cols // FIXED_BLOCKS[encoding.format]
        codes = codes.flatten()[tiled_offsets(matrix.rows, blocks, codes.shape[1], codes.device)]
    return look_up(E4M3 if encoding.format == "nvfp4" else E8M0, codes)


def decode(matrix: Matrix | Tensor) -> Tensor:
    """Every value, with every scale applied."""
    if isinstance(matrix, Tensor):
        return matrix.double()
    values = elements(matrix)
    width = FIXED_BLOCKS.get(matrix.encoding.format) or matrix.encoding.group or matrix.cols
    block = torch.arange(matrix.cols, device=matrix.device) // width
    if matrix.zero_points is not None:
        values -= matrix.zero_points[:, block]
    if matrix.scales is not None:
        values *= block_scales(matrix)[:, block]
    if matrix.row_scales is not None:
        values *= matrix.row_scales[:, None]
    if matrix.tensor_scales is not None:
        count = len(matrix.tensor_scales)
        parts = values.split_with_sizes(matrix.slice_rows or [matrix.rows // count] * count)
        for part, scale in zip(parts, matrix.tensor_scales, strict=True):
            part *= scale
    if matrix.column_order is not None:
        values = values[:, matrix.column_order.argsort()]
    return values


def tolerance(route: str, weights: Encoding, acts: Encoding) -> float:
    """The allowed error of a sum, as a share of the sum of its terms' magnitudes."""
    if route == "fp8":
        return 2**-8
    rounded = sum(
        e.format in gguf_blocks.BLOCKS or (e.group > 0 and e.format not in FIXED_BLOCKS)
        for e in (weights, acts)
    )
    return 2**-12 + rounded * {"bf16": 2**-8, "f16": 2**-11}.get(route, 0.0)


def gate_and_up(z: Tensor, halves: str | None) -> Sequence[Tensor]:
    return z.chunk(2, dim=1) if halves == "split" else (z[:, 0::2], z[:, 1::2])


def _normal(z: Tensor) -> Tensor:
    return (1 + (z / math.sqrt(2)).erf()) / 2


def _normal_by_tanh(z: Tensor) -> Tensor:
    return (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh()) / 2


# Each activation but relu2 is z times a curve of z.
Curves = dict[str, Callable[[Tensor], Tensor]]
PLAIN: Curves = {"silu": torch.sigmoid, "gelu": _normal, "gelu_tanh": _normal_by_tanh}
GATED: Curves = {
    "swiglu": torch.sigmoid,
    "swiglu_clamped": torch.sigmoid,
    "geglu": _normal,
    "geglu_tanh": _normal_by_tanh,
}
ACTIVATIONS = (*PLAIN, "relu2", *GATED)


def constants_in(options: Mapping[str, Any]) -> dict[str, float]:
    """The alpha and limit among an operation's options, as `Expected.activated` takes them."""
    return {name: options.get(f"activation_{name}", 0) for name in ("alpha", "limit")}


@dataclass(frozen=True)
class Expected:
    """Exact values, and how far from each a result may be before it is rounded for output."""

    values: Tensor
    slack: Tensor

    @staticmethod
    def product(x: Tensor, w: Tensor, eps: float) -> "Expected":
        return Expected(x @ w.T, eps * (x.abs() @ w.abs().T))

    def plus(self, bias: Tensor) -> "Expected":
        """Or plus a residual."""
        return Expected(self.values + bias, self.slack + 2**-22 * bias.double().abs())

    def times(self, row_weights: Tensor) -> "Expected":
        return Expected(self.values * row_weights[:, None], self.slack * row_weights[:, None].abs())

    def activated(
        self, activation: str | None, halves: str | None = None, alpha: float = 0, limit: float = 0
    ) -> "Expected":
        """An `alpha` or a `limit` of 0 is the activation's own."""
        if activation is None:
            return self
        z, slack = self.values, self.slack + 2**-20 * self.values.abs()  # FP32 exp and erf
        steepest = 1.13  # of every curve here but the square
        if activation == "relu2":
            return Expected(z.clamp(min=0) ** 2, slack * (2 * z.abs() + slack))
        if activation in PLAIN:
            return Expected(z * PLAIN[activation](z), steepest * slack)
        own = (1.702, 7, 1) if activation == "swiglu_clamped" else (1, math.inf, 0)
        alpha, limit = alpha or own[0], limit or own[1]
        gate, up = gate_and_up(z, halves)
        gate_slack, up_slack = gate_and_up(slack, halves)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + own[2]
        gate = gate * GATED[activation](alpha * gate)
        slack = gate.abs() * up_slack + steepest * gate_slack * (up.abs() + up_slack)
        return Expected(gate * up, slack)

    def check(self, y: Tensor, context: str = "") -> None:
        """Raises AssertionError unless every element is within its bound."""
        output = torch.finfo(y.dtype)
        rounding = output.eps / 2 * (self.values.abs() + self.slack + output.tiny)
        allowed = self.slack + rounding + 2**-22 * self.values.abs()
        close = (y.double() - self.values).abs() <= allowed
        require_all(close | (y.isnan() & self.values.isnan()), y, self.values, context)


def _runs(mask: Tensor) -> str:
    """The set positions, such as "0-7,16 (9)"."""
    positions = mask.nonzero().flatten().tolist()
    present = set(positions)
    starts = [p for p in positions if p - 1 not in present]
    ends = [p for p in positions if p + 1 not in present]
    runs = [f"{a}-{b}" if b > a else f"{a}" for a, b in zip(starts, ends, strict=True)]
    return ",".join(runs[:5] + ["..."] * (len(runs) > 5)) + f" ({len(positions)})"


def require_all(good: Tensor, got: Tensor, want: Tensor, context: str) -> None:
    """Raises AssertionError with one line that says where a matrix is wrong."""
    __tracebackhide__ = True
    if good.all():
        return
    bad = ~good
    examples = ", ".join(
        f"[{r},{c}] {got[r, c].item():.7g}/{want[r, c].item():.7g}"
        for r, c in bad.nonzero()[:4].tolist()
    )
    raise AssertionError(
        f"{context}: {int(bad.sum())} of {bad.shape[0]}x{bad.shape[1]} wrong,"
        f" {int((bad & got.isnan()).sum())} NaN; rows {_runs(bad.any(1))};"
        f" cols {_runs(bad.any(0))}; got/want {examples}"
    )
