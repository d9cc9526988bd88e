"""Experts: their activations come from the model, and those that cannot be fused still run."""

import copy
import json
import re

import pytest
import small
import torch
import transformers
from program import run
from safetensors.torch import load_file
from tiny import SIZES, Tiny, assert_matches
from writers import WRITERS, save_model

import nibble


def load(folder, device="cpu", **arguments):
    return nibble.from_pretrained(folder, device, max_m=32, **arguments)


def fused(model):
    return [module for module in model.modules() if isinstance(module, nibble.nn.MoE)]


def deepseek_v4(folder, limit):
    """Under DeepSeek's own names and config, with FP8 layers, and MXFP4 experts whose inputs pass
    the limit.
    """
    model = small.build("deepseek_v4", swiglu_limit=limit, intermediate_size=64)
    for name, stack in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            stack *= 16
        elif name.endswith("experts.down_proj"):
            stack /= 64
    references = small.saved(model, folder / "plain")
    tensors = {}
    for key, tensor in load_file(folder / "plain" / "model.safetensors").items():
        key = key.removeprefix("model.")
        if re.search(r"(attn\.w(q_[ab]|kv|o_[ab])|shared_experts\.w\d)\.weight", key):
            scales = torch.full([-(-size // 128) for size in tensor.shape], 2.0**-9)
            tensors[key.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
            tensor = (tensor * 2**9).to(torch.float8_e4m3fn)
        elif re.search(r"\.experts\.\d+\.w\d\.weight", key):
            exponent = (tensor.abs().max().float() / 6).log2().round()
            codes = torch.searchsorted(small.FP4, tensor.float().abs() / 2**exponent)
            codes = (codes + 8 * (tensor < 0)).to(torch.uint8)
            scales = torch.full((len(codes), codes.shape[1] // 32), 127 + int(exponent))
            tensors[key.replace(".weight", ".scale")] = scales.byte().view(torch.float8_e8m0fnu)
            tensor = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
        tensors[key] = tensor
    assert {"layers.0.ffn.experts.0.w1.scale", "layers.0.attn.wq_a.scale"} <= tensors.keys()
    save_model(folder / "packed", tensors)
    config = json.loads((folder / "plain" / "config.json").read_text())
    config["quantization_config"] = WRITERS["deepseek_v4_fp4"](32, 32).settings
    (folder / "packed" / "config.json").write_text(json.dumps(config))
    return references


def test_deepseek_v4_generates_with_mxfp4_experts_and_its_clamp(device, tmp_path):
    exact, rounded = deepseek_v4(tmp_path, limit=10.0)
    if rounded.model.norm(torch.ones(64).bfloat16()).dtype != torch.bfloat16:
        pytest.skip(f"transformers {transformers.__version__} cannot run DeepSeek-V4 in BF16")
    with pytest.warns(match="o_a_proj.weight is stored quantised, but is decoded"):
        model = load(tmp_path / "packed", device)
    assert len(fused(model)) == 4 and len(small.packed_modules(model)) == 4 * 8
    for experts in fused(model):
        assert str(experts.op.gate_up.problem.weights) == "mxfp4"
        assert experts.options["activation"] == "swiglu"
        assert experts.options["activation_limit"] == 10
    small.assert_close(model, exact, rounded)

    prompt = small.TOKENS.to(device)
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    result = model.generate(prompt, **settings, output_logits=True, return_dict_in_generate=True)
    got, tokens = torch.stack(result.logits, 1).float().cpu(), result.sequences.cpu()
    assert tokens.shape == (2, 18)
    # A median, since here the reference routes for itself.
    want = small.output_of(exact, input_ids=tokens[:, :-1])[:, -6:]
    assert small.errors(got, want).amax(2).median() < 0.1
    for layer in exact.model.layers:
        layer.mlp.experts.limit = 1e9
    unclamped = small.output_of(exact, input_ids=tokens[:, :-1])[:, -6:]
    assert small.errors(got, unclamped).amax(2).median() > 0.3


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gemma4_text", {}, {"activation": "geglu_tanh"}),
        ("nemotron_h", {}, {"activation": "relu2"}),
        ("mixtral", {"hidden_act": "gelu"}, {"activation": "geglu"}),
    ],
)
def test_the_activation_is_the_models(device, tmp_path, kind, changes, options):
    references = small.saved(small.build(kind, **changes), tmp_path)
    model = load(tmp_path, device, weights="mxfp4")
    assert fused(model) and all(options.items() <= e.options.items() for e in fused(model))
    small.assert_close(model, *references)


@pytest.mark.parametrize("limit", [0.5, 16.0, 3e4, 1e9])
@pytest.mark.parametrize("is_stated", [True, False])
def test_a_clamp_is_never_lost(limit, is_stated):
    """One that the module states is fused. One that is written into its code is run by that."""
    model = small.build("mixtral", num_hidden_layers=1).bfloat16()
    experts = model.model.layers[0].mlp.experts

    def clamped(both):
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    experts._apply_gate = clamped
    if is_stated:
        experts.swiglu_limit = limit
        assert fused(nibble.quantize_module(model, "mxfp4"))[0].options["activation_limit"] == limit
    else:
        with pytest.warns(match="activation is none of Nibble's. They run one by one"):
            assert not fused(nibble.quantize_module(model, "mxfp4"))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mixtral", {"hidden_act": "tanh"}, "their activation is none of Nibble's"),
        ("llama4_text", {}, "the model gives every token to every expert"),
    ],
)
def test_experts_that_cannot_be_fused_run_packed(device, tmp_path, kind, changes, reason):
    references = small.saved(small.build(kind, **changes), tmp_path / "plain")
    with pytest.warns(match=f"experts are not fused, because {reason}"):
        model = load(tmp_path / "plain", device, weights="mxfp4")
        model.save_pretrained(tmp_path / "saved")
        again = load(tmp_path / "saved", device)
    assert not [name for name, parameter in model.named_parameters() if parameter.ndim > 2]
    small.assert_close(model, *references)
    for other in (again, copy.deepcopy(model)):
        assert torch.equal(small.output_of(other), small.output_of(model))


def test_experts_whose_halves_cannot_be_joined(device, tmp_path):
    tiny = Tiny.of("mixtral", **SIZES | {"hidden_size": 256}, num_local_experts=4)
    tiny.with_experts_apart(WRITERS["gptq_act_order"], "block_sparse_moe", ("w1", "w3", "w2"))
    with pytest.warns(match="order their columns differently"):
        assert_matches(load(tiny.save(tmp_path), device), tiny.reference)


def test_interleaved_experts_run_one_by_one_on_request(tmp_path):
    references = small.saved(small.build("gpt_oss"), tmp_path)
    model = load(tmp_path, weights="mxfp4", fuse_experts=False)
    assert isinstance(model.get_submodule("model.layers.1.mlp.experts.3.up_proj"), nibble.nn.Linear)
    small.assert_close(model, *references)


@pytest.mark.parametrize(
    ("kind", "kept"),
    [("hunyuan_v1_moe", "gate.wg"), ("deepseek_v32", "weights_proj"), ("t5", "DenseReluDense.wo")],
)
def test_routers_and_fp32_modules_are_not_quantised(tmp_path, kind, kept):
    factory = transformers.AutoModelForSeq2SeqLM if kind == "t5" else small.Causal
    references = small.saved(small.build(kind, factory), tmp_path / "plain")
    assert any(name.endswith(f"{kept}.weight") for name in small.kept_parameters(references[0]))
    run("quantize", tmp_path / "plain", tmp_path / "program", "--format", "mxfp4")
    for model in (load(tmp_path / "plain", weights="mxfp4"), load(tmp_path / "program")):
        small.assert_close(model, *references)
