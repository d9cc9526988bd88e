"""from_pretrained, against transformers on the checkpoint's own values."""

import copy

import pytest
import torch
import transformers
from tiny import PROMPT, SIZES, Tiny, assert_matches, errors, gpt_oss, llama, logits_of
from writers import WRITERS

import nibble
from layers import assert_same_bits
from nibble.testing.reference import decode

CONVENTIONS = [
    "modelopt_nvfp4",
    "modelopt_fp8",
    "compressed_nvfp4",
    "compressed_mxfp4",
    "compressed_fp8_block",
    "compressed_int4_zeros",
    "gptq",
    "gptq_act_order",
    "awq",
    "deepseek_v3",
]
DOWN = "model.layers.1.mlp.down_proj"


def load(folder, device="cpu", **arguments):
    return nibble.from_pretrained(folder, device, max_m=32, **arguments)


def formats(model):
    """Of each packed module, by name."""
    return {
        name: " x ".join(map(str, (weights.problem.weights, weights.problem.acts)))
        for name, module in model.named_modules()
        if isinstance(module, nibble.nn.Linear | nibble.nn.MoE)
        for weights in module.weights.values()
    }


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_published_convention_stays_packed(device, tmp_path, convention):
    tiny = llama(WRITERS[convention])
    model = load(tiny.save(tmp_path), device)
    assert len(formats(model)) == 14
    assert [p.shape for p in model.parameters() if p.ndim > 1] == [(96, 128)] * 2
    assert_matches(model, tiny.reference)


def test_gpt_oss(device, tmp_path):
    tiny = gpt_oss()
    model = load(tiny.save(tmp_path), device)
    assert list(formats(model).values()) == ["mxfp4 x bf16"] * 2
    assert_matches(model, tiny.reference)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_apart(device, tmp_path, kind):
    if kind == "mixtral":
        tiny = Tiny.of(kind, **SIZES, num_local_experts=4)
        tiny.with_experts_apart(WRITERS["awq"], "block_sparse_moe", ("w1", "w3", "w2"))
    else:
        tiny = Tiny.of(
            kind, **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
        )
        tiny.with_experts_apart(WRITERS["modelopt_nvfp4"])
    assert_matches(load(tiny.save(tmp_path), device), tiny.reference)


def test_mixed_formats_and_excluded_layers(device, tmp_path):
    by_part = {"self_attn": "compressed_fp8_channel", "mlp": "compressed_nvfp4"}
    tiny = llama().with_layers(lambda n: None if n == DOWN else WRITERS[by_part[n.split(".")[3]]])
    tiny.settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    model = load(tiny.save(tmp_path), device)
    assert set(formats(model).values()) == {"fp8 x bf16", "nvfp4 x bf16"}
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert_matches(model, tiny.reference)
    model = load(tmp_path, device, acts={"fp8": "fp8"})
    assert set(formats(model).values()) == {"fp8 x fp8", "nvfp4 x bf16"}


