"""Each kind of checkpoint on one rank, against the FP32 model that holds the same values."""

import importlib.metadata
import subprocess

import checkpoints
import pytest
import torch
from engines import run, score, start
from program import BUILD

WEIGHT_ONLY = {"acts": "bf16"}
FP8_MARGIN = 0.3  # E4M3 rounds 16 times as coarsely as BF16 does


def check(model, folder, margin=0, **options):
    __tracebackhide__ = True
    prompts = checkpoints.prompts_for(model, 0.3 if margin else 0.1)
    outcome = run(score, model.save(folder), prompts, **options)
    dtype = getattr(torch, options.get("dtype", "bfloat16"))
    checkpoints.assert_matches(outcome.result, model, prompts, dtype, margin)
    return outcome


DENSE = {
    "modelopt_nvfp4": "nvfp4",
    "modelopt_fp8": "fp8",
    "compressed_nvfp4": "nvfp4",
    "compressed_mxfp4": "mxfp4",
    "compressed_mxfp8": "mxfp8",
    "compressed_fp8_tensor": "fp8",
    "compressed_fp8_channel": "fp8",
    "compressed_fp8_block": "fp8_g128x128_bf16scales",
    "compressed_int4_zeros": "int4_g32_bf16scales_zeros",
    "compressed_int4_act_order": "int4_g32_bf16scales_ordered",
    "compressed_int8_channel": "int8",
    "gptq_symmetric": "int4_g128_f16scales",
    "gptq_act_order": "int4_g128_f16scales_zeros_ordered",
    "gptq_v2": "int4_g32_f16scales_zeros",
    "awq": "int4_g32_f16scales_zeros",
    "deepseek_v3": "fp8_g128x128",
}


@pytest.mark.parametrize("kind", DENSE)
def test_dense(tmp_path, kind):
    outcome = check(checkpoints.llama(kind), tmp_path, nibble=WEIGHT_ONLY)
    assert outcome.layers(f"On Nibble, {DENSE[kind]} x bf16").count("_proj (2)") == 4
    assert outcome.layers("With vLLM, because they are not quantised") == "lm_head (1)"


@pytest.mark.parametrize(
    "architecture, kind",
    [
        ("qwen", "modelopt_nvfp4"),
        ("qwen", "compressed_int4"),
        ("qwen", "gptq_act_order"),
        ("qwen", "deepseek_v3"),
        ("mixtral", "awq"),
        ("glm", "compressed_fp8_channel"),
    ],
)
def test_experts(tmp_path, architecture, kind):
    outcome = check(getattr(checkpoints, architecture)(kind), tmp_path, nibble=WEIGHT_ONLY)
    assert ".experts.gate_up_proj (2)" in outcome.layers("x bf16")


def test_gpt_oss(tmp_path):
    outcome = check(checkpoints.gpt_oss(), tmp_path)
    assert "model.layers.*.mlp.experts.down_proj (2)" in outcome.layers("On Nibble, mxfp4 x bf16")
    assert "attn.qkv_proj (2)" in outcome.layers("they are not quantised")


def test_mixed_formats_with_excluded_layers_and_a_quantised_head(tmp_path):
    """vLLM pads this vocabulary from 96 to 128."""
    outcome = check(checkpoints.mixed(), tmp_path)
    assert outcome.layers("On Nibble, fp8 x bf16").count("self_attn") == 2
    assert "lm_head (1)" in outcome.layers("On Nibble, int4_g32_bf16scales x bf16")
    assert outcome.layers("they are not quantised") == "model.layers.*.mlp.down_proj (1)"


def test_layers_that_are_stored_fused_in_float16(tmp_path):
    model = checkpoints.quantise(checkpoints.build("phi3"), checkpoints.in_blocks("awq"))
    outcome = check(model, tmp_path, dtype="float16")
    assert "qkv_proj (2)" in outcome.layers("x f16")


def test_a_model_in_vllms_transformers_back_end(tmp_path):
    outcome = check(checkpoints.llama("awq"), tmp_path, model_impl="transformers")
    assert "down_proj (2)" in outcome.layers("x bf16")


@pytest.mark.skipif(
    importlib.metadata.version("vllm") != "0.26.0",
    reason="later versions do not reorder it, and get this model wrong with no plug-in too",
)
def test_layers_that_vllm_reorders_as_it_loads(tmp_path):
    """GPT-NeoX stores q, k and v head by head."""
    model = checkpoints.build("gpt_neox", hidden_act="relu")
    checkpoints.quantise(model, lambda name: "compressed_fp8_channel" if "layers" in name else None)
    model.tensors["embed_out.weight"] = model.tensors.pop("lm_head.weight")
    assert "query_key_value (2)" in check(model, tmp_path).layers("On Nibble, fp8 x bf16")


