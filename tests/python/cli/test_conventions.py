"""Every convention gives its own values, through the program and through Python."""

import json
import subprocess
import sys

import pytest
import torch
from program import ROOT, dequantize, inspect, matmul, run
from safetensors.torch import save_file
from writers import LAYER, WRITERS, assert_product, assert_values, gptq, plain, save_model

import nibble
from nibble.checkpoint import Model
from nibble.testing.reference import decode

N, K = 200, 352  # blocks of 64 and more end in a partial one
WITH_AND_WITHOUT_CONFIG = [
    pytest.param(name, config, id=f"{name}-{'config' if config else 'bare'}")
    for name in WRITERS
    for config in (True, False)
    if config or name != "gptq_v2"  # its tensors are also a valid version 1 layer
]


@pytest.mark.parametrize(("name", "config"), WITH_AND_WITHOUT_CONFIG)
def test_values(tmp_path, name, config):
    stored = WRITERS[name](N, K)
    model = stored.save(tmp_path / "model", config)
    layer = inspect(model)[LAYER]
    assert (layer["convention"], layer["format"]) == (stored.convention, stored.format)
    assert (layer["n"], layer["k"], layer["experts"], layer["bias"]) == (N, K, 1, False)
    assert layer["bytes"] == sum(tensor.nbytes for tensor in stored.tensors.values())
    assert_values(dequantize(tmp_path, model, LAYER), stored.values)
    assert_values(decode(nibble.load_layer(model, LAYER).weights), stored.values)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", [(8, 32), (136, 128), (128, 160)], ids=str)
def test_layers_of_one_block_or_less(tmp_path, name, shape):
    stored = WRITERS[name](*shape)
    assert_values(decode(nibble.load_layer(stored.save(tmp_path), LAYER).weights), stored.values)


