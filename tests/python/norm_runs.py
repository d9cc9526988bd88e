"""Runs norms and quantisers in poisoned memory, and compares what they write."""

import math

import torch

from layers import GUARD_BYTES, assert_same_bits, poisoned
from nibble import Encoding, Matrix, Normed
from nibble.testing import mmq
from nibble.testing.reference import FLOATS

ACTS = [
    *map(Encoding, ("mxfp4", "nvfp4", "mxfp8", "fp8", "int8", "int4", "q8_1", "bf16", "f16")),
    Encoding("fp8", 128),
    Encoding("int8", 128),
]
MMQ_FORMATS = {"mxfp4": "mxfp4", "d4": "q8_1", "ds4": "q8_1", "d2s6": "q8_1"}


class Guarded:
    """Hands out arrays of 0xFF bytes, with more of those around them and `padding` after rows."""

    def __init__(self, device, padding=0):
        self.device, self.padding, self.memories, self.arrays = device, padding, [], []

    def array(self, shape, dtype=torch.uint8, padded=True):
        cols = shape[-1] + padded * self.padding // dtype.itemsize
        size = math.prod(shape[:-1]) * cols * dtype.itemsize
        memory = poisoned(size + 2 * GUARD_BYTES, self.device)
        wide = memory[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(*shape[:-1], cols)
        self.memories.append(memory)
        self.arrays.append(wide[..., : shape[-1]])
        return self.arrays[-1]

    def image(self, quantizer, rows, cols, tensor_scale=None, scale_layout="row_major", top_k=1):
        if consumer := quantizer.consumer:
            return self.array([consumer.prepared_size(consumer.m_of(rows, top_k))], padded=False)
        if quantizer.mmq:
            return self.array([quantizer.mmq_size(rows, cols)], padded=False)
        like = quantizer.standard_out(rows, cols, tensor_scale, scale_layout, None, None)
        self.padding = -like.data[0].nbytes % 16 + 16
        arrays = {
            name: self.array(a.shape, a.dtype, name == "data")
            for name, a in like.tensors.items()
            if name != "tensor_scales"
        }
        return like.replace(**arrays)

    def assert_intact(self, context):
        """Leaves the arrays as they are."""
        for memory, array in zip(self.memories, self.arrays, strict=True):
            written = array.clone()
            array.copy_(poisoned(array.itemsize, self.device).view(array.dtype))
            assert memory.min() == 0xFF, f"{context}: wrote outside an array of {array.shape}"
            array.copy_(written)


def aligned_rows(values):
    """As a GPU's quantiser needs."""
    return (
        Guarded(values.device, -values[0].nbytes % 16)
        .array(values.shape, values.dtype)
        .copy_(values)
    )


def quantized_alone(quantizer, values, banks=1, **options):
    """The memory that the stand-alone quantiser writes from [rows, cols]."""
    memory, values = Guarded(values.device), aligned_rows(values)
    out = memory.image(quantizer, *values.shape, **options)
    if quantizer.consumer:
        quantizer.prepared(values, out=out, **options)
    elif quantizer.mmq:
        quantizer.mmq_image(values, banks=banks, out=out)
    else:
        quantizer(values, out=out)
    return memory


def check_norm(case, norm, arrays, fused=True, padding=0, **options):
    """Writes every output. Checks the floats against float64, and the image against the stand-alone
    quantiser's, guard bytes included.
    """
    __tracebackhide__ = True
    residual, quantizer, device = arrays["residual"], norm.quantizer, norm.device
    floats, images = Guarded(device, padding), Guarded(device)
    types = {"mixed": case.dtype} | FLOATS
    out = Normed(*(floats.array(norm.mixed_shape(residual), dtype) for dtype in types.values()))
    rows, arguments = norm.image_rows(residual), arrays | options
    if quantizer:
        out = out._replace(image=images.image(quantizer, rows, norm.image_cols, **options))
    if isinstance(out.image, Matrix):
        arguments.pop("tensor_scale", None)
    plan = norm.plan(**arguments, out=out)
    assert plan.fused == fused and bool(plan.reason) != fused, plan
    workspace = floats.array([plan.workspace_bytes], padded=False)
    results = norm(**arguments, out=out, workspace=workspace)
    floats.assert_intact(case)
    case.check(arrays, results)
    for name in ("bf16", "f16"):
        rounded = results.f32.to(FLOATS[name]).nan_to_num()
        assert torch.equal(getattr(results, name).nan_to_num(), rounded), f"{case}, {name}"
    if not quantizer:
        return results

    images.assert_intact(case)
    values, banks = results.f32.reshape(rows, -1), math.prod(residual.shape[:-3])
    alone = quantized_alone(quantizer, values, banks, **options)
    for got, want in zip(images.memories, alone.memories, strict=True):
        assert_same_bits(got, want, f"{case}, {quantizer.encoding}")
    if quantizer.mmq and not quantizer.rotation and values.isfinite().all():
        want = mmq.image(quantizer.mmq, values.cpu().view(banks, -1, norm.image_cols))
        assert_same_bits(results.image.cpu(), want, f"{case}, {quantizer.mmq}")
    return results


def ties(sample, count):
    """Values on and between the steps of every format. A block's largest is that of some format's
    elements, times a power of two, and some blocks are zeros of both signs.
    """
    blocks = -(-count // 32)
    largest, steps = torch.tensor([[6, 448, 127, 7, 4, 0], [24, 56, 254, 14, 16, 1]]).to(
        sample.device
    )
    kind = torch.arange(blocks, device=sample.device)[:, None] // 4 % len(largest)
    units = (sample.normal(blocks, 32).div(2).clamp(-1, 1) * steps[kind]).round()
    units[:, 5] = steps[kind[:, 0]]
    values = units * largest[kind].double() / steps[kind] * sample.integers(-3, 3, blocks, 1).exp2()
    return values.float().flatten()[:count]
