"""Random layers in each published convention, written from its description, with their values."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file

from nibble.testing.reference import E2M1, Expected, look_up

E4M3 = torch.float8_e4m3fn
LAYER = "model.layers.0.mlp.down_proj"


@dataclass
class Stored:
    convention: str
    format: str
    values: torch.Tensor  # float64 [N, K]
    tensors: dict[str, torch.Tensor]  # by suffix
    settings: dict | None = None  # the quantization_config

    def named(self, layer=LAYER):
        return {f"{layer}.{suffix}": tensor for suffix, tensor in self.tensors.items()}

    def save(self, folder, config=True):
        return save_model(folder, self.named(), self.settings if config else None)


def save_model(folder, tensors, settings=None, shards=1):
    """Shards take tensors in turn, so that one layer's parts lie in several."""
    folder.mkdir(exist_ok=True)
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        share = {
            name: t.contiguous().clone() for name, t in tensors.items() if places[name] == file
        }
        save_file(share, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if settings:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}, indent=2))
    return folder


def assert_values(got, want):
    """Equal, but for the FP32 rounding of a product of scales and of a reciprocal."""
    __tracebackhide__ = True
    torch.testing.assert_close(got.double(), want.double(), rtol=2**-22, atol=0)


def assert_product(y, x, values, bias=None, eps=2**-12):
    __tracebackhide__ = True
    expected = Expected.product(x.double(), values, eps)
    assert y.shape == expected.values.shape
    (expected if bias is None else expected.plus(bias)).check(y)


def random_scales(*shape, dtype=torch.float32):
    return (2 ** (torch.rand(shape) * 6 - 9)).to(dtype)


def random_exponents(*shape):
    codes = torch.randint(118, 126, shape, dtype=torch.uint8)
    return codes, 2 ** (codes.double() - 127)


