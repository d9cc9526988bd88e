"""Every method, key and tensor is understood, or harmless, or a refusal that names it."""

import json

import pytest
import torch
from program import inspect, refused, run, run_json
from writers import (
    E4M3,
    LAYER,
    WRITERS,
    assert_values,
    compressed_integers,
    gptq,
    plain,
    random_fp8,
    random_scales,
    save_model,
    spread,
    words,
)

import nibble
from nibble._binding.storage import read_like
from nibble.checkpoint import Model
from nibble.testing.reference import decode

QUANTISED = [name for name in WRITERS if name not in ("bf16", "f16")]


def values_of(model, layer=LAYER):
    return decode(nibble.load_layer(model, layer).weights)


def assert_refused(model, cause, layer=LAYER):
    __tracebackhide__ = True
    with Model(model) as opened:
        assert cause in opened.info(layer).unsupported
        for read in (opened.load, opened.pack):
            with pytest.raises(nibble.Error) as caught:
                read(layer)
            assert cause in str(caught.value)


def beside_a_plain_layer(folder, stored):
    head = plain(8, 32)
    return save_model(folder, stored.named() | head.named("lm_head"), stored.settings), head.values


# ---- Keys ----


@pytest.mark.parametrize("name", QUANTISED)
def test_an_unknown_key_refuses_every_layer_unless_it_is_empty(tmp_path, name):
    stored = WRITERS[name](16, 256)
    for value in (True, False, 0, "x", [1], {"a": 1}):
        stored.settings["mystery"] = value
        for layer in (LAYER, "lm_head"):
            assert_refused(beside_a_plain_layer(tmp_path, stored)[0], "mystery", layer)
    for value in (None, "", [], {}):
        stored.settings["mystery"] = value
        assert_values(values_of(stored.save(tmp_path)), stored.values)


@pytest.mark.parametrize("method", ["fp_quant", "bitnet", "hqq", 7, ["gptq"]])
def test_an_unknown_method_refuses_unquantised_layers_too(tmp_path, method):
    model = save_model(tmp_path / "in", plain(8, 32).named(), {"quant_method": method})
    assert_refused(model, "quant_method")
    refused("quantize", model, tmp_path / "out", "--format", "fp8", saying=["quant_method"])


def rotation(*locations):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": uses}}}}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("compressed_int4", rotation("weight_input", "weight_output"), None),
        ("compressed_int4", rotation("weight_input", "input"), 'transform_config "R"'),
        ("compressed_int4", rotation("q_attn", "k_cache"), 'transform_config "R"'),
        ("compressed_int4", {"transform_config": {"R": 1}}, "config's R"),
        ("compressed_int4", {"kv_cache_scheme": {"num_bits": 8}, "sparsity_config": {}}, None),
        ("compressed_int4", {"quantization_status": "shredded"}, "shredded"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"checkpoint_format": "gptq_p"}, "gptq_p"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"sym": "false"}, "sym"),
        ("gptq", {"bits": 4.5}, "bits"),
        ("gptq", {"dynamic": {"+:.*": {"mystery": 1}}}, "mystery"),
        ("gptq", {"is_marlin_format": False, "use_exllama": True, "damp_percent": 0.1}, None),
        ("gptq", {"hyb_act": False}, None),  # GPTQModel 4
        ("gptq", {"pack_impl": "cpu", "format": "gptq"}, None),  # GPTQModel 5
        ("gptq", {"format": "gptq_v2"}, "both gptq and gptq_v2"),
        ("awq", {"pack_impl": "cpu"}, None),
        ("deepseek_v3", {"packed_modules_mapping": {"qkv_proj": ["q_proj"]}}, None),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"do_fuse": False, "backend": "autoawq", "zero_point": True}, None),
        ("deepseek_v3", {"fmt": "e5m2"}, "e5m2"),
        ("deepseek_v3", {"weight_scale_semantics": "other"}, "weight_scale_semantics"),
        ("deepseek_v3", {"weight_block_size": [128]}, "weight_block_size"),
        ("deepseek_v3", {"weight_per_tensor": False, "scale_fmt": "ue8m0"}, None),
        ("modelopt_nvfp4", {"has_zero_point": True}, "has_zero_point"),
        ("modelopt_nvfp4", {"quantized_layers": {LAYER: {"quant_algo": "NVFP5"}}}, "NVFP5"),
        ("modelopt_nvfp4", {"quantized_layers": {"other": {"quant_algo": "NVFP5"}}}, None),
    ],
)
def test_known_keys(tmp_path, name, change, cause):
    stored = WRITERS[name](16, 256)
    stored.settings |= change
    if cause:
        assert_refused(stored.save(tmp_path), cause)
    else:
        assert_values(values_of(stored.save(tmp_path)), stored.values)