@pytest.mark.parametrize(
    ("weights", "encoding"),
    [("mxfp4", "mxfp4"), ("fp8", "fp8"), ("int4", "int4_g128_bf16scales"), ("int8_g32",) * 2],
)
def test_quantising_on_load(device, tmp_path, weights, encoding):
    tiny = llama(tie_word_embeddings=True)
    model = load(tiny.save(tmp_path), device, weights=weights, exclude=["*.1.mlp.down_proj"])
    assert set(formats(model).values()) == {f"{encoding} x bf16"}
    assert len(formats(model)) == 13 and DOWN not in formats(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name in formats(model):
        weight = tiny.reference.get_submodule(name).weight
        weight.copy_(decode(nibble.quantize(weight, encoding)))
    assert_matches(model, tiny.reference)


def test_quantising_stacked_experts_on_load(device, tmp_path):
    tiny = gpt_oss(packed=False)
    model = load(tiny.save(tmp_path), device, weights="mxfp4", exclude="*self_attn*")
    for name, stack in tiny.reference.named_parameters():
        for weight in stack if name.endswith("_proj") else ():
            weight.copy_(decode(nibble.quantize(weight.T.contiguous(), "mxfp4")).T)
    assert_matches(model, tiny.reference)


def test_quantising_gpt2s_transposed_layers(tmp_path):
    tiny = Tiny.of("gpt2", vocab_size=96, n_embd=64, n_layer=1, n_head=2)
    tiny.tensors = {n.removeprefix("transformer."): t for n, t in tiny.tensors.items()}
    model = load(tiny.save(tmp_path), weights="mxfp8")
    assert len(formats(model)) == 4
    for name in formats(model):
        weight = tiny.reference.get_submodule(name).weight
        weight.copy_(decode(nibble.quantize(weight.T.contiguous(), "mxfp8")).T)
    assert_matches(model, tiny.reference)


def test_the_activation_format_is_an_option(device, tmp_path):
    tiny = llama(WRITERS["compressed_mxfp4"])
    model = load(tiny.save(tmp_path), device, acts="mxfp8")
    assert set(formats(model).values()) == {"mxfp4 x mxfp8"}
    assert errors(logits_of(model), logits_of(tiny.reference)).mean() < 0.1
    assert not torch.equal(logits_of(model), logits_of(load(tmp_path, device)))


def test_a_static_input_scale_serves_only_its_own_format(device, tmp_path):
    tiny = llama(WRITERS["modelopt_nvfp4"])
    static = load(tiny.save(tmp_path), device, acts="nvfp4").get_submodule(DOWN)
    x = torch.randn(3, 256).to(device, torch.bfloat16)
    scale = tiny.tensors[f"{DOWN}.input_scale"].reshape(1).to(device)
    assert_same_bits(static(x), static.op(x, bias=static.bias, tensor_scale=scale))
    assert not torch.equal(static(x), static.op(x, bias=static.bias))
    assert "input_scale" not in load(tmp_path, device).get_submodule(DOWN).state_dict()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_follows_the_reference(device, tmp_path, cache):
    tiny = llama(WRITERS["gptq"])
    model = load(tiny.save(tmp_path), device, dtype=torch.float16)
    tokens = model.generate(PROMPT.to(device), max_new_tokens=6, cache_implementation=cache).cpu()
    logits = logits_of(tiny.reference, tokens[:, :-1])[:, -6:]
    chosen = logits.gather(2, tokens[:, -6:, None])[..., 0]
    assert (logits.amax(2) - chosen).max() < 0.02 * logits.std()


def test_a_whole_model_compiles_as_one_graph(device, tmp_path):
    model = load(gpt_oss().save(tmp_path), device, weights="mxfp4", acts="mxfp8")
    torch.compiler.reset()
    compiled = copy.copy(model)
    compiled.compile(backend="eager", fullgraph=True)
    assert_same_bits(logits_of(compiled), logits_of(model))


SAVED = {
    "gpt_oss": (gpt_oss, {}),
    "modelopt": (lambda: llama(WRITERS["modelopt_nvfp4"]), {"acts": "nvfp4"}),
    "awq": (lambda: llama(WRITERS["awq"]), {}),
    "act_order": (lambda: llama(WRITERS["gptq_act_order"]), {}),
    "blocks": (lambda: llama(WRITERS["deepseek_v3"]), {}),
    "mixed": (lambda: gpt_oss().with_layers(lambda _: WRITERS["compressed_fp8_channel"]), {}),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_saved_model_loads_again(tmp_path, case):
    make, arguments = SAVED[case]
    tiny = make()
    tiny.settings = None if case == "mixed" else tiny.settings
    model = load(tiny.save(tmp_path / "first"), **arguments)
    model.save_pretrained(tmp_path / "second")
    again = load(tmp_path / "second", **arguments)
    assert formats(again) == formats(model)
    assert_same_bits(logits_of(again), logits_of(model))


@pytest.mark.parametrize("weights", ["mxfp4", "mxfp8", "fp8", "int4"])
def test_transformers_itself_loads_a_saved_model(tmp_path, weights):
    pytest.importorskip("compressed_tensors")
    model = load(llama().save(tmp_path / "first"), weights=weights)
    model.save_pretrained(tmp_path / "second")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert errors(logits_of(model), logits_of(theirs)).max() < 0.1


def test_arguments_that_cannot_be_met_are_named(tmp_path):
    plain, packed = llama().save(tmp_path / "plain"), gpt_oss().save(tmp_path / "packed")
    for message, folder, arguments in [
        ("mxfp5", plain, {"weights": "mxfp5"}),
        ("reads GGUF's types, but does not write", plain, {"weights": "q4_0"}),
        ("is not quantised; give weights too", plain, {"acts": "fp8"}),
        (r"layers.0.mlp.experts: .*mxfp4.*int8", packed, {"acts": "int8"}),
        ("acts names nvfp4, but the weights are mxfp4", packed, {"acts": {"nvfp4": "nvfp4"}}),
        ("exclude has 'lm_haed'", plain, {"weights": "fp8", "exclude": ["lm_haed"]}),
        ("dtype is torch.float32", packed, {"dtype": torch.float32}),
        ("init_process_group", packed, {"parallel": "tensor"}),
        ("max_n", packed, {"max_n": 3}),
    ]:
        with pytest.raises(nibble.Error, match=message):
            load(folder, **arguments)


def test_a_layer_that_the_format_cannot_hold_stays_as_it_is(tmp_path):
    folder = llama(intermediate_size=80).save(tmp_path)
    with pytest.warns(match=r"layers.\*.mlp.down_proj stays 16-bit: K = 80"):
        assert len(formats(load(folder, weights="mxfp4"))) == 12
