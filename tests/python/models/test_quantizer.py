"""NibbleConfig, through transformers' own calls and the tools that are built on them."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import small
import tokenizers
import torch
import transformers
from program import run
from small import Causal
from test_pretrained import CONVENTIONS
from tiny import VOCABULARY, assert_matches, gpt_oss, llama, logits_of
from writers import WRITERS

import nibble
from layers import assert_same_bits

NO_HUB = {"use_kernels": False}  # on a GPU, transformers would download kernels of its own
FORMATS = ["mxfp4", "nvfp4", "mxfp8", "fp8", "int2", "int3", "int4", "int8", "bf16", "f16"]


def load(factory, folder, *settings, **arguments):
    config = nibble.NibbleConfig(*settings, max_m=32)
    return factory.from_pretrained(folder, quantization_config=config, **NO_HUB, **arguments)


def saved(tiny, folder):
    return tiny.save(folder, shards=1)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("convention", ["gptq", "awq", "deepseek_v3", "modelopt_nvfp4", "gpt_oss"])
def test_a_published_checkpoint_goes_to_nibble(tmp_path, convention):
    tiny = gpt_oss() if convention == "gpt_oss" else llama(WRITERS[convention])
    model, report = load(Causal, saved(tiny, tmp_path), output_loading_info=True)
    assert len(small.packed_modules(model)) == (2 if convention == "gpt_oss" else 14)
    assert not any(report.values())
    assert_matches(model, tiny.reference)


def test_other_quantisers_are_undisturbed(tmp_path):
    folder = saved(llama(WRITERS["gptq"]), tmp_path)
    nibble.NibbleConfig()
    with pytest.raises(ValueError, match="quantized with GPTQConfig but you are passing a Mxfp4"):
        Causal.from_pretrained(folder, quantization_config=transformers.Mxfp4Config())


@pytest.mark.parametrize(
    ("kind", "factory"),
    [
        ("llava", transformers.AutoModelForImageTextToText),
        ("bert", transformers.AutoModel),
        ("t5", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_any_class_of_model(device, tmp_path, kind, factory):
    if device != "cpu":
        pytest.importorskip("accelerate", reason=small.NEEDS_TOOLS)
    references = small.saved(small.build(kind, factory), tmp_path)
    inputs = small.image_inputs(references[0].config) if kind == "llava" else {}
    model = load(factory, tmp_path, "mxfp4", device_map=None if device == "cpu" else device)
    assert kind != "llava" or any("vision" in name for name in small.packed_modules(model))
    small.assert_close(model, *references, **inputs)
    assert type(nibble.from_pretrained(tmp_path, weights="mxfp4")) is type(model)


def test_a_new_head_is_for_transformers_to_make(tmp_path):
    folder, factory = saved(llama(), tmp_path), transformers.AutoModelForSequenceClassification
    model, report = load(factory, folder, "int8", num_labels=3, output_loading_info=True)
    assert report["missing_keys"] == {"score.weight"} and len(small.packed_modules(model)) == 14
    assert logits_of(model, small.TOKENS[:1]).isfinite().all()


def test_stored_tensors_pass_through_transformers_converters(tmp_path):
    """Nomic's BERT stores Q, K and V as one tensor, which may be quantised."""
    references = small.saved(small.build("nomic_bert", transformers.AutoModel), tmp_path / "plain")
    model = nibble.from_pretrained(tmp_path / "plain", weights="mxfp4")
    assert any(name.endswith("k_proj") for name in small.packed_modules(model))
    small.assert_close(model, *references)
    run("quantize", tmp_path / "plain", tmp_path / "program", "--format", "mxfp4")
    with pytest.warns(match="_proj.weight is stored quantised, but is decoded"):
        small.assert_close(nibble.from_pretrained(tmp_path / "program"), *references)


def test_a_quantised_embedding_is_decoded_and_stays_tied(tmp_path):
    tiny = llama(WRITERS["compressed_mxfp4"], tie_word_embeddings=True)
    values = tiny.store("model.embed_tokens", WRITERS["compressed_mxfp4"](VOCABULARY, 128))
    tiny.reference.lm_head.weight.copy_(values)
    with pytest.warns(match="embed_tokens.weight is stored quantised"):
        model = nibble.from_pretrained(tiny.save(tmp_path))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight.float(), tiny.reference.lm_head.weight)


def test_pytorchs_own_files_are_quantised_once_loaded(tmp_path):
    model = small.build("llama")
    references = small.saved(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    packed = nibble.from_pretrained(tmp_path, weights="mxfp4")
    assert len(small.packed_modules(packed)) == 14
    small.assert_close(packed, *references)


def test_other_arguments_reach_transformers(device, tmp_path):
    pytest.importorskip("accelerate", reason=small.NEEDS_TOOLS)
    tiny = gpt_oss()
    tiny.save(tmp_path / "inner")
    arguments = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False}
    arguments |= NO_HUB
    for device_map in ("auto", {"model": device, "lm_head": device}):
        model = nibble.from_pretrained(tmp_path, device_map=device_map, max_m=32, **arguments)
        assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
        assert len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) == 1
        assert_matches(model, tiny.reference)
    assert model.device.type == device
    with pytest.raises(nibble.Error, match="cannot be offloaded"):
        nibble.from_pretrained(tmp_path / "inner", device_map={"model": "cpu", "lm_head": "disk"})


