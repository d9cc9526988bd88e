"""The images that ggml's matrix kernels read, from their description and in FP32 PyTorch."""

import torch
from torch import Tensor

from .reference import E2M1, E8M0, look_up


def _as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def _mxfp4_records(x: Tensor) -> Tensor:
    blocks = x.double().view(-1, 8, 32)
    exponent = (blocks.abs().amax(2).log2().round() + 125).clamp(0, 254)
    scaled = blocks.abs() / (exponent[..., None] - 127).exp2()
    codes = torch.zeros_like(blocks, dtype=torch.uint8)
    for code in range(1, 8):
        halfway = (E2M1[code - 1] + E2M1[code]) / 2
        codes += scaled > halfway if code % 2 else scaled >= halfway
    codes |= blocks.signbit().byte() << 3
    header = torch.nn.functional.pad(exponent.byte().view(-1, 4, 2), (0, 2))
    return torch.cat([header.flatten(1), (codes[..., :16] | codes[..., 16:] << 4).flatten(1)], 1)


def _sums(x: Tensor, count: int) -> Tensor:
    """In ggml's order: a thread adds four values, and threads halve their distance."""
    a, b, c, d = x.view(len(x), -1, count // 4, 4).unbind(3)
    sums = a + b + c + d
    while sums.shape[2] > 1:
        sums = torch.add(*sums.chunk(2, dim=2))
    return sums[..., 0].half()


def _q8_1_records(kind: str, x: Tensor) -> Tensor:
    x = x.view(-1, 128)
    groups = x.view(len(x), -1, 64 if kind == "d2s6" else 32)
    largest = groups.abs().amax(2, keepdim=True)
    factor = torch.full_like(largest, 127) / largest
    scaled = (groups * factor).nan_to_num(0).double()
    codes = (scaled.sign() * (scaled.abs() + 0.5).floor()).to(torch.int8)
    header = factor[..., 0].reciprocal()
    if kind == "ds4":
        header = torch.stack([header.half(), _sums(x, 32)], 2).flatten(1)
    elif kind == "d2s6":
        header = torch.cat([header.half(), _sums(x, 16)[:, :6]], 1)
    return torch.cat([_as_bytes(header), _as_bytes(codes.flatten(1))], 1)


def image(kind: str, x: Tensor) -> Tensor:
    """The bytes for finite values [banks, rows, cols]."""
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[2] % 512))
    records = _mxfp4_records(padded) if kind == "mxfp4" else _q8_1_records(kind, padded)
    return records.view(*x.shape[:2], -1, 144).transpose(1, 2).flatten()


def decode_mxfp4(data: Tensor, rows: int) -> Tensor:
    """[rows, padded columns], of an image with one bank."""
    records = data.view(-1, rows, 144).transpose(0, 1)
    scales = look_up(E8M0, records[..., :16].unflatten(2, (4, 4))[..., :2].flatten(2))
    pairs = records[..., 16:].unflatten(2, (8, 16))
    return (look_up(E2M1, torch.cat([pairs & 15, pairs >> 4], 3)) * scales[..., None]).flatten(1)