@pytest.mark.parametrize("name", WRITERS)
def test_products_add_the_bias(tmp_path, name, device):
    stored = WRITERS[name](N, K)
    dtype = torch.float16 if name.startswith(("f16", "gptq", "awq")) else torch.bfloat16
    bias = stored.tensors["bias"] = torch.randn(N).to(dtype)
    model, x = stored.save(tmp_path / "model"), torch.randn(5, K).to(dtype)
    y = matmul(tmp_path, model, LAYER, x, "--out-type", "f32", device=device)
    rounded = device == "cuda" and inspect(model)[LAYER]["group"] > 0
    assert_product(y, x, stored.values, bias, 2**-12 + rounded * torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize(
    ("name", "suffix", "power"),
    [
        ("modelopt_nvfp4", "input_scale", 1),
        ("modelopt_fp8", "input_scale", 1),
        ("compressed_nvfp4", "input_global_scale", -1),
    ],
)
def test_input_scales_multiply(tmp_path, name, suffix, power):
    stored = WRITERS[name](8, 32)
    layer = nibble.load_layer(stored.save(tmp_path), LAYER)
    assert layer.input_format == stored.format
    assert_values(layer.input_scale, stored.tensors[suffix].double().view(1) ** power)
    stored.tensors[suffix].zero_()  # never calibrated
    assert nibble.load_layer(stored.save(tmp_path), LAYER).input_scale is None


def test_special_scale_codes(tmp_path):
    scales = torch.tensor([[0], [134], [255]], dtype=torch.uint8)
    ones = torch.full((3, 16), 0x22, dtype=torch.uint8)
    model = save_model(tmp_path / "model", {"a.weight_packed": ones, "a.weight_scale": scales})
    want = torch.tensor([[2.0**-127], [128], [torch.nan]]).expand(3, 32)
    got = dequantize(tmp_path, model, "a")
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_sum_is_not_narrowed_before_the_tensor_scale(tmp_path, device):
    tensors = {
        "a.weight": torch.full((64, 128), 0x77, dtype=torch.uint8),
        "a.weight_scale": torch.full((64, 16), 448.0).to(torch.float8_e4m3fn),
        "a.weight_scale_2": torch.tensor(2.0**-12),
    }
    x = torch.ones(1, 256, dtype=torch.float16)
    y = matmul(tmp_path, save_model(tmp_path / "model", tensors), "a", x, device=device)
    assert (y.dtype, y.unique().tolist()) == (torch.float16, [168])


@pytest.mark.parametrize("with_config", [True, False])
def test_gpt2_layers_are_transposed(tmp_path, with_config):
    weights = {"h.0.attn.c_attn": torch.randn(32, 96), "h.0.attn.c_proj": torch.randn(32, 32)}
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    if with_config:
        del tensors["h.0.attn.c_attn.weight"], weights["h.0.attn.c_attn"]
        (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    model = save_model(tmp_path, tensors)
    for name, weight in weights.items():
        assert torch.equal(dequantize(tmp_path, model, name), weight.T)


# ---- Where files and settings lie ----


@pytest.mark.parametrize("place", ["text_config", "quantize_config.json", "file_in_folder"])
def test_settings_are_found(tmp_path, place):
    stored = gptq(16, 64, version=2)
    model = stored.save(tmp_path / "model", config=place == "file_in_folder")
    if place == "text_config":
        config = {"text_config": {"quantization_config": stored.settings}}
        (model / "config.json").write_text(json.dumps(config))
    elif place == "quantize_config.json":
        del stored.settings["quant_method"]
        (model / place).write_text(json.dumps(stored.settings))
    else:
        model = (model / "model.safetensors").rename(model / "gptq_model-4bit-32g.safetensors")
    assert_values(dequantize(tmp_path, model, LAYER), stored.values)


def test_modelopt_keeps_its_settings_in_a_file_of_its_own(tmp_path):
    model = WRITERS["modelopt_fp8"](8, 32).save(tmp_path, config=False)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A8_AWQ"}}
    (model / "hf_quant_config.json").write_text(json.dumps(settings))
    assert 'quant_algo "W4A8_AWQ"' in inspect(model)[LAYER]["unsupported"]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("{", '{"limit": [-Infinity, NaN], "NaN": "é \\" NaN",', 1),
        lambda text: text.replace("{", '{"seed": 18446744073709551616,', 1),
        lambda text: text.replace('"group_size": 32', '"group_size": 32.0'),
        lambda text: text.replace('"bits": 4', '"bits": "4"'),
        lambda text: text.replace('"quant_method": "gptq",', ""),
    ],
    ids=["bom", "crlf", "non_finite", "huge_integer", "whole_float", "quoted", "no_method"],
)
def test_configs_as_editors_and_python_write_them(tmp_path, respell):
    stored = gptq(16, 64, version=2)
    config = stored.save(tmp_path / "model") / "config.json"
    config.write_bytes(respell(config.read_text()).encode())
    assert_values(dequantize(tmp_path, config.parent, LAYER), stored.values)


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_behind_links_in_a_folder_with_an_awkward_name(tmp_path, indexed):
    stored = gptq(16, 64, version=2)
    blobs = save_model(tmp_path / "blobs", stored.named(), stored.settings, shards=3)
    model = tmp_path / "modèle [v2] 100%s"
    model.mkdir()
    for blob in blobs.iterdir():
        if indexed or "index" not in blob.name:
            (model / blob.name).symlink_to(f"../blobs/{blob.name}")
    (model / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\26\7")
    assert_values(dequantize(tmp_path, f"{model}/", LAYER), stored.values)
    assert_values(decode(nibble.load_layer(model, LAYER).weights), stored.values)


@pytest.mark.parametrize("name", ["f16", "gptq_act_order", "deepseek_v3", "compressed_int4_zeros"])
def test_tensors_need_not_be_aligned(tmp_path, name):
    stored = WRITERS[name](N, K)
    path = stored.save(tmp_path / "model") / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header, body = content[8 : 8 + length], content[8 + length :]
    path.write_bytes((length + 1).to_bytes(8, "little") + header + b" " + body)
    assert_values(decode(nibble.load_layer(path, LAYER).weights), stored.values)


def test_a_model_lists_layers_in_numeric_order_and_finds_them_by_tensor_name(tmp_path):
    layers = {f"layers.{i}.proj": WRITERS[kind](8, 32) for i, kind in ((10, "bf16"), (9, "awq"))}
    tensors = {"norm.weight": torch.ones(32), "conv.weight": torch.ones(4, 4, 3)}
    for name, stored in layers.items():
        tensors |= stored.named(name)
    save_file(tensors, tmp_path / "any.safetensors")
    with Model(tmp_path / "any.safetensors") as model:
        assert [layer.name for layer in model.layers] == ["layers.9.proj", "layers.10.proj"]
        assert model.info("layers.9.proj.qweight") == model.layers[0]
        assert model.layers[0].encoding == nibble.Encoding("int4", zero_points=True)
        loaded = model.load("layers.10.proj.weight")
    assert_values(decode(loaded.weights), layers["layers.10.proj"].values)
    with pytest.raises(nibble.Error, match="is closed"):
        model.load("layers.10.proj")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8", "int4"])
def test_the_model_checker_passes_what_quantize_writes(tmp_path, format):
    source = save_model(tmp_path / "source", plain(40, 256).named())
    run("quantize", source, tmp_path / "out", "--format", format)
    script = [sys.executable, ROOT / "tests/check_model.py", tmp_path / "out", "model.layers.0."]
    done = subprocess.run([*script, "--device", "cpu", "-m", "3"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.endswith("1 passed, 0 failed\n")) == (0, True), done
