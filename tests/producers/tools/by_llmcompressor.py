from functools import partial

import datasets
from common import TOKENS, linears, load, produce
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier


def export(recipe, source, out):
    model = load(source)
    data = datasets.Dataset.from_dict({"input_ids": TOKENS, "attention_mask": TOKENS * 0 + 1})
    oneshot(model=model, recipe=recipe(), dataset=data, num_calibration_samples=len(TOKENS))
    model.save_pretrained(out, save_compressed=True)
    again = load(out)
    again(TOKENS[:1])  # which decompresses the weights
    return {name: layer.weight for name, layer in linears(again).items()}


def scheme(name, before=None, modifier=QuantizationModifier, **more):
    def recipe():
        own = modifier(targets="Linear", scheme=name, ignore=["lm_head"], **more)
        return [before(), own] if before else [own]

    return partial(export, recipe)


def mixed():
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*_proj$"], "W4A16": ["re:.*mlp.*_proj$"]}
    return [QuantizationModifier(scheme=groups, ignore=["lm_head"])]


def spin(*rotations):
    return partial(SpinQuantModifier, rotations=list(rotations), transform_type="hadamard")


PRESETS = "NVFP4 MXFP4 MXFP8 FP8 FP8_DYNAMIC FP8_BLOCK W2A16 W3A16 W4A16 W4A16_ASYM W8A16 W8A8"
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
produce(
    {name: scheme(name) for name in f"{PRESETS} W4AFP8 W6A16 MXFP6A16".split()}
    | {
        "GPTQ W4A16": scheme("W4A16", modifier=GPTQModifier),
        "FP8 with a KV cache": scheme("FP8", kv_cache_scheme=CACHE),
        "mixed": partial(export, mixed),
        "SpinQuant R1 and R2": scheme("W4A16", spin("R1", "R2")),
        "SpinQuant R4": scheme("W4A16", spin("R4")),
        "QuIP": scheme("W4A16", partial(QuIPModifier, transform_type="random-hadamard")),
    }
)