def begin_and_find_cache_scales(folder):
    scales = start(folder, kv_cache_dtype="fp8").apply_model(
        lambda model: [m._k_scale_float for m in model.modules() if hasattr(m, "_k_scale_float")]
    )
    return scales[0]


def with_cache_scales(model):
    for layer in range(2):
        for name in ("k_proj.k_scale", "v_proj.v_scale"):
            model.tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(0.25)
    return model


def test_a_16_bit_cache_passes_over_the_checkpoints_scales(tmp_path):
    check(with_cache_scales(checkpoints.llama("modelopt_fp8")), tmp_path, nibble=WEIGHT_ONLY)


@pytest.mark.gpu
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path):
    folder = with_cache_scales(checkpoints.llama("modelopt_fp8")).save(tmp_path)
    assert run(begin_and_find_cache_scales, folder).result == [0.25, 0.25]


# ---- Quantised activations, whose own error the reference does not have ----


def test_block_fp8_has_the_activations_of_its_config(tmp_path):
    model = checkpoints.qwen("deepseek_v3")
    model.settings["activation_scheme"] = "dynamic"
    outcome = check(model, tmp_path, FP8_MARGIN)
    assert outcome.layers("On Nibble, fp8_g128x128 x fp8_g128").count("_proj (2)") == 4


def test_an_option_gives_gpt_oss_mxfp8_activations(tmp_path):
    outcome = check(checkpoints.gpt_oss(), tmp_path, FP8_MARGIN, nibble={"acts": "mxfp8"})
    assert "experts.gate_up_proj (2)" in outcome.layers("On Nibble, mxfp4 x mxfp8")


@pytest.mark.parametrize("architecture", ["llama", "qwen"])
def test_static_input_scales_are_used(tmp_path, architecture):
    """These clip most inputs, so that a model which ignored them would be far off."""
    model, limit = getattr(checkpoints, architecture)("modelopt_fp8"), 0.5
    prompts = checkpoints.prompts_for(model)
    unclipped = checkpoints.log_probs_of(model.reference, prompts)
    for name in [name for name in model.tensors if name.endswith("input_scale")]:
        is_clipped = "down_proj" not in name
        model.tensors[name] = torch.tensor((limit if is_clipped else 16) / 448)
    for name, module in model.reference.named_modules():
        if name.endswith(("_proj", ".experts")) and "down_proj" not in name:
            module.register_forward_pre_hook(lambda _, x: (x[0].clamp(-limit, limit), *x[1:]))
    assert checkpoints.error_of(unclipped, checkpoints.log_probs_of(model.reference, prompts)) > 1
    assert "down_proj (2)" in check(model, tmp_path, FP8_MARGIN).layers("On Nibble, fp8 x fp8")


# ---- 16-bit checkpoints ----


@pytest.mark.parametrize("weights", ["nvfp4", "int4"])
def test_quantising_while_loading_equals_the_command(tmp_path, weights):
    model = checkpoints.qwen("bf16")
    folder, prompts = model.save(tmp_path / "bf16"), checkpoints.prompts_for(model)
    command = BUILD / "nibble", "quantize", folder, tmp_path / "stored", "--format", weights
    subprocess.run([*command, "--ignore", "*.o_proj"], check=True)
    stored = run(score, tmp_path / "stored", prompts)
    loaded = run(score, folder, prompts, nibble={"weights": weights, "ignore": ["*.o_proj"]})
    assert loaded.result == stored.result
    assert loaded.layers("x bf16") == stored.layers("x bf16") != ""
    assert loaded.layers("the option ignore names them") == "model.layers.*.self_attn.o_proj (2)"
    assert "mlp.gate (2)" in loaded.layers("heads and routers keep 16 bits")


def test_all_layers_can_run_on_nibble(tmp_path):
    outcome = check(checkpoints.qwen("bf16"), tmp_path, nibble={"all_layers": True})
    assert "lm_head (1)" in outcome.layers("On Nibble, bf16 x bf16")
    assert "With vLLM" not in outcome.log


def test_the_log_warns_if_nothing_runs_on_nibble(tmp_path):
    assert "No layer runs on Nibble" in check(checkpoints.llama("bf16"), tmp_path).log
