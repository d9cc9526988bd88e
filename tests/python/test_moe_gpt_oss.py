"""A GPT-OSS layer against transformers in FP32, on the dequantised weights.

On a GPU it has GPT-OSS-20B's size.
"""

import pytest
import torch

import nibble
from layers import Backend
from moe_layers import Moe
from nibble.testing.experts import Experts
from nibble.testing.reference import decode, require_all

EXPERTS, TOP_K = 32, 4
# The largest error of one element, and the error of a whole row, as shares of the row's RMS. BF16
# rounds three times, by up to 2^-8. MXFP8 rounds the activated rows by up to 2^-4.
LIMITS = {"bf16": (0.08, 0.006), "mxfp8": (0.4, 0.06)}


def transformers_layer(on, gate_up, down):
    transformers = pytest.importorskip("transformers")
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    hidden, width = down[0].rows, down[0].cols
    config = transformers.GptOssConfig(
        hidden_size=hidden,
        intermediate_size=width,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
    )
    with torch.device(on.device):
        mlp = GptOssMLP(config).requires_grad_(False)
    mlp.router.weight.copy_(on.sample.normal(EXPERTS, hidden) * hidden**-0.5)
    mlp.router.bias.copy_(on.sample.normal(EXPERTS) / 2)
    for name, matrices in (("gate_up_proj", gate_up), ("down_proj", down)):
        for parameter, matrix in zip(getattr(mlp.experts, name), matrices, strict=True):
            parameter.copy_(decode(matrix).T)
        bias = getattr(mlp.experts, f"{name}_bias")
        bias.copy_(on.sample.normal(*bias.shape).bfloat16())
    return mlp


def test_it_matches_transformers(device):
    on = Backend(device)
    size, batches = (2880, (1, 16, 300)) if device == "cuda" else (160, (1, 40))
    weights = Experts.sample(on.sample, "mxfp4", EXPERTS, size, size)
    mlp = transformers_layer(on, *weights)
    biases = {
        "gate_up_bias": mlp.experts.gate_up_proj_bias.bfloat16(),
        "down_bias": mlp.experts.down_proj_bias.bfloat16(),
    }
    for acts, (element_limit, row_limit) in LIMITS.items():
        moe = Moe(on, weights, acts, TOP_K, batches[-1], planned=True)
        for tokens in batches:
            # Values that MXFP8 holds, so that both sides start from the same numbers.
            x = on.sample.floats(tokens, size, torch.bfloat16, size=1.5)
            x = decode(nibble.quantize(x, "mxfp8")).float()
            want = mlp(x[None])[0][0]
            y = moe.check(x.bfloat16(), logits=mlp.router(x)[0], **biases)
            error = (y - want) / want.square().mean(1, keepdim=True).sqrt()
            require_all(error.abs() <= element_limit, y, want, f"{acts}, {moe.context}")
            assert error.square().mean(1).sqrt().max() <= row_limit, f"{acts}, {moe.context}"
