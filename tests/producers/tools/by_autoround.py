import shutil
from functools import partial
from pathlib import Path

import torch
from auto_round import AutoRound
from common import TOKENS, applied_weights, linears, produce


def export(settings, format, source, out):
    data = list(TOKENS[:, None])
    tool = AutoRound(source, iters=0, dataset=data, nsamples=len(data), seqlen=32, **settings)
    model, _ = tool.quantize()  # whose weights are now the dequantised ones
    weights = {
        name: getattr(layer, "orig_layer", layer).weight.clone()
        for name, layer in linears(model).items()
    }
    tool.save_quantized(f"{source}/out", format=format)
    shutil.copytree(next(Path(source, "out").rglob("config.json")).parent, out)
    if format != "auto_gptq":
        return weights
    # Packing for GPTQ changes a zero point of 0, so the packed layers are asked. Their forward
    # fails with a g_idx, which is in order here.
    for layer in linears(model).values():
        del layer.g_idx
    return applied_weights(model, torch.float16)


def scheme(name, format="auto_round", **more):
    return partial(export, {"scheme": name, "disable_model_free": True} | more, format)


produce(
    {name: scheme(name) for name in ("W2A16", "W3A16", "W4A16", "W8A16", "MXFP4", "MXFP8", "NVFP4")}
    | {
        "asymmetric": scheme("W3A16", sym=False),
        "asymmetric as GPTQ": scheme("W2A16", "auto_gptq", sym=False),
        "mixed": scheme("W4A16", layer_config={"k_proj": {"bits": 8, "group_size": 32}}),
        "FP8_STATIC": scheme("FP8_STATIC"),
        "FP8_BLOCK": scheme("FP8_BLOCK", "fp8"),
        "as GPTQ": scheme("W4A16", "auto_gptq"),
        "as AWQ": scheme("W4A16", "auto_awq", sym=False),
        "as compressed-tensors": scheme("MXFP4", "llm_compressor"),
    }
)