def test_a_tools_own_file_is_checked_beside_the_config(tmp_path):
    stored = gptq(16, 64)
    own = stored.save(tmp_path) / "quantize_config.json"
    own.write_text(json.dumps(stored.settings | {"rotation": "hadamard"}))
    assert_refused(tmp_path, "rotation")
    own.write_text(json.dumps(stored.settings | {"checkpoint_format": "gptq_v2"}))
    assert_refused(tmp_path, "both gptq and gptq_v2")
    own.write_text(json.dumps({"quant_method": "awq", "version": "gemv"}))  # merely inherited
    assert_values(values_of(tmp_path), stored.values)


def test_fbgemms_fp8_has_a_scale_for_each_row(tmp_path):
    stored = WRITERS["compressed_fp8_channel"](16, 256)
    stored.settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    assert_values(values_of(stored.save(tmp_path)), stored.values)
    assert str(Model(tmp_path).info(LAYER).acts) == "fp8"
    stored.tensors["weight_scale"] = random_scales(16, 2)
    assert_refused(stored.save(tmp_path), "weight_scale")


def test_the_tensors_choose_among_schemes(tmp_path):
    layers = {
        "partial": compressed_integers(16, 192, group=128),
        "narrow": compressed_integers(16, 192, bits=2, group=64),
        "blocks": WRITERS["compressed_fp8_block"](200, 256),
        "odd": WRITERS["compressed_mxfp4"](16, 64),
    }
    tensors, groups = {}, {}
    for name, stored in layers.items():
        tensors |= stored.named(name)
        groups[name] = stored.settings["config_groups"]["group_0"] | {"targets": [f"re:{name}"]}
        groups[name]["format"] = stored.settings["format"]
    groups["odd"]["weights"]["mystery"] = 1
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    model = save_model(tmp_path, tensors, settings)
    assert_refused(model, "mystery", "odd")
    for name in layers.keys() - {"odd"}:
        assert_values(values_of(model, name), layers[name].values)

    groups["rival"] = {"format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 96}}
    assert_refused(save_model(tmp_path, tensors, settings), "several schemes", "partial")
    groups["partial"]["targets"] = ["partial"]
    model = save_model(tmp_path, tensors, settings)
    assert_values(values_of(model, "partial"), layers["partial"].values)


# ---- Tensors ----


@pytest.mark.parametrize("name", WRITERS)
def test_a_tensor_that_is_not_understood_refuses_only_its_layer(tmp_path, name):
    stored = WRITERS[name](16, 256)
    for suffix in ("pre_quant_scale", "output_scale", "v_input.weight", "lora_A.weight"):
        stored.tensors[suffix] = torch.ones(16, 256)
        model, head = beside_a_plain_layer(tmp_path, stored)
        assert_refused(model, f"{LAYER}.{suffix}")
        assert_values(values_of(model, "lm_head"), head)
        del stored.tensors[suffix]
    stored.tensors |= {"k_scale": torch.ones(()), "output_scale": torch.ones(1)}
    assert_values(values_of(stored.save(tmp_path)), stored.values)


def test_what_the_model_applies_around_a_layer_is_left_to_it(tmp_path):
    tensors = plain(8, 32).named("mlp.gate") | {"mlp.gate.e_score_correction_bias": torch.ones(8)}
    tensors |= {"attn.k_scale": torch.ones(1), "attn.sinks": torch.ones(4)}
    with Model(save_model(tmp_path, tensors)) as model:
        assert model.info("mlp.gate").unsupported is None
        assert model.loose_tensors() == ["attn.sinks"]


@pytest.mark.parametrize("name", QUANTISED)
def test_no_tensor_is_reinterpreted(tmp_path, name):
    """Under another type of the same width, a tensor is refused, or means what it did."""
    stored = WRITERS[name](16, 256)
    types = torch.uint8, torch.int8, E4M3, torch.float8_e5m2, torch.int16, torch.int32, torch.uint32
    for suffix, tensor in stored.tensors.items():
        for dtype in (*types, torch.float32):
            if dtype.itemsize != tensor.itemsize or dtype == tensor.dtype:
                continue
            tensors = stored.named() | {f"{LAYER}.{suffix}": tensor.contiguous().view(dtype)}
            with Model(save_model(tmp_path, tensors, stored.settings)) as model:
                if not model.info(LAYER).unsupported:
                    assert name.startswith("deepseek_v4"), (suffix, dtype)  # which has both
                    assert_values(decode(model.load(LAYER).weights), stored.values)


@pytest.mark.parametrize("name", QUANTISED)
def test_a_damaged_layer_never_blocks_the_others(tmp_path, name):
    good, bad = WRITERS[name](16, 256), WRITERS[name](16, 256)
    for suffix, tensor in bad.tensors.items():
        for changed in ({}, {f"bad.{suffix}": tensor.flatten()[:1].repeat(3, 1, 5)}):
            tensors = {key: t for key, t in bad.named("bad").items() if key != f"bad.{suffix}"}
            model = save_model(tmp_path, good.named() | tensors | changed, good.settings)
            assert_values(values_of(model), good.values)


# ---- Other tools' files ----

FOREIGN = {
    "bitsandbytes": (
        {"weight": torch.ones(512, 1, dtype=torch.uint8), "weight.absmax": torch.ones(16)},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
    ),
    "MLX": (
        {"weight": torch.ones(8, 32).to(torch.uint32), "scales": torch.ones(8, 4).half()},
        {"quantization": {"group_size": 64}, "quantization_config": {"group_size": 64, "bits": 4}},
    ),
    "torchao": (
        {"_weight_qdata": torch.ones(8, 128).to(E4M3), "_weight_scale": torch.ones(16, 1)},
        {"quantization_config": {"quant_method": "torchao", "quant_type": {"default": {}}}},
    ),
}


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("tool", FOREIGN)
def test_inspect_names_the_tool_and_ends_with_the_share_that_runs(tmp_path, tool, with_config):
    parts, config = FOREIGN[tool]
    tensors = {f"a.{suffix}": tensor for suffix, tensor in parts.items()}
    foreign_bytes = sum(tensor.nbytes for tensor in parts.values())
    tensors |= plain(1, foreign_bytes * 3 // 2).named("head") | {"norm.weight": torch.ones(999)}
    save_model(tmp_path, tensors)
    if with_config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    layers = inspect(tmp_path)
    assert tool in layers["a"]["unsupported"] and "unsupported" not in layers["head"]
    assert "75.0%" in run("inspect", tmp_path).stdout.splitlines()[-1]
    totals = run_json("inspect", tmp_path)
    assert (totals["runnable_bytes"], totals["weight_bytes"]) == (
        3 * foreign_bytes,
        4 * foreign_bytes,
    )


def test_inspect_names_the_weights_of_no_layer(tmp_path):
    others = {f"a\x1b.codebook{i}": torch.ones(2, 32) for i in range(10)}
    save_model(tmp_path, others | plain(8, 32).named() | {"norm.weight": torch.ones(32)})
    assert run_json("inspect", tmp_path)["other_weights"] == list(others)
    text = run("inspect", tmp_path).stdout
    assert "a\\x1b.codebook7\n  and 2 more" in text and "norm" not in text


# ---- Layouts that share a name with another ----


@pytest.mark.parametrize("block", [(16, 256), (1, 256), (8, 128)], ids=str)
def test_gptqmodels_fp8_scales_divide(tmp_path, block):
    weight, inverse = random_fp8(16, 256), 1 / random_scales(16 // block[0], 256 // block[1])
    settings = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    settings["weight_block_size"] = block if block[1] < 256 else None
    tensors = {"a.weight": weight, "a.weight_scale_inv": inverse.squeeze()}
    want = weight.double() / spread(inverse, 16, 256, *block)
    assert_values(values_of(save_model(tmp_path, tensors, settings), "a"), want)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("more", [{}, {"dynamic": {"-:.*attn.*": {}, "+:x": {"sym": False}}}])
def test_symmetric_gptq_is_centred_whatever_its_label(tmp_path, bits, more):
    for version, label in ((1, "gptq"), (2, "gptq"), (2, None)):
        stored = gptq(32, 256, bits, symmetric=True, version=version)
        stored.settings |= {"checkpoint_format": label} | more
        assert_values(values_of(stored.save(tmp_path)), stored.values)


def test_zero_points_that_autogptq_overwrote_are_refused(tmp_path):
    stored = gptq(16, 64, symmetric=True)
    stored.settings["sym"] = False
    stored.tensors["qzeros"][1, 0] |= -1 << 8
    with pytest.raises(nibble.Error, match="qzeros: a zero point of 0 has overwritten"):
        values_of(stored.save(tmp_path))


def test_three_bit_codes_packed_ten_to_a_word(tmp_path):
    stored = compressed_integers(48, 1024, bits=3, group=128, symmetric=False)

    def by_tens(packed, count):
        bits = packed.contiguous().view(torch.uint8)[..., None] >> torch.arange(8) & 1
        codes = (bits.flatten(1)[:, : 3 * count].view(-1, count, 3) << torch.arange(3)).sum(2)
        tens = torch.nn.functional.pad(codes, (0, -count % 10)).view(len(codes), -1, 10)
        return words((tens << 3 * torch.arange(10)).sum(2), 32)

    stored.tensors["weight_packed"] = by_tens(stored.tensors["weight_packed"], 1024)
    stored.tensors["weight_zero_point"] = by_tens(stored.tensors["weight_zero_point"].T, 48).T
    assert stored.tensors["weight_packed"].shape == (48, 103)
    for config in (False, True):
        assert_values(values_of(stored.save(tmp_path, config)), stored.values)


def test_unpacked_four_bit_integers_must_be_in_range(tmp_path):
    group = {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}
    settings = {"format": "int-quantized", "config_groups": {"group_0": group}}
    tensors = {
        "a.weight": torch.full((1, 64), 8, dtype=torch.int8),
        "a.weight_scale": torch.ones(1, 2),
    }
    with pytest.raises(nibble.Error, match="it holds 8, but the config says 4 bits"):
        values_of(save_model(tmp_path, tensors, settings), "a")


def with_inputs(stored, **inputs):
    stored.settings["config_groups"]["group_0"]["input_activations"] = inputs
    return stored


def with_settings(stored, **settings):
    stored.settings |= settings
    return stored


def test_the_config_tells_how_activations_are_quantised(tmp_path):
    def layer(name):
        return WRITERS[name](128, 256)

    fp8 = {"num_bits": 8, "type": "float"}
    cases = [
        (layer("compressed_fp8_channel"), "None"),
        (with_inputs(layer("compressed_fp8_channel"), **fp8, strategy="token"), "fp8"),
        (with_inputs(layer("compressed_fp8_block"), **fp8, group_size=128), "fp8_g128"),
        (with_inputs(layer("compressed_nvfp4"), num_bits=4, type="float", group_size=16), "nvfp4"),
        (with_inputs(layer("compressed_int4"), num_bits=8, symmetric=True), "int8"),
        (with_inputs(layer("compressed_int4"), num_bits=8, symmetric=False), "None"),
        (layer("modelopt_nvfp4"), "nvfp4"),
        (with_settings(layer("modelopt_nvfp4"), quant_algo="W4A16_NVFP4"), "None"),
        (with_settings(layer("deepseek_v3"), activation_scheme="dynamic"), "fp8_g128"),
        (layer("awq"), "None"),
    ]
    for index, (stored, acts) in enumerate(cases):
        assert str(nibble.Model(stored.save(tmp_path / str(index))).layers[0].acts) == acts


def test_tensors_from_another_loader_are_read_under_the_config(tmp_path):
    """Only the config says that these zero points are of version 2."""
    model = nibble.Model(gptq(64, 128, version=2).save(tmp_path))
    other = gptq(64, 128, version=2)
    tensors = {name: tensor.contiguous() for name, tensor in other.tensors.items()}
    layer = read_like(model, LAYER, tensors)
    model.close()
    assert_values(nibble.dequantize(layer.weights), other.values)
