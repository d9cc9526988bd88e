from functools import partial

import torch
from common import TOKENS, linears, load, produce
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors


def export(scheme, more, source, out, custom_mode="quark"):
    config = LLMTemplate.get("llama").get_config(scheme, **more)
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(load(source), torch.utils.data.DataLoader(TOKENS))
    model = quantizer.freeze(model)
    with torch.no_grad():
        export_safetensors(model, out, custom_mode=custom_mode)
        # The layers now hold what was exported, and their quantisers decode it.
        return {
            name: layer.weight_quantizer(layer.weight) for name, layer in linears(model).items()
        }


SCHEMES = "mxfp4", "mxfp4_fp8", "fp8", "ptpc_fp8", "int8", "uint4_wo_128", "mxfp6_e3m2", "nvfp4"
produce(
    {name: partial(export, name, {}) for name in SCHEMES}
    | {
        "fp8 with a KV cache": partial(export, "fp8", {"kv_cache_scheme": "fp8"}),
        "mixed": partial(export, "mxfp4", {"layer_config": {"*self_attn*": "ptpc_fp8"}}),
        "as FP8": partial(export, "fp8", {}, custom_mode="fp8"),
    }
)
