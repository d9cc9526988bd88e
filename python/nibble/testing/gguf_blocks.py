"""ggml's block types, decoded in float64 PyTorch. Those with grids need the gguf package."""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    cols: int
    size: int  # in bytes
    scales: dict[int, float]  # the offset of each F16 scale, and the typical size of its factor


BLOCKS = {
    "q8_1": Block(32, 36, {0: 74}),
    "q2_0": Block(64, 18, {0: 1.2}),
    "q4_0": Block(32, 18, {0: 4.6}),
    "q5_0": Block(32, 22, {0: 9.2}),
    "q8_0": Block(32, 34, {0: 74}),
    "q4_k": Block(256, 144, {0: 400, 2: 50}),
    "q5_k": Block(256, 176, {0: 800, 2: 50}),
    "q6_k": Block(256, 210, {208: 1400}),
    "iq4_nl": Block(32, 18, {0: 67}),
    "iq4_xs": Block(256, 136, {0: 1200}),
    "q4_1": Block(32, 20, {0: 12, 2: 1.5}),
    "q5_1": Block(32, 24, {0: 25, 2: 1.5}),
    "q2_k": Block(256, 84, {80: 23, 82: 12}),
    "q3_k": Block(256, 110, {108: 43}),
    "q1_0": Block(128, 18, {0: 1}),
    "tq1_0": Block(256, 54, {52: 0.8}),
    "tq2_0": Block(256, 66, {64: 1.2}),
    "iq1_s": Block(256, 50, {0: 7}),
    "iq1_m": Block(256, 56, {}),  # its scale is in the top nibbles of the last four odd bytes
    "iq2_xxs": Block(256, 66, {0: 54}),
    "iq2_xs": Block(256, 74, {0: 54}),
    "iq2_s": Block(256, 82, {0: 54}),
    "iq3_xxs": Block(256, 98, {0: 150}),
    "iq3_s": Block(256, 110, {0: 150}),
}
WITH_GRIDS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(data: Tensor, bits: int, span: int = 1) -> Tensor:
    """From each `span` bytes, all their lowest fields, then all the next, and so on."""
    shifts = torch.arange(0, 8, bits, device=data.device, dtype=torch.int16)[:, None]
    spans = data.short().unflatten(-1, (-1, 1, span))
    return torch.flatten((spans >> shifts) & (2**bits - 1), -3)


def _f16(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].flatten().clone().view(torch.float16).double()[:, None]


def _level(codes: Tensor) -> Tensor:
    return torch.tensor(LEVELS, device=codes.device)[codes.int()]


def _k_quant(blocks: Tensor, codes: Tensor) -> Tensor:
    first, second, rest = blocks[:, 4:16].int().split(4, dim=1)
    scales = torch.cat([first % 64, rest % 16 + first // 64 * 16], 1).repeat_interleave(32, 1)
    minima = torch.cat([second % 64, rest // 16 + second // 64 * 16], 1).repeat_interleave(32, 1)
    return _f16(blocks, 0) * scales * codes - _f16(blocks, 2) * minima


def _trits(data: Tensor, count: int) -> Tensor:
    """All the bytes' first digits in base 3, then all the next, and so on."""
    return torch.cat([data.int() * 3**place % 256 * 3 // 256 for place in range(count)], 1)


def _by_gguf_package(name: str, blocks: Tensor) -> Tensor:
    """Its FP32 holds these types' values exactly."""
    gguf = importlib.import_module("gguf")
    values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[name.upper()])
    return torch.from_numpy(values).to(blocks.device, torch.float64)


def _values(name: str, b: Tensor) -> Tensor:
    if name in WITH_GRIDS:
        return _by_gguf_package(name, b.contiguous())
    if name == "tq1_0":
        digits = _trits(b[:, :32], 5), _trits(b[:, 32:48], 5), _trits(b[:, 48:52], 4)
        return _f16(b, 52) * (torch.cat(digits, 1) - 1)
    if name == "tq2_0":
        return _f16(b, 64) * (_fields(b[:, :64], 2, 32) - 1)
    if name == "q2_k":
        small = b[:, :16].repeat_interleave(16, 1)
        return _f16(b, 80) * (small % 16) * _fields(b[:, 16:80], 2, 32) - _f16(b, 82) * (
            small // 16
        )
    if name == "q3_k":
        scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
        codes = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32)
        return _f16(b, 108) * scales.repeat_interleave(16, 1) * (codes - 4)
    if name == "q4_k":
        return _k_quant(b, _fields(b[:, 16:], 4, 32))
    if name == "q5_k":
        return _k_quant(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))
    if name == "q6_k":
        codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32)
        return _f16(b, 208) * b[:, 192:208].view(torch.int8).repeat_interleave(16, 1) * (codes - 32)
    d = _f16(b, 0)
    if name == "iq4_xs":
        scales = _fields(b[:, 4:8], 4) + 16 * _fields(b[:, 2:4], 2) - 32
        return d * scales.repeat_interleave(32, 1) * _level(_fields(b[:, 8:], 4, 16))
    if name == "q1_0":
        return d * (2 * _fields(b[:, 2:], 1) - 1)
    if name == "q2_0":
        return d * (_fields(b[:, 2:], 2) - 1)
    if name in ("q8_0", "q8_1"):
        return d * b[:, -32:].view(torch.int8)
    nibbles = _fields(b[:, -16:], 4, 16)
    if name == "q4_1":
        return d * nibbles + _f16(b, 2)
    if name == "q5_1":
        return d * (nibbles + 16 * _fields(b[:, 4:8], 1)) + _f16(b, 2)
    if name == "q5_0":
        return d * (nibbles + 16 * _fields(b[:, 2:6], 1) - 16)
    return d * (nibbles - 8 if name == "q4_0" else _level(nibbles))


def decode(name: str, data: Tensor) -> Tensor:
    """The values in rows of blocks."""
    block = BLOCKS[name]
    rows, count = len(data), data.shape[1] // block.size
    return _values(name, data.reshape(rows * count, block.size)).view(rows, count * block.cols)
