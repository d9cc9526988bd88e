"""What is not supported is refused at start-up, by name."""

import checkpoints
import pytest
import torch
from engines import Failure, run, start

LAYER = "model.layers.1.self_attn"


def begin(folder, **options):
    start(folder, **options)


def refusal(model, folder, **options):
    with pytest.raises(Failure) as failure:
        run(begin, model.save(folder), **options)
    return str(failure.value).splitlines()[-1]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"nibble": {"act": "fp8"}}, "no option 'act'; it has weights, ignore, acts"),
        ({"nibble": {"weights": "q4_k"}}, "weights is 'q4_k'; expected one of mxfp4"),
        ({"nibble": {"acts": "fp9"}}, "acts is 'fp9'"),
        ({"nibble": {"pdl": "no"}}, "pdl is 'no'; expected true or false"),
        ({"nibble": {"acts": {"fp8": "fp8"}}}, "acts names fp8, but the weights are int4"),
        ({"nibble": {"acts": "mxfp8"}}, "mxfp8"),
        ({"nibble": {"weights": "fp8"}}, "has no layer to quantise"),
        ({"load_format": "dummy"}, "does not support --load-format dummy"),
        ({"cpu_offload_gb": 1}, "does not support --cpu-offload-gb"),
        ({"enable_lora": True}, "does not support LoRA on experts"),
    ],
    ids=str,
)
def test_options(tmp_path, options, words):
    assert words in refusal(checkpoints.qwen("awq"), tmp_path, **options)


def test_a_setting_that_is_not_understood(tmp_path):
    model = checkpoints.llama("awq")
    model.settings["rotate"] = True
    assert "the config's rotate is not understood" in refusal(model, tmp_path)


def test_a_tensor_that_is_not_understood(tmp_path):
    model = checkpoints.llama("modelopt_nvfp4")
    model.tensors[f"{LAYER}.o_proj.pre_quant_scale"] = torch.ones(256)
    assert f"{LAYER}.o_proj.pre_quant_scale is not understood" in refusal(model, tmp_path)


def test_fused_layers_that_are_stored_differently(tmp_path):
    model = checkpoints.build("llama")
    checkpoints.quantise(model, lambda name: "awq" if name == f"{LAYER}.k_proj" else None)
    assert f"layer {LAYER}.k_proj: it is stored as int4" in refusal(model, tmp_path)


def test_fused_layers_with_different_column_orders(tmp_path):
    model = checkpoints.llama("gptq_act_order")
    model.tensors[f"{LAYER}.k_proj.g_idx"] = model.tensors[f"{LAYER}.k_proj.g_idx"].roll(1)
    assert f"{LAYER}.qkv_proj: its parts order their columns differently" in refusal(
        model, tmp_path
    )


def test_a_quantised_layer_that_vllm_would_cast(tmp_path):
    """vLLM builds this router with no quantisation config, and its loader skips unknown scales."""
    model, router = checkpoints.gpt_oss(), "model.layers.1.mlp.router"
    model.tensors |= checkpoints.writer_of("compressed_fp8_channel")(4, 256).named(router)
    assert f"layer {router}: vLLM's model has no layer of this name" in refusal(model, tmp_path)


def test_a_missing_expert(tmp_path):
    model = checkpoints.qwen("awq")
    model.tensors = {n: t for n, t in model.tensors.items() if "1.mlp.experts.2." not in n}
    assert "model.layers.1.mlp.experts: vLLM's loader gave it no weights" in refusal(
        model, tmp_path
    )


@pytest.mark.parametrize("size", [384, 640])
def test_a_config_with_other_sizes(tmp_path, size):
    model = checkpoints.llama("awq")
    model.reference.config.intermediate_size = size
    model.tensors = {n: t for n, t in model.tensors.items() if not n.endswith("_proj.bias")}
    assert "model.layers.0.mlp." in refusal(model, tmp_path)