def test_a_device_map_counts_packed_bytes(tmp_path):
    pytest.importorskip("accelerate", reason=small.NEEDS_TOOLS)
    folder = saved(llama(), tmp_path)
    size = nibble.from_pretrained(folder, weights="mxfp4").get_memory_footprint()
    load(Causal, folder, "mxfp4", device_map="sequential", max_memory={"cpu": 2 * size})
    with pytest.raises(nibble.Error, match="cannot be offloaded"):
        load(Causal, folder, "mxfp4", device_map="sequential", max_memory={"cpu": size // 2})


@pytest.mark.parametrize(
    ("tensors", "settings", "named"),
    [
        ({"model.layers.0.mlp.act.scales": torch.ones(256)}, {}, "mlp.act"),
        ({"model.layers.1.self_attn.sinks": torch.ones(8)}, {}, "self_attn.sinks"),
        ({"model.layers.1.self_attn.R3.weight": torch.eye(32)}, {}, "self_attn.R3"),
        ({"model.norm.bias": torch.ones(128)}, {}, "model.norm.bias"),
        ({"model.norm.weight": torch.ones(128, dtype=torch.int8)}, {}, "model.norm.*I8"),
        ({}, {"rotate_inputs": True}, "rotate_inputs"),
        ({}, {"quant_method": "newfangled"}, "newfangled"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_what_is_not_understood_is_refused_by_name(tmp_path, tensors, settings, named):
    tiny = llama(None if "quant_method" in settings else WRITERS["awq"])
    tiny.tensors |= tensors
    tiny.settings = (tiny.settings or {}) | settings
    for call in (nibble.from_pretrained, lambda folder: load(Causal, folder)):
        with pytest.raises(nibble.Error, match=named):
            call(saved(tiny, tmp_path))


def test_harmless_tensors_are_passed_over(tmp_path):
    tiny = llama(WRITERS["modelopt_fp8"])
    for name in ("0.self_attn.rotary_emb.inv_freq", "0.self_attn.k_scale", "2.mlp.up_proj.weight"):
        tiny.tensors[f"model.layers.{name}"] = torch.ones(1)
    assert_matches(nibble.from_pretrained(tiny.save(tmp_path)), tiny.reference)


def word_tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w1")


@pytest.mark.parametrize("weights", FORMATS)
def test_every_format_counts_saves_and_serves_a_pipeline(tmp_path, weights):
    tiny = llama(num_hidden_layers=1, hidden_size=256)
    model = load(Causal, saved(tiny, tmp_path / "plain"), weights)
    assert model.num_parameters() == tiny.reference.num_parameters()
    assert model.model.num_parameters() == tiny.reference.model.num_parameters()
    assert model.num_parameters(only_trainable=True) < tiny.reference.num_parameters() / 5

    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config.get("quantization_config", {}).get("quant_method") != "nibble"
    again = nibble.from_pretrained(
        tmp_path / "saved", weights=weights if "f16" in weights else None
    )
    assert_same_bits(logits_of(again), logits_of(model))

    generate = transformers.pipeline(
        "text-generation", model, tokenizer=word_tokenizer(), device="cpu"
    )
    reply = generate("w5 w6", max_new_tokens=1, do_sample=False, return_full_text=False)
    assert (
        reply[0]["generated_text"].strip()
        == f"w{logits_of(model, torch.tensor([[5, 6]]))[0, -1].argmax()}"
    )


@pytest.mark.full
@pytest.mark.parametrize("case", [*FORMATS, *CONVENTIONS, "gpt_oss"])
def test_lm_eval_scores_every_format(tmp_path, case):
    harness = pytest.importorskip("lm_eval.models.huggingface", reason=small.NEEDS_TOOLS)
    from lm_eval.api.instance import Instance

    tiny = gpt_oss() if case == "gpt_oss" else llama(None if case in FORMATS else WRITERS[case])
    model = nibble.from_pretrained(tiny.save(tmp_path), weights=case if case in FORMATS else None)
    scorer = harness.HFLM(model, tokenizer=word_tokenizer())
    want = logits_of(model, torch.tensor([[5, 6]]))[0, -1].log_softmax(0)
    [(score, _)] = scorer.loglikelihood([Instance("loglikelihood", {}, ("w5 w6", " w7"), 0)])
    assert score == pytest.approx(want[7].item(), rel=0.01)
    request = Instance("generate_until", {}, ("w5 w6", {"until": [], "max_gen_toks": 1}), 0)
    assert scorer.generate_until([request]) == [f"w{want.argmax()}"]


def test_a_whole_model_is_cast_and_pickled(tmp_path):
    model = nibble.from_pretrained(gpt_oss().save(tmp_path), weights="int8").half()
    torch.save(model, stream := io.BytesIO())
    again = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert_same_bits(logits_of(again), logits_of(model))
    assert again.dtype == torch.float16 and again.num_parameters() == model.num_parameters()


def test_loads_in_several_threads_agree_and_leave_nothing_behind(tmp_path):
    folder, done = llama().save(tmp_path), threading.Event()

    def state():
        tie = transformers.PreTrainedModel.tie_weights
        return torch.get_default_dtype(), torch.linspace, torch.nn.init.normal_, tie

    def bystander():
        while not done.wait(0.001):
            assert not torch.nn.Linear(4, 4).weight.is_meta

    before, want = state(), logits_of(nibble.from_pretrained(folder, weights="int8"))
    with ThreadPoolExecutor(4) as pool:
        watching = pool.submit(bystander)
        try:
            models = list(
                pool.map(lambda _: nibble.from_pretrained(folder, weights="int8"), "abcd")
            )
        finally:
            done.set()
        watching.result()
    assert state() == before
    for model in models:
        assert_same_bits(logits_of(model), want)
