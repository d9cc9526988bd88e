import copy
from functools import partial

import modelopt.torch.quantization as mtq
import torch
from common import TOKENS, linears, load, produce
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file


def nvfp4(w, scale, outer):
    shape = torch.Size([len(w), 2 * w.shape[1]])
    stored = qtensor.NVFP4QTensor(shape, torch.float32, w)
    return stored.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})


def mxfp4(w, scale, _):
    stored = qtensor.MXFP4QTensor(torch.Size([len(w), 2 * w.shape[1]]), torch.float32, w)
    return stored.dequantize(scale=scale.reshape(-1, 1), block_sizes={-1: 32})


def mxfp8(w, scale, _):
    return qtensor.MXFP8QTensor(w.shape, torch.float32, w).dequantize(scale=scale)


def fp8(w, scale, _):
    return from_quantized_weight(w, scale[..., None], "fp8", torch.float32)


def fp8_blocks(w, scale, _):
    stored = qtensor.FP8QTensor(w.shape, torch.float32, w)
    blocks = scale.reshape(len(w) // 128, -1)
    return stored.dequantize(scale=blocks, block_sizes={-1: 128, -2: 128})


def int8(w, scale, _):
    return from_quantized_weight(w, scale, "int8_wo", torch.float32)


def export(config, dequantize, source, out):
    model = mtq.quantize(load(source), copy.deepcopy(config), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=out)
    stored, parts = load_file(f"{out}/model.safetensors"), ("", "_scale", "_scale_2")
    return dequantize and {
        name: dequantize(*(stored.get(f"{name}.weight{part}") for part in parts))
        for name in linears(model)
    }


def with_cache(config, cache):
    return config | {"quant_cfg": config["quant_cfg"] + cache["quant_cfg"]}


def mixed():
    eight_bits = {"cfg": {"num_bits": (4, 3), "axis": None}, "enable": True}
    names = "*self_attn*weight_quantizer", "*self_attn*input_quantizer"
    more = [{"quantizer_name": name} | eight_bits for name in names]
    return with_cache(mtq.NVFP4_DEFAULT_CFG, {"quant_cfg": more})


SCHEMES = {
    "NVFP4": (mtq.NVFP4_DEFAULT_CFG, nvfp4),
    "W4A16_NVFP4": (mtq.W4A16_NVFP4_CFG, nvfp4),
    "MXFP4": (mtq.MXFP4_DEFAULT_CFG, mxfp4),
    "W4A8_MXFP4_FP8": (mtq.W4A8_MXFP4_FP8_CFG, mxfp4),
    "MXFP8": (mtq.MXFP8_DEFAULT_CFG, mxfp8),
    "FP8": (mtq.FP8_DEFAULT_CFG, fp8),
    "FP8 with a KV cache": (with_cache(mtq.FP8_DEFAULT_CFG, mtq.FP8_AFFINE_KV_CFG), fp8),
    "FP8 per channel": (mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, fp8),
    "block FP8": (mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, fp8_blocks),
    "W8A16": (mtq.INT8_WEIGHT_ONLY_CFG, int8),
    "mixed": (mixed(), lambda *parts: (fp8 if parts[2] is None else nvfp4)(*parts)),
    "INT8 SmoothQuant": (mtq.INT8_SMOOTHQUANT_CFG, None),
    "INT4 AWQ": (mtq.INT4_AWQ_CFG, None),
}
produce({name: partial(export, *how) for name, how in SCHEMES.items()})