def random_fp4(*shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, look_up(E2M1, codes)


def random_fp8(*shape):
    return (torch.randn(shape) * 40).to(E4M3)


def spread(scales, n, k, height, width):
    """Each weight's scale."""
    return scales.double()[torch.arange(n) // height][:, torch.arange(k) // width]


def words(codes, bits):
    """Each row as a little-endian bit stream in 32-bit words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view(np.int32))


def plain(n, k, dtype=torch.bfloat16):
    weight = (torch.randn(n, k) * random_scales(n, 1) * 8).to(dtype)
    name = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}[dtype]
    return Stored("plain", name, weight.double(), {"weight": weight})


def modelopt_nvfp4(n, k):
    packed, elements = random_fp4(n, k)
    scales, outer = (random_scales(n, k // 16) * 2048).to(E4M3), random_scales() / 16
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": outer}
    tensors["input_scale"] = random_scales()
    values = elements * spread(scales, n, k, 1, 16) * outer
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return Stored("modelopt", "nvfp4", values, tensors, settings)


def modelopt_fp8(n, k):
    weight, scale = random_fp8(n, k), random_scales()
    tensors = {"weight": weight, "weight_scale": scale, "input_scale": random_scales() * 4}
    settings = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return Stored("modelopt", "fp8", weight.double() * scale, tensors, settings)


def compressed(name, format, values, tensors, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
    return Stored("compressed-tensors", format, values, tensors, settings)


def compressed_nvfp4(n, k):
    packed, elements = random_fp4(n, k)
    scales, divisor = (random_scales(n, k // 16) * 2048).to(E4M3), 16 / random_scales(1)
    tensors = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}
    tensors["input_global_scale"] = 1 / random_scales(1)
    values = elements * spread(scales, n, k, 1, 16) / divisor
    return compressed("nvfp4-pack-quantized", "nvfp4", values, tensors, group_size=16)


def compressed_mxfp4(n, k):
    (packed, elements), (codes, scales) = random_fp4(n, k), random_exponents(n, k // 32)
    tensors = {"weight_packed": packed, "weight_scale": codes}
    values = elements * spread(scales, n, k, 1, 32)
    return compressed("mxfp4-pack-quantized", "mxfp4", values, tensors, group_size=32)


def compressed_mxfp8(n, k):
    weight, (codes, scales) = random_fp8(n, k), random_exponents(n, k // 32)
    tensors = {"weight": weight, "weight_scale": codes}
    values = weight.double() * spread(scales, n, k, 1, 32)
    return compressed("mxfp8-quantized", "mxfp8", values, tensors, group_size=32)


def compressed_fp8(n, k, strategy="channel"):
    height, width = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[strategy]
    weight = random_fp8(n, k)
    scales = random_scales(-(-n // height), -(-k // width), dtype=torch.bfloat16)
    tensors = {"weight": weight, "weight_scale": scales[0] if strategy == "tensor" else scales}
    values = weight.double() * spread(scales, n, k, height, width)
    block = [128, 128] if strategy == "block" else None
    return compressed("float-quantized", "fp8", values, tensors, block_structure=block)


def random_integers(n, k, bits, group, symmetric, act_order, dtype=torch.float16):
    """Codes [N, K], zero points and scales [N, groups], and each column's group.

    `act_order` is False, or the seed of the columns' order, or True for any order.
    """
    seed = int(torch.randint(2**31, ())) if act_order is True else act_order
    shuffled = torch.randperm(k, generator=torch.Generator().manual_seed(int(seed)))
    index = (shuffled if act_order else torch.arange(k)) // (group if group > 0 else k)
    shape = n, int(index.max()) + 1
    codes, scales = torch.randint(2**bits, (n, k)), random_scales(*shape, dtype=dtype)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    return codes, zeros, scales, index.int()


def integer_values(codes, zeros, scales, index):
    return (codes - zeros[:, index]) * scales.double()[:, index]


def compressed_integers(n, k, bits=4, group=32, symmetric=True, act_order=False):
    parts = random_integers(n, k, bits, group, symmetric, act_order, torch.bfloat16)
    codes, zeros, scales, index = parts
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([n, k])
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    if act_order:
        tensors["weight_g_idx"] = index
    weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    weights["actorder"] = "group" if act_order else None
    return compressed("pack-quantized", f"int{bits}", integer_values(*parts), tensors, **weights)


def gptq(n, k, bits=4, group=32, symmetric=False, act_order=False, version=1):
    codes, zeros, scales, index = random_integers(n, k, bits, group, symmetric, act_order)
    offset, top = 2 - version, 2**bits - 1  # version 1 stores each zero point less one
    if bits == 3:
        stored = words(zeros.T - offset & top, bits)
    else:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next
        stored = (words(zeros.T, bits).long() - offset * (0xFFFFFFFF // top)).int()
    tensors = {"qweight": words(codes, bits).T, "qzeros": stored}
    tensors |= {"scales": scales.T, "g_idx": index}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    settings |= {"desc_act": bool(act_order), "checkpoint_format": "gptq" if offset else "gptq_v2"}
    values = integer_values(codes, zeros, scales, index)
    return Stored("gptq" if offset else "gptq-v2", f"int{bits}", values, tensors, settings)


def awq(n, k, group=32):
    codes, zeros, scales, index = random_integers(n, k, 4, group, False, False)
    rows = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": words(codes[rows].T, 4), "qzeros": words(zeros[rows].T, 4)}
    tensors["scales"] = scales.T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Stored("awq", "int4", integer_values(codes, zeros, scales, index), tensors, settings)


def deepseek_settings(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}


def deepseek_v3(n, k):
    weight, scales = random_fp8(n, k), random_scales(-(-n // 128), -(-k // 128))
    values = weight.double() * spread(scales, n, k, 128, 128)
    tensors = {"weight": weight, "weight_scale_inv": scales}
    return Stored("deepseek", "fp8", values, tensors, deepseek_settings(128))


def deepseek_v4_fp8(n, k, block=128):
    weight, (codes, scales) = random_fp8(n, k), random_exponents(-(-n // block), -(-k // block))
    values = weight.double() * spread(scales, n, k, block, block)
    tensors = {"weight": weight, "scale": codes.view(torch.float8_e8m0fnu)}
    return Stored("deepseek", "fp8", values, tensors, deepseek_settings(block))


def deepseek_v4_fp4(n, k):
    (packed, elements), (codes, scales) = random_fp4(n, k), random_exponents(n, k // 32)
    tensors = {"weight": packed.view(torch.int8), "scale": codes.view(torch.float8_e8m0fnu)}
    values = elements * spread(scales, n, k, 1, 32)
    return Stored("deepseek", "mxfp4", values, tensors, deepseek_settings(128))


WRITERS = {
    "bf16": plain,
    "f16": partial(plain, dtype=torch.float16),
    "modelopt_nvfp4": modelopt_nvfp4,
    "modelopt_fp8": modelopt_fp8,
    "compressed_nvfp4": compressed_nvfp4,
    "compressed_mxfp4": compressed_mxfp4,
    "compressed_mxfp8": compressed_mxfp8,
    "compressed_fp8_tensor": partial(compressed_fp8, strategy="tensor"),
    "compressed_fp8_channel": compressed_fp8,
    "compressed_fp8_block": partial(compressed_fp8, strategy="block"),
    "compressed_int4": compressed_integers,
    "compressed_int4_zeros": partial(compressed_integers, symmetric=False),
    "compressed_int4_act_order": partial(compressed_integers, act_order=True),
    "compressed_int3_zeros": partial(compressed_integers, bits=3, symmetric=False),
    "compressed_int8_channel": partial(compressed_integers, bits=8, group=-1),
    "gptq": gptq,
    "gptq_symmetric": partial(gptq, symmetric=True, group=128),
    "gptq_act_order": partial(gptq, act_order=True, group=128),
    "gptq_channel": partial(gptq, group=-1),
    "gptq_group_256": partial(gptq, group=256, act_order=True),
    "gptq_int2": partial(gptq, bits=2, group=64),
    "gptq_int3_act_order": partial(gptq, bits=3, act_order=True),
    "gptq_int8": partial(gptq, bits=8),
    "gptq_v2": partial(gptq, version=2),
    "gptq_v2_symmetric": partial(gptq, version=2, symmetric=True),
    "awq": awq,
    "deepseek_v3": deepseek_v3,
    "deepseek_v4_fp8": deepseek_v4_fp8,
    "deepseek_v4_fp8_32": partial(deepseek_v4_fp8, block=32),
    "deepseek_v4_fp4": deepseek_v4_fp4,
}
